"""The one sequence model. Methods differ in the parts that they give it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.data.segments import Batch
from offrl.nets.layers import MLP, LayerNorm, Linear, dropout, looked_up, split
from offrl.nets.mixers import Attention, Mask, Mixer, Tokens, Weights

DECIDING_TOKEN = 1
"""Of a step's tokens, the first that has seen both the return and the state."""
EVERY = slice(None)


class Block(eqx.Module):
    """Pre-norm residual block: mix across tokens, then an MLP on each, if it has one."""

    mixer_norm: LayerNorm
    mixer: Mixer
    mlp_norm: LayerNorm | None
    mlp: MLP | None
    dropout_rate: float = eqx.field(static=True)

    def __init__(self, mixer: Mixer, mlp: MLP | None, width: int, dropout_rate: float) -> None:
        self.mixer_norm, self.mixer = LayerNorm(width), mixer
        self.mlp_norm, self.mlp = (None if mlp is None else LayerNorm(width)), mlp
        self.dropout_rate = dropout_rate

    def __call__(
        self, tokens: Tokens, mask: Mask, outputs: slice, *, key: PRNGKeyArray | None
    ) -> Tokens:
        mixer_key, mixed_key, mlp_key = split(key, 3)
        mixed = self.mixer(self.mixer_norm(tokens), mask, outputs, key=mixer_key)
        tokens = tokens[:, outputs] + dropout(mixed, self.dropout_rate, key=mixed_key)
        return self.each_token(tokens, key=mlp_key)

    def each_token(self, tokens: Array, *, key: PRNGKeyArray | None) -> Array:
        if self.mlp is None or self.mlp_norm is None:
            return tokens
        return tokens + dropout(self.mlp(self.mlp_norm(tokens)), self.dropout_rate, key=key)


class ConditionEmbedding(eqx.Module):
    """Conditions each step on a statistic of its future, by default the reward still to come."""

    embed: Linear

    def __call__(self, windows: Batch, key: PRNGKeyArray | None) -> Tokens:
        given = windows.conditions
        return self.embed(windows.returns_to_go[..., None] if given is None else given)


class ReturnHead(eqx.Module):
    """Predicts the return-to-go; as a probability, if that is always 0 or 1."""

    linear: Linear
    binary: bool = eqx.field(static=True)

    def __call__(self, features: Array) -> Array:
        output = self.linear(features)[..., 0]
        return jax.nn.sigmoid(output) if self.binary else output

    def error(self, features: Array, returns_to_go: Array) -> Array:
        output = self.linear(features)[..., 0]
        if self.binary:
            return optax.sigmoid_binary_cross_entropy(output, returns_to_go)
        return jnp.square(output - returns_to_go)


class SequenceModel(eqx.Module):
    """Gives each step features, from which the head makes that step's action."""

    conditioning: Callable[[Batch, PRNGKeyArray | None], Tokens]
    encoder: Callable[[Array], Tokens]
    action_embedding: Linear | None
    joiner: Linear | None
    """Makes one token of a step's condition, state and previous action, where tokens are joined."""
    timestep_embedding: Float[Array, "horizon width"] | None
    input_norm: LayerNorm
    blocks: list[Block]
    output_norm: LayerNorm
    head: Any
    return_head: ReturnHead | None
    dropout_rate: float = eqx.field(static=True)
    state_first: bool = eqx.field(static=True, default=False)
    """The state's token comes before the return's, and so can predict it."""

    @property
    def kinds(self) -> tuple[str, ...]:
        """A step's tokens, in order."""
        if self.joiner:
            return ("step",)
        first = ("state", "return") if self.state_first else ("return", "state")
        return first if self.action_embedding is None else (*first, "action")

    def __call__(self, windows: Batch, *, key: PRNGKeyArray | None = None) -> Array:
        return self.head(self.features(windows, key=key))

    def features(
        self, windows: Batch, *, key: PRNGKeyArray | None = None, read: slice | None = None
    ) -> Tokens:
        """At the tokens `read`; by default at each step's deciding token."""
        input_key, *block_keys, conditioning_key = split(key, len(self.blocks) + 2)
        tokens, mask = self._tokens(windows, conditioning_key)
        tokens = dropout(tokens, self.dropout_rate, key=input_key)
        for block, block_key in zip(self.blocks[:-1], block_keys, strict=False):
            tokens = block(tokens, mask, EVERY, key=block_key)
        # The last block computes no tokens that are not read.
        read = read or (EVERY if self.joiner else slice(DECIDING_TOKEN, None, len(self.kinds)))
        return self.output_norm(self.blocks[-1](tokens, mask, read, key=block_keys[-1]))

    def step(self, windows: Batch, memories: list[Array]) -> tuple[Array, list[Array]]:
        """The newest step's features, for recurrent mixers, whose memories hold all before it."""
        token, updated = self._tokens(windows)[0][:, -1], []
        for block, memory in zip(self.blocks, memories, strict=True):
            mixer: Any = block.mixer
            mixed, memory = mixer.step(block.mixer_norm(token), memory)
            token = block.each_token(token + mixed, key=None)
            updated.append(memory)
        return self.output_norm(token), updated

    def attention_weights(self, windows: Batch) -> dict[int, Weights]:
        """Of each block that has attention, by its position."""
        (tokens, mask), weights = self._tokens(windows), {}
        for position, block in enumerate(self.blocks):
            if isinstance(block.mixer, Attention):
                weights[position] = block.mixer.weights(block.mixer_norm(tokens), mask, EVERY)
            tokens = block(tokens, mask, EVERY, key=None)
        return weights

    def _tokens(self, windows: Batch, key: PRNGKeyArray | None = None) -> tuple[Tokens, Mask]:
        parts = [self.conditioning(windows, key), self.encoder(windows.observations)]
        if self.state_first:
            parts.reverse()
        if self.action_embedding is not None:
            actions = windows.actions
            if self.joiner:
                known = jnp.where(windows.mask[..., None], actions, 0)
                actions = jnp.concatenate([0 * known[:, :1], known[:, :-1]], axis=1)
            parts.append(self.action_embedding(actions))
        if self.joiner:
            parts = [self.joiner(jnp.concatenate(parts, axis=-1))]
        tokens = jnp.stack(parts, axis=2)
        if (table := self.timestep_embedding) is not None:
            tokens += looked_up(table, windows.timesteps, learning=key is not None)[:, :, None]
        tokens = tokens.reshape(tokens.shape[0], -1, tokens.shape[-1])
        return self.input_norm(tokens), jnp.repeat(windows.mask, len(parts), axis=1)


def without_returns(windows: Batch) -> Batch:
    """What the return head is shown, since the return tokens hold its answer."""
    returns, conditions = jax.tree.map(jnp.zeros_like, (windows.returns_to_go, windows.conditions))
    return windows._replace(returns_to_go=returns, conditions=conditions)
