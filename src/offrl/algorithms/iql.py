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

from offrl.algorithms.base import Metrics, NonNegative, Positive, Spec, Tailoring, Versatile
from offrl.algorithms.learner import Learner, Schedule, adam
from offrl.algorithms.value import FAST, ValueLearner, Values
from offrl.data.buffer import Transitions
from offrl.nets.actors import CategoricalActor, GaussianActor
from offrl.nets.critics import TwinCritic
from offrl.nets.frames import Network, network

Actor = GaussianActor | CategoricalActor

LARGEST_WEIGHT = 100.0


def expectile_loss(advantage: Array, expectile: float) -> Array:
    return jnp.where(advantage < 0, 1 - expectile, expectile) * jnp.square(advantage)


def advantage_weight(advantage: Array, inverse_temperature: float) -> Array:
    return jnp.exp(jnp.minimum(inverse_temperature * advantage, math.log(LARGEST_WEIGHT)))


class Critics(NamedTuple):
    value: Learner[Network]
    critic: Learner[TwinCritic]
    target: TwinCritic


class State(NamedTuple):
    policy: Learner[Actor]
    value: Learner[Network]
    critic: Learner[TwinCritic]
    target: TwinCritic

    @property
    def actor(self) -> Actor:
        return self.policy.net


class IQL(ValueLearner, Versatile):
    """Implicit Q-Learning: clone logged actions, weighted by their advantage."""

    fast: ClassVar[Mapping[str, Any]] = {**FAST, "steps": 30_000, "actor_hidden": (160, 160)}
    tailored: ClassVar[Tailoring] = {
        "fast frames": {"actor_rate": 1e-3, "critic_rate": 1e-3},
        "maze": {"expectile": 0.9, "inverse_temperature": 10.0},
    }

    schedule: Schedule = "constant"
    """The course of the critics' rate: constant, or cosine to 0 as the actor's always is."""
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """0.5 values the logged behaviour; towards 1, its best actions."""
    inverse_temperature: NonNegative = 3.0
    """0 clones all actions alike; higher favours those with an advantage."""

    @property
    def actor_optimiser(self) -> optax.GradientTransformation:
        return adam(self.actor_rate, "cosine", self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, *critic_keys = jax.random.split(key, 3)
        kind = CategoricalActor if spec.discrete else GaussianActor
        actor = kind(self.inputs(spec), self.actor_hidden, spec.action_size, key=actor_key)
        policy = Learner.start(actor, self.actor_optimiser)
        return State(policy, *self.start_critics(spec, *critic_keys))

    def start_critics(self, spec: Spec, value_key: Array, critic_key: Array) -> Critics:
        inputs, start = self.inputs(spec), self.start_value(spec)
        value = network(
            inputs, self.critic_hidden, 1, key=value_key, normalised=self.layer_norm, start=start
        )
        critic = self.start_critic(spec, critic_key)
        return Critics(Learner.start(value, self.critic_optimiser), critic, critic.net)

    def next_value(self, state: State, batch: Transitions, key: PRNGKeyArray) -> Values:
        return state.value.net(batch.next_observations)[:, 0]

    def fit_critics(self, old: Critics, batch: Transitions) -> tuple[Critics, Values, Metrics]:
        """One update of V and Q. Also gives the batch's advantages."""
        target_q = old.target(batch.observations, batch.actions).min(0)

        def value_loss(net: Network) -> tuple[Array, None]:
            advantage = target_q - net(batch.observations)[:, 0]
            return expectile_loss(advantage, self.expectile).mean(), None

        value, value_error, _ = old.value.descend(value_loss, self.critic_optimiser)
        v, next_v = value.net(jnp.stack([batch.observations, batch.next_observations]))[..., 0]
        critic, metrics = self.fit_critic(old.critic, batch, next_v)
        critics = Critics(value, critic, self.follow(old.target, critic.net))
        return critics, target_q - v, metrics | {"value_loss": value_error}

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        critics, advantages, metrics = self.fit_critics(Critics(*state[1:]), batch)
        weights = advantage_weight(advantages, self.inverse_temperature)

        def actor_loss(actor: Actor) -> tuple[Array, None]:
            return -(weights * actor.log_density(batch.observations, batch.actions)).mean(), None

        policy, actor_error, _ = state.policy.descend(actor_loss, self.actor_optimiser)
        return State(policy, *critics), metrics | {"actor_loss": actor_error}
