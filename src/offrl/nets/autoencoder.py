"""A conditional variational autoencoder of the logged actions, which proposes others like them."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.nets.layers import MLP, beside

LATENTS_PER_ACTION = 2


class ActionAutoencoder(eqx.Module):
    encoder: MLP
    decoder: MLP

    def __init__(
        self, observation: int, hidden: Sequence[int], action: int, *, key: PRNGKeyArray
    ) -> None:
        encoder_key, decoder_key = jax.random.split(key)
        latent = LATENTS_PER_ACTION * action
        self.encoder = MLP((observation + action, *hidden, 2 * latent), key=encoder_key)
        self.decoder = MLP((observation + latent, *hidden, action), key=decoder_key)

    def loss(self, observations: Array, actions: Array, weight: float, key: PRNGKeyArray) -> Array:
        """The squared error, plus `weight` times the latent's divergence from a standard normal."""
        mean, log_std = jnp.split(self.encoder(beside(observations, actions)), 2, axis=-1)
        log_std = log_std.clip(-4, 15)
        latents = mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape)
        error = jnp.square(jnp.tanh(self.decoder(beside(observations, latents))) - actions)
        divergence = (jnp.exp(2 * log_std) + jnp.square(mean) - 1) / 2 - log_std
        return error.mean() + weight * divergence.mean()

    def propose(
        self, observations: Array, latents: Float[Array, "draw batch latent"]
    ) -> Float[Array, "draw batch action"]:
        """Actions before their tanh."""
        return self.decoder(beside(observations, latents))
