"""The one sequence model. Methods differ in the parts that they give it."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from offrl.data.buffer import Windows
from offrl.nets.layers import MLP, LayerNorm, Linear, dropout, split
from offrl.nets.mixers import Mixer, Tokens

STATE_TOKEN = 1
"""A step's tokens are its condition, its state and, optionally, its action."""


class Block(eqx.Module):
    """Pre-norm residual block: mix across tokens, then an MLP on each."""

    mixer_norm: LayerNorm
    mixer: Mixer
    mlp_norm: LayerNorm
    mlp: MLP
    dropout_rate: float = eqx.field(static=True)

    def __init__(self, mixer: Mixer, width: int, dropout_rate: float, *, key: PRNGKeyArray) -> None:
        self.mixer_norm, self.mixer = LayerNorm(width), mixer
        self.mlp_norm, self.mlp = LayerNorm(width), MLP((width, 4 * width, width), key=key)
        self.dropout_rate = dropout_rate

    def __call__(
        self,
        tokens: Tokens,
        real: Bool[Array, "batch token"],
        outputs: slice,
        *,
        key: PRNGKeyArray | None,
    ) -> Tokens:
        mixer_key, mixed_key, mlp_key = split(key, 3)
        mixed = self.mixer(self.mixer_norm(tokens), real, outputs, key=mixer_key)
        tokens = tokens[:, outputs] + dropout(mixed, self.dropout_rate, key=mixed_key)
        return tokens + dropout(self.mlp(self.mlp_norm(tokens)), self.dropout_rate, key=mlp_key)


class ReturnToGo(eqx.Module):
    """Conditions each step on the reward still to come."""

    embed: Linear

    def __call__(self, windows: Windows) -> Tokens:
        return self.embed(windows.returns_to_go[..., None])


class DeterministicHead(eqx.Module):
    linear: Linear

    def __call__(self, features: Tokens) -> Float[Array, "batch context action"]:
        return jnp.tanh(self.linear(features))


class SequenceModel(eqx.Module):
    """Predicts each step's action from that step's state token."""

    conditioning: Callable[[Windows], Tokens]
    encoder: Callable[[Array], Tokens]
    action_embedding: Linear | None
    timestep_embedding: Float[Array, "horizon width"]
    input_norm: LayerNorm
    blocks: list[Block]
    output_norm: LayerNorm
    head: Callable[[Tokens], Array]
    dropout_rate: float = eqx.field(static=True)

    def __init__(
        self,
        *,
        conditioning: Callable[[Windows], Tokens],
        encoder: Callable[[Array], Tokens],
        action_embedding: Linear | None,
        mixers: Sequence[Mixer],
        head: Callable[[Tokens], Array],
        width: int,
        horizon: int,
        dropout_rate: float,
        key: PRNGKeyArray,
    ) -> None:
        timestep_key, *block_keys = jax.random.split(key, len(mixers) + 1)
        self.conditioning, self.encoder, self.head = conditioning, encoder, head
        self.action_embedding = action_embedding
        self.timestep_embedding = 0.02 * jax.random.normal(timestep_key, (horizon, width))
        self.input_norm, self.output_norm = LayerNorm(width), LayerNorm(width)
        self.blocks = [
            Block(mixer, width, dropout_rate, key=k)
            for mixer, k in zip(mixers, block_keys, strict=True)
        ]
        self.dropout_rate = dropout_rate

    def __call__(self, windows: Windows, *, key: PRNGKeyArray | None = None) -> Array:
        parts = [self.conditioning(windows), self.encoder(windows.observations)]
        if self.action_embedding is not None:
            parts.append(self.action_embedding(windows.actions))
        times = self.timestep_embedding[windows.timesteps.clip(0, len(self.timestep_embedding) - 1)]
        batch, _, width = times.shape
        tokens = (jnp.stack(parts, axis=2) + times[:, :, None]).reshape(batch, -1, width)
        real = jnp.repeat(windows.real, len(parts), axis=1)

        input_key, *block_keys = split(key, len(self.blocks) + 1)
        tokens = dropout(self.input_norm(tokens), self.dropout_rate, key=input_key)
        for block, block_key in zip(self.blocks[:-1], block_keys, strict=False):
            tokens = block(tokens, real, slice(None), key=block_key)
        # Only state tokens are read, so the last block computes no others.
        states = slice(STATE_TOKEN, None, len(parts))
        tokens = self.blocks[-1](tokens, real, states, key=block_keys[-1])
        return self.head(self.output_norm(tokens))
