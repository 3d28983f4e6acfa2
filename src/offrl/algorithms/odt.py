"""Online Decision Transformer (Zheng, Zhang and Grover, 2022), and the same with DC's mixer.

The head is a tanh-Gaussian or categorical, so that the policy can explore in `offrl finetune`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from jaxtyping import Array, PRNGKeyArray
from pydantic import model_validator

from offrl.algorithms.base import Count, NonNegative, Spec
from offrl.algorithms.sequence import (
    FAST,
    WithAttention,
    WithConvolution,
)
from offrl.algorithms.stochastic import StochasticMethod
from offrl.data.buffer import Windows
from offrl.nets.heads import CategoricalHead, GaussianHead
from offrl.nets.layers import Linear
from offrl.nets.mixers import Mixer
from offrl.nets.sequence import SequenceModel


class OnlineMethod(StochasticMethod):
    fast: ClassVar[Mapping[str, Any]] = {
        **FAST,
        "optimiser_kind": "adamw",
        "acting_context": "all",
        "multiplier_rate": 1e-3,
    }

    steps: Count = 5000
    """Gradient updates before any fine-tuning."""
    batch_size: Count = 256
    """Windows per update."""
    blocks: Count = 4
    """Residual blocks."""
    width: Count = 512
    """The size of a token."""
    timestep_embedding: bool = False
    """Tell the model how far into the episode each step is."""
    optimiser_kind: Literal["adamw", "lamb"] = "lamb"
    """adamw or lamb."""
    weight_decay: NonNegative = 5e-4
    """The optimiser's weight decay."""
    acting_context: Count | Literal["all"] = 5
    """Steps of its context that the model is shown when it acts, or all."""

    @model_validator(mode="after")
    def _acts_within_its_context(self) -> Self:
        if self.history > self.context:
            raise ValueError(f"acting_context ({self.history}) exceeds context ({self.context})")
        return self

    @property
    def history(self) -> int:
        return self.context if self.acting_context == "all" else self.acting_context

    def head(self, spec: Spec, key: PRNGKeyArray) -> GaussianHead | CategoricalHead:
        if spec.discrete:
            return super().head(spec, key)
        return GaussianHead(Linear(self.width, 2 * spec.action_size, key=key))

    def explore(self, model: SequenceModel, windows: Windows, noise: Array) -> Array:
        """A sampled action for each window's last step, from standard normal `noise`."""
        return model.head.sample(model.features(windows)[:, -1], noise)


class ODT(OnlineMethod, WithAttention):
    """Online DT: a stochastic Decision Transformer that `offrl finetune` can continue online."""

    fast: ClassVar[Mapping[str, Any]] = {**OnlineMethod.fast, "heads": 1}

    heads: Count = 4
    """Attention heads."""

    def mixer(self, block: int, key: PRNGKeyArray) -> Mixer:
        return self.attention(key)


class ODC(OnlineMethod, WithConvolution):
    """Online DC: a stochastic Decision ConvFormer that `offrl finetune` can continue online."""

    def mixer(self, block: int, key: PRNGKeyArray) -> Mixer:
        return self.convolution(key)
