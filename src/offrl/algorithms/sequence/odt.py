"""Online Decision Transformer (Zheng, Zhang and Grover, 2022).

The head is a tanh-Gaussian or categorical, whose entropy is held above a target, so that the policy
can explore in `offrl finetune`.
"""

from functools import partial
from typing import Any, ClassVar, final

from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Spec
from offrl.algorithms.presets import by_preset
from offrl.algorithms.sequence.base import EntropyConstrained, attention
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor
from offrl.nets.sequence import SequenceModel


@final
class ODT(EntropyConstrained):
    """Online DT: a stochastic Decision Transformer that `offrl finetune` can continue online."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(5000, fast=10_000, fast_frames=6000, paper_frames=20_000),
        "batch_size": by_preset(256, fast=96, fast_frames=32, paper_frames=128),
    }

    context: shared.Context = by_preset(20, fast=3, fast_frames=2, paper_frames=30)
    blocks: shared.Blocks = by_preset(4, fast=2, paper_frames=6)
    width: shared.Width = by_preset(512, fast=64, paper_frames=128)
    heads: shared.Heads = by_preset(4, fast=1, paper_frames=8)
    action_tokens: shared.ActionTokens = by_preset(True, fast=False)
    timestep_embedding: shared.TimestepEmbedding = False
    return_head: shared.ReturnHead = False
    dropout: shared.Dropout = by_preset(0.1, fast=0.05, fast_frames=0.0)
    optimiser_kind: shared.OptimiserKind = by_preset("lamb", fast="adamw")
    learning_rate: shared.LearningRate = by_preset(
        1e-4, fast=3e-3, fast_frames=1e-3, paper_frames=6e-4
    )
    schedule: shared.Schedule = by_preset("constant", fast="cosine", paper_frames="cosine")
    warmup: shared.Warmup = by_preset(10_000, fast=200, paper_frames=100)
    weight_decay: shared.WeightDecay = by_preset(5e-4, paper_frames=0.1)
    gradient_norm: shared.GradientNorm = by_preset(0.25, paper_frames=1.0)
    return_scale: shared.ReturnScale = by_preset(
        1000.0, fast="auto", maze="auto", paper_frames="auto"
    )
    sample_actions: shared.SampleActions = by_preset(False, paper_discrete=True)
    target_entropy: shared.TargetEntropy = -1.0
    multiplier_rate: shared.MultiplierRate = by_preset(1e-4, fast=1e-3)
    acting_context: shared.ActingContext = by_preset(5, fast="all")
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))

    @property
    def history(self) -> int:
        return self.context if self.acting_context == "all" else self.acting_context

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        head = partial(SquashedActor, smooth=True)
        return self.assembled(key, spec, attention(self), head=head)

    def explore(self, actor: Any, history: Batch, memory: Any, noise: Array) -> tuple[Array, Any]:
        return actor.head.explore(actor.features(history)[:, -1], noise), memory
