"""What BCQ and BEAR share: latents for proposing actions, and a backup over candidates."""

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms.base import Values
from offrl.data.segments import Batch
from offrl.nets.autoencoder import LATENTS_PER_ACTION, ActionAutoencoder

LOWER_CRITICS_SHARE = 0.75


def best_candidate(q: Float[Array, "2 draw batch"]) -> Values:
    return (LOWER_CRITICS_SHARE * q.min(0) + (1 - LOWER_CRITICS_SHARE) * q.max(0)).max(0)


def autoencoder_loss(
    net: ActionAutoencoder, batch: Batch, weight: float, key: PRNGKeyArray
) -> tuple[Array, None]:
    return net.loss(batch.observations, batch.actions, weight, key), None


def latents(draws: int, like: Array, limit: float, key: PRNGKeyArray) -> Array:
    """`draws` clipped latents for each of the actions `like`."""
    noise = jax.random.normal(key, (draws, len(like), LATENTS_PER_ACTION * like.shape[-1]))
    return noise.clip(-limit, limit)
