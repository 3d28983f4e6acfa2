"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023): TD3 held near the data twice.

Q regresses on r + discount · (Q̄(s′, ã′) − critic_cloning · ‖ã′ − a′‖²)
π minimises actor_cloning · ‖π(s) − a‖² − Q / mean|Q|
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
class ReBRAC(TD3):
    """ReBRAC: TD3+BC with normalised critics, whose backup also stays close to the logs."""

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=24_000),
        "batch_size": by_preset(1024, fast=256, maze=256),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(1e-3, fast=2e-3, paper_maze=3e-4)
    critic_rate: shared.CriticRate = by_preset(1e-3, fast=3e-3, paper_maze=5e-5)
    discount: shared.Discount = by_preset(0.99, fast=0.995, fast_maze=0.99, paper_maze=0.999)
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.04)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = by_preset(1.0, maze=100.0)
    reward_shift: shared.RewardShift = 0.0
    layer_norm: shared.LayerNorm = True
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    target_noise: shared.TargetNoise = 0.2
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    actor_cloning: NonNegative = by_preset(0.05, fast=0.12, paper_maze=3e-3)
    """How much the actor pays for leaving the logged action."""
    critic_cloning: NonNegative = by_preset(0.1, paper_maze=2e-3)
    """How much the backup pays for leaving the logged next action."""

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        actions = self.next_actions(state, batch, key)
        distance = batch.continues * jnp.square(actions - batch.next_actions).sum(-1)
        q = state.target(batch.next_observations, actions).min(0)
        return q - self.critic_cloning * distance

    def actor_loss(
        self, actor: DeterministicActor, critic: TwinCritic, batch: Batch
    ) -> tuple[Array, None]:
        chosen = actor(batch.observations)
        q = relative(critic(batch.observations, chosen).min(0))
        return (self.actor_cloning * jnp.square(chosen - batch.actions).sum(-1) - q).mean(), None
