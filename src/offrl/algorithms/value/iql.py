"""Implicit Q-Learning (Kostrikov, Nair and Levine, 2022).

With u = Q̄(s, a) − V(s):
    V minimises |expectile − 1[u < 0]| u²
    π maximises min(exp(inverse_temperature · u), 100) log π(a | s)
    Q regresses on r + discount · V(s′)
"""

import math
from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Inside, Metrics, NonNegative, Spec, Values
from offrl.algorithms.learner import Learner, Optimiser, Schedule, adam, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.data.segments import Batch
from offrl.nets.actors import Actor, CategoricalActor, GaussianActor
from offrl.nets.critics import TwinCritic
from offrl.nets.frames import Network

LARGEST_WEIGHT = 100.0


def expectile_weight(is_above: Array, expectile: float) -> Array:
    return jnp.where(is_above, expectile, 1 - expectile)


def expectile_loss(advantage: Array, expectile: float) -> Array:
    """The squared error of each example, weighted by `expectile` if it is positive."""
    return expectile_weight(advantage >= 0, expectile) * jnp.square(advantage)


def advantage_weight(
    advantage: Array, inverse_temperature: float, most: float = LARGEST_WEIGHT
) -> Array:
    """exp(inverse_temperature · advantage), but at most `most`."""
    return jnp.exp(jnp.minimum(inverse_temperature * advantage, math.log(most)))


def value_loss(value: Network, batch: Batch, q: Values, expectile: float) -> tuple[Array, None]:
    return expectile_loss(q - value(batch.observations)[:, 0], expectile).mean(), None


def weighted_cloning_loss(actor: Actor, batch: Batch, weights: Values) -> tuple[Array, None]:
    """The actor's cloning error with a weight for each example, as a loss for `descend`."""
    return (weights * actor.error(batch.observations, batch.actions)).mean(), None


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


@final
class IQL(ValueLearner):
    """Implicit Q-Learning: clone logged actions, weighted by their advantage."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=24_000, fast_frames=6000),
        "batch_size": by_preset(256, fast_frames=64),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256), fast=(160, 160))
    critic_hidden: shared.CriticHidden = by_preset((256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(3e-4, fast=2e-3, fast_frames=1e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3, fast_frames=1e-3)
    discount: shared.Discount = by_preset(0.99, fast=0.995, discrete=0.99, maze=0.99)
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="size", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97, discrete=0.0, frames=0.0)
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))
    schedule: Schedule = by_preset("constant", fast="cosine")
    """The course of the critics' rate: constant, or cosine to 0 as the actor's always is."""
    expectile: Inside = by_preset(0.7, maze=0.9)
    """0.5 values the logged behaviour; towards 1, its best actions."""
    inverse_temperature: NonNegative = by_preset(3.0, fast=1.25, discrete=3.0, maze=10.0)
    """0 clones all actions alike; higher favours those with an advantage."""

    @property
    def actor_optimiser(self) -> Optimiser:
        return adam(self.actor_rate, "cosine", self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, *critic_keys = jax.random.split(key, 3)
        kind = CategoricalActor if spec.discrete else GaussianActor
        actor: Actor = kind(self.inputs(spec), self.actor_hidden, spec.action_size, key=actor_key)
        policy = Learner.start(actor, self.actor_optimiser)
        return State(policy, *self.init_critics(spec, *critic_keys))

    def init_critics(self, spec: Spec, value_key: Array, critic_key: Array) -> Critics:
        optimiser = self.adam(self.critic_rate)
        value, critic = self.new_value(spec, value_key), self.new_critic(spec, critic_key)
        return Critics(Learner.start(value, optimiser), Learner.start(critic, optimiser), critic)

    def next_value(self, state: State | Critics, batch: Batch, key: PRNGKeyArray) -> Values:
        return state.value.net(batch.next_observations)[:, 0]

    def update_critics(self, old: Critics, batch: Batch) -> tuple[Critics, Metrics]:
        """One update of V and Q."""
        optimiser = self.adam(self.critic_rate)
        q = old.target(batch.observations, batch.actions).min(0)
        value, loss, _ = old.value.descend(value_loss, optimiser, batch, q, self.expectile)
        next_v = value.net(batch.next_observations)[:, 0]
        critic, metrics = fit_critic(old.critic, optimiser, batch, self.backup(batch, next_v))
        target = polyak(old.target, critic.net, self.target_rate)
        return Critics(value, critic, target), metrics | {"value_loss": loss}

    def update(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        critics, metrics = self.update_critics(Critics(*state[1:]), batches.uniform)
        batch = batches.weighted
        q = state.target(batch.observations, batch.actions).min(0)
        advantages = q - critics.value.net(batch.observations)[:, 0]
        weights = advantage_weight(advantages, self.inverse_temperature)
        policy, loss, _ = state.policy.descend(
            weighted_cloning_loss, self.actor_optimiser, batch, weights
        )
        return State(policy, *critics), metrics | {"actor_loss": loss}
