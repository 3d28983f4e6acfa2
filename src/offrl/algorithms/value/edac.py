"""Ensemble-Diversified Actor-Critic (An, Moon, Kim and Song, 2021): SAC with many critics.

With g_k the direction of ∂Q_k/∂a at the logged action, and K critics:
    each Q_k regresses on r + discount · (min_k Q̄_k(s′, a′) − temperature · log π(a′ | s′))
    they also minimise diversity_weight · Σ_{j≠k} g_j · g_k / (K − 1)
    π maximises min_k Q_k − temperature · log π, and the temperature holds its entropy at a target

The minimum keeps the actor near the logs only once the critics have learned where they disagree,
which takes hundreds of thousands of updates. So for short runs, π can also pay
    cloning_weight · mean|Q| · ‖π(s) − a‖²
"""

import math
from typing import Annotated, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Metrics, NonNegative, Share, Spec, Values
from offrl.algorithms.learner import Learner, dual_ascent, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, td_loss
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor, squashed
from offrl.nets.critics import EnsembleCritic


def similarity(slopes: Float[Array, "critic batch action"]) -> Array:
    """The sum of the cosines between all pairs of different critics' slopes, over K − 1."""
    units = slopes * jax.lax.rsqrt(jnp.square(slopes).sum(-1, keepdims=True) + 1e-12)
    pairs = jnp.square(units.sum(0)).sum(-1) - jnp.square(units).sum((0, -1))
    return pairs.mean() / (len(slopes) - 1)


class State(NamedTuple):
    policy: Learner[SquashedActor]
    critic: Learner[EnsembleCritic]
    target: EnsembleCritic
    log_temperature: Learner[Array]

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net


@final
class EDAC(ValueLearner):
    """EDAC: trust only the lowest of many critics, which are made to disagree off the logs."""

    presets: ClassVar = {
        "steps": by_preset(3_000_000, fast=16_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(1e-4, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    critics: Annotated[Count, Field(ge=2)] = by_preset(10, fast=4)
    """K, the size of the ensemble."""
    diversity_weight: NonNegative = 1.0
    """η: how strongly the critics' slopes are pushed apart. 0 gives SAC-N."""
    cloning_weight: NonNegative = by_preset(0.0, fast=0.1)
    """How much the actor pays for leaving the logged action, in units of the mean Q."""
    temperature: Share = by_preset(1.0, fast=0.01)
    """The weight of the entropy at first. It is then tuned, and never exceeds 1."""
    target_entropy: float = by_preset(-1.0, fast=-1.5)
    """The entropy that the actor is held at, per dimension."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, key = jax.random.split(key)
        seen, taken = spec.observation_size, spec.action_size
        actor = SquashedActor(seen, self.actor_hidden, taken, key=actor_key)
        options = self.value_options(spec)
        critic = EnsembleCritic(seen, self.critic_hidden, taken, self.critics, key=key, **options)
        return State(
            policy=Learner.start(actor, self.adam(self.actor_rate)),
            critic=Learner.start(critic, self.adam(self.critic_rate)),
            target=critic,
            log_temperature=Learner.start(
                jnp.log(jnp.float32(self.temperature)), self.adam(self.actor_rate)
            ),
        )

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        noise = jax.random.normal(key, batch.actions.shape)
        actions, log_probs = state.actor.sample(batch.next_observations, noise)
        q = state.target(batch.next_observations, actions).min(0)
        return q - jnp.exp(state.log_temperature.net) * log_probs

    def critic_loss(
        self, critic: EnsembleCritic, batch: Batch, backup: Values
    ) -> tuple[Array, Metrics]:
        q, slopes = critic.with_slopes(batch.observations, batch.actions)
        error, alike = td_loss(q, backup), similarity(slopes)
        metrics = {"critic_loss": error, "similarity": alike, "q": q.mean()}
        return error + self.diversity_weight * alike, metrics

    def actor_loss(
        self, actor: SquashedActor, state: State, batch: Batch, noise: Array
    ) -> tuple[Array, Array]:
        mean, log_std = actor.gaussian(batch.observations)
        actions, log_probs = squashed(mean, log_std, noise)
        q = state.critic.net(batch.observations, actions).min(0)
        distance = jnp.square(jnp.tanh(mean) - batch.actions).sum(-1)
        cloning = self.cloning_weight * jax.lax.stop_gradient(jnp.abs(q).mean()) * distance
        loss = jnp.exp(state.log_temperature.net) * log_probs - q + cloning
        return loss.mean(), -log_probs.mean()

    def update(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        (batch, weighted), (backup_key, key) = batches, jax.random.split(key)
        optimiser, noise = self.adam(self.actor_rate), jax.random.normal(key, batch.actions.shape)
        policy, loss, entropy = state.policy.descend(
            self.actor_loss, optimiser, state, weighted, noise
        )
        shortfall = self.target_entropy * batch.actions.shape[-1] - entropy
        tuned = dual_ascent(state.log_temperature, shortfall, optimiser, limits=(-math.inf, 0))
        backup = self.backup(batch, self.next_value(state, batch, backup_key))
        critic, _, metrics = state.critic.descend(
            self.critic_loss, self.adam(self.critic_rate), batch, backup
        )
        metrics |= {"actor_loss": loss, "entropy": entropy, "temperature": jnp.exp(tuned.net)}
        target = polyak(state.target, critic.net, self.target_rate)
        return State(policy, critic, target, tuned), metrics
