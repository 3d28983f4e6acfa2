"""A diagonal S4 layer: a convolution over the whole episode in training, a recurrence in acting.

h_t = Ā h_{t−1} + B̄ u_t,   y_t = 2 Re(C · h_t) + D u_t
with A_n = −½ + iπn, Ā = exp(ΔA) and B̄ = (Ā − 1) / A.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.nets.layers import Linear
from offrl.nets.mixers import Mask, Tokens

SMALLEST_STEP, LARGEST_STEP = 0.001, 0.1

Hidden = Float[Array, "batch 2 width mode"]
"""Real and imaginary parts, since ONNX has no complex arithmetic."""


class StateSpace(eqx.Module):
    log_step: Float[Array, " width"]
    readout: Float[Array, "2 width mode"]
    """The real and imaginary parts of C."""
    skip: Float[Array, " width"]
    output: Linear

    def __init__(self, width: int, state_size: int, *, key: PRNGKeyArray) -> None:
        step_key, readout_key, skip_key, output_key = jax.random.split(key, 4)
        low, high = math.log(SMALLEST_STEP), math.log(LARGEST_STEP)
        self.log_step = jax.random.uniform(step_key, (width,), minval=low, maxval=high)
        # Modes come in conjugate pairs, of which one is stored.
        self.readout = jax.random.normal(readout_key, (2, width, state_size // 2)) / math.sqrt(2)
        self.skip = jax.random.normal(skip_key, (width,))
        self.output = Linear(width, width, key=output_key)

    def _discretised(self) -> tuple[Array, Array, Array]:
        """ΔA, B̄ and C, each of shape (width, mode)."""
        poles = (-0.5 + 1j * math.pi * jnp.arange(self.readout.shape[-1], dtype=jnp.float32))[None]
        exponents = jnp.exp(self.log_step)[:, None] * poles
        return exponents, jnp.expm1(exponents) / poles, jax.lax.complex(*self.readout)

    def kernel(self, length: int) -> Float[Array, "width lag"]:
        """What an input `lag` steps ago adds to the output, the skip included."""
        exponents, inflow, readout = self._discretised()
        # Ā^(side·i + j) = Ā^(side·i) Ā^j, so a matrix product replaces most exponentials.
        side = math.isqrt(length - 1) + 1
        powers = exponents[..., None] * jnp.arange(side, dtype=jnp.float32)[None, None]
        coarse, fine = (readout * inflow)[..., None] * jnp.exp(side * powers), jnp.exp(powers)
        left = jnp.concatenate([coarse.real, -coarse.imag], axis=1)
        right = jnp.concatenate([fine.real, fine.imag], axis=1)
        kernel = 2 * jnp.einsum("wmi,wmj->wij", left, right).reshape(len(left), -1)
        return kernel[:, :length].at[:, 0].add(self.skip)

    def __call__(
        self, tokens: Tokens, mask: Mask, outputs: slice, *, key: PRNGKeyArray | None
    ) -> Tokens:
        length = tokens.shape[1]
        size = 2 ** (2 * length - 1).bit_length()  # zeros keep the end from wrapping to the start
        inputs = jnp.where(mask[..., None], tokens, 0).swapaxes(1, 2)
        spectrum = jnp.fft.rfft(inputs, size) * jnp.fft.rfft(self.kernel(length), size)[None]
        return self._activated(
            jnp.fft.irfft(spectrum, size)[..., :length].swapaxes(1, 2)[:, outputs]
        )

    def at_rest(self, count: int) -> Hidden:
        return jnp.zeros((count, *self.readout.shape))

    def step(self, token: Float[Array, "batch width"], hidden: Hidden) -> tuple[Array, Hidden]:
        pole = math.pi * jnp.arange(self.readout.shape[-1], dtype=jnp.float32)[None, None]
        delta = jnp.exp(self.log_step)[None, :, None]
        real, imaginary = (jnp.exp(-delta / 2) * part(delta * pole) for part in (jnp.cos, jnp.sin))
        # B̄u = (Ā − 1) u / A, so h moves to Ā (h + u / A) − u / A.
        inflow = token[..., None] / (0.25 + pole * pole)
        x, y = hidden[:, 0] - inflow / 2, hidden[:, 1] - inflow * pole
        x, y = real * x - imaginary * y + inflow / 2, real * y + imaginary * x + inflow * pole
        mixed = 2 * (self.readout[:1] * x - self.readout[1:] * y).sum(-1) + self.skip[None] * token
        return self._activated(mixed), jnp.stack([x, y], axis=1)

    def _activated(self, mixed: Array) -> Array:
        return jax.nn.gelu(self.output(jax.nn.gelu(mixed)))
