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

from typing import Any, ClassVar, Literal, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import BelowOne, Count, Inside, Metrics, NonNegative, Phase, Spec
from offrl.algorithms.learner import Learner
from offrl.algorithms.presets import by_preset
from offrl.algorithms.sequence.base import SequenceMethod, convolution, return_losses
from offrl.algorithms.value.iql import IQL, Critics, expectile_weight
from offrl.data.buffer import Buffer, has_target
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.nets.actors import Actions
from offrl.nets.critics import TwinCritic
from offrl.nets.sequence import SequenceModel


class Examples(NamedTuple):
    transitions: Batch
    windows: Batch
    returns: Float[Array, " batch"]
    """Of each window's whole episode."""


class State(NamedTuple):
    model: Learner[SequenceModel]
    critics: Critics
    reward_std: Array
    return_range: Array

    @property
    def actor(self) -> SequenceModel:
        return self.model.net


@final
class QCS(SequenceMethod):
    """QCS: a ConvFormer that follows a critic where the logged episodes fall short."""

    presets: ClassVar = {
        "steps": by_preset(1_500_000, fast=25_000),
        "batch_size": by_preset(64, fast=96),
    }

    critic_hidden: shared.CriticHidden = by_preset((256, 256), fast=(64, 64))
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    context: shared.Context = by_preset(8, fast=3)
    blocks: shared.Blocks = by_preset(4, fast=2)
    width: shared.Width = by_preset(256, fast=64)
    window: shared.Window = by_preset(4, fast=6)
    action_tokens: shared.ActionTokens = False
    timestep_embedding: shared.TimestepEmbedding = True
    return_head: shared.ReturnHead = False
    dropout: shared.Dropout = by_preset(0.1, fast=0.0)
    optimiser_kind: shared.OptimiserKind = by_preset("lamb", fast="adamw")
    learning_rate: shared.LearningRate = by_preset(1e-4, fast=3e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    warmup: shared.Warmup = by_preset(10_000, fast=200)
    weight_decay: shared.WeightDecay = by_preset(1e-4, fast=0.1)
    gradient_norm: shared.GradientNorm = 0.25
    return_scale: shared.ReturnScale = by_preset(1000.0, fast="auto", maze="auto")
    sample_actions: shared.SampleActions = False
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = (32, 64, 64)
    aid: NonNegative = by_preset(1.0, fast=0.5)
    """How far actions follow the critic in the worst episode."""
    aid_unit: Literal["value", "error"] = by_preset("value", fast="error")
    """What aid is measured in: the mean of Q, or the cloning error, where it should be below 1."""
    caution: NonNegative = 0.5
    """With aid_unit=error: how much the critics' TD error lowers the trust in them."""
    least_shortfall: BelowOne = 0.0
    """Even the best episodes count as falling this far short."""
    promoted_share: BelowOne = by_preset(0.0, fast=0.1)
    """The share of windows that are shown as if their episode had earned the best return."""
    critic_share: Inside = by_preset(2 / 3, fast=0.68)
    """The share of the updates that train the critics."""
    critic_batch_size: Count = 256
    """Transitions per update of the critics."""
    expectile: Inside = by_preset(0.7, fast=0.9)
    """0.5 values the logged behaviour; towards 1, its best actions. Also of promoted steps."""

    @property
    def phases(self) -> list[Phase]:
        return [Phase(self.update_critics, self.critic_share), Phase(self.update)]

    @property
    def supports_best_return(self) -> bool:
        return self.promoted_share > 0

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        return self.assembled(key, spec, convolution(self), "gelu")

    def iql(self, reward_std: Any) -> IQL:
        """Its critics, on standardised rewards."""
        names = "critic_hidden", "critic_rate", "expectile", "discount", "target_rate", "layer_norm"
        own = {name: getattr(self, name) for name in (*names, "schedule")}
        scaled = {"reward_factor": 1 / reward_std, "start_at_mean_value": True}
        return IQL().model_copy(update=own | scaled | {"steps": self.critic_share * self.steps})

    def critic_of(self, state: State) -> tuple[Any, Critics]:
        return self.iql(float(state.reward_std)), state.critics

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return data.per_row(data.whole) & has_target(data, rewards)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        model_key, *critic_keys = jax.random.split(key, 3)
        return State(
            model=Learner.start(self.model(model_key, spec), self.optimiser()),
            critics=self.iql(spec.reward_std).init_critics(spec, *critic_keys),
            reward_std=jnp.float32(spec.reward_std),
            return_range=jnp.array(spec.return_range, jnp.float32),
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        rows = buffer.draw(max(self.batch_size, self.critic_batch_size), key)
        starts = rows[: self.batch_size]
        return Examples(
            buffer.at(rows[: self.critic_batch_size]),
            buffer.windows_at(starts, self.context),
            buffer.returns_to_go[buffer.bounds(starts)[0]],
        )

    def uphill(
        self, critic: TwinCritic, windows: Batch, chosen: Actions, td_errors: Array
    ) -> tuple[Actions, Array]:
        """How far to move each logged action, for an aid and a shortfall of 1; and the trust."""

        def total_q(actions: Actions) -> tuple[Array, Array]:
            q = critic(*map(jax.lax.collapse, (windows.observations, actions), (0, 0), (2, 2)))
            return q.min(0).sum(), q.min(0).mean(where=windows.mask.ravel())

        slope, mean_q = jax.grad(total_q, has_aux=True)(chosen)
        if self.aid_unit == "value":
            return 100 * chosen.shape[-1] / 2 * slope / (jnp.abs(mean_q) + 1e-6), jnp.float32(1)
        error = jnp.square(chosen - windows.actions).mean(-1).mean(where=windows.mask)
        effect = jnp.square(slope).sum(-1, keepdims=True) * error
        signal = effect[..., 0].mean(where=windows.mask)
        trust = signal / (signal + self.caution * jnp.square(td_errors).mean() + 1e-20)
        return trust * slope * error * jnp.sqrt(chosen.shape[-1] / (effect + 1e-20)), trust

    def action_loss(
        self, model: SequenceModel, state: State, batch: Examples, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        (low, high), (steps, windows, returns) = state.return_range, batch
        promotion_key, key = jax.random.split(key)
        lacking = (high - returns)[:, None]
        # Where all returns are equal, only the critic can tell actions apart.
        shortfall = jnp.where(high > low, lacking / (high - low), 1).clip(self.least_shortfall, 1)
        is_promoted = jax.random.uniform(promotion_key, lacking.shape) < self.promoted_share
        asked = windows.returns_to_go + jnp.where(is_promoted & windows.mask, lacking, 0)
        chosen = model(windows._replace(returns_to_go=asked), key=key)

        iql, critics = self.iql(state.reward_std), state.critics
        held = jax.lax.stop_gradient(chosen)
        backup = iql.backup(steps, iql.next_value(critics, steps, key))
        td_errors = iql.q(critics, steps.observations, steps.actions) - backup
        move, trust = self.uphill(critics.critic.net, windows, held, td_errors)
        targets = windows.actions + self.aid * shortfall[..., None] * move
        is_better = (move * (windows.actions - held)).sum(-1) > 0
        weights = jnp.where(is_promoted, 2 * trust * expectile_weight(is_better, self.expectile), 1)
        error = (weights * jnp.square(chosen - targets).mean(-1)).mean(where=windows.mask)
        return error + sum(return_losses(model, windows, key).values()), error

    def update_critics(self, state: State, batch: Examples, key: Array) -> tuple[State, Metrics]:
        critics, metrics = self.iql(state.reward_std).update_critics(
            state.critics, batch.transitions
        )
        return state._replace(critics=critics), {"critic_loss": metrics["critic_loss"]}

    def update(self, state: State, batch: Examples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        optimiser = self.optimiser(1 - self.critic_share)
        model, _, loss = state.model.descend(self.action_loss, optimiser, state, batch, key)
        return state._replace(model=model), {"action_loss": loss}
