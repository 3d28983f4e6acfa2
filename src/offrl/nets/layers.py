"""Linear maps, MLPs, layer normalisation and dropout."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Activation = Literal["relu", "gelu", "silu"]


def standardised(x: Array, axis: int = -1) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + 1e-5)


def beside(observations: Float[Array, "batch a"], drawn: Float[Array, "*draw batch b"]) -> Array:
    """Each of `drawn` joined to its observation."""
    repeated = jnp.broadcast_to(observations, (*drawn.shape[:-1], observations.shape[-1]))
    return jnp.concatenate([repeated, drawn], axis=-1)


def looked_up(table: Float[Array, "rows width"], rows: Array, *, learning: bool) -> Array:
    """The `rows` of `table`, where the first and the last stand for those beyond them."""
    rows = rows.clip(0, len(table) - 1)
    if learning and jax.default_backend() == "gpu":
        # Indexing's gradient is a scatter-add, which crawls on a GPU in jaxlib 0.10.2 and 0.11.0.
        return jax.nn.one_hot(rows, len(table)) @ table
    return table[rows]


class Linear(eqx.Module):
    """A linear map with a bias, along the last axis."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, *, key: PRNGKeyArray) -> None:
        # A random bias too: with none, every ReLU would be dead at the mean observation.
        limit = 1 / math.sqrt(max(inputs, 1))
        values = jax.random.uniform(key, (inputs + 1, outputs), minval=-limit, maxval=limit)
        self.weight, self.bias = values[:-1], values[-1]

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return (rows @ self.weight + self.bias[None]).reshape(*x.shape[:-1], -1)


class MLP(eqx.Module):
    """Linear maps of the given sizes, inputs first, with an activation between them."""

    layers: list[Linear]
    normalised: bool = eqx.field(static=True)
    """Standardise each hidden layer before its activation."""
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        key: PRNGKeyArray,
        normalised: bool = False,
        activation: Activation = "relu",
    ) -> None:
        self.normalised, self.activation = normalised, activation
        keys = jax.random.split(key, len(sizes) - 1)
        self.layers = [Linear(*pair, key=k) for pair, k in zip(pairwise(sizes), keys, strict=True)]

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        for layer in self.layers[:-1]:
            rows = self.activated(layer(rows))
        return self.layers[-1](rows).reshape(*x.shape[:-1], -1)

    def on_columns(self, x: Float[Array, "inputs batch"]) -> Float[Array, "outputs batch"]:
        """The same map with the batch last, which a CPU differentiates faster if it is long."""
        for layer in self.layers[:-1]:
            x = self.activated(layer.weight.T @ x + layer.bias[:, None], axis=0)
        return self.layers[-1].weight.T @ x + self.layers[-1].bias[:, None]

    def activated(self, x: Array, axis: int = -1) -> Array:
        x = standardised(x, axis) if self.normalised else x
        return getattr(jax.nn, self.activation)(x)


class LayerNorm(eqx.Module):
    """Layer normalisation along the last axis, with a learned scale and shift."""

    scale: Float[Array, " width"]
    shift: Float[Array, " width"]

    def __init__(self, width: int) -> None:
        self.scale, self.shift = jnp.ones(width), jnp.zeros(width)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        standard = standardised(x.reshape(-1, x.shape[-1]))
        return (standard * self.scale[None] + self.shift[None]).reshape(x.shape)


def dropout(x: Array, rate: float, *, key: PRNGKeyArray | None) -> Array:
    """Zero a share `rate` of `x`; without a key, as when acting, do nothing.

    The mask hashes each element's index, which costs far less on a CPU than JAX's generator.
    """
    if key is None or rate == 0:
        return x
    words = jax.random.key_data(key)
    bits = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape) * jnp.uint32(0x9E3779B1) + words[0]
    bits = (bits ^ (bits >> 16) ^ words[1]) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def split(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """Keys for several dropouts, or none for each when acting."""
    return [None] * count if key is None else list(jax.random.split(key, count))
