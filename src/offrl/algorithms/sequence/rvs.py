"""RvS: reinforcement learning via supervised learning (Emmons et al., 2022).

A Gaussian MLP maximises log π(a | s, ω). The outcome ω is either a later state of the same episode,
or the reward per step still to come, R_t / (H − t), where H is the horizon.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import BeforeValidator, Field, model_validator

from offrl.algorithms import shared
from offrl.algorithms.base import Algorithm, Metrics, Spec, as_list
from offrl.algorithms.conditioning import Conditioning
from offrl.algorithms.learner import Learner, Optimiser, PolicyState, adam
from offrl.algorithms.presets import by_preset
from offrl.data.buffer import Buffer, largest_return
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.segments import Batch
from offrl.nets.actors import CategoricalActor, GaussianActor
from offrl.nets.frames import FrameEncoder, Frames
from offrl.runtime.errors import OffrlError


class ConditionedActor(eqx.Module):
    encoder: FrameEncoder | None
    net: GaussianActor | CategoricalActor
    horizon: int = eqx.field(static=True)
    goal_columns: tuple[int, ...] = eqx.field(static=True)

    def inputs(self, history: Batch, outcome: Array) -> Array:
        seen = history.observations[:, -1]
        return jnp.concatenate([self.encoder(seen) if self.encoder else seen, outcome], axis=-1)

    def outcome(self, history: Batch) -> Array:
        if history.conditions is not None:
            return history.conditions[:, -1][:, np.array(self.goal_columns)]
        steps_left = jnp.maximum(self.horizon - history.timesteps[:, -1:], 1)
        # Times H, so that it is on the scale of a return.
        return history.returns_to_go[:, -1:] * self.horizon / steps_left


def action_loss(actor: ConditionedActor, batch: Batch) -> tuple[Array, None]:
    inputs = actor.inputs(batch, actor.outcome(batch))
    return actor.net.error(inputs, batch.actions[:, -1]).mean(), None


@final
class RvS(Algorithm):
    """RvS: an MLP that clones actions given the return, or the goal, that followed them."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(122_000, fast=20_000, fast_frames=6000),
        "batch_size": by_preset(16_384, fast=256, fast_frames=64, paper_frames=256),
    }

    hidden: shared.Hidden = by_preset((1024, 1024), fast=(256, 256))
    learning_rate: shared.LearningRate = by_preset(1e-3, fast=2e-3, fast_frames=1e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))
    condition: Literal["return", "goal"] = "return"
    """What the policy is conditioned on: return or goal."""
    goal_columns: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(as_list)] = ()
    """The observation columns that make up a goal; by default all."""

    @model_validator(mode="after")
    def _goal_columns_need_a_goal(self) -> Self:
        if self.goal_columns and self.condition != "goal":
            raise ValueError("goal_columns has no effect without condition=goal")
        return self

    @property
    def optimiser(self) -> Optimiser:
        return adam(self.learning_rate, self.schedule, self.steps)

    @property
    def conditioning(self) -> Conditioning:
        return self.condition

    @property
    def heeds_rewards(self) -> bool:
        return False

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

    def init(self, key: PRNGKeyArray, spec: Spec) -> PolicyState:
        goals = self.goal_columns or dict.fromkeys(spec.columns)
        columns = tuple(n for goal in goals for n, own in enumerate(spec.columns) if own == goal)
        seen, encoder = self.inputs(spec), None
        if isinstance(seen, Frames):
            encoder = FrameEncoder(seen, self.hidden[0], key=jax.random.fold_in(key, 2))
            seen = self.hidden[0]
        inputs = seen + (len(columns) if self.condition == "goal" else 1)
        kind = CategoricalActor if spec.discrete else GaussianActor
        net = kind(inputs, self.hidden, spec.action_size, key=key)
        actor = ConditionedActor(encoder, net, spec.horizon, columns)
        return PolicyState(Learner.start(actor, self.optimiser))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        rows = buffer.draw(self.batch_size, key)[:, None]
        if self.condition == "return":
            return buffer.at(rows)
        later = jax.random.randint(
            jax.random.fold_in(key, 1), rows.shape, rows, buffer.last_rows[rows] + 1
        )
        return buffer.at(rows)._replace(conditions=buffer.at(later).next_observations)

    def update(
        self, state: PolicyState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[PolicyState, Metrics]:
        policy, loss, _ = state.policy.descend(action_loss, self.optimiser, batch)
        return PolicyState(policy), {"action_loss": loss}

    def fresh_memory(self, actor: ConditionedActor, count: int) -> Array:
        return jnp.zeros((count, len(actor.goal_columns) if self.condition == "goal" else 1))

    def act(self, actor: ConditionedActor, history: Batch, memory: Any) -> tuple[Array, Any]:
        """The outcome asked for at the first step stays the same for the whole episode."""
        outcome = jnp.where(history.timesteps[:, -1:] == 0, actor.outcome(history), memory)
        return actor.net(actor.inputs(history, outcome)), outcome
