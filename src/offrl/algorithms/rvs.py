"""RvS: reinforcement learning via supervised learning (Emmons et al., 2022).

A Gaussian MLP maximises log π(a | s, ω). The outcome ω is either a later state of the same episode,
or the reward per step still to come, R_t / (H − t), where H is the horizon.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import BeforeValidator, Field, model_validator

from offrl.algorithms.base import (
    Count,
    Metrics,
    Positive,
    Sizes,
    Spec,
    Tailoring,
    Versatile,
    as_list,
)
from offrl.algorithms.learner import Learner, WithAdam
from offrl.data.buffer import Buffer, Windows, largest_return
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.errors import OffrlError
from offrl.nets.actors import CategoricalActor, GaussianActor
from offrl.nets.frames import FrameEncoder, Frames


class ConditionedActor(eqx.Module):
    encoder: FrameEncoder | None
    net: GaussianActor | CategoricalActor
    horizon: int = eqx.field(static=True)
    goal_columns: tuple[int, ...] = eqx.field(static=True)

    def inputs(self, windows: Windows, outcome: Array) -> Array:
        seen = windows.observations[:, -1]
        return jnp.concatenate([self.encoder(seen) if self.encoder else seen, outcome], axis=-1)

    def outcome(self, windows: Windows) -> Array:
        if windows.conditions is not None:
            return windows.conditions[:, -1][:, np.array(self.goal_columns)]
        steps_left = jnp.maximum(self.horizon - windows.timesteps[:, -1:], 1)
        # Times H, so that it is on the scale of a return.
        return windows.returns_to_go[:, -1:] * self.horizon / steps_left


class State(NamedTuple):
    policy: Learner[ConditionedActor]

    @property
    def actor(self) -> ConditionedActor:
        return self.policy.net


class RvS(Versatile, WithAdam):
    """RvS: an MLP that clones actions given the return, or the goal, that followed them."""

    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 20_000,
        "batch_size": 256,
        "hidden": (256, 256),
        "learning_rate": 2e-3,
        "schedule": "cosine",
    }
    tailored: ClassVar[Tailoring] = {
        "fast frames": {"learning_rate": 1e-3},
        "paper frames": {"batch_size": 256},
    }

    steps: Count = 122_000
    """Gradient updates."""
    batch_size: Count = 16_384
    """Examples per update."""
    hidden: Sizes = (1024, 1024)
    """Hidden layer sizes."""
    learning_rate: Positive = 1e-3
    """Adam's learning rate."""
    condition: Literal["return", "goal"] = "return"
    """What the policy is told to achieve: return or goal."""
    goal_columns: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(as_list)] = ()
    """The observation columns that make up a goal; by default all."""

    @model_validator(mode="after")
    def _goal_columns_need_a_goal(self) -> Self:
        if self.goal_columns and self.condition != "goal":
            raise ValueError("goal_columns has no effect without condition=goal")
        return self

    @property
    def aim(self) -> Literal["return", "goal"]:
        return self.condition

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        if self.condition == "return":
            return data.per_row(data.whole)
        if data.has_frames:
            raise OffrlError("A goal is made of observation columns, and frames have none.")
        columns = data.observations.reshape(data.steps, -1)
        for column in self.goal_columns:
            if column >= columns.shape[1] or np.ptp(columns[:, column]) == 0:
                raise OffrlError(f"goal_columns: the data has no column {column} that varies.")
        return data.next_rows != UNKNOWN

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        return largest_return(data, rewards)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        columns = tuple(map(spec.columns.index, self.goal_columns or spec.columns))
        seen, encoder = self.inputs(spec), None
        if isinstance(seen, Frames):
            encoder = FrameEncoder(seen, self.hidden[0], key=jax.random.fold_in(key, 2))
            seen = self.hidden[0]
        inputs = seen + (len(columns) if self.condition == "goal" else 1)
        kind = CategoricalActor if spec.discrete else GaussianActor
        net = kind(inputs, self.hidden, spec.action_size, key=key)
        actor = ConditionedActor(encoder, net, spec.horizon, columns)
        return State(Learner.start(actor, self.optimiser))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Windows:
        return buffer.windows(self.batch_size, 1, key=key, with_goals=self.condition == "goal")

    def update(self, state: State, batch: Windows, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def action_loss(actor: ConditionedActor) -> tuple[Array, None]:
            inputs = actor.inputs(batch, actor.outcome(batch))
            return -actor.net.log_density(inputs, batch.actions[:, -1]).mean(), None

        policy, loss, _ = state.policy.descend(action_loss, self.optimiser)
        return State(policy), {"action_loss": loss}

    def act(self, actor: ConditionedActor, windows: Windows, memory: Any) -> tuple[Array, Any]:
        """The outcome asked for at the first step stays the same for the whole episode."""
        outcome = actor.outcome(windows)
        if memory is not None:
            outcome = jnp.where(windows.timesteps[:, -1:] == 0, outcome, memory)
        return actor.net(actor.inputs(windows, outcome)), outcome
