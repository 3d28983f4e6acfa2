"""Bi-directional Decision Transformer (Furuta, Matsuo and Gu, 2022).

DT whose token in place of the return-to-go is what a second transformer makes of the states from t
on, which it reads backwards. To act, it is given the example's states.
"""

from typing import Annotated, ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from pydantic import Field

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Spec
from offrl.algorithms.conditioning import Statistic
from offrl.algorithms.presets import by_preset
from offrl.algorithms.sequence.base import Supervised, attention
from offrl.data.buffer import Buffer
from offrl.data.segments import Batch, segments
from offrl.nets.layers import LayerNorm, Linear
from offrl.nets.sequence import SequenceModel
from offrl.nets.summaries import Backwards


@final
class BDT(Supervised):
    """Bi-directional DT: imitate one example, of which it learns its own summary."""

    takes: ClassVar = ("discrete",)
    presets: ClassVar = {
        "steps": by_preset(100_000, fast=10_000),
        "batch_size": by_preset(64, fast=96),
    }

    context: shared.Context = by_preset(20, fast=3)
    blocks: shared.Blocks = by_preset(3, fast=2)
    width: shared.Width = by_preset(128, fast=64)
    heads: shared.Heads = 1
    action_tokens: shared.ActionTokens = by_preset(True, fast=False)
    timestep_embedding: shared.TimestepEmbedding = True
    return_head: shared.ReturnHead = False
    dropout: shared.Dropout = by_preset(0.1, fast=0.0)
    optimiser_kind: shared.OptimiserKind = "adamw"
    learning_rate: shared.LearningRate = by_preset(1e-4, fast=3e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    warmup: shared.Warmup = by_preset(10_000, fast=200)
    weight_decay: shared.WeightDecay = 1e-4
    gradient_norm: shared.GradientNorm = 0.25
    return_scale: shared.ReturnScale = by_preset(1000.0, fast="auto", maze="auto")
    sample_actions: shared.SampleActions = by_preset(False, paper_discrete=True)
    summary_size: shared.SummarySize = 16
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = (32, 64, 64)
    ahead: Count = by_preset(20, fast=5)
    """States beyond the window that the summary reads."""
    summary_blocks: Count = by_preset(3, fast=1)
    """Residual blocks of the second transformer."""
    jitter: Annotated[int, Field(ge=0)] = by_preset(0, fast=30)
    """Train on summaries up to this many steps out of line, so that none gives away the action."""

    @property
    def conditioning(self) -> Statistic:
        return Statistic(is_marked=True, ahead=self.ahead)

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        return self.assembled(key, spec, attention(self), embedding=self.summariser)

    def summariser(self, spec: Spec, key: PRNGKeyArray) -> Backwards:
        keys = iter(jax.random.split(key, 4 + 2 * self.summary_blocks))
        return Backwards(
            state_embedding=Linear(spec.condition_size, self.width, key=next(keys)),
            timestep_embedding=self.timestep_table(spec, next(keys)),
            blocks=[
                self.block(attention(self), n, keys, "relu") for n in range(self.summary_blocks)
            ],
            norm=LayerNorm(self.width),
            summary=Linear(self.width, self.summary_size, key=next(keys)),
            embed=Linear(self.summary_size, self.width, key=next(keys)),
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        start_key, shift_key = jax.random.split(key)
        windows = buffer.windows(self.batch_size, self.context, key=start_key)
        ends = windows.rows[:, -1]
        shifts = jax.random.randint(shift_key, ends.shape, -self.jitter, self.jitter + 1)
        offsets = jnp.arange(1 - self.context, self.ahead + 1)
        shown = segments(buffer, (ends + shifts).clip(*buffer.bounds(ends)), offsets)
        return windows._replace(conditions=shown.conditions)
