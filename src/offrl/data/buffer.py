"""The data on the device, and the batches gathered from it inside the compiled step."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.steps import Rescaling, Steps, padded


class Transitions(NamedTuple):
    observations: Float[Array, "batch observation"]
    actions: Float[Array, "batch action"]
    rewards: Float[Array, " batch"]
    terminals: Float[Array, " batch"]
    next_observations: Float[Array, "batch observation"]
    next_actions: Float[Array, "batch action"]
    continues: Float[Array, " batch"]
    """1 where the episode has another step, and so `next_actions` means something."""


class Stretches(NamedTuple):
    """Consecutive transitions, with the step as the first axis."""

    steps: Transitions
    real: Bool[Array, "step batch"]


class Windows(NamedTuple):
    """Consecutive steps of one episode, padded on the left with zeros."""

    observations: Float[Array, "batch context observation"]
    actions: Float[Array, "batch context action"]
    returns_to_go: Float[Array, "batch context"]
    timesteps: Int[Array, "batch context"]
    real: Bool[Array, "batch context"]
    conditions: Float[Array, "batch step condition"] | None = None
    """What each step is told in place of a return: a goal, or a statistic of its future."""


class Buffer(eqx.Module):
    """A dataset in the networks' units. Frames and large arrays are scaled batch by batch."""

    states: Float[Array, "state observation"]
    next_rows: Int[Array, " step"]
    actions: Float[Array, "step action"]
    rewards: Float[Array, " step"]
    terminals: Bool[Array, " step"]
    returns_to_go: Float[Array, " step"]
    timesteps: Int[Array, " step"]
    last_rows: Int[Array, " step"]
    eligible: Int[Array, " row"]
    eligible_count: Int[Array, ""]
    """Batches are drawn from the rows in this much of `eligible`; the rest is padding."""
    is_eligible: Bool[Array, " step"]
    horizon: int = eqx.field(static=True)
    frame_moments: tuple[Array, Array] | None = None
    stack: int = eqx.field(static=True, default=1)
    conditions: Float[Array, "step condition"] | None = None
    state_scaling: Rescaling | None = None
    action_scaling: Rescaling | None = None

    @classmethod
    def build(
        cls,
        data: Dataset,
        scaling: Scaling,
        rewards: np.ndarray,
        eligible: np.ndarray,
        stack: int = 1,
        conditions: np.ndarray | None = None,
        steps: Steps | None = None,
    ) -> "Buffer":
        """`steps` are already on the device, where several buffers share them."""
        shared: Any = steps or on_device(Steps.scaled(data, scaling))
        moments = jnp.asarray(scaling.mean), jnp.asarray(scaling.deviation[:1])

        def column(values: np.ndarray, kind: type) -> Any:
            return on_device(padded(values.astype(kind), len(shared.actions)))

        return cls(
            **shared._asdict(),
            rewards=column(rewards, np.float32),
            returns_to_go=column(returns_to_go(data, rewards), np.float32),
            eligible=column(np.flatnonzero(eligible), np.int32),
            eligible_count=jnp.int32(eligible.sum()),
            is_eligible=column(eligible, bool),
            horizon=int(data.lengths.max()),
            frame_moments=moments if data.has_frames else None,
            stack=stack,
            conditions=on_device(conditions),
        )

    def padded(self, rows: int, horizon: int) -> "Buffer":
        """The same data at a fixed size, so that changing episodes need no compiling again."""

        def pad(array: Any) -> Any:
            return on_device(padded(np.asarray(array), rows)) if array.ndim else array

        return replace(jax.tree.map(pad, self), horizon=horizon)

    def observations(self, rows: Array) -> Array:
        """Frames come as stacks, oldest first, with zeros for those before the episode."""
        if self.frame_moments is None:
            return _scaled(self.states[rows], self.state_scaling)
        lags = jnp.broadcast_to(jnp.arange(self.stack)[::-1], (*rows.shape, self.stack))
        frames = self._standard_frames(jnp.maximum(rows[..., None] - lags, 0))
        return _masked(lags <= self.timesteps[rows][..., None], frames)

    def next_observations(self, rows: Array) -> Array:
        if self.frame_moments is None:
            return self.observations(self.next_rows[rows])
        reached = self._standard_frames(self.next_rows[rows][..., None])
        kept = jax.lax.slice_in_dim(self.observations(rows), 1, None, axis=rows.ndim)
        return jnp.concatenate([kept, reached], axis=rows.ndim)

    def actions_at(self, rows: Array) -> Array:
        return _scaled(self.actions[rows], self.action_scaling)

    def transitions(self, size: int, *, key: PRNGKeyArray) -> Transitions:
        return self.transitions_at(self.draw(size, key))

    def transitions_at(self, rows: Array) -> Transitions:
        continues = rows < self.last_rows[rows]
        return Transitions(
            observations=self.observations(rows),
            actions=self.actions_at(rows),
            rewards=self.rewards[rows],
            terminals=self.terminals[rows].astype(jnp.float32),
            next_observations=self.next_observations(rows),
            next_actions=self.actions_at(rows + continues),
            continues=continues.astype(jnp.float32),
        )

    def stretches(self, size: int, length: int, *, key: PRNGKeyArray) -> Stretches:
        """Each lies anywhere around a drawn row, so that first steps are not seen less.

        Rows that are held out, or lead nowhere, are not real, and no return runs into them.
        """
        anchors = self.draw(size, key)
        before = jax.random.randint(jax.random.fold_in(key, 1), (size,), 0, length)
        rows = (anchors - before)[None] + jnp.arange(length)[:, None]
        inside = rows.clip(self.first_rows(anchors)[None], self.last_rows[anchors][None])
        steps = self.transitions_at(inside)
        goes_on = steps.continues * self.is_eligible[inside + steps.continues.astype(jnp.int32)]
        return Stretches(
            steps._replace(continues=goes_on), (inside == rows) & self.is_eligible[inside]
        )

    def windows(
        self, size: int, context: int, *, key: PRNGKeyArray, with_goals: bool = False
    ) -> Windows:
        starts = self.draw(size, key)
        windows = self.windows_at(starts, context)
        if not with_goals:
            return windows
        ends = self.window_ends(starts, context)[:, None]
        return windows._replace(conditions=self._later_states(ends, jax.random.fold_in(key, 1)))

    def window_ends(self, starts: Array, context: int) -> Array:
        """A window that meets its episode's end is shorter."""
        return jnp.minimum(starts + context - 1, self.last_rows[starts])

    def windows_at(self, starts: Array, context: int) -> Windows:
        ends = self.window_ends(starts, context)
        rows = ends[:, None] + jnp.arange(1 - context, 1)[None, :]
        real = rows >= starts[:, None]
        rows = jnp.maximum(rows, starts[:, None])
        return Windows(
            observations=_masked(real, self.observations(rows)),
            actions=jnp.where(real[..., None], self.actions_at(rows), 0),
            returns_to_go=jnp.where(real, self.returns_to_go[rows], 0),
            timesteps=jnp.where(real, self.timesteps[rows], 0),
            real=real,
            conditions=None if self.conditions is None else _masked(real, self.conditions[rows]),
        )

    def conditions_around(self, ends: Array, context: int, ahead: int) -> Array:
        """Of windows and some steps beyond them, with zeros outside the episode."""
        assert self.conditions is not None
        rows = ends[:, None] + jnp.arange(1 - context, ahead + 1)[None]
        inside = rows.clip(self.first_rows(ends)[:, None], self.last_rows[ends][:, None])
        return _masked(inside == rows, self.conditions[inside])

    def first_rows(self, rows: Array) -> Array:
        return rows - self.timesteps[rows]

    def _later_states(self, rows: Array, key: PRNGKeyArray) -> Array:
        """For each row, the state that it or a later step of its episode reached."""
        later = jax.random.randint(key, rows.shape, rows, self.last_rows[rows] + 1)
        return self.next_observations(later)

    def _standard_frames(self, rows: Array) -> Array:
        assert self.frame_moments is not None
        (mean, deviation), frames = self.frame_moments, self.states[rows].astype(jnp.float32)
        return (frames - jnp.broadcast_to(mean, frames.shape)) / deviation[0]

    def draw(self, size: int, key: PRNGKeyArray) -> Int[Array, " batch"]:
        return self.eligible[jax.random.randint(key, (size,), 0, self.eligible_count)]


def spread_rows(first: Array, last: Array, count: int, key: PRNGKeyArray | None) -> Array:
    """For each span, a row from each of `count` equal parts: at random, or else its middle."""
    within = 0.5 if key is None else jax.random.uniform(key, (len(first), count))
    places = (jnp.arange(count)[None] + within) / count * (last - first + 1)[:, None]
    return jnp.minimum(first[:, None] + places.astype(jnp.int32), last[:, None])


def on_device(arrays: Any) -> Any:
    """On a CPU, aligned arrays are used where they lie."""
    return jax.device_put(arrays, may_alias=True)


def _scaled(values: Array, scaling: Rescaling | None) -> Array:
    return values if scaling is None else scaling(values)


def _masked(kept: Array, values: Array) -> Array:
    return jnp.where(jnp.expand_dims(kept, range(kept.ndim, values.ndim)), values, 0)


def returns_to_go(data: Dataset, rewards: np.ndarray) -> np.ndarray:
    """Each row's reward plus all later ones in its episode, undiscounted."""
    return data.per_row(data.per_episode(rewards)) - data.running_sum(rewards) + rewards


def largest_return(data: Dataset, rewards: np.ndarray) -> float:
    """The size of the return furthest from 0, as a unit."""
    return float(np.abs(data.per_episode(rewards)[data.whole]).max() or 1.0)


def has_target(data: Dataset, rewards: np.ndarray) -> np.ndarray:
    """The rows that a value learner can back up: terminal, or with a known next state."""
    data.require_order()
    return ~data.leads_nowhere | sole_rewards(data, rewards)


def sole_rewards(data: Dataset, rewards: np.ndarray) -> np.ndarray:
    """The steps that lead nowhere but hold their episode's only reward.

    Leaving them out would erase that reward, so they are kept, with nothing to follow.
    """
    if not data.leads_nowhere.any():
        return data.leads_nowhere
    is_only = data.per_row(data.per_episode(rewards != 0) == 1)
    return data.leads_nowhere & (rewards != 0) & is_only
