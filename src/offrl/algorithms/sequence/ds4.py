"""Decision S4 (Bar-David, Zimerman, Nachmani and Wolf, 2023), with diagonal state spaces.

One token per step holds the return-to-go, the state and the previous action. The model trains on
whole episodes, or pieces of `context` steps, and acts by a recurrence that remembers as much.
"""

from typing import Annotated, Any, ClassVar, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Spec
from offrl.algorithms.presets import by_preset
from offrl.algorithms.sequence.base import Supervised
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.nets.mixers import Mixer
from offrl.nets.sequence import SequenceModel
from offrl.nets.state_space import StateSpace


@final
class DS4(Supervised):
    """Decision S4: a state-space model that reads the episode so far. Its batch counts steps."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(100_000, fast=10_000, fast_frames=6000, paper_frames=20_000),
        "batch_size": by_preset(32_000, fast=512, fast_frames=64, paper_frames=3840),
    }

    blocks: shared.Blocks = by_preset(3, fast=2, paper_frames=6)
    width: shared.Width = by_preset(128, fast=64)
    action_tokens: shared.ActionTokens = by_preset(True, fast=False)
    timestep_embedding: shared.TimestepEmbedding = False
    return_head: shared.ReturnHead = False
    dropout: shared.Dropout = by_preset(0.1, fast=0.0)
    optimiser_kind: shared.OptimiserKind = "adamw"
    learning_rate: shared.LearningRate = by_preset(
        1e-4, fast=3e-3, fast_frames=1e-3, paper_frames=6e-4
    )
    schedule: shared.Schedule = by_preset("constant", fast="cosine", paper_frames="cosine")
    warmup: shared.Warmup = by_preset(10_000, fast=200, paper_frames=100)
    weight_decay: shared.WeightDecay = by_preset(1e-4, paper_frames=0.1)
    gradient_norm: shared.GradientNorm = by_preset(0.25, paper_frames=1.0)
    return_scale: shared.ReturnScale = by_preset(
        1000.0, fast="auto", maze="auto", paper_frames="auto"
    )
    sample_actions: shared.SampleActions = by_preset(False, paper_discrete=True)
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))
    context: Count = by_preset(1000, fast=16, fast_frames=4, paper_frames=30)
    """Longer episodes are cut into pieces of this length, in training and in acting."""
    state_size: Annotated[Count, Field(multiple_of=2)] = by_preset(64, fast=8)
    """The size of each channel's hidden state."""

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        def mixer(position: int, key: PRNGKeyArray) -> Mixer:
            return StateSpace(self.width, self.state_size, key=key)

        return self.assembled(key, spec, mixer, None, joins_tokens=True)

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return data.per_row(data.whole) & (data.timesteps % self.context == 0)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        length = min(self.context, buffer.horizon)
        return buffer.windows(max(1, self.batch_size // length), length, key=key)

    @property
    def history(self) -> int:
        return 2  # the newest step, and the action before it

    def fresh_memory(self, actor: Any, count: int) -> list[Array]:
        return [block.mixer.at_rest(count) for block in actor.blocks]

    def newest_features(
        self, model: SequenceModel, history: Batch, memory: Any
    ) -> tuple[Array, Any]:
        # Forget where a training piece would begin, the previous action included.
        # The ONNX converter has no remainder.
        middle = history.timesteps[:, -1:] + 0.5
        goes_on = middle - jnp.floor(middle / self.context) * self.context > 1
        memory = [jnp.where(goes_on[..., None, None], hidden, 0) for hidden in memory]
        mask = jnp.concatenate([goes_on, history.mask[:, -1:]], axis=1)
        return model.step(history._replace(mask=mask), memory)
