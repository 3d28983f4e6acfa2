"""Conservative Q-Learning (Kumar, Zhou, Tucker and Levine, 2020).

SAC without entropy in the backup, plus a penalty on each critic's gap
    g = logsumexp_j(Q(s, a_j) − log p(a_j)) − Q(s, a)
over actions a_j drawn uniformly, from π(s) and from π(s′), and all scored at s. The penalty is
penalty_weight · g or, with `lagrange`, multiplier · penalty_weight · (g − target_gap).
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import model_validator

from offrl.algorithms.base import Count, Metrics, NonNegative, Positive, Sizes, Spec
from offrl.algorithms.learner import Learner, Schedule, adam
from offrl.algorithms.value import ValueLearner, critic_error
from offrl.data.buffer import Transitions
from offrl.nets.actors import SquashedActor
from offrl.nets.critics import TwinCritic

LARGEST_MULTIPLIER = 1e6
DEFAULT_TARGET_GAP = 10.0


def conservative_gap(
    drawn_q: Float[Array, "2 draw batch"],
    log_densities: Float[Array, "draw batch"],
    logged_q: Float[Array, "2 batch"],
) -> Float[Array, "2 batch"]:
    """As published, without −log(draws); published values of `target_gap` assume so."""
    return jax.nn.logsumexp(drawn_q - log_densities[None], axis=1) - logged_q


def multiplier(log_multiplier: Array) -> Array:
    return jnp.exp(jnp.minimum(log_multiplier, math.log(LARGEST_MULTIPLIER)))


class State(NamedTuple):
    policy: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    target: TwinCritic
    log_temperature: Learner[Array]
    log_multiplier: Learner[Array]

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net


class CQL(ValueLearner):
    """Conservative Q-Learning: push down the value of actions that the data does not show."""

    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 14_000,
        "actor_hidden": (128, 128),
        "critic_hidden": (64, 64),
        "actor_rate": 4e-3,
        "critic_rate": 5e-3,
        "schedule": "cosine",
        "penalty_weight": 20.0,
        "target_entropy": -0.4,
        "action_samples": 2,
        "discount": 0.995,
        "layer_norm": True,
        "target_rate": 0.02,
        "reward_scaling": "deviation",
        "start_at_mean_value": True,
    }

    actor_hidden: Sizes = (256, 256, 256)
    """The actor's hidden layer sizes."""
    critic_hidden: Sizes = (256, 256, 256)
    """The critics' hidden layer sizes."""
    actor_rate: Positive = 3e-5
    """The learning rate of the actor and its entropy temperature."""
    critic_rate: Positive = 3e-4
    """The learning rate of the critics and the Lagrange multiplier."""
    schedule: Schedule = "constant"
    """The learning rates' course: constant, or cosine to 0."""
    penalty_weight: NonNegative = 10.0
    """How strongly unseen actions are pushed down."""
    action_samples: Count = 10
    """Actions drawn from each of the penalty's three sources."""
    target_entropy: float = -1.0
    """The entropy that the actor is held at, per action dimension."""
    lagrange: bool = False
    """Tune the penalty's weight so that the gap stays at `target_gap`."""
    target_gap: float = DEFAULT_TARGET_GAP
    """The gap that `lagrange` allows."""

    @model_validator(mode="after")
    def _target_gap_needs_lagrange(self) -> Self:
        if self.target_gap != DEFAULT_TARGET_GAP and not self.lagrange:
            raise ValueError("target_gap has no effect without lagrange=true")
        return self

    @property
    def actor_optimiser(self) -> optax.GradientTransformation:
        return adam(self.actor_rate, self.schedule, self.steps)

    @property
    def critic_optimiser(self) -> optax.GradientTransformation:
        return adam(self.critic_rate, self.schedule, self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        observation, action, start = spec.observation_size, spec.action_size, self.start_value(spec)
        actor = SquashedActor(observation, self.actor_hidden, action, key=actor_key)
        critic = TwinCritic(
            observation + action,
            self.critic_hidden,
            start,
            key=critic_key,
            normalised=self.layer_norm,
        )
        return State(
            policy=Learner.start(actor, self.actor_optimiser),
            critic=Learner.start(critic, self.critic_optimiser),
            target=critic,
            log_temperature=Learner.start(jnp.zeros(()), self.actor_optimiser),
            log_multiplier=Learner.start(jnp.ones(()), self.critic_optimiser),
        )

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        normal_key, uniform_key = jax.random.split(key)
        draws, action_size = self.action_samples, batch.actions.shape[-1]
        # The first draw at s trains the actor, the first at s′ the backup; the rest the penalty.
        noise, next_noise = jax.random.normal(normal_key, (2, 1 + draws, *batch.actions.shape))
        uniform = jax.random.uniform(uniform_key, noise[1:].shape, minval=-1, maxval=1)

        def actor_loss(actor: SquashedActor) -> tuple[Array, tuple[Array, Array]]:
            actions, log_densities = actor.sample(batch.observations, noise)
            q = state.critic.net(batch.observations, actions[0]).min(0)
            loss = jnp.exp(state.log_temperature.net) * log_densities[0] - q
            return loss.mean(), (actions, log_densities)

        policy, actor_error, (here, here_density) = state.policy.descend(
            actor_loss, self.actor_optimiser
        )
        entropy = -here_density[0].mean()
        log_temperature, _, _ = state.log_temperature.descend(
            lambda log: (log * (entropy - self.target_entropy * action_size), None),
            self.actor_optimiser,
        )

        there, there_density = state.actor.sample(batch.next_observations, next_noise)
        target = self.backup(batch, state.target(batch.next_observations, there[0]).min(0))
        scored = jnp.concatenate([batch.actions[None], uniform, here[1:], there[1:]])
        uniform_density = jnp.full(uniform.shape[:2], -action_size * math.log(2))
        log_densities = jnp.concatenate([uniform_density, here_density[1:], there_density[1:]])
        weight = self.penalty_weight * (
            multiplier(state.log_multiplier.net) if self.lagrange else 1
        )

        def critic_loss(critic: TwinCritic) -> tuple[Array, Metrics]:
            q = critic(batch.observations, scored)
            td_error = critic_error(q[:, 0], target)
            gaps = conservative_gap(q[:, 1:], log_densities, q[:, 0]).mean(-1)
            metrics = {"critic_loss": td_error, "gap": gaps.mean(), "q": q[:, 0].mean()}
            return td_error + weight * gaps.sum(), metrics

        critic, _, metrics = state.critic.descend(critic_loss, self.critic_optimiser)
        log_multiplier = state.log_multiplier
        if self.lagrange:
            excess = self.penalty_weight * (metrics["gap"] - self.target_gap)
            log_multiplier, _, _ = log_multiplier.descend(
                lambda log: (-multiplier(log) * excess, None), self.critic_optimiser
            )
            metrics["multiplier"] = multiplier(log_multiplier.net)
        target_critic = self.follow(state.target, critic.net)
        return State(policy, critic, target_critic, log_temperature, log_multiplier), metrics | {
            "actor_loss": actor_error,
            "entropy": entropy,
            "temperature": jnp.exp(log_temperature.net),
        }
