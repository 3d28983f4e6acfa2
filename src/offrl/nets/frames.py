"""The convolutional encoder for stacks of frames, and networks that may begin with one."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.nets.layers import MLP, Linear

KERNELS_AND_STRIDES = ((8, 4), (4, 2), (3, 1))

Images = Float[Array, "batch height width channel"]


class Frames(NamedTuple):
    """Observations of shape (stack, *shape), and the channels of the convolutions to read them."""

    shape: tuple[int, ...]
    stack: int
    channels: tuple[int, ...]


Inputs = int | Frames
"""What a network observes: so many columns, or frames."""


class Convolution2D(eqx.Module):
    """Unpadded, as one matrix product: lax.conv is many times slower on a CPU inside a scan."""

    weight: Float[Array, "block place_and_output"]
    bias: Float[Array, " output"]
    stride: int = eqx.field(static=True)
    reach: int = eqx.field(static=True)
    """The kernel's side, in blocks of `stride` pixels."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, *, key: PRNGKeyArray
    ) -> None:
        self.stride, self.reach = stride, kernel // stride
        shape = (stride**2 * inputs, self.reach**2 * outputs)
        self.weight = jax.random.normal(key, shape) * math.sqrt(2 / (kernel**2 * inputs))
        self.bias = jnp.zeros(outputs)

    def __call__(self, x: Images) -> Images:
        count, stride, reach = x.shape[0], self.stride, self.reach
        rows, columns = x.shape[1] // stride, x.shape[2] // stride
        blocks = x[:, : rows * stride, : columns * stride]
        blocks = blocks.reshape(count, rows, stride, columns, -1).swapaxes(2, 3)
        # What each block adds to the output from each of the places that it can have in a kernel.
        shares = blocks.reshape(-1, len(self.weight)) @ self.weight
        shares = shares.reshape(count, rows, columns, reach, reach, -1)
        total = self.bias[None, None, None]
        for i, j in product(range(reach), repeat=2):
            total += shares[:, i : rows - reach + 1 + i, j : columns - reach + 1 + j, i, j]
        return total


class FrameEncoder(eqx.Module):
    """DQN's three ReLU convolutions, then a linear map."""

    convolutions: list[Convolution2D]
    output: Linear
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, frames: Frames, outputs: int, *, key: PRNGKeyArray) -> None:
        self.shape, self.convolutions = frames.shape, []
        example = jnp.zeros((1, frames.stack, *frames.shape))
        _, height, width, inputs = _channels_last(example).shape
        for channels, (kernel, stride) in zip(frames.channels, KERNELS_AND_STRIDES, strict=True):
            key, own = jax.random.split(key)
            self.convolutions.append(Convolution2D(inputs, channels, kernel, stride, key=own))
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            inputs = channels
        self.output = Linear(height * width * inputs, outputs, key=key)

    def __call__(self, stacks: Array) -> Float[Array, "*batch output"]:
        batch = stacks.shape[: -1 - len(self.shape)]
        x = _channels_last(stacks.reshape(-1, *stacks.shape[len(batch) :]))
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return self.output(x.reshape(*batch, -1))


def _channels_last(stacks: Array) -> Images:
    if stacks.ndim == 5 and stacks.shape[4] < stacks.shape[2]:
        stacks = jnp.moveaxis(stacks, -1, 2)
    return jnp.moveaxis(stacks.reshape(stacks.shape[0], -1, *stacks.shape[-2:]), 1, -1)


class FrameNet(eqx.Module):
    """An MLP whose first hidden layer is a frame encoder."""

    encoder: FrameEncoder
    rest: MLP

    def __call__(self, stacks: Array) -> Array:
        return self.rest(self.rest.activated(self.encoder(stacks)))


Network = Linear | MLP | FrameNet


def network(
    inputs: Inputs,
    hidden: Sequence[int],
    outputs: int,
    *,
    key: PRNGKeyArray,
    normalised: bool = False,
    start: float | None = None,
) -> Network:
    """An MLP, which begins with convolutions if `inputs` are frames.

    With `start`, its outputs begin near that value.
    """
    if not hidden and isinstance(inputs, int):
        return Linear(inputs, outputs, key=key)
    sizes = (*hidden, outputs) if isinstance(inputs, Frames) else (inputs, *hidden, outputs)
    mlp = MLP(sizes, key=key, normalised=normalised)
    if start is not None:
        mlp = eqx.tree_at(lambda net: net.layers[-1].bias, mlp, jnp.full(outputs, start, "f"))
    if isinstance(inputs, Frames):
        return FrameNet(FrameEncoder(inputs, hidden[0], key=jax.random.fold_in(key, 1)), mlp)
    return mlp


def encoder(inputs: Inputs, outputs: int, *, key: PRNGKeyArray) -> Linear | FrameEncoder:
    if isinstance(inputs, Frames):
        return FrameEncoder(inputs, outputs, key=key)
    return Linear(inputs, outputs, key=key)
