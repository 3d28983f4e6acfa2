"""Networks that learn what to say of an example."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.data.segments import Batch
from offrl.nets.layers import MLP, LayerNorm, Linear, looked_up, split
from offrl.nets.mixers import Tokens
from offrl.nets.sequence import EVERY, Block


class Backwards(eqx.Module):
    """A causal transformer over the example's states in reverse, so each sees only its future."""

    state_embedding: Linear
    timestep_embedding: Float[Array, "horizon width"] | None
    blocks: list[Block]
    norm: LayerNorm
    summary: Linear
    embed: Linear

    def __call__(self, windows: Batch, key: PRNGKeyArray | None) -> Tokens:
        states, context = windows.conditions, windows.mask.shape[1]
        assert states is not None
        ahead, tokens = states.shape[1] - context, self.state_embedding(states)
        if (table := self.timestep_embedding) is not None:
            steps = windows.timesteps[:, -1:] + jnp.arange(1 - context, ahead + 1)[None]
            tokens += looked_up(table, steps, learning=key is not None)
        tokens, mask = tokens[:, ::-1], states[:, ::-1, -1] > 0
        for block, own in zip(self.blocks, split(key, len(self.blocks)), strict=True):
            outputs = slice(ahead, None) if block is self.blocks[-1] else EVERY
            tokens = block(tokens, mask, outputs, key=own)
        return self.embed(self.summary(self.norm(tokens[:, ::-1])))


class LearnedFeature(eqx.Module):
    """Conditions on sums of `encoder`'s features. The discriminator, or decoder, trains it."""

    encoder: MLP
    discriminator: MLP | None
    embed: Linear
    unit: float = eqx.field(static=True)

    def __call__(self, windows: Batch, key: PRNGKeyArray | None) -> Tokens:
        assert windows.conditions is not None
        return self.embed(windows.conditions / self.unit)


class LSTM(eqx.Module):
    """Reads a sequence, and gives a linear map of its last hidden state."""

    gates: Linear
    output: Linear

    def __init__(self, inputs: int, width: int, outputs: int, *, key: PRNGKeyArray) -> None:
        gates_key, output_key = jax.random.split(key)
        self.gates = Linear(inputs + width, 4 * width, key=gates_key)
        self.output = Linear(width, outputs, key=output_key)

    def __call__(self, steps: Float[Array, "batch step input"]) -> Float[Array, "batch output"]:
        def read(memory: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
            hidden, cell = memory
            admit, keep, new, show = jnp.split(self.gates(jnp.hstack([step, hidden])), 4, axis=1)
            cell = jax.nn.sigmoid(keep + 1) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
            return (jax.nn.sigmoid(show) * jnp.tanh(cell), cell), None

        empty = jnp.zeros((len(steps), len(self.output.weight)))
        return self.output(jax.lax.scan(read, (empty, empty), steps.swapaxes(0, 1))[0][0])
