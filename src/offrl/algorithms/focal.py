"""FOCAL (Li, Yang and Luo, 2021), with each episode as a task.

z is the mean encoding of some of an episode's steps (s, a, r). With D their mean squared distance,
    the encoder minimises √(D + 0.001) within an episode, and 1 / (D + 0.1) between episodes
A soft actor-critic reads z, and pays multiplier · KL(π ‖ logs) in its actor and its value.
The KL is in dual form: the maximum over x > 0 of E_π log x − E_logs x + 1.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms.base import (
    BelowOne,
    Count,
    Metrics,
    NonNegative,
    Positive,
    Share,
    Sizes,
    Spec,
)
from offrl.algorithms.following import Follower
from offrl.algorithms.learner import Learner, WithAdam
from offrl.algorithms.value import critic_error, reward_deviation
from offrl.data.buffer import Buffer, Transitions, Windows, has_target, spread_rows
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.hindsight import Example, Extent
from offrl.data.scaling import Scaling
from offrl.nets.actors import SquashedActor
from offrl.nets.critics import TwinCritic
from offrl.nets.layers import MLP, beside

FIRST_MULTIPLIER, LARGEST_MULTIPLIER = 50.0, 2000.0


def distance_loss(first: Float[Array, "episode z"], second: Float[Array, "episode z"]) -> Array:
    """Of two summaries of each episode."""
    distances = jnp.square(first[:, None] - second[None]).mean(-1)
    same = np.eye(len(first), dtype=bool)
    together = jnp.sqrt(distances + 1e-3).mean(where=same)
    return 10 * (together + (1 / (distances + 0.1)).mean(where=~same))


def dual_divergence(own: Array, logged: Array) -> Array:
    """From a discriminator's outputs for the policy's actions and for the logged ones."""
    return jnp.log(jax.nn.softplus(own) + 1e-6) - jax.nn.softplus(logged) + 1


class ContextActor(eqx.Module):
    encoder: MLP
    net: SquashedActor


class Batch(NamedTuple):
    contexts: Float[Array, "2 episode sample step"]
    steps: Transitions
    """With the episode as the second axis."""


class State(NamedTuple):
    encoder: Learner[MLP]
    policy: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    value: Learner[MLP]
    target: MLP
    discriminator: Learner[MLP]
    log_multiplier: Array

    @property
    def actor(self) -> ContextActor:
        return ContextActor(self.encoder.net, self.policy.net)


class FOCAL(Follower, WithAdam):
    """FOCAL: offline meta-RL that infers its task from an example's steps and rewards."""

    takes: ClassVar[frozenset[str]] = frozenset()
    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 10_000,
        "batch_size": 256,
        "context_steps": 12,
        "encoder_hidden": (32, 32),
        "hidden": (64, 64),
        "learning_rate": 2e-3,
        "schedule": "cosine",
        "target_rate": 0.02,
        "standard_rewards": True,
        "reward_factor": 1.0,
        "cloning_weight": 10.0,
    }

    steps: Count = 100_000
    """Gradient updates."""
    batch_size: Count = 4096
    """Examples per update."""
    episodes: Count = 16
    """Episodes that share a batch."""
    context_steps: Count = 100
    """Steps that a summary is made of in training. When acting, all of the example's are."""
    encoder_hidden: Sizes = (200, 200, 200)
    """The encoder's hidden layer sizes."""
    summary_size: Count = 20
    """Numbers in a summary."""
    hidden: Sizes = (256, 256, 256)
    """The hidden layer sizes of all other networks."""
    discount: BelowOne = 0.99
    """How much a reward one step later counts."""
    target_rate: Share = 0.005
    """How far the target value network moves towards the trained one each time."""
    standard_rewards: bool = False
    """Divide rewards by their deviation."""
    reward_factor: Positive = 5.0
    """Rewards are then multiplied by this."""
    target_divergence: Positive = 0.05
    """The KL that the actor is held at."""
    cloning_weight: NonNegative = 0.0
    """Adds the squared error of the action to that KL, which a short run estimates poorly."""

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return has_target(data, rewards)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        return reward_deviation(rewards) if self.standard_rewards and not binary else 1.0

    def features(self, example: Example) -> np.ndarray:
        rest = (flatten(example.part(name)) for name in ("actions", "rewards"))
        return np.hstack([super().features(example), *rest])

    def statistic(self, features: np.ndarray, extent: Extent, scaling: Scaling) -> np.ndarray:
        rest = 2 * extent.shares(features)[:, -1 - len(scaling.action_low) :] - 1
        return np.hstack([scaling.encode_observations(features), rest])

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        keys, actions = iter(jax.random.split(key, 5)), spec.action_size
        inputs = spec.observation_size + self.summary_size
        nets: list[Any] = [
            MLP((spec.condition_size, *self.encoder_hidden, self.summary_size), key=next(keys)),
            SquashedActor(inputs, self.hidden, actions, key=next(keys)),
            TwinCritic(inputs, self.hidden, actions, key=next(keys)),
            MLP((inputs, *self.hidden, 1), key=next(keys)),
            MLP((inputs + actions, *self.hidden, 1), key=next(keys)),
        ]
        encoder, policy, critic, value, judge = (Learner.start(x, self.optimiser) for x in nets)
        first = jnp.float32(math.log(FIRST_MULTIPLIER))
        return State(encoder, policy, critic, value, value.net, judge, first)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        assert buffer.conditions is not None
        episode_key, steps_key, *context_keys = jax.random.split(key, 4)
        anchors = buffer.draw(max(2, self.episodes), episode_key)
        span = buffer.first_rows(anchors), buffer.last_rows[anchors]
        shown = jnp.stack([spread_rows(*span, self.context_steps, k) for k in context_keys])
        rows = spread_rows(*span, max(1, self.batch_size // len(anchors)), steps_key).T
        rows = jnp.where(buffer.is_eligible[rows], rows, anchors[None])
        return Batch(buffer.conditions[shown], buffer.transitions_at(rows))

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def encoder_loss(net: MLP) -> tuple[Array, Array]:
            first, second = jnp.tanh(net(batch.contexts)).mean(2)
            return distance_loss(first, second), first

        encoder, encoder_error, z = state.encoder.descend(encoder_loss, self.optimiser)
        steps = batch.steps._replace(
            observations=beside(z, batch.steps.observations),
            next_observations=beside(z, batch.steps.next_observations),
        )
        steps = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
        here, multiplier = steps.observations, jnp.exp(state.log_multiplier)
        noise = jax.random.normal(key, (1, *steps.actions.shape))

        def divergence(judge: MLP, actions: Array) -> Array:
            own, logged = judge(beside(here, jnp.stack([actions, steps.actions])))[..., 0]
            return dual_divergence(own, logged)

        def actor_loss(actor: SquashedActor) -> tuple[Array, tuple[Array, Array]]:
            (actions,), (log_density,) = actor.sample(here, noise)
            cost = log_density + multiplier * divergence(state.discriminator.net, actions)
            worth = state.critic.net(here, actions).min(0) - cost
            error = jnp.square(actions - steps.actions).sum(-1)
            return (multiplier * self.cloning_weight * error - worth).mean(), (actions, worth)

        policy, actor_error, (actions, worth) = state.policy.descend(actor_loss, self.optimiser)
        discriminator, negated, _ = state.discriminator.descend(
            lambda net: (-divergence(net, actions).mean(), None), self.optimiser
        )
        value, _, _ = state.value.descend(
            lambda net: (jnp.square(net(here)[:, 0] - worth).mean(), None), self.optimiser
        )
        later = self.discount * (1 - steps.terminals) * state.target(steps.next_observations)[:, 0]
        backup = self.reward_factor * steps.rewards + later
        critic, error, _ = state.critic.descend(
            lambda net: (critic_error(net(here, steps.actions), backup), None), self.optimiser
        )
        change = self.learning_rate * (-negated - self.target_divergence)
        log_multiplier = (state.log_multiplier + change).clip(0, math.log(LARGEST_MULTIPLIER))
        target = optax.incremental_update(value.net, state.target, self.target_rate)
        return State(encoder, policy, critic, value, target, discriminator, log_multiplier), {
            "encoder_loss": encoder_error,
            "actor_loss": actor_error,
            "critic_loss": error,
            "divergence": -negated,
            "multiplier": multiplier,
        }

    def conditions(self, actor: ContextActor, statistic: Array) -> Array:
        return jnp.tanh(actor.encoder(statistic)).mean(0, keepdims=True)

    def act(self, actor: ContextActor, windows: Windows, memory: Any) -> tuple[Array, Any]:
        assert windows.conditions is not None
        return actor.net(beside(windows.conditions[:, -1], windows.observations[:, -1])), memory
