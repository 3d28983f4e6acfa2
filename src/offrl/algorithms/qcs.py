"""QCS: a ConvFormer aided by a critic (Kim, Lee, Kim and Sung, 2024).

IQL's critics are trained first, and then frozen. The ConvFormer's action â then minimises
    (â − a)² − 100 · aid · shortfall · Q(s, â) / |mean Q|
where an episode's shortfall runs from 0 at the data's best return to 1 at its worst. That is
cloning with the logged action a moved up Q's slope. `fast` makes two changes, which are ours:
- a moves by aid · shortfall · trust times the cloning error σ, so no unit or offset of the rewards
  matters. With g the slope and δ the TD error, trust = E|g|²σ² / (E|g|²σ² + caution · Eδ²): a
  critic is followed only as far as actions explain more of its values than noise does.
- A few windows are promoted: shown as if their episode had earned the best return. The policy is
  always asked for that, also in states that no good episode visited. Their steps weigh
  2 · trust · |τ − 1[g·(a − â) < 0]|, which draws â to the logged actions' expectile τ along g.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from offrl.algorithms.base import (
    BelowOne,
    Count,
    Metrics,
    NonNegative,
    Positive,
    Share,
    Sizes,
    Spec,
)
from offrl.algorithms.iql import IQL, Critics
from offrl.algorithms.learner import Learner
from offrl.algorithms.sequence import FAST, WithConvolution, return_losses
from offrl.data.buffer import Buffer, Transitions, Windows, has_target
from offrl.data.dataset import Dataset
from offrl.nets.critics import TwinCritic
from offrl.nets.mixers import Mixer
from offrl.nets.sequence import SequenceModel

Part = TypeVar("Part")
Actions = Float[Array, "batch context action"]
Inside = Annotated[Positive, Field(lt=1)]


class Batch(NamedTuple):
    steps: Transitions
    windows: Windows
    returns: Float[Array, " batch"]
    """Of each window's whole episode."""


class State(NamedTuple):
    model: Learner[SequenceModel]
    critics: Critics
    reward_deviation: Array
    return_range: Array
    updates: Array

    @property
    def actor(self) -> SequenceModel:
        return self.model.net


def only_if(due: Array, fit: Callable[[Part], tuple[Part, Array]], old: Part) -> tuple[Part, Array]:
    """A loop of one turn or none. `lax.cond` would copy the idle part, and run it under `vmap`."""
    return jax.lax.fori_loop(0, due.astype(int), lambda _, x: fit(x[0]), (old, jnp.float32(0)))


class QCS(WithConvolution):
    """QCS: a ConvFormer that follows a critic where the logged episodes fall short."""

    takes: ClassVar[frozenset[str]] = frozenset()
    fast: ClassVar[Mapping[str, Any]] = {
        **FAST,
        "steps": 25_000,
        "window": 6,
        "optimiser_kind": "adamw",
        "weight_decay": 0.1,
        "aid": 0.5,
        "aid_unit": "error",
        "promoted_share": 0.1,
        "critic_share": 0.68,
        "critic_hidden": (64, 64),
        "critic_rate": 3e-3,
        "expectile": 0.9,
        "target_rate": 0.02,
        "layer_norm": True,
    }

    steps: Count = 1_500_000
    """Gradient updates: first the critics', then the ConvFormer's."""
    context: Count = 8
    """Steps in a window."""
    window: Count = 4
    """Tokens that a filter spans, its own included."""
    blocks: Count = 4
    """Residual blocks."""
    width: Count = 256
    """The size of a token."""
    action_tokens: bool = False
    """Show the model its earlier actions."""
    optimiser_kind: Literal["adamw", "lamb"] = "lamb"
    """adamw or lamb."""
    aid: NonNegative = 1.0
    """How far actions follow the critic in the worst episode."""
    aid_unit: Literal["value", "error"] = "value"
    """What aid is measured in: the mean of Q, or the cloning error, where it should be below 1."""
    caution: NonNegative = 0.5
    """With aid_unit=error: how much the critics' TD error lowers the trust in them."""
    least_shortfall: BelowOne = 0.0
    """Even the best episodes count as falling this far short."""
    promoted_share: BelowOne = 0.0
    """The share of windows that are shown as if their episode had earned the best return."""
    critic_share: Inside = 2 / 3
    """The share of the updates that train the critics."""
    critic_batch_size: Count = 256
    """Transitions per update of the critics."""
    critic_hidden: Sizes = (256, 256)
    """The critics' hidden layer sizes."""
    critic_rate: Positive = 3e-4
    """The critics' learning rate."""
    expectile: Inside = 0.7
    """0.5 values the logged behaviour; towards 1, its best actions. Also of promoted steps."""
    discount: BelowOne = 0.99
    """How much a reward one step later counts."""
    target_rate: Share = 0.005
    """How far the target critics move towards the trained ones each time."""
    layer_norm: bool = False
    """Standardise the hidden layers of the value networks."""

    def mixer(self, block: int, key: PRNGKeyArray) -> Mixer:
        return self.convolution(key)

    @property
    def critic_steps(self) -> float:
        return self.critic_share * self.steps

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return self.optimiser_for(self.steps - self.critic_steps)

    def iql(self, reward_deviation: Any) -> IQL:
        shared = ("critic_hidden", "critic_rate", "expectile", "discount", "target_rate")
        own = {name: getattr(self, name) for name in (*shared, "layer_norm", "schedule")}
        scaled = {"reward_factor": 1 / reward_deviation, "start_at_mean_value": True}
        return IQL().model_copy(update=own | scaled | {"steps": self.critic_steps})

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return super().eligible_rows(data, rewards) & has_target(data, rewards)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        model_key, *critic_keys = jax.random.split(key, 3)
        return State(
            model=Learner.start(self.model(model_key, spec), self.optimiser),
            critics=self.iql(spec.reward_deviation).start_critics(spec, *critic_keys),
            reward_deviation=jnp.float32(spec.reward_deviation),
            return_range=jnp.array(spec.return_range, jnp.float32),
            updates=jnp.int32(0),
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Any:
        rows = buffer.draw(max(self.batch_size, self.critic_batch_size), key)
        starts = rows[: self.batch_size]
        return Batch(
            buffer.transitions_at(rows[: self.critic_batch_size]),
            buffer.windows_at(starts, self.context),
            buffer.returns_to_go[buffer.first_rows(starts)],
        )

    def uphill(
        self, critic: TwinCritic, windows: Windows, chosen: Actions, td_errors: Array
    ) -> tuple[Actions, Array]:
        """How far to move each logged action, for an aid and a shortfall of 1; and the trust."""

        def total_q(actions: Actions) -> tuple[Array, Array]:
            q = critic(*map(jax.lax.collapse, (windows.observations, actions), (0, 0), (2, 2)))
            return q.min(0).sum(), q.min(0).mean(where=windows.real.ravel())

        slope, mean_q = jax.grad(total_q, has_aux=True)(chosen)
        if self.aid_unit == "value":
            return 100 * chosen.shape[-1] / 2 * slope / (jnp.abs(mean_q) + 1e-6), jnp.float32(1)
        error = jnp.square(chosen - windows.actions).mean(-1).mean(where=windows.real)
        effect = jnp.square(slope).sum(-1, keepdims=True) * error
        signal = effect[..., 0].mean(where=windows.real)
        trust = signal / (signal + self.caution * jnp.square(td_errors).mean() + 1e-20)
        return trust * slope * error * jnp.sqrt(chosen.shape[-1] / (effect + 1e-20)), trust

    def fit_model(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[Any, Array]:
        (low, high), windows = state.return_range, batch.windows
        promotion_key, key = jax.random.split(key)
        lacking = (high - batch.returns)[:, None]
        # Where all returns are equal, only the critic can tell actions apart.
        shortfall = jnp.where(high > low, lacking / (high - low), 1).clip(self.least_shortfall, 1)
        is_promoted = jax.random.uniform(promotion_key, lacking.shape) < self.promoted_share
        asked = windows.returns_to_go + jnp.where(is_promoted & windows.real, lacking, 0)

        (value, critic, _), steps = state.critics, batch.steps
        backup = self.iql(state.reward_deviation).backup(
            steps, value.net(steps.next_observations)[:, 0]
        )
        td_errors = critic.net(steps.observations, steps.actions).mean(0) - backup

        def loss(model: SequenceModel) -> tuple[Array, Array]:
            chosen = model(windows._replace(returns_to_go=asked), key=key)
            held = jax.lax.stop_gradient(chosen)
            move, trust = self.uphill(critic.net, windows, held, td_errors)
            aimed = windows.actions + self.aid * shortfall[..., None] * move
            is_better = (move * (windows.actions - held)).sum(-1) > 0
            leaning = jnp.where(is_better, self.expectile, 1 - self.expectile)
            weights = jnp.where(is_promoted, 2 * trust * leaning, 1)
            error = (weights * jnp.square(chosen - aimed).mean(-1)).mean(where=windows.real)
            return error + sum(return_losses(model, windows, key).values()), error

        model, _, error = state.model.descend(loss, self.optimiser)
        return model, error

    def update(self, state: State, batch: Any, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def fit_critics(old: Critics) -> tuple[Critics, Array]:
            critics, _, metrics = self.iql(state.reward_deviation).fit_critics(old, batch.steps)
            return critics, metrics["critic_loss"]

        is_early = state.updates + 1 <= self.critic_steps
        critics, critic_loss = only_if(is_early, fit_critics, state.critics)
        state = state._replace(critics=critics, updates=state.updates + 1)
        model, action_loss = only_if(
            ~is_early,
            lambda old: self.fit_model(state._replace(model=old), batch, key),
            state.model,
        )
        return state._replace(model=model), {"critic_loss": critic_loss, "action_loss": action_loss}
