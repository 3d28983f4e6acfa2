"""Advantage-Weighted Actor-Critic (Nair, Gupta, Dalal and Levine, 2020).

With ã drawn from π(s), a′ from π(s′), and the advantage u = Q(s, a) − Q(s, ã):
    Q regresses on r + discount · Q̄(s′, a′)
    π maximises min(exp(u / temperature), 100) log π(a | s)
"""

from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Metrics, Positive, Spec, Values
from offrl.algorithms.learner import Learner, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.algorithms.value.iql import advantage_weight, weighted_cloning_loss
from offrl.data.segments import Batch
from offrl.nets.actors import GaussianActor
from offrl.nets.critics import TwinCritic


class State(NamedTuple):
    policy: Learner[GaussianActor]
    critic: Learner[TwinCritic]
    target: TwinCritic

    @property
    def actor(self) -> GaussianActor:
        return self.policy.net


@final
class AWAC(ValueLearner):
    """AWAC: clone logged actions, weighted by how much better they are than the policy's own."""

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=24_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(3e-4, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = by_preset(0.99, fast=0.995, maze=0.99)
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="size", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    temperature: Positive = by_preset(1 / 3, fast=1.0, maze=0.1)
    """λ. Lower favours actions with an advantage more."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        sizes = spec.observation_size, self.actor_hidden, spec.action_size
        policy = Learner.start(GaussianActor(*sizes, key=actor_key), self.adam(self.actor_rate))
        critic = Learner.start(self.new_critic(spec, critic_key), self.adam(self.critic_rate))
        return State(policy, critic, critic.net)

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        noise = jax.random.normal(key, batch.actions.shape)
        actions = state.actor.explore(batch.next_observations, noise)
        return state.target(batch.next_observations, actions).min(0)

    def advantages(self, critic: TwinCritic, batch: Batch, own_actions: Array) -> Values:
        logged, own = critic(batch.observations, jnp.stack([batch.actions, own_actions])).min(0)
        return logged - own

    def update(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        (batch, weighted), (backup_key, key) = batches, jax.random.split(key)
        backup = self.backup(batch, self.next_value(state, batch, backup_key))
        critic, metrics = fit_critic(state.critic, self.adam(self.critic_rate), batch, backup)
        noise = jax.random.normal(key, weighted.actions.shape)
        own = state.actor.explore(weighted.observations, noise)
        weights = advantage_weight(self.advantages(critic.net, weighted, own), 1 / self.temperature)
        policy, loss, _ = state.policy.descend(
            weighted_cloning_loss, self.adam(self.actor_rate), weighted, weights
        )
        target = polyak(state.target, critic.net, self.target_rate)
        return State(policy, critic, target), metrics | {"actor_loss": loss}
