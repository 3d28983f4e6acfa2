"""Batch-Constrained Q-learning (Fujimoto, Meger and Precup, 2019).

An autoencoder of the logged actions proposes candidates, and a network shifts each a little to
raise Q₁. The backup takes the best candidate at s′, and the policy the best at s.
"""

from typing import ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Metrics, NonNegative, Spec, Values
from offrl.algorithms.learner import Learner, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.algorithms.value.support import autoencoder_loss, best_candidate, latents
from offrl.data.segments import Batch
from offrl.nets.autoencoder import ActionAutoencoder
from offrl.nets.critics import TwinCritic
from offrl.nets.layers import MLP, beside


class Shift(eqx.Module):
    net: MLP
    limit: float = eqx.field(static=True)

    def __call__(self, observations: Array, raw: Float[Array, "draw batch action"]) -> Array:
        proposed = jnp.tanh(raw)
        change = self.limit * jnp.tanh(self.net(beside(observations, proposed)))
        return (proposed + change).clip(-1, 1)


class BestProposal(eqx.Module):
    autoencoder: ActionAutoencoder
    shift: Shift
    critic: TwinCritic
    latents: Float[Array, "draw 1 latent"]
    """Drawn once, so that the same observation always gets the same action."""

    def __call__(self, observations: Array) -> Array:
        drawn = self.latents + jnp.zeros((1, observations.shape[0], 1))
        candidates = self.shift(observations, self.autoencoder.propose(observations, drawn))
        best = jax.nn.one_hot(self.critic(observations, candidates)[0].argmax(0), len(drawn))
        return (best.T[..., None] * candidates).sum(0)


def shift_loss(
    shift: Shift, critic: TwinCritic, observations: Array, proposed: Array
) -> tuple[Array, None]:
    return -critic(observations, shift(observations, proposed)[0])[0].mean(), None


class State(NamedTuple):
    autoencoder: Learner[ActionAutoencoder]
    shift: Learner[Shift]
    critic: Learner[TwinCritic]
    target: TwinCritic
    target_shift: Shift
    latents: Array

    @property
    def actor(self) -> BestProposal:
        return BestProposal(self.autoencoder.net, self.shift.net, self.critic.net, self.latents)


@final
class BCQ(ValueLearner):
    """Batch-Constrained Q-learning: pick the best of some actions like the logged ones."""

    picks_among_candidates: ClassVar = True
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=12_000),
        "batch_size": by_preset(100, fast=192),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((400, 300), fast=(32, 32))
    critic_hidden: shared.CriticHidden = by_preset((400, 300), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(1e-3, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(1e-3, fast=3e-3)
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
    latent_limit: shared.LatentLimit = by_preset(0.5, fast=1.0)
    backup_samples: shared.BackupSamples = by_preset(10, fast=3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    divergence_weight: NonNegative = by_preset(0.5, fast=0.3)
    """How much the KL of the autoencoder's latent counts. Lower gives more varied proposals."""
    largest_shift: NonNegative = 0.05
    """How far the actor may move a candidate, where actions span −1 to 1."""
    acting_samples: Count = by_preset(100, fast=30)
    """Candidate actions when acting."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        model_key, shift_key, critic_key, latent_key = jax.random.split(key, 4)
        seen, taken = spec.observation_size, spec.action_size
        autoencoder = ActionAutoencoder(seen, self.autoencoder_hidden, taken, key=model_key)
        net = MLP((seen + taken, *self.actor_hidden, taken), key=shift_key)
        shift, critic = Shift(net, self.largest_shift), self.new_critic(spec, critic_key)
        return State(
            autoencoder=Learner.start(autoencoder, self.adam(self.autoencoder_rate)),
            shift=Learner.start(shift, self.adam(self.actor_rate)),
            critic=Learner.start(critic, self.adam(self.critic_rate)),
            target=critic,
            target_shift=shift,
            latents=latents(
                self.acting_samples, jnp.zeros((1, taken)), self.latent_limit, latent_key
            ),
        )

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        there = batch.next_observations
        drawn = latents(self.backup_samples, batch.actions, self.latent_limit, key)
        candidates = state.target_shift(there, state.autoencoder.net.propose(there, drawn))
        return best_candidate(state.target(there, candidates))

    def update(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        batch, weighted = batches
        model_key, backup_key, shift_key = jax.random.split(key, 3)
        autoencoder, model_loss, _ = state.autoencoder.descend(
            autoencoder_loss,
            self.adam(self.autoencoder_rate),
            weighted,
            self.divergence_weight,
            model_key,
        )
        backup = self.backup(batch, self.next_value(state, batch, backup_key))
        critic, metrics = fit_critic(state.critic, self.adam(self.critic_rate), batch, backup)
        drawn = latents(1, batch.actions, self.latent_limit, shift_key)
        proposed = autoencoder.net.propose(weighted.observations, drawn)
        shift, loss, _ = state.shift.descend(
            shift_loss, self.adam(self.actor_rate), critic.net, weighted.observations, proposed
        )
        targets = polyak(
            (state.target, state.target_shift), (critic.net, shift.net), self.target_rate
        )
        metrics |= {"autoencoder_loss": model_loss, "actor_loss": loss}
        return State(autoencoder, shift, critic, *targets, state.latents), metrics
