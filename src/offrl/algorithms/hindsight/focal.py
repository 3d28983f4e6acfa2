"""FOCAL (Li, Yang and Luo, 2021), with each episode as a task.

z is the mean encoding of some of an episode's steps (s, a, r). With D their mean squared distance,
    the encoder minimises √(D + 0.001) within an episode, and 1 / (D + 0.1) between episodes
A soft actor-critic reads z, and pays multiplier · KL(π ‖ logs) in its actor and its value.
The KL is in dual form: the maximum over x > 0 of E_π log x − E_logs x + 1.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Algorithm, Count, Metrics, NonNegative, Positive, Spec, Values
from offrl.algorithms.conditioning import Statistic
from offrl.algorithms.learner import Learner, Optimiser, adam, dual_ascent, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import bellman_target, fit_critic, reward_std
from offrl.data.buffer import Buffer, has_target, spread_rows
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor
from offrl.nets.critics import TwinCritic
from offrl.nets.layers import MLP, beside

FIRST_MULTIPLIER, LOG_MULTIPLIER_RANGE = 50.0, (0.0, math.log(2000))


def distance_loss(first: Float[Array, "episode z"], second: Float[Array, "episode z"]) -> Array:
    """Of two summaries of each episode."""
    distances = jnp.square(first[:, None] - second[None]).mean(-1)
    same = np.eye(len(first), dtype=bool)
    together = jnp.sqrt(distances + 1e-3).mean(where=same)
    return 10 * (together + (1 / (distances + 0.1)).mean(where=~same))


def encoder_loss(encoder: MLP, contexts: Array) -> tuple[Array, Array]:
    first, second = jnp.tanh(encoder(contexts)).mean(2)
    return distance_loss(first, second), first


def dual_divergence(
    discriminator: Callable[[Array], Array], steps: Batch, actions: Array
) -> Values:
    """Of the policy's `actions` from the logged ones."""
    pairs = beside(steps.observations, jnp.stack([actions, steps.actions]))
    own, logged = jax.nn.softplus(discriminator(pairs)[..., 0])
    return jnp.log(own + 1e-6) - logged + 1


def discriminator_loss(discriminator: MLP, steps: Batch, actions: Array) -> tuple[Array, None]:
    return -dual_divergence(discriminator, steps, actions).mean(), None


def value_loss(value: MLP, steps: Batch, soft_value: Values) -> tuple[Array, None]:
    return jnp.square(value(steps.observations)[:, 0] - soft_value).mean(), None


class ContextActor(eqx.Module):
    encoder: MLP
    net: SquashedActor


class Examples(NamedTuple):
    contexts: Float[Array, "2 episode sample step"]
    steps: Batch
    """With the episode as the second axis."""


class State(NamedTuple):
    encoder: Learner[MLP]
    policy: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    value: Learner[MLP]
    target: MLP
    discriminator: Learner[MLP]
    log_multiplier: Learner[Array]

    @property
    def actor(self) -> ContextActor:
        return ContextActor(self.encoder.net, self.policy.net)


@final
class FOCAL(Algorithm):
    """FOCAL: offline meta-RL that infers its task from an example's steps and rewards."""

    presets: ClassVar = {
        "steps": by_preset(100_000, fast=10_000),
        "batch_size": by_preset(4096, fast=256),
    }

    hidden: shared.Hidden = by_preset((256, 256, 256), fast=(64, 64))
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_factor: shared.RewardFactor = by_preset(5.0, fast=1.0)
    learning_rate: shared.LearningRate = by_preset(3e-4, fast=2e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    summary_size: shared.SummarySize = 20
    encoder_hidden: shared.EncoderHidden = by_preset((200, 200, 200), fast=(32, 32))
    episodes: shared.Episodes = 16
    context_steps: Count = by_preset(100, fast=12)
    """Steps that a summary is made of in training. When acting, all of the example's are."""
    standard_rewards: bool = by_preset(False, fast=True)
    """Divide rewards by their standard deviation."""
    target_divergence: Positive = 0.05
    """The KL that the actor is held at."""
    cloning_weight: NonNegative = by_preset(0.0, fast=10.0)
    """Adds the squared error of the action to that KL, which a short run estimates poorly."""

    @property
    def optimiser(self) -> Optimiser:
        return adam(self.learning_rate, self.schedule, self.steps)

    @property
    def conditioning(self) -> Statistic:
        return Statistic("step")

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return has_target(data, rewards)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        return reward_std(rewards) if self.standard_rewards and not binary else 1.0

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
        encoder, policy, critic, value, rival = (Learner.start(x, self.optimiser) for x in nets)
        first = Learner.start(
            jnp.float32(math.log(FIRST_MULTIPLIER)), optax.sgd(self.learning_rate)
        )
        return State(encoder, policy, critic, value, value.net, rival, first)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        episode_key, steps_key, *context_keys = jax.random.split(key, 4)
        span = buffer.bounds(anchors := buffer.draw(max(2, self.episodes), episode_key))
        shown = jnp.stack([spread_rows(*span, self.context_steps, k) for k in context_keys])
        rows = spread_rows(*span, max(1, self.batch_size // len(anchors)), steps_key).T
        rows = jnp.where(buffer.is_eligible[rows], rows, anchors[None])
        return Examples(buffer.at(shown).conditions, buffer.at(rows))

    def actor_loss(
        self, actor: SquashedActor, state: State, steps: Batch, key: PRNGKeyArray
    ) -> tuple[Array, tuple[Array, Values]]:
        multiplier, noise = (
            jnp.exp(state.log_multiplier.net),
            jax.random.normal(key, steps.actions.shape),
        )
        actions, log_prob = actor.sample(steps.observations, noise)
        cost = log_prob + multiplier * dual_divergence(state.discriminator.net, steps, actions)
        soft_value = state.critic.net(steps.observations, actions).min(0) - cost
        error = jnp.square(actions - steps.actions).sum(-1)
        return (multiplier * self.cloning_weight * error - soft_value).mean(), (actions, soft_value)

    def update(self, state: State, batch: Examples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        optimiser = self.optimiser
        encoder, distance, z = state.encoder.descend(encoder_loss, optimiser, batch.contexts)
        steps = batch.steps._replace(
            observations=beside(z, batch.steps.observations),
            next_observations=beside(z, batch.steps.next_observations),
        )
        steps = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
        policy, loss, (actions, soft_value) = state.policy.descend(
            self.actor_loss, optimiser, state, steps, key
        )
        rival, negated, _ = state.discriminator.descend(
            discriminator_loss, optimiser, steps, actions
        )
        value, _, _ = state.value.descend(value_loss, optimiser, steps, soft_value)
        next_value = state.target(steps.next_observations)[:, 0]
        backup = bellman_target(
            self.reward_factor * steps.rewards, steps, next_value, self.discount
        )
        critic, metrics = fit_critic(state.critic, optimiser, steps, backup)
        excess, ascent = -negated - self.target_divergence, optax.sgd(self.learning_rate)
        log_multiplier = dual_ascent(
            state.log_multiplier, excess, ascent, limits=LOG_MULTIPLIER_RANGE
        )
        target = polyak(state.target, value.net, self.target_rate)
        metrics |= {"encoder_loss": distance, "actor_loss": loss, "divergence": -negated}
        metrics["multiplier"] = jnp.exp(state.log_multiplier.net)
        return State(encoder, policy, critic, value, target, rival, log_multiplier), metrics

    def summarise(self, actor: ContextActor, statistic: Array) -> Array:
        return jnp.tanh(actor.encoder(statistic)).mean(0, keepdims=True)

    def act(self, actor: ContextActor, history: Batch, memory: Any) -> tuple[Array, Any]:
        return actor.net(beside(history.conditions[:, -1], history.observations[:, -1])), memory
