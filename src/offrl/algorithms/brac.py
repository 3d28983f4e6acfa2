"""Behaviour-Regularised Actor-Critic (Wu, Tucker and Nachum, 2019).

The first updates clone the logging policy π_b, which is then fixed.
    π minimises −Q + divergence_weight · KL(π ‖ π_b)
    Q regresses on r + discount · Q̄(s′, a′); `value_penalty` also subtracts that KL term at s′
Both policies are the tanh of a Gaussian, so the KL is taken in closed form, not from samples.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import BelowOne, Metrics, NonNegative, Spec
from offrl.algorithms.learner import Learner, adam
from offrl.algorithms.value import FAST, ValueLearner, Values
from offrl.data.buffer import Transitions
from offrl.nets.actors import SquashedActor, squashed, squashed_log_density
from offrl.nets.critics import TwinCritic

Gaussian = tuple[Array, Array]
"""A mean and a log deviation."""
LEAST_LOG_DEVIATION = -3.0
"""Of the clone. A controller without noise would otherwise make every KL infinite."""
LARGEST_ACTION = 0.995
"""Logs that sit at a limit would otherwise put the clone where its tanh has no slope."""


def divergence(first: Gaussian, second: Gaussian) -> Values:
    (mean, log_deviation), (other_mean, other_log_deviation) = first, second
    spread = jnp.exp(2 * log_deviation) + jnp.square(mean - other_mean)
    ratio = spread * jnp.exp(-2 * other_log_deviation)
    return (other_log_deviation - log_deviation + (ratio - 1) / 2).sum(-1)


def cloned(behaviour: SquashedActor, observations: Array) -> Gaussian:
    mean, log_deviation = behaviour.gaussian(observations)
    return mean, jnp.logaddexp(log_deviation, LEAST_LOG_DEVIATION)


class State(NamedTuple):
    policy: Learner[SquashedActor]
    behaviour: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    target: TwinCritic
    updates: Array

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net


class BRAC(ValueLearner):
    """BRAC: raise Q, paying for the KL divergence from a clone of the logging policy."""

    fast: ClassVar[Mapping[str, Any]] = {**FAST, "steps": 20_000, "divergence_weight": 2.0}

    cloning_share: BelowOne = 0.3
    """The share of updates that clone the logging policy, before all else."""
    warmup_share: BelowOne = 0.02
    """The share of updates after those in which the actor minimises the KL alone."""
    divergence_weight: NonNegative = 1.0
    """How much the KL counts against Q."""
    value_penalty: bool = False
    """Also pay for the KL in the backup, as BRAC-v does."""

    @property
    def cloning_steps(self) -> float:
        return self.cloning_share * self.steps

    @property
    def cloning_optimiser(self) -> optax.GradientTransformation:
        return adam(self.actor_rate, self.schedule, self.cloning_steps + 1e-9)

    @property
    def actor_optimiser(self) -> optax.GradientTransformation:
        return adam(self.actor_rate, self.schedule, self.steps - self.cloning_steps)

    @property
    def critic_optimiser(self) -> optax.GradientTransformation:
        return adam(self.critic_rate, self.schedule, self.steps - self.cloning_steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        sizes = spec.observation_size, self.actor_hidden, spec.action_size
        actor, critic = SquashedActor(*sizes, key=actor_key), self.start_critic(spec, critic_key)
        return State(
            policy=Learner.start(actor, self.actor_optimiser),
            behaviour=Learner.start(actor, self.cloning_optimiser),
            critic=critic,
            target=critic.net,
            updates=jnp.int32(0),
        )

    def next_value(self, state: State, batch: Transitions, key: PRNGKeyArray) -> Values:
        there = batch.next_observations
        own = state.actor.gaussian(there)
        actions, _ = squashed(*own, jax.random.normal(key, batch.actions.shape))
        q = state.target(there, actions).min(0)
        if self.value_penalty:
            q -= self.divergence_weight * divergence(own, cloned(state.behaviour.net, there))
        return q

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        is_cloning = state.updates < self.cloning_steps
        state, metrics = jax.lax.cond(is_cloning, self._clone, self._improve, state, batch, key)
        return state._replace(updates=state.updates + 1), metrics

    def _clone(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def loss(net: SquashedActor) -> tuple[Array, None]:
            actions = batch.actions.clip(-LARGEST_ACTION, LARGEST_ACTION)
            return -squashed_log_density(*cloned(net, batch.observations), actions).mean(), None

        behaviour, error, _ = state.behaviour.descend(loss, self.cloning_optimiser)
        policy = Learner(behaviour.net, state.policy.optimiser_state)  # it starts as the clone
        idle = dict.fromkeys(("critic_loss", "q", "divergence"), jnp.float32(0))
        return state._replace(policy=policy, behaviour=behaviour), idle | {"actor_loss": error}

    def _improve(
        self, state: State, batch: Transitions, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        backup_key, noise_key = jax.random.split(key)
        next_value = self.next_value(state, batch, backup_key)
        critic, metrics = self.fit_critic(state.critic, batch, next_value)
        logged = cloned(state.behaviour.net, batch.observations)
        uses_q = state.updates >= self.cloning_steps + self.warmup_share * self.steps

        def loss(actor: SquashedActor) -> tuple[Array, Array]:
            own = actor.gaussian(batch.observations)
            actions, _ = squashed(*own, jax.random.normal(noise_key, batch.actions.shape))
            q = critic.net(batch.observations, actions).min(0).mean()
            distance = divergence(own, logged).mean()
            return self.divergence_weight * distance - jnp.where(uses_q, q, 0), distance

        policy, error, distance = state.policy.descend(loss, self.actor_optimiser)
        target = self.follow(state.target, critic.net)
        state = state._replace(policy=policy, critic=critic, target=target)
        return state, metrics | {"actor_loss": error, "divergence": distance}
