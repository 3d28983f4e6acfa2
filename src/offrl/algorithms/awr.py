"""Advantage-Weighted Regression (Peng, Kumar, Zhang and Levine, 2019).

With G the TD(λ) return along the logged steps:
    V regresses on G
    π maximises min(exp((G − V(s)) / temperature), 20) log π(a | s)
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from offrl.algorithms.base import Count, Metrics, NonNegative, Positive, Sizes, Spec
from offrl.algorithms.learner import Learner, rate_schedule
from offrl.algorithms.value import FAST, ValueLearner, Values
from offrl.data.buffer import Buffer, Stretches, Transitions
from offrl.nets.actors import GaussianActor
from offrl.nets.frames import Network, network

LARGEST_WEIGHT = 20.0

Steps = Float[Array, "step batch"]


def lambda_returns(one_step: Steps, next_values: Steps, carry: Steps) -> Steps:
    """G_t = one_step_t + carry_t (G_{t+1} − next_value_t), where `carry` is discount · λ, or 0."""

    def earlier(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        backed_up, next_value, weight = step
        here = backed_up + weight * (later - next_value)
        return here, here

    return jax.lax.scan(earlier, next_values[-1], (one_step, next_values, carry), reverse=True)[1]


class State(NamedTuple):
    policy: Learner[GaussianActor]
    value: Learner[Network]

    @property
    def actor(self) -> GaussianActor:
        return self.policy.net


class AWR(ValueLearner):
    """Advantage-Weighted Regression: clone actions, weighted by how much better things went."""

    revision: ClassVar[int] = 2
    fast: ClassVar[Mapping[str, Any]] = {
        **FAST,
        "batch_size": 512,
        "stretch": 8,
        "optimiser_kind": "adam",
        "target_rate": 1.0,
    }

    actor_hidden: Sizes = (128, 64)
    """The actor's hidden layer sizes."""
    critic_hidden: Sizes = (128, 64)
    """V's hidden layer sizes."""
    actor_rate: Positive = 5e-5
    """The actor's learning rate."""
    critic_rate: Positive = 1e-2
    """V's learning rate."""
    optimiser_kind: Literal["momentum", "adam"] = "momentum"
    """momentum or adam."""
    target_rate: Annotated[float, Field(ge=1, le=1)] = 1.0
    """Always 1, as it has no target network."""
    trace_decay: Annotated[NonNegative, Field(le=1)] = 0.95
    """λ: 0 trusts V after one step, and 1 only at the end of a stretch."""
    stretch: Count = 64
    """Consecutive steps drawn together. Returns are cut at their end."""
    temperature: Positive = 1.0
    """Lower favours actions with an advantage more."""

    def optimiser(self, rate: float) -> optax.GradientTransformation:
        schedule = rate_schedule(rate, self.schedule, self.steps)
        if self.optimiser_kind == "adam":
            return optax.adam(schedule)
        # Unlike Adam's, its steps grow with the rewards' scale.
        return optax.chain(optax.clip_by_global_norm(10.0), optax.sgd(schedule, momentum=0.9))

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, key = jax.random.split(key)
        size, start = spec.observation_size, self.start_value(spec)
        actor = GaussianActor(size, self.actor_hidden, spec.action_size, key=actor_key)
        value = network(
            size, self.critic_hidden, 1, key=key, normalised=self.layer_norm, start=start
        )
        return State(
            Learner.start(actor, self.optimiser(self.actor_rate)),
            Learner.start(value, self.optimiser(self.critic_rate)),
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Stretches:
        length = min(self.stretch, buffer.horizon)
        return buffer.stretches(max(1, self.batch_size // length), length, key=key)

    def q(self, state: State, observations: Array, actions: Array) -> Values:
        return state.value.net(observations)[..., 0]

    def next_value(self, state: State, batch: Transitions, key: PRNGKeyArray) -> Values:
        return state.value.net(batch.next_observations)[..., 0]

    def update(self, state: State, batch: Stretches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        steps, real = batch
        next_values = self.next_value(state, steps, key)
        carry = self.discount * self.trace_decay * steps.continues * (1 - steps.terminals)
        returns = lambda_returns(self.backup(steps, next_values), next_values, carry)

        def value_loss(net: Network) -> tuple[Array, Array]:
            advantage = returns - net(steps.observations)[..., 0]
            return jnp.square(advantage).mean(where=real), advantage

        value, error, advantage = state.value.descend(value_loss, self.optimiser(self.critic_rate))
        weights = jnp.exp(jnp.minimum(advantage / self.temperature, math.log(LARGEST_WEIGHT)))

        def actor_loss(actor: GaussianActor) -> tuple[Array, None]:
            weighted = weights * actor.log_density(steps.observations, steps.actions)
            return -weighted.mean(where=real), None

        policy, actor_error, _ = state.policy.descend(actor_loss, self.optimiser(self.actor_rate))
        return State(policy, value), {"value_loss": error, "actor_loss": actor_error}
