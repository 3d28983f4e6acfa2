"""What the sequence methods share: assembling the model, its losses, and acting."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from pydantic import ValidationInfo, model_validator

from offrl.algorithms.base import Algorithm, Metrics, Spec
from offrl.algorithms.conditioning import Conditioning
from offrl.algorithms.learner import Learner, Optimiser, Schedule, dual_ascent, rate_schedule
from offrl.data.buffer import Buffer, largest_return
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.nets.actors import Actor, CategoricalActor, DeterministicActor
from offrl.nets.frames import encoder
from offrl.nets.layers import MLP, Activation, LayerNorm, Linear
from offrl.nets.mixers import Attention, Convolution, Mixer, QueryKeyScores
from offrl.nets.sequence import (
    Block,
    ConditionEmbedding,
    ReturnHead,
    SequenceModel,
    without_returns,
)

LONGEST_HORIZON = 4096
"""Later timesteps share one embedding."""
PUBLISHED_WINDOW, PUBLISHED_RETURN_SCALE = 6, 1000.0
FIRST_MULTIPLIER = 0.1

Mixers = Callable[[int, PRNGKeyArray], Mixer]
"""Makes the token mixer of the block at a position."""


def attention(method: Any) -> Mixers:
    def mixer(position: int, key: PRNGKeyArray) -> Attention:
        scores_key, key = jax.random.split(key)
        scores = QueryKeyScores(method.width, method.heads, key=scores_key)
        return Attention(scores, method.width, method.dropout, key=key)

    return mixer


def convolution(method: Any) -> Mixers:
    return lambda _, key: Convolution(method.width, method.token_kinds, method.window, key=key)


def action_loss(model: SequenceModel, batch: Batch, key: PRNGKeyArray) -> tuple[Array, Metrics]:
    errors = model.head.error(model.features(batch, key=key), batch.actions)
    losses = {"action_loss": errors.mean(where=batch.mask)} | return_losses(model, batch, key)
    return jnp.stack(list(losses.values())).sum(), losses


def return_losses(model: SequenceModel, batch: Batch, key: PRNGKeyArray) -> Metrics:
    """From a second pass with the returns hidden, if the model has a return head."""
    if model.return_head is None:
        return {}
    features = model.features(without_returns(batch), key=jax.random.fold_in(key, 1))
    errors = model.return_head.error(features, batch.returns_to_go)
    return {"return_loss": errors.mean(where=batch.mask)}


class State(NamedTuple):
    model: Learner[SequenceModel]
    log_multiplier: Any = None

    @property
    def actor(self) -> SequenceModel:
        return self.model.net


class SequenceMethod(Algorithm):
    """It has no settings of its own. Each method declares these, with its values."""

    if TYPE_CHECKING:
        context: int
        blocks: int
        width: int
        action_tokens: bool
        timestep_embedding: bool
        return_head: bool
        dropout: float
        optimiser_kind: str
        learning_rate: float
        warmup: int
        schedule: Schedule
        weight_decay: float
        gradient_norm: float
        return_scale: float | Literal["auto"]

    @abstractmethod
    def model(self, key: PRNGKeyArray, spec: Spec) -> SequenceModel:
        """The method's parts, given to `assembled`."""

    @model_validator(mode="after")
    def _settings_fit_together(self, info: ValidationInfo) -> Self:
        own, chosen = dict(self), (info.context or {}).keys()
        if self.width % own.get("heads", 1):
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({own['heads']})")
        if own.get("window", 0) > max(PUBLISHED_WINDOW, tokens := self.token_kinds * self.context):
            raise ValueError(f"window ({own['window']}) exceeds the context's {tokens} tokens")
        if "acting_context" in own and self.history > self.context:
            raise ValueError(f"acting_context ({self.history}) exceeds context ({self.context})")
        idle = chosen & {"bins", "histogram_discount", "counts"}
        if idle and "aggregator" not in chosen and own["aggregator"] != "histogram":
            raise ValueError(f"{min(idle)} has no effect without aggregator=histogram")
        return self

    @property
    def conditioning(self) -> Conditioning:
        return "return"

    @property
    def history(self) -> int:
        return self.context

    @property
    def token_kinds(self) -> int:
        return 3 if self.action_tokens else 2

    def optimiser(self, share: float = 1.0) -> Optimiser:
        """For a model that is trained in that `share` of the updates."""
        rate = rate_schedule(self.learning_rate, self.schedule, share * self.steps, self.warmup)
        kind = {"adamw": optax.adamw, "lamb": optax.lamb}[self.optimiser_kind]
        clip = optax.clip_by_global_norm(self.gradient_norm)
        return optax.chain(clip, kind(rate, weight_decay=self.weight_decay))

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return data.per_row(data.whole)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        if self.return_scale == "auto" or (binary and self.return_scale == PUBLISHED_RETURN_SCALE):
            return largest_return(data, rewards)
        return self.return_scale

    def block(
        self, mixers: Mixers, position: int, keys: Iterator[Array], activation: Activation | None
    ) -> Block:
        sizes = self.width, 4 * self.width, self.width
        mlp = MLP(sizes, key=next(keys), activation=activation) if activation else None
        return Block(mixers(position, next(keys)), mlp, self.width, self.dropout)

    def timestep_table(self, spec: Spec, key: PRNGKeyArray) -> Array | None:
        shape = min(spec.horizon, LONGEST_HORIZON), self.width
        return 0.02 * jax.random.normal(key, shape) if self.timestep_embedding else None

    def assembled(
        self,
        key: PRNGKeyArray,
        spec: Spec,
        mixers: Mixers,
        activation: Activation | None = "relu",
        *,
        head: Callable[..., Actor] = DeterministicActor,
        embedding: Callable[[Spec, PRNGKeyArray], Any] | None = None,
        joins_tokens: bool = False,
    ) -> SequenceModel:
        """`activation` is that of each block's MLP, and `head` the one for continuous actions."""
        keys, width = iter(jax.random.split(key, 7 + 2 * self.blocks)), self.width
        head = CategoricalActor if spec.discrete else head

        def linear(inputs: int, outputs: int = width) -> Linear:
            return Linear(inputs, outputs, key=next(keys))

        return SequenceModel(
            timestep_embedding=self.timestep_table(spec, next(keys)),
            conditioning=embedding(spec, next(keys))
            if embedding
            else ConditionEmbedding(linear(spec.condition_size)),
            encoder=encoder(self.inputs(spec), width, key=next(keys)),
            action_embedding=linear(spec.action_size) if self.action_tokens else None,
            joiner=linear(self.token_kinds * width) if joins_tokens else None,
            input_norm=LayerNorm(width),
            blocks=[self.block(mixers, n, keys, activation) for n in range(self.blocks)],
            output_norm=LayerNorm(width),
            head=head(width, (), spec.action_size, key=next(keys)),
            return_head=ReturnHead(linear(width, 1), spec.binary_returns)
            if self.return_head
            else None,
            dropout_rate=self.dropout,
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Any:
        return buffer.windows(self.batch_size, self.context, key=key)

    def newest_features(
        self, model: SequenceModel, history: Batch, memory: Any
    ) -> tuple[Array, Any]:
        return model.features(history)[:, -1], memory

    def act(self, actor: SequenceModel, history: Batch, memory: Any) -> tuple[Array, Any]:
        features, memory = self.newest_features(actor, history, memory)
        return actor.head(features), memory

    def predict_return(self, model: Any, history: Batch, memory: Any) -> tuple[Array, Any]:
        features, memory = self.newest_features(model, without_returns(history), memory)
        return model.return_head(features), memory


class Supervised(SequenceMethod):
    """Minimises the error of the predicted actions."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        return State(Learner.start(self.model(key, spec), self.optimiser()))

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        model, _, metrics = state.model.descend(action_loss, self.optimiser(), batch, key)
        return State(model), metrics


class EntropyConstrained(SequenceMethod):
    """Minimises −log π(a) − multiplier · entropy, which holds the entropy at a target."""

    if TYPE_CHECKING:
        target_entropy: float
        multiplier_rate: float

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        first = jnp.float32(math.log(FIRST_MULTIPLIER))
        log_multiplier = Learner.start(first, optax.adam(self.multiplier_rate))
        return State(Learner.start(self.model(key, spec), self.optimiser()), log_multiplier)

    def features_and_losses(
        self, model: SequenceModel, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """What the head reads, and any losses beside the actions'."""
        return model.features(batch, key=key), return_losses(model, batch, key)

    def loss(
        self, model: SequenceModel, batch: Batch, multiplier: Array, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        dropout_key, noise_key = jax.random.split(key)
        features, losses = self.features_and_losses(model, batch, dropout_key)
        losses["action_loss"] = model.head.error(features, batch.actions).mean(where=batch.mask)
        noise = jax.random.normal(noise_key, batch.actions.shape)
        entropy = model.head.entropy(features, noise).mean(where=batch.mask)
        return sum(losses.values()) - multiplier * entropy, losses | {"entropy": entropy}

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        multiplier, actions = jnp.exp(state.log_multiplier.net), batch.actions.shape[-1]
        model, _, metrics = state.model.descend(self.loss, self.optimiser(), batch, multiplier, key)
        least: Any = self.target_entropy * actions
        if isinstance(model.net.head, CategoricalActor):
            least = jnp.exp(jnp.minimum(self.target_entropy, 0)) * math.log(actions)
        given = state.log_multiplier, least - metrics["entropy"], optax.adam(self.multiplier_rate)
        return State(model, dual_ascent(*given, in_log=False)), metrics | {"multiplier": multiplier}
