"""Implicit Q-Learning (Kostrikov, Nair and Levine, 2022).

With u = Q̄(s, a) − V(s):
    V minimises |expectile − 1[u < 0]| u²
    π maximises min(exp(inverse_temperature · u), 100) log π(a | s)
    Q regresses on r + discount · V(s′)
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from offrl.algorithms.base import Metrics, NonNegative, Positive, Sizes, Spec
from offrl.algorithms.learner import Learner, Schedule, adam
from offrl.algorithms.value import ValueLearner, critic_error
from offrl.data.buffer import Transitions
from offrl.nets.actors import GaussianActor
from offrl.nets.critics import TwinCritic, value_net
from offrl.nets.layers import MLP

LARGEST_WEIGHT = 100.0


def expectile_loss(advantage: Array, expectile: float) -> Array:
    return jnp.where(advantage < 0, 1 - expectile, expectile) * jnp.square(advantage)


def advantage_weight(advantage: Array, inverse_temperature: float) -> Array:
    return jnp.exp(jnp.minimum(inverse_temperature * advantage, math.log(LARGEST_WEIGHT)))


class State(NamedTuple):
    policy: Learner[GaussianActor]
    value: Learner[MLP]
    critic: Learner[TwinCritic]
    target: TwinCritic

    @property
    def actor(self) -> GaussianActor:
        return self.policy.net


class IQL(ValueLearner):
    """Implicit Q-Learning: clone logged actions, weighted by their advantage."""

    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 30_000,
        "actor_hidden": (160, 160),
        "critic_hidden": (64, 64),
        "actor_rate": 2e-3,
        "critic_rate": 3e-3,
        "critic_schedule": "cosine",
        "layer_norm": True,
        "target_rate": 0.02,
        "reward_scaling": "deviation",
        "start_at_mean_value": True,
    }

    actor_hidden: Sizes = (256, 256)
    """The actor's hidden layer sizes."""
    critic_hidden: Sizes = (256, 256)
    """The hidden layer sizes of Q and V."""
    actor_rate: Positive = 3e-4
    """The actor's learning rate, which falls to 0 along a cosine."""
    critic_rate: Positive = 3e-4
    """The learning rate of Q and V."""
    critic_schedule: Schedule = "constant"
    """That rate's course: constant, or cosine to 0."""
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """0.5 values the logged behaviour; towards 1, its best actions."""
    inverse_temperature: NonNegative = 3.0
    """0 clones all actions alike; higher favours those with an advantage."""

    @property
    def actor_optimiser(self) -> optax.GradientTransformation:
        return adam(self.actor_rate, "cosine", self.steps)

    @property
    def critic_optimiser(self) -> optax.GradientTransformation:
        return adam(self.critic_rate, self.critic_schedule, self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, value_key, critic_key = jax.random.split(key, 3)
        observation, action, start = spec.observation_size, spec.action_size, self.start_value(spec)
        actor = GaussianActor(observation, self.actor_hidden, action, key=actor_key)
        value = value_net(
            observation, self.critic_hidden, start, key=value_key, normalised=self.layer_norm
        )
        critic = TwinCritic(
            observation + action,
            self.critic_hidden,
            start,
            key=critic_key,
            normalised=self.layer_norm,
        )
        return State(
            policy=Learner.start(actor, self.actor_optimiser),
            value=Learner.start(value, self.critic_optimiser),
            critic=Learner.start(critic, self.critic_optimiser),
            target=critic,
        )

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        target_q = state.target(batch.observations, batch.actions).min(0)

        def value_loss(net: MLP) -> tuple[Array, None]:
            advantage = target_q - net(batch.observations)[:, 0]
            return expectile_loss(advantage, self.expectile).mean(), None

        value, value_error, _ = state.value.descend(value_loss, self.critic_optimiser)
        v, next_v = value.net(jnp.stack([batch.observations, batch.next_observations]))[..., 0]
        weights = advantage_weight(target_q - v, self.inverse_temperature)

        def actor_loss(actor: GaussianActor) -> tuple[Array, None]:
            return -(weights * actor.log_density(batch.observations, batch.actions)).mean(), None

        def critic_loss(critic: TwinCritic) -> tuple[Array, Array]:
            q = critic(batch.observations, batch.actions)
            return critic_error(q, self.backup(batch, next_v)), q.mean()

        policy, actor_error, _ = state.policy.descend(actor_loss, self.actor_optimiser)
        critic, td_error, mean_q = state.critic.descend(critic_loss, self.critic_optimiser)
        return State(policy, value, critic, self.follow(state.target, critic.net)), {
            "value_loss": value_error,
            "actor_loss": actor_error,
            "critic_loss": td_error,
            "q": mean_q,
        }
