"""Decision ConvFormer (Kim, Lee, Kim and Sung, 2024).

DT with attention replaced by a short causal convolution over the interleaved tokens:
    out[p, c] = bias[k, c] + Σ_lag filter[lag, k, c] · x[p − lag, c]
where k is the kind of token p: return, state or action.
"""

from typing import ClassVar, final

from jaxtyping import PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Spec
from offrl.algorithms.conditioning import Conditioning, chosen_statistic
from offrl.algorithms.presets import by_preset
from offrl.algorithms.sequence.base import Supervised, convolution
from offrl.nets.sequence import SequenceModel


@final
class DC(Supervised):
    """Decision ConvFormer: DT with a short causal convolution in place of attention."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(100_000, fast=15_000, fast_frames=6000, paper_frames=40_000),
        "batch_size": by_preset(64, fast=96, fast_frames=32, paper_frames=128),
    }

    context: shared.Context = by_preset(8, fast=3, fast_frames=2)
    blocks: shared.Blocks = by_preset(3, fast=2, paper_frames=6)
    width: shared.Width = by_preset(256, fast=64, paper_frames=128)
    window: shared.Window = 6
    action_tokens: shared.ActionTokens = by_preset(True, fast=False)
    timestep_embedding: shared.TimestepEmbedding = True
    return_head: shared.ReturnHead = False
    dropout: shared.Dropout = by_preset(0.1, fast=0.0)
    optimiser_kind: shared.OptimiserKind = "adamw"
    learning_rate: shared.LearningRate = by_preset(
        1e-4, fast=3e-3, fast_frames=1e-3, paper_frames=6e-4
    )
    schedule: shared.Schedule = by_preset("constant", fast="cosine", paper_frames="cosine")
    warmup: shared.Warmup = by_preset(10_000, fast=200, paper_frames=100)
    weight_decay: shared.WeightDecay = by_preset(1e-4, fast=0.1, paper_frames=0.1)
    gradient_norm: shared.GradientNorm = by_preset(0.25, paper_frames=1.0)
    return_scale: shared.ReturnScale = by_preset(
        1000.0, fast="auto", maze="auto", paper_frames="auto"
    )
    sample_actions: shared.SampleActions = by_preset(False, paper_discrete=True)
    feature: shared.Feature = "reward"
    aggregator: shared.Aggregator = "sum"
    bins: shared.Bins = 30
    histogram_discount: shared.HistogramDiscount = 1.0
    counts: shared.Counts = False
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))

    @property
    def conditioning(self) -> Conditioning:
        return chosen_statistic(self)

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        return self.assembled(key, spec, convolution(self), "gelu")
