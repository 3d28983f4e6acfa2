"""Reinformer (Zhuang, Peng, Liu, Zhang and Wang, 2024).

DT with each state's token before its return's. From the state it predicts a high expectile of the
return-to-go: with u = (return − prediction) / mean |return|, it minimises
    |expectile − 1[u < 0]| u²
To act, it asks itself for that prediction, so it needs no target return and no rewards.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from pydantic import AfterValidator, Field

from offrl.algorithms.base import Count, Metrics, Positive, Spec
from offrl.algorithms.iql import expectile_loss
from offrl.algorithms.sequence import FAST, WithAttention
from offrl.algorithms.stochastic import StochasticMethod
from offrl.data.buffer import Windows
from offrl.nets.heads import SteadyGaussianHead
from offrl.nets.mixers import Mixer
from offrl.nets.sequence import DECIDING_TOKEN, EVERY, SequenceModel


def _needed(return_head: bool) -> bool:
    if not return_head:
        raise ValueError("reinformer acts on its predicted return; dt is the method without one")
    return return_head


class Reinformer(StochasticMethod, WithAttention):
    """Reinformer: a Decision Transformer that sets its own target return."""

    fast: ClassVar[Mapping[str, Any]] = {
        **FAST,
        "steps": 8000,
        "heads": 1,
        "optimiser_kind": "adamw",
        "multiplier_rate": 1e-3,
    }

    steps: Count = 50_000
    """Gradient updates."""
    batch_size: Count = 128
    """Windows per update."""
    context: Count = 5
    """Steps in a window."""
    blocks: Count = 4
    """Residual blocks."""
    width: Count = 256
    """The size of a token."""
    heads: Count = 8
    """Attention heads."""
    return_head: Annotated[bool, AfterValidator(_needed)] = True
    """Always true: it predicts the return-to-go in the same pass as the action."""
    optimiser_kind: Literal["adamw", "lamb"] = "lamb"
    """adamw or lamb."""
    warmup: Annotated[int, Field(ge=0)] = 5000
    """Updates over which the learning rate rises."""
    expectile: Annotated[Positive, Field(lt=1)] = 0.99
    """0.5 aims for the usual return from a state; towards 1, for the best."""

    @property
    def aim(self) -> None:
        return None

    def mixer(self, block: int, key: PRNGKeyArray) -> Mixer:
        return self.attention(key)

    def head(self, spec: Spec, key: PRNGKeyArray) -> Any:
        mean = super().head(spec, key)
        return mean if spec.discrete else SteadyGaussianHead(mean, jnp.zeros(spec.action_size))

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        return replace(super().model(key, replace(spec, binary_returns=False)), state_first=True)

    def features_and_losses(
        self, model: SequenceModel, batch: Windows, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        assert model.return_head is not None
        features, kinds = model.features(batch, key=key, read=EVERY), self.token_kinds
        size = jnp.abs(batch.returns_to_go).mean(where=batch.real)
        misses = batch.returns_to_go - model.return_head(features[:, ::kinds])
        errors = expectile_loss(misses / jnp.where(size > 0, size, 1), self.expectile)
        return features[:, DECIDING_TOKEN::kinds], {"return_loss": errors.mean(where=batch.real)}

    def fresh_memory(self, actor: Any, count: int) -> Array:
        """The window's predicted returns."""
        return jnp.zeros((count, self.context))

    def predict_return(
        self, model: SequenceModel, windows: Windows, memory: Array
    ) -> tuple[Array, Array]:
        assert model.return_head is not None
        # No state's token sees its own step's return, so any value can stand there.
        known = jnp.concatenate([memory[:, 1:], 0 * memory[:, :1]], axis=1)
        states = slice(0, None, self.token_kinds)
        features = model.features(windows._replace(returns_to_go=known), read=states)
        predicted = model.return_head(features[:, -1])
        return predicted, jnp.concatenate([known[:, :-1], predicted[:, None]], axis=1)

    def newest_features(
        self, model: SequenceModel, windows: Windows, memory: Array
    ) -> tuple[Array, Array]:
        _, memory = self.predict_return(model, windows, memory)
        return model.features(windows._replace(returns_to_go=memory))[:, -1], memory
