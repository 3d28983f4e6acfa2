"""Advantage-Weighted Actor-Critic (Nair, Gupta, Dalal and Levine, 2020).

With ã drawn from π(s), a′ from π(s′), and the advantage u = Q(s, a) − Q(s, ã):
    Q regresses on r + discount · Q̄(s′, a′)
    π maximises min(exp(u / temperature), 100) log π(a | s)
"""

from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Positive, Values
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.actor_critic import TwinActorCritic
from offrl.algorithms.value.base import ActorCriticState
from offrl.algorithms.value.iql import advantage_weight, weighted_cloning_loss
from offrl.data.segments import Batch
from offrl.nets.actors import GaussianActor
from offrl.nets.critics import TwinCritic


@final
class AWAC(TwinActorCritic):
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
    # Where the policy has never been, any logged action can seem far better and weigh 100.
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.999)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    temperature: Positive = by_preset(1 / 3, fast=1.0, maze=0.1)
    """λ. Lower favours actions with an advantage more."""

    def next_value(self, state: ActorCriticState, batch: Batch, key: PRNGKeyArray) -> Values:
        noise = jax.random.normal(key, batch.actions.shape)
        actions = state.actor.explore(batch.next_observations, noise)
        return state.target(batch.next_observations, actions).min(0)

    def actor_loss(self, actor: GaussianActor, critic: TwinCritic, batch: Batch, key: Array) -> Any:
        own = actor.explore(batch.observations, jax.random.normal(key, batch.actions.shape))
        logged_q, own_q = critic(batch.observations, jnp.stack([batch.actions, own])).min(0)
        weights = advantage_weight(jax.lax.stop_gradient(logged_q - own_q), 1 / self.temperature)
        return weighted_cloning_loss(actor, batch, weights)[0]
