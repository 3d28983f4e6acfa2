"""Decision Transformer (Chen et al., 2021).

A causal transformer reads (return-to-go, state, action) tokens and minimises the squared error of
the action predicted at each state. To act, it is told the return to aim for.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, model_validator

from offrl.algorithms.base import Algorithm, BelowOne, Count, Metrics, NonNegative, Positive, Spec
from offrl.algorithms.learner import Learner, Schedule, rate_schedule
from offrl.data.buffer import Buffer, Windows
from offrl.data.dataset import Dataset
from offrl.nets.layers import Linear
from offrl.nets.mixers import Attention
from offrl.nets.sequence import DeterministicHead, ReturnToGo, SequenceModel

LONGEST_HORIZON = 4096
"""Later timesteps share one embedding."""


def action_loss(predicted: Float[Array, "batch context action"], windows: Windows) -> Array:
    """Mean squared error over real steps."""
    errors = jnp.square(predicted - windows.actions).mean(-1)
    return errors.mean(where=windows.real)


class State(NamedTuple):
    model: Learner[SequenceModel]

    @property
    def actor(self) -> SequenceModel:
        return self.model.net


class DT(Algorithm):
    """Decision Transformer: predict actions from recent steps and the return to aim for."""

    conditions_on_return: ClassVar[bool] = True
    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 10_000,
        "batch_size": 96,
        "context": 3,
        "blocks": 2,
        "width": 64,
        "action_tokens": False,
        "dropout": 0.0,
        "learning_rate": 3e-3,
        "warmup": 200,
        "schedule": "cosine",
        "return_scale": "auto",
    }

    steps: Count = 100_000
    """Gradient updates."""
    batch_size: Count = 64
    """Windows per update."""
    context: Count = 20
    """Steps in a window."""
    blocks: Count = 3
    """Transformer blocks."""
    width: Count = 128
    """The size of a token."""
    heads: Count = 1
    """Attention heads."""
    action_tokens: bool = True
    """Show the model its earlier actions."""
    dropout: BelowOne = 0.1
    """The share of activations dropped in training."""
    learning_rate: Positive = 1e-4
    """AdamW's learning rate."""
    warmup: Annotated[int, Field(ge=0)] = 10_000
    """Updates over which the learning rate rises."""
    schedule: Schedule = "constant"
    """The learning rate's course: constant, or cosine to 0."""
    weight_decay: NonNegative = 1e-4
    """AdamW's weight decay."""
    gradient_norm: Positive = 0.25
    """Longer gradients are shortened to this."""
    return_scale: Positive | Literal["auto"] = 1000.0
    """What returns are divided by; auto, and any 0/1 scheme, takes the largest in the data."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    @property
    def optimiser(self) -> optax.GradientTransformation:
        rate = rate_schedule(self.learning_rate, self.schedule, self.steps, self.warmup)
        return optax.chain(
            optax.clip_by_global_norm(self.gradient_norm),
            optax.adamw(rate, weight_decay=self.weight_decay),
        )

    @property
    def history(self) -> int:
        return self.context

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return data.per_row(data.whole)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        if binary or self.return_scale == "auto":
            return float(np.abs(data.per_episode(rewards)[data.whole]).max() or 1.0)
        return self.return_scale

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        keys = iter(jax.random.split(key, 5 + self.blocks))
        width, action = self.width, spec.action_size
        model = SequenceModel(
            conditioning=ReturnToGo(Linear(1, width, key=next(keys))),
            encoder=Linear(spec.observation_size, width, key=next(keys)),
            action_embedding=Linear(action, width, key=next(keys)) if self.action_tokens else None,
            mixers=[
                Attention(width, self.heads, self.dropout, key=next(keys))
                for _ in range(self.blocks)
            ],
            head=DeterministicHead(Linear(width, action, key=next(keys))),
            width=width,
            horizon=min(spec.horizon, LONGEST_HORIZON),
            dropout_rate=self.dropout,
            key=next(keys),
        )
        return State(Learner.start(model, self.optimiser))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Windows:
        return buffer.windows(self.batch_size, self.context, key=key)

    def update(self, state: State, batch: Windows, key: PRNGKeyArray) -> tuple[State, Metrics]:
        model, loss, _ = state.model.descend(
            lambda net: (action_loss(net(batch, key=key), batch), None), self.optimiser
        )
        return State(model), {"action_loss": loss}

    def act(self, actor: SequenceModel, windows: Windows) -> Float[Array, "batch action"]:
        return actor(windows)[:, -1]
