"""DT on a learned feature e(s): its token is Σ_{k ≥ t} e(s_k), from the example when acting.

The encoder learns to be decoded (ae), to tell two noisy views of a state from other states (cpc),
or only through the action loss (none). Stored sums would go stale as it learns, so each update
estimates them afresh, from states spread evenly over the rest of the episode.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import model_validator

from offrl.algorithms.base import Metrics, Phase, Spec
from offrl.algorithms.conditioning import Statistic
from offrl.algorithms.learner import Learner
from offrl.algorithms.sequence.base import SequenceMethod, State, action_loss, attention
from offrl.data.buffer import Buffer, spread_rows
from offrl.data.segments import Batch
from offrl.nets.layers import MLP, Linear
from offrl.nets.sequence import SequenceModel
from offrl.nets.summaries import LearnedFeature

VIEW_NOISE = 0.1


class Examples(NamedTuple):
    windows: Batch
    later: Float[Array, "batch sample observation"]
    steps_later: Float[Array, " batch"]


def future_sums(encoder: MLP, batch: Examples) -> Array:
    inside = jax.lax.cumsum(encoder(batch.windows.conditions), axis=1, reverse=True)
    beyond = encoder(batch.later).mean(1) * batch.steps_later[:, None]
    return inside + beyond[:, None]


def encoder_loss(net: LearnedFeature, states: Array, objective: str, key: PRNGKeyArray) -> Array:
    if net.discriminator is None:
        return jnp.float32(0)
    if objective == "ae":
        return jnp.square(net.discriminator(net.encoder(states)) - states).mean()
    first, second = net.encoder(
        states[None] + VIEW_NOISE * jax.random.normal(key, (2, *states.shape))
    )
    scores = net.discriminator(first) @ second.T
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(states))).mean()


class LearnedFeatureMethod(SequenceMethod):
    if TYPE_CHECKING:
        objective: str
        coupling: str
        encoder_hidden: tuple[int, ...]
        feature_size: int
        later_samples: int
        pretraining_share: float

    @model_validator(mode="after")
    def _encoder_can_learn(self) -> Self:
        if self.objective == "none" and self.coupling != "joint":
            raise ValueError("with no objective, the encoder can learn only with coupling=joint")
        return self

    @property
    def conditioning(self) -> Statistic:
        return Statistic()

    @property
    def phases(self) -> list[Phase]:
        if self.coupling != "frozen":
            return [Phase(self.update)]
        pretraining = Phase(partial(self.update, weights=(0, 1)), self.pretraining_share)
        return [pretraining, Phase(partial(self.update, weights=(1, 0)))]

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        return self.assembled(key, spec, attention(self), embedding=self.learned_feature)

    def learned_feature(self, spec: Spec, key: PRNGKeyArray) -> LearnedFeature:
        encoder_key, other_key, key = jax.random.split(key, 3)
        sizes = (spec.condition_size, *self.encoder_hidden, self.feature_size)
        other = {"ae": sizes[::-1], "cpc": (self.feature_size,) * 2}.get(self.objective)
        return LearnedFeature(
            encoder=MLP(sizes, key=encoder_key),
            discriminator=MLP(other, key=other_key) if other else None,
            embed=Linear(self.feature_size, self.width, key=key),
            unit=spec.horizon if self.return_scale == "auto" else self.return_scale,
        )

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        return State(Learner.start(self.model(key, spec), self.optimiser()))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        start_key, later_key = jax.random.split(key)
        windows = buffer.windows(self.batch_size, self.context, key=start_key)
        last = buffer.last_rows[ends := windows.rows[:, -1]]
        later = spread_rows(jnp.minimum(ends + 1, last), last, self.later_samples, later_key)
        return Examples(windows, buffer.at(later).conditions, (last - ends).astype(jnp.float32))

    def summarise(self, actor: Any, statistic: Array) -> Array:
        return jax.lax.cumsum(actor.conditioning.encoder(statistic), reverse=True)

    def loss(self, model: Any, batch: Examples, weights: Any, key: Array) -> tuple[Array, Metrics]:
        """`weights` are those of the action loss and of the encoder's own."""
        (view_key, key), states = jax.random.split(key), batch.windows.conditions[:, -1]
        sums = future_sums(model.conditioning.encoder, batch)
        sums = sums if self.coupling == "joint" else jax.lax.stop_gradient(sums)
        acting, metrics = action_loss(model, batch.windows._replace(conditions=sums), key)
        own = encoder_loss(model.conditioning, states, self.objective, view_key)
        return weights[0] * acting + weights[1] * own, metrics | {"encoder_loss": own}

    def update(
        self, state: State, batch: Examples, key: PRNGKeyArray, weights: Any = (1, 1)
    ) -> tuple[State, Metrics]:
        def encoder(learner: Any) -> MLP:
            return learner.net.conditioning.encoder

        model, _, metrics = state.model.descend(self.loss, self.optimiser(), batch, weights, key)
        # With no gradient, momentum and weight decay would still move a frozen encoder.
        model = model if weights[1] else eqx.tree_at(encoder, model, encoder(state.model))
        return State(model), metrics
