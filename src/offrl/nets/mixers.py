"""Token mixers: the part of a sequence block that lets a token see earlier ones.

Each gives the mixed tokens at the positions `outputs`, from unmasked tokens up to their own.
"""

import math
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from offrl.nets.layers import Linear, dropout

Tokens = Float[Array, "batch token width"]
Mask = Bool[Array, "batch token"]
Weights = Float[Array, "batch head output token"]


class Mixer(Protocol):
    def __call__(
        self, tokens: Tokens, mask: Mask, outputs: slice, *, key: PRNGKeyArray | None
    ) -> Tokens: ...


class QueryKeyScores(eqx.Module):
    """Attention scores that depend on the tokens."""

    query: Linear
    key: Linear
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray) -> None:
        self.query, self.key = (Linear(width, width, key=k) for k in jax.random.split(key))
        self.heads = heads

    def __call__(self, tokens: Tokens, outputs: slice) -> Weights:
        queries = _by_head(self.query(tokens[:, outputs]), self.heads)
        keys = _by_head(self.key(tokens), self.heads)
        return jnp.einsum("bhqd,bhkd->bhqk", queries, keys) / math.sqrt(keys.shape[-1])


class LearnedScores(eqx.Module):
    """Attention scores that are parameters, one for each pair of slots in the window."""

    table: Float[Array, "token token"]

    def __init__(self, tokens: int) -> None:
        self.table = jnp.zeros((tokens, tokens))

    def __call__(self, tokens: Tokens, outputs: slice) -> Weights:
        return self.table[None, None, outputs]


class Attention(eqx.Module):
    scores: QueryKeyScores | LearnedScores
    value: Linear
    output: Linear
    dropout_rate: float = eqx.field(static=True)

    def __init__(
        self,
        scores: QueryKeyScores | LearnedScores,
        width: int,
        dropout_rate: float,
        *,
        key: PRNGKeyArray,
    ) -> None:
        self.scores, self.dropout_rate = scores, dropout_rate
        self.value, self.output = (Linear(width, width, key=k) for k in jax.random.split(key))

    def weights(self, tokens: Tokens, mask: Mask, outputs: slice) -> Weights:
        positions = np.arange(tokens.shape[1])
        lag = (positions[outputs, None] - positions)[None, None]
        # Padding sees itself, since a row with nothing to see would be NaN.
        visible = ((lag > 0) & mask[:, None, None, :]) | (lag == 0)
        return jax.nn.softmax(jnp.where(visible, self.scores(tokens, outputs), -jnp.inf))

    def __call__(
        self, tokens: Tokens, mask: Mask, outputs: slice, *, key: PRNGKeyArray | None
    ) -> Tokens:
        weights = dropout(self.weights(tokens, mask, outputs), self.dropout_rate, key=key)
        values = _by_head(self.value(tokens), weights.shape[1])
        mixed = jnp.einsum("bhqk,bhkd->bhqd", weights, values)
        return self.output(mixed.swapaxes(1, 2).reshape(tokens.shape[0], -1, tokens.shape[-1]))


def _by_head(x: Tokens, heads: int) -> Float[Array, "batch head token part"]:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


class Convolution(eqx.Module):
    """Causal and depthwise, with a filter bank for each kind of output token."""

    filters: Float[Array, "lag kind width"]
    bias: Float[Array, "kind width"]

    def __init__(self, width: int, kinds: int, window: int, *, key: PRNGKeyArray) -> None:
        limit = 1 / math.sqrt(window)
        values = jax.random.uniform(key, (window + 1, kinds, width), minval=-limit, maxval=limit)
        self.filters, self.bias = values[:-1], values[-1]

    def __call__(
        self, tokens: Tokens, mask: Mask, outputs: slice, *, key: PRNGKeyArray | None
    ) -> Tokens:
        (window, kinds, _), count = self.filters.shape, tokens.shape[1]
        repeats = (count // kinds, 1)
        padded = jnp.pad(jnp.where(mask[..., None], tokens, 0), ((0, 0), (window - 1, 0), (0, 0)))
        mixed = jnp.tile(self.bias, repeats)[None, outputs]
        # Shifted multiply-adds: on a CPU, a depthwise lax.conv costs many times more.
        for lag in range(min(window, count)):
            shifted = padded[:, window - 1 - lag : window - 1 - lag + count]
            mixed += jnp.tile(self.filters[lag], repeats)[None, outputs] * shifted[:, outputs]
        return mixed
