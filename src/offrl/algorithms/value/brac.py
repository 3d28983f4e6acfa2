"""Behaviour-Regularised Actor-Critic (Wu, Tucker and Nachum, 2019).

The first updates clone the logging policy π_b, which is then fixed.
    π minimises −Q + divergence_weight · KL(π ‖ π_b)
    Q regresses on r + discount · Q̄(s′, a′); `value_penalty` also subtracts that KL term at s′
Both policies are the tanh of a Gaussian, so the KL is taken in closed form, not from samples.
"""

from functools import partial
from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import BelowOne, Metrics, NonNegative, Phase, Spec, Values
from offrl.algorithms.learner import Learner, Optimiser, adam, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor, squashed, squashed_log_prob
from offrl.nets.critics import TwinCritic

Gaussian = tuple[Array, Array]
"""A mean and a log deviation."""
LEAST_LOG_STD = -3.0
"""Of the clone. A controller without noise would otherwise make every KL infinite."""
LARGEST_ACTION = 0.995
"""Logs that sit at a limit would otherwise put the clone where its tanh has no slope."""


def divergence(first: Gaussian, second: Gaussian) -> Values:
    (mean, log_std), (other_mean, other_log_std) = first, second
    spread = jnp.exp(2 * log_std) + jnp.square(mean - other_mean)
    ratio = spread * jnp.exp(-2 * other_log_std)
    return (other_log_std - log_std + (ratio - 1) / 2).sum(-1)


def cloned(behaviour: SquashedActor, observations: Array) -> Gaussian:
    mean, log_std = behaviour.gaussian(observations)
    return mean, jnp.logaddexp(log_std, LEAST_LOG_STD)


def cloning_loss(behaviour: SquashedActor, batch: Batch) -> tuple[Array, None]:
    actions = batch.actions.clip(-LARGEST_ACTION, LARGEST_ACTION)
    return -squashed_log_prob(*cloned(behaviour, batch.observations), actions).mean(), None


class State(NamedTuple):
    policy: Learner[SquashedActor]
    behaviour: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    target: TwinCritic

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net


@final
class BRAC(ValueLearner):
    """BRAC: raise Q, paying for the KL divergence from a clone of the logging policy."""

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=20_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(3e-4, fast=2e-3)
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
    cloning_share: BelowOne = 0.3
    """The share of updates that clone the logging policy, before all else."""
    warmup_share: BelowOne = 0.02
    """The share of updates after those in which the actor minimises the KL alone."""
    divergence_weight: NonNegative = by_preset(1.0, fast=2.0)
    """How much the KL counts against Q."""
    value_penalty: bool = False
    """Also pay for the KL in the backup, as BRAC-v does."""

    @property
    def phases(self) -> list[Phase]:
        return [
            Phase(self.clone, self.cloning_share),
            Phase(partial(self.update, q_weight=0.0), self.cloning_share + self.warmup_share),
            Phase(self.update),
        ]

    def after_cloning(self, rate: float) -> Optimiser:
        return adam(rate, self.schedule, (1 - self.cloning_share) * self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        sizes = spec.observation_size, self.actor_hidden, spec.action_size
        policy = Learner.start(SquashedActor(*sizes, key=actor_key), self.adam(self.actor_rate))
        critic = Learner.start(self.new_critic(spec, critic_key), self.adam(self.critic_rate))
        return State(policy, policy, critic, critic.net)

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        there = batch.next_observations
        own = state.actor.gaussian(there)
        actions, _ = squashed(*own, jax.random.normal(key, batch.actions.shape))
        q = state.target(there, actions).min(0)
        if self.value_penalty:
            q -= self.divergence_weight * divergence(own, cloned(state.behaviour.net, there))
        return q

    def clone(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        optimiser = adam(self.actor_rate, self.schedule, self.cloning_share * self.steps + 1e-9)
        behaviour, loss, _ = state.behaviour.descend(cloning_loss, optimiser, batches.weighted)
        policy = Learner(behaviour.net, state.policy.optimiser_state)  # it starts as the clone
        return state._replace(policy=policy, behaviour=behaviour), {"actor_loss": loss}

    def actor_loss(
        self, actor: SquashedActor, state: State, batch: Batch, key: Array, q_weight: float
    ) -> tuple[Array, Array]:
        own = actor.gaussian(batch.observations)
        actions, _ = squashed(*own, jax.random.normal(key, batch.actions.shape))
        q = state.critic.net(batch.observations, actions).min(0).mean()
        distance = divergence(own, cloned(state.behaviour.net, batch.observations)).mean()
        return self.divergence_weight * distance - q_weight * q, distance

    def update(
        self, state: State, batches: Batches, key: PRNGKeyArray, q_weight: float = 1.0
    ) -> tuple[State, Metrics]:
        (batch, weighted), (backup_key, key) = batches, jax.random.split(key)
        backup = self.backup(batch, self.next_value(state, batch, backup_key))
        critic, metrics = fit_critic(
            state.critic, self.after_cloning(self.critic_rate), batch, backup
        )
        state = state._replace(
            critic=critic, target=polyak(state.target, critic.net, self.target_rate)
        )
        policy, loss, distance = state.policy.descend(
            self.actor_loss, self.after_cloning(self.actor_rate), state, weighted, key, q_weight
        )
        return state._replace(policy=policy), metrics | {"actor_loss": loss, "divergence": distance}
