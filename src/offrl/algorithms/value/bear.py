"""Bootstrapping Error Accumulation Reduction (Kumar, Fu, Tucker and Levine, 2019).

    π minimises −Q + multiplier · (MMD − largest_discrepancy), and the multiplier maximises it
MMD compares samples of π with those of a model of the logged actions, both before their tanh.
The backup takes the best of several samples of π at s′.
"""

from functools import partial
from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import (
    BelowOne,
    Count,
    Metrics,
    NonNegative,
    Phase,
    Positive,
    Spec,
    Values,
)
from offrl.algorithms.learner import Learner, dual_ascent, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.algorithms.value.support import autoencoder_loss, best_candidate, latents
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor
from offrl.nets.autoencoder import ActionAutoencoder
from offrl.nets.critics import TwinCritic

LOG_MULTIPLIER_RANGE = (-5.0, 10.0)

Samples = Float[Array, "draw batch action"]


def discrepancy(first: Samples, second: Samples, width: float) -> Values:
    """The maximum mean discrepancy under the kernel exp(−‖x − y‖₁ / width)."""

    def kernel(x: Samples, y: Samples) -> Values:
        return jnp.exp(-jnp.abs(x[:, None] - y[None]).sum(-1) / width).mean((0, 1))

    squared = kernel(first, first) + kernel(second, second) - 2 * kernel(first, second)
    return jnp.sqrt(jnp.maximum(squared, 0) + 1e-6)


class State(NamedTuple):
    policy: Learner[SquashedActor]
    autoencoder: Learner[ActionAutoencoder]
    critic: Learner[TwinCritic]
    target: TwinCritic
    log_multiplier: Learner[Array]

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net


@final
class BEAR(ValueLearner):
    """BEAR: raise Q among actions that the logging policy might have taken."""

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=12_000),
        "batch_size": by_preset(256, fast=192),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(1e-4, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    autoencoder_hidden: shared.AutoencoderHidden = by_preset((750, 750), fast=(96, 96))
    autoencoder_rate: shared.AutoencoderRate = by_preset(1e-3, fast=3e-3)
    latent_limit: shared.LatentLimit = 0.5
    backup_samples: shared.BackupSamples = by_preset(10, fast=2)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    multiplier_rate: shared.MultiplierRate = by_preset(1e-3, fast=0.01)
    divergence_weight: NonNegative = 0.5
    """How much the KL of the autoencoder's latent counts. Lower gives more varied proposals."""
    largest_discrepancy: Positive = by_preset(0.05, fast=0.08)
    """The MMD that the actor is held at."""
    discrepancy_samples: Count = 4
    """Samples on each side of the MMD."""
    kernel_width: Positive = 40.0
    """The distance at which the MMD's kernel falls to 1/e."""
    warmup_share: BelowOne = by_preset(0.04, fast=0.1)
    """The share of updates in which the actor minimises the MMD alone."""

    @property
    def phases(self) -> list[Phase]:
        return [Phase(partial(self.update, q_weight=0.0), self.warmup_share), Phase(self.update)]

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, model_key, critic_key = jax.random.split(key, 3)
        seen, taken = spec.observation_size, spec.action_size
        actor = SquashedActor(seen, self.actor_hidden, taken, key=actor_key)
        autoencoder = ActionAutoencoder(seen, self.autoencoder_hidden, taken, key=model_key)
        critic = self.new_critic(spec, critic_key)
        return State(
            policy=Learner.start(actor, self.adam(self.actor_rate)),
            autoencoder=Learner.start(autoencoder, self.adam(self.autoencoder_rate)),
            critic=Learner.start(critic, self.adam(self.critic_rate)),
            target=critic,
            log_multiplier=Learner.start(jnp.zeros(()), optax.adam(self.multiplier_rate)),
        )

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        noise = jax.random.normal(key, (self.backup_samples, *batch.actions.shape))
        candidates, _ = state.actor.sample(batch.next_observations, noise)
        return best_candidate(state.target(batch.next_observations, candidates))

    def actor_loss(
        self, actor: SquashedActor, state: State, batch: Batch, keys: Array, q_weight: float
    ) -> tuple[Array, Array]:
        drawn = latents(self.discrepancy_samples, batch.actions, self.latent_limit, keys[0])
        proposed = state.autoencoder.net.propose(batch.observations, drawn)
        mean, log_std = actor.gaussian(batch.observations)
        raw = mean[None] + jnp.exp(log_std)[None] * jax.random.normal(keys[1], proposed.shape)
        distance = discrepancy(raw, proposed, self.kernel_width).mean()
        q = state.critic.net(batch.observations, jnp.tanh(raw[0])).min(0).mean()
        return jnp.exp(state.log_multiplier.net) * distance - q_weight * q, distance

    def update(
        self, state: State, batches: Batches, key: PRNGKeyArray, q_weight: float = 1.0
    ) -> tuple[State, Metrics]:
        (batch, weighted), keys = batches, jax.random.split(key, 4)
        autoencoder, model_loss, _ = state.autoencoder.descend(
            autoencoder_loss,
            self.adam(self.autoencoder_rate),
            weighted,
            self.divergence_weight,
            keys[0],
        )
        backup = self.backup(batch, self.next_value(state, batch, keys[1]))
        critic, metrics = fit_critic(state.critic, self.adam(self.critic_rate), batch, backup)
        state = state._replace(autoencoder=autoencoder, critic=critic)
        policy, loss, distance = state.policy.descend(
            self.actor_loss, self.adam(self.actor_rate), state, weighted, keys[2:], q_weight
        )
        excess, optimiser = distance - self.largest_discrepancy, optax.adam(self.multiplier_rate)
        log_multiplier = dual_ascent(
            state.log_multiplier, q_weight * excess, optimiser, limits=LOG_MULTIPLIER_RANGE
        )
        metrics |= {"autoencoder_loss": model_loss, "actor_loss": loss, "discrepancy": distance}
        metrics["multiplier"] = jnp.exp(state.log_multiplier.net)
        target = polyak(state.target, critic.net, self.target_rate)
        return State(policy, autoencoder, critic, target, log_multiplier), metrics
