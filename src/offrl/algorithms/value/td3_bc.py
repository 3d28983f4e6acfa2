"""TD3+BC (Fujimoto and Gu, 2021): TD3 with a cloning term.

Q regresses on r + discount · Q̄(s′, ã′)
π minimises mean((π(s) − a)²) − q_weight · Q₁ / mean|Q₁|
"""

from typing import ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import NonNegative, Values
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.td3 import TD3, State, relative
from offrl.data.segments import Batch
from offrl.nets.actors import DeterministicActor
from offrl.nets.critics import TwinCritic


@final
class TD3BC(TD3):
    """TD3+BC: raise Q while staying close to the logged actions."""

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=24_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(3e-4, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = by_preset(0.99, fast=0.995, maze=0.99)
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.04)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    target_noise: shared.TargetNoise = 0.2
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    q_weight: NonNegative = by_preset(2.5, fast=15.0)
    """How much Q counts against cloning."""
    summed_cloning: bool = by_preset(False, fast=True)
    """Sum the cloning error over action columns, so that one weight suits any number of them."""

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        return state.target(batch.next_observations, self.next_actions(state, batch, key)).min(0)

    def actor_loss(
        self, actor: DeterministicActor, critic: TwinCritic, batch: Batch
    ) -> tuple[Array, None]:
        chosen = actor(batch.observations)
        q = relative(critic(batch.observations, chosen)[0])
        columns = chosen.shape[-1] if self.summed_cloning else 1
        return columns * jnp.square(chosen - batch.actions).mean() - self.q_weight * q.mean(), None
