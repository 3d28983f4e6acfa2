"""DT-E2E (Furuta, Matsuo and Gu, 2022). Its equations are in learned_features.py."""

from typing import ClassVar, final

from offrl.algorithms import shared
from offrl.algorithms.hindsight.learned_features import LearnedFeatureMethod
from offrl.algorithms.presets import by_preset


@final
class EndToEndDT(LearnedFeatureMethod):
    """DT on the sum of a feature that only the action loss shapes."""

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
    encoder_hidden: shared.EncoderHidden = by_preset((128, 128), fast=(48,))
    objective: shared.Objective = "none"
    coupling: shared.Coupling = "joint"
    feature_size: shared.FeatureSize = 16
    later_samples: shared.LaterSamples = by_preset(200, fast=12)
    pretraining_share: shared.PretrainingShare = 0.2
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = (32, 64, 64)
