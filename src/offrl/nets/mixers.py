"""Token mixers: the part of a sequence block that lets a token see earlier ones."""

import math
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from offrl.nets.layers import Linear, dropout

Tokens = Float[Array, "batch token width"]


class Mixer(Protocol):
    def __call__(
        self,
        tokens: Tokens,
        real: Bool[Array, "batch token"],
        outputs: slice,
        *,
        key: PRNGKeyArray | None,
    ) -> Tokens:
        """The mixed tokens at positions `outputs`, each from real tokens up to its own."""


class Attention(eqx.Module):
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int = eqx.field(static=True)
    dropout_rate: float = eqx.field(static=True)

    def __init__(self, width: int, heads: int, dropout_rate: float, *, key: PRNGKeyArray) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(width, width, key=k) for k in jax.random.split(key, 4)
        )
        self.heads, self.dropout_rate = heads, dropout_rate

    def __call__(
        self,
        tokens: Tokens,
        real: Bool[Array, "batch token"],
        outputs: slice,
        *,
        key: PRNGKeyArray | None,
    ) -> Tokens:
        batch, count, width = tokens.shape

        def by_head(x: Tokens) -> Float[Array, "batch head token part"]:
            return x.reshape(batch, -1, self.heads, width // self.heads).swapaxes(1, 2)

        queries, keys = by_head(self.query(tokens[:, outputs])), by_head(self.key(tokens))
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, keys) / math.sqrt(width // self.heads)
        lag = (np.arange(count)[outputs, None] - np.arange(count))[None, None]
        # Padding sees itself, since a row with nothing to see would be NaN.
        visible = ((lag > 0) & real[:, None, None, :]) | (lag == 0)
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        weights = dropout(weights, self.dropout_rate, key=key)
        mixed = jnp.einsum("bhqk,bhkd->bhqd", weights, by_head(self.value(tokens)))
        return self.output(mixed.swapaxes(1, 2).reshape(batch, -1, width))
