"""Advantage-Weighted Regression (Peng, Kumar, Zhang and Levine, 2019).

With G the TD(λ) return along the logged steps:
    V regresses on G
    π maximises min(exp((G − V(s)) / temperature), 20) log π(a | s)
V is only the actor's baseline, so both learn from the same segments, also if those go by return.
"""

from typing import Annotated, ClassVar, Literal, NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Metrics, NonNegative, Positive, Spec, Values
from offrl.algorithms.learner import Learner, Optimiser, rate_schedule
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import ValueLearner
from offrl.algorithms.value.iql import advantage_weight
from offrl.data.buffer import Buffer
from offrl.data.segments import Batch, segments
from offrl.nets.actors import GaussianActor
from offrl.nets.frames import Network

LARGEST_WEIGHT = 20.0

Steps = Float[Array, "batch step"]


def lambda_returns(one_step: Steps, next_values: Steps, carry: Steps) -> Steps:
    """G_t = one_step_t + carry_t (G_{t+1} − next_value_t), where `carry` is discount · λ, or 0."""

    def earlier(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        backed_up, next_value, weight = step
        here = backed_up + weight * (later - next_value)
        return here, here

    steps = one_step.T, next_values.T, carry.T
    return jax.lax.scan(earlier, next_values[:, -1], steps, reverse=True)[1].T


def value_loss(value: Network, batch: Batch, returns: Steps) -> tuple[Array, Steps]:
    advantages = returns - value(batch.observations)[..., 0]
    return jnp.square(advantages).mean(where=batch.mask), advantages


def actor_loss(actor: GaussianActor, batch: Batch, weights: Steps) -> tuple[Array, None]:
    return (weights * actor.error(batch.observations, batch.actions)).mean(where=batch.mask), None


class State(NamedTuple):
    policy: Learner[GaussianActor]
    value: Learner[Network]

    @property
    def actor(self) -> GaussianActor:
        return self.policy.net


@final
class AWR(ValueLearner):
    """Advantage-Weighted Regression: clone actions, weighted by how much better things went."""

    revision: ClassVar = 2
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=15_000),
        "batch_size": by_preset(256, fast=512),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((128, 64), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((128, 64), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(5e-5, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(0.01, fast=3e-3)
    discount: shared.Discount = 0.99
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    optimiser_kind: Literal["momentum", "adam"] = by_preset("momentum", fast="adam")
    """momentum or adam."""
    target_rate: Annotated[float, Field(ge=1, le=1)] = 1.0
    """Always 1, as it has no target network."""
    trace_decay: Annotated[NonNegative, Field(le=1)] = 0.95
    """λ: 0 trusts V after one step, and 1 only at the end of a segment."""
    stretch: Count = by_preset(64, fast=8)
    """Steps in a segment. Returns are cut at its end."""
    temperature: Positive = 1.0
    """Lower favours actions with an advantage more."""

    def optimiser(self, rate: float) -> Optimiser:
        if self.optimiser_kind == "adam":
            return self.adam(rate)
        # Unlike Adam's, its steps grow with the rewards' scale.
        descent = optax.sgd(rate_schedule(rate, self.schedule, self.steps), momentum=0.9)
        return optax.chain(optax.clip_by_global_norm(10.0), descent)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        (actor_key, key), size = jax.random.split(key), spec.observation_size
        actor = GaussianActor(size, self.actor_hidden, spec.action_size, key=actor_key)
        value = self.new_value(spec, key)
        return State(
            Learner.start(actor, self.optimiser(self.actor_rate)),
            Learner.start(value, self.optimiser(self.critic_rate)),
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        """Each segment lies anywhere around a drawn row, so that first steps are not seen less."""
        length = min(self.stretch, buffer.horizon)
        anchors = buffer.draw(max(1, self.batch_size // length), key)
        before = jax.random.randint(jax.random.fold_in(key, 1), anchors.shape, 0, length)
        batch = segments(buffer, anchors, jnp.arange(length)[None] - before[:, None])
        return batch._replace(mask=batch.mask & buffer.is_eligible[batch.rows])

    def q(self, state: State, observations: Array, actions: Array) -> Values:
        return state.value.net(observations)[..., 0]

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        return state.value.net(batch.next_observations)[..., 0]

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        next_values, goes_on = self.next_value(state, batch, key), jnp.roll(batch.mask, -1, axis=1)
        carry = self.discount * self.trace_decay * goes_on * (1 - batch.terminals)
        returns = lambda_returns(self.backup(batch, next_values), next_values, carry)
        value, error, advantages = state.value.descend(
            value_loss, self.optimiser(self.critic_rate), batch, returns
        )
        weights = advantage_weight(advantages, 1 / self.temperature, LARGEST_WEIGHT)
        policy, loss, _ = state.policy.descend(
            actor_loss, self.optimiser(self.actor_rate), batch, weights
        )
        return State(policy, value), {"value_loss": error, "actor_loss": loss}
