"""Reinformer (Zhuang, Peng, Liu, Zhang and Wang, 2024).

DT with each state's token before its return's. From the state it predicts a high expectile of the
return-to-go: with u = (return − prediction) / mean |return|, it minimises
    |expectile − 1[u < 0]| u²
To act, it asks itself for that prediction, so it needs no target return and no rewards.
"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from pydantic import AfterValidator

from offrl.algorithms import shared
from offrl.algorithms.base import Inside, Metrics, Spec
from offrl.algorithms.presets import by_preset
from offrl.algorithms.sequence.base import EntropyConstrained, attention
from offrl.algorithms.value.iql import expectile_loss
from offrl.data.segments import Batch
from offrl.nets.actors import GaussianActor
from offrl.nets.sequence import DECIDING_TOKEN, EVERY, SequenceModel


def _needed(return_head: bool) -> bool:
    if not return_head:
        raise ValueError("reinformer acts on its predicted return; dt is the method without one")
    return return_head


@final
class Reinformer(EntropyConstrained):
    """Reinformer: a Decision Transformer that sets its own target return."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(50_000, fast=8000, fast_frames=6000, paper_frames=20_000),
        "batch_size": by_preset(128, fast=96, fast_frames=32),
    }

    context: shared.Context = by_preset(5, fast=3, fast_frames=2, paper_frames=30)
    blocks: shared.Blocks = by_preset(4, fast=2, paper_frames=6)
    width: shared.Width = by_preset(256, fast=64, paper_frames=128)
    heads: shared.Heads = by_preset(8, fast=1)
    action_tokens: shared.ActionTokens = by_preset(True, fast=False)
    timestep_embedding: shared.TimestepEmbedding = True
    dropout: shared.Dropout = by_preset(0.1, fast=0.0)
    optimiser_kind: shared.OptimiserKind = by_preset("lamb", fast="adamw")
    learning_rate: shared.LearningRate = by_preset(
        1e-4, fast=3e-3, fast_frames=1e-3, paper_frames=6e-4
    )
    schedule: shared.Schedule = by_preset("constant", fast="cosine", paper_frames="cosine")
    warmup: shared.Warmup = by_preset(5000, fast=200, paper_frames=100)
    weight_decay: shared.WeightDecay = by_preset(1e-4, paper_frames=0.1)
    gradient_norm: shared.GradientNorm = by_preset(0.25, paper_frames=1.0)
    return_scale: shared.ReturnScale = by_preset(
        1000.0, fast="auto", maze="auto", paper_frames="auto"
    )
    sample_actions: shared.SampleActions = by_preset(False, paper_discrete=True)
    target_entropy: shared.TargetEntropy = -1.0
    multiplier_rate: shared.MultiplierRate = by_preset(1e-4, fast=1e-3)
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))
    return_head: Annotated[bool, AfterValidator(_needed)] = True
    """Always true: it predicts the return-to-go in the same pass as the action."""
    expectile: Inside = 0.99
    """0.5 aims for the usual return from a state; towards 1, for the best."""

    @property
    def conditioning(self) -> None:
        return None

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        spec = replace(spec, binary_returns=False)
        model = self.assembled(key, spec, attention(self), head=GaussianActor)
        return replace(model, state_first=True)

    def features_and_losses(
        self, model: SequenceModel, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        assert model.return_head is not None
        features, kinds = model.features(batch, key=key, read=EVERY), self.token_kinds
        size = jnp.abs(batch.returns_to_go).mean(where=batch.mask)
        misses = batch.returns_to_go - model.return_head(features[:, ::kinds])
        errors = expectile_loss(misses / jnp.where(size > 0, size, 1), self.expectile)
        return features[:, DECIDING_TOKEN::kinds], {"return_loss": errors.mean(where=batch.mask)}

    def fresh_memory(self, actor: Any, count: int) -> Array:
        """The window's predicted returns."""
        return jnp.zeros((count, self.context))

    def predict_return(
        self, model: SequenceModel, history: Batch, memory: Array
    ) -> tuple[Array, Array]:
        assert model.return_head is not None
        # No state's token sees its own step's return, so any value can stand there.
        known = jnp.concatenate([memory[:, 1:], 0 * memory[:, :1]], axis=1)
        states = slice(0, None, self.token_kinds)
        features = model.features(history._replace(returns_to_go=known), read=states)
        predicted = model.return_head(features[:, -1])
        return predicted, jnp.concatenate([known[:, :-1], predicted[:, None]], axis=1)

    def newest_features(
        self, model: SequenceModel, history: Batch, memory: Array
    ) -> tuple[Array, Array]:
        _, memory = self.predict_return(model, history, memory)
        return model.features(history._replace(returns_to_go=memory))[:, -1], memory
