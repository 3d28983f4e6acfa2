"""What the sequence methods share: settings, assembling the model, and the action loss.

A method chooses its parts, above all the token mixer, and has only the settings that they use.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from pydantic import Field, model_validator

from offrl.algorithms.base import (
    BelowOne,
    Count,
    Metrics,
    NonNegative,
    Positive,
    Spec,
    Tailoring,
    Versatile,
)
from offrl.algorithms.learner import Learner, Schedule, rate_schedule
from offrl.data.buffer import Buffer, Windows, largest_return
from offrl.data.dataset import Dataset
from offrl.nets.frames import encoder
from offrl.nets.heads import CategoricalHead, DeterministicHead, ReturnHead
from offrl.nets.layers import MLP, LayerNorm, Linear
from offrl.nets.mixers import Attention, Convolution, Mixer, QueryKeyScores
from offrl.nets.sequence import Block, SequenceModel, Told, without_returns

LONGEST_HORIZON = 4096
"""Later timesteps share one embedding."""
PUBLISHED_WINDOW = 6
PUBLISHED_RETURN_SCALE = 1000.0
FAST: Mapping[str, Any] = {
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


class State(NamedTuple):
    model: Learner[SequenceModel]

    @property
    def actor(self) -> SequenceModel:
        return self.model.net


class SequenceMethod(Versatile):
    fast: ClassVar[Mapping[str, Any]] = FAST
    tailored: ClassVar[Tailoring] = {
        "paper discrete": {"sample_actions": True},
        "fast frames": {"batch_size": 32, "context": 2, "learning_rate": 1e-3},
        "paper frames": {
            "steps": 20_000,
            "batch_size": 128,
            "context": 30,
            "blocks": 6,
            "width": 128,
            "learning_rate": 6e-4,
            "warmup": 100,
            "schedule": "cosine",
            "weight_decay": 0.1,
            "gradient_norm": 1.0,
            "return_scale": "auto",
        },
        "maze": {"return_scale": "auto"},
    }
    activation: ClassVar[Literal["relu", "gelu"] | None] = "relu"
    """Of each block's MLP; None for blocks without one."""
    joins_tokens: ClassVar[bool] = False

    steps: Count = 100_000
    """Gradient updates."""
    batch_size: Count = 64
    """Windows per update."""
    context: Count = 20
    """Steps in a window."""
    blocks: Count = 3
    """Residual blocks."""
    width: Count = 128
    """The size of a token."""
    action_tokens: bool = True
    """Show the model its earlier actions."""
    timestep_embedding: bool = True
    """Tell the model how far into the episode each step is."""
    return_head: bool = False
    """Also learn to predict the return-to-go, in a second pass with the returns hidden."""
    dropout: BelowOne = 0.1
    """The share of activations dropped in training."""
    optimiser_kind: Literal["adamw", "lamb"] = "adamw"
    """adamw or lamb."""
    learning_rate: Positive = 1e-4
    """The optimiser's learning rate."""
    warmup: Annotated[int, Field(ge=0)] = 10_000
    """Updates over which the learning rate rises."""
    schedule: Schedule = "constant"
    """The learning rate's course: constant, or cosine to 0."""
    weight_decay: NonNegative = 1e-4
    """The optimiser's weight decay."""
    gradient_norm: Positive = 0.25
    """Longer gradients are shortened to this."""
    return_scale: Positive | Literal["auto"] = PUBLISHED_RETURN_SCALE
    """What returns are divided by. auto is the data's largest; 0/1 schemes read 1000 as auto."""
    sample_actions: bool = False
    """Discrete actions: draw each by its probability, rather than take the likeliest."""

    @abstractmethod
    def mixer(self, block: int, key: PRNGKeyArray) -> Mixer:
        """The token mixer of the block at that position."""

    def head(self, spec: Spec, key: PRNGKeyArray) -> Any:
        kind = CategoricalHead if spec.discrete else DeterministicHead
        return kind(Linear(self.width, spec.action_size, key=key))

    @property
    def acts_by_chance(self) -> bool:
        return self.sample_actions

    @property
    def aim(self) -> Literal["return", "example"] | None:
        return "return"

    @property
    def history(self) -> int:
        return self.context

    @property
    def token_kinds(self) -> int:
        return 3 if self.action_tokens else 2

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return self.optimiser_for(self.steps)

    def optimiser_for(self, steps: float) -> optax.GradientTransformation:
        rate = rate_schedule(self.learning_rate, self.schedule, steps, self.warmup)
        kind = {"adamw": optax.adamw, "lamb": optax.lamb}[self.optimiser_kind]
        clip = optax.clip_by_global_norm(self.gradient_norm)
        return optax.chain(clip, kind(rate, weight_decay=self.weight_decay))

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return data.per_row(data.whole)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        if self.return_scale == "auto" or (binary and self.return_scale == PUBLISHED_RETURN_SCALE):
            return largest_return(data, rewards)
        return self.return_scale

    def conditioning(self, spec: Spec, key: PRNGKeyArray) -> Any:
        return Told(Linear(spec.condition_size, self.width, key=key))

    def block(self, position: int, keys: Iterator[PRNGKeyArray]) -> Block:
        sizes, activation = (self.width, 4 * self.width, self.width), self.activation
        mlp = MLP(sizes, key=next(keys), activation=activation) if activation else None
        return Block(self.mixer(position, next(keys)), mlp, self.width, self.dropout)

    def timestep_table(self, spec: Spec, key: PRNGKeyArray) -> Array | None:
        shape = min(spec.horizon, LONGEST_HORIZON), self.width
        return 0.02 * jax.random.normal(key, shape) if self.timestep_embedding else None

    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        keys, width = iter(jax.random.split(key, 7 + 2 * self.blocks)), self.width

        def linear(inputs: int, outputs: int = width) -> Linear:
            return Linear(inputs, outputs, key=next(keys))

        times = self.timestep_table(spec, next(keys))
        return SequenceModel(
            conditioning=self.conditioning(spec, next(keys)),
            encoder=encoder(self.inputs(spec), width, key=next(keys)),
            action_embedding=linear(spec.action_size) if self.action_tokens else None,
            joiner=linear(self.token_kinds * width) if self.joins_tokens else None,
            timestep_embedding=times,
            input_norm=LayerNorm(width),
            blocks=[self.block(position, keys) for position in range(self.blocks)],
            output_norm=LayerNorm(width),
            head=self.head(spec, next(keys)),
            return_head=ReturnHead(linear(width, 1), spec.binary_returns)
            if self.return_head
            else None,
            dropout_rate=self.dropout,
        )

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        return State(Learner.start(self.model(key, spec), self.optimiser))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Windows:
        return buffer.windows(self.batch_size, self.context, key=key)

    def loss(
        self, model: SequenceModel, batch: Windows, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        errors = model.head.error(model.features(batch, key=key), batch.actions)
        losses = {"action_loss": errors.mean(where=batch.real)} | return_losses(model, batch, key)
        return jnp.stack(list(losses.values())).sum(), losses

    def update(self, state: Any, batch: Windows, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        model, _, metrics = state.model.descend(
            lambda model: self.loss(model, batch, key), self.optimiser
        )
        return State(model), metrics

    def newest_features(
        self, model: SequenceModel, windows: Windows, memory: Any
    ) -> tuple[Array, Any]:
        return model.features(windows)[:, -1], memory

    def act(self, actor: SequenceModel, windows: Windows, memory: Any) -> tuple[Array, Any]:
        features, memory = self.newest_features(actor, windows, memory)
        return actor.head(features), memory

    def predict_return(
        self, model: SequenceModel, windows: Windows, memory: Any
    ) -> tuple[Array, Any]:
        assert model.return_head is not None
        features, memory = self.newest_features(model, without_returns(windows), memory)
        return model.return_head(features), memory


def return_losses(model: SequenceModel, windows: Windows, key: PRNGKeyArray) -> Metrics:
    if model.return_head is None:
        return {}
    features = model.features(without_returns(windows), key=jax.random.fold_in(key, 1))
    errors = model.return_head.loss(features, windows.returns_to_go)
    return {"return_loss": errors.mean(where=windows.real)}


class WithAttention(SequenceMethod):
    tailored: ClassVar[Tailoring] = {"paper frames": {"heads": 8}}

    heads: Count = 1
    """Attention heads."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    def attention(self, key: PRNGKeyArray) -> Attention:
        scores_key, key = jax.random.split(key)
        scores = QueryKeyScores(self.width, self.heads, key=scores_key)
        return Attention(scores, self.width, self.dropout, key=key)


class WithConvolution(SequenceMethod):
    activation: ClassVar[Literal["gelu"]] = "gelu"
    tailored: ClassVar[Tailoring] = {"paper frames": {"steps": 40_000, "context": 8}}

    window: Count = PUBLISHED_WINDOW
    """Tokens that a filter spans, its own included."""

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if self.window > max(PUBLISHED_WINDOW, tokens := self.token_kinds * self.context):
            raise ValueError(f"window ({self.window}) exceeds the context's {tokens} tokens")
        return self

    def convolution(self, key: PRNGKeyArray) -> Convolution:
        return Convolution(self.width, self.token_kinds, self.window, key=key)
