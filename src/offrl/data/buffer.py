"""The data on the device, and the batches gathered from it inside the compiled step."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch, masked, segments
from offrl.data.steps import Rescaling, Steps, padded

WEIGHT_LEVELS = 2**31 - 1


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
    held_out: Bool[Array, " step"] | None = None
    """Only where single steps are held out. No segment reaches another episode anyway."""
    cumulative_weights: Int[Array, " row"] | None = None
    """Along `eligible`, unless its rows are drawn uniformly."""
    state_scaling: Rescaling | None = None
    action_scaling: Rescaling | None = None
    extras: Any = None
    """What the method's hook of that name gave."""

    @classmethod
    def build(
        cls,
        data: Dataset,
        scaling: Scaling,
        rewards: np.ndarray,
        weights: np.ndarray,
        stack: int = 1,
        conditions: np.ndarray | None = None,
        steps: Steps | None = None,
        held_out: np.ndarray | None = None,
    ) -> "Buffer":
        """`weights` say how often each row is drawn, and are Boolean for uniform draws.

        `steps` are already on the device, where several buffers share them.
        """
        shared: Any = steps or on_device(Steps.scaled(data, scaling))
        eligible, levels = weights > 0, None
        if weights.dtype != bool:
            spare = len(shared.actions) - eligible.sum()
            levels = on_device(cumulative(np.pad(weights[eligible], (0, spare))))
        moments = jnp.asarray(scaling.mean), jnp.asarray(scaling.std[:1])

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
            held_out=None if held_out is None else column(held_out, bool),
            cumulative_weights=levels,
        )

    def with_extras(self, extras: Any, steps: int) -> "Buffer":
        """NumPy arrays among `extras` have a value per step, and are padded like the others."""

        def placed(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
                values = values[np.minimum(np.arange(len(self.actions)), steps - 1)]
            return on_device(values)

        return replace(self, extras=jax.tree.map(placed, extras))

    def draw(self, size: int, key: PRNGKeyArray) -> Int[Array, " batch"]:
        """Eligible rows, by weight if they have any."""
        if self.cumulative_weights is None:
            return self.draw_uniformly(size, key)
        return self.eligible[draw_by(self.cumulative_weights, size, key)]

    def draw_uniformly(self, size: int, key: PRNGKeyArray) -> Int[Array, " batch"]:
        """Eligible rows, whatever their weights."""
        return self.eligible[jax.random.randint(key, (size,), 0, self.eligible_count)]

    def transitions(self, size: int, *, key: PRNGKeyArray) -> Batch:
        """A batch of single steps."""
        return self.at(self.draw(size, key))

    def windows(self, size: int, context: int, *, key: PRNGKeyArray) -> Batch:
        """A batch of `context` consecutive steps each, with a `mask` for padding."""
        return self.windows_at(self.draw(size, key), context)

    def windows_at(self, starts: Array, context: int) -> Batch:
        """Each ends on a step, so one that meets its episode's end is padded on the left."""
        spare = jnp.maximum(starts + context - 1 - self.last_rows[starts], 0)
        return segments(self, starts, jnp.arange(context)[None] - spare[:, None], forward=True)

    def bounds(self, rows: Array) -> tuple[Array, Array]:
        return rows - self.timesteps[rows], self.last_rows[rows]

    def at(self, rows: Array) -> Batch:
        """The steps in these rows."""
        continues = rows < self.last_rows[rows]
        if self.held_out is not None:
            continues &= ~self.held_out[rows + continues]
        observations = self._observations(rows)
        if self.frame_moments is None:
            reached = self._observations(self.next_rows[rows])
        else:
            kept = jax.lax.slice_in_dim(observations, 1, None, axis=rows.ndim)
            reached = jnp.concatenate(
                [kept, self._frames(self.next_rows[rows][..., None])], rows.ndim
            )
        return Batch(
            observations=observations,
            actions=_scaled(self.actions[rows], self.action_scaling),
            returns_to_go=self.returns_to_go[rows],
            timesteps=self.timesteps[rows],
            conditions=jax.tree.map(lambda conditions: conditions[rows], self.conditions),
            rewards=self.rewards[rows],
            terminals=self.terminals[rows].astype(jnp.float32),
            next_observations=reached,
            next_actions=_scaled(self.actions[rows + continues], self.action_scaling),
            continues=continues.astype(jnp.float32),
            rows=rows,
        )

    def _observations(self, rows: Array) -> Array:
        """Frames come as stacks, oldest first, with zeros for those before the episode."""
        if self.frame_moments is None:
            return _scaled(self.states[rows], self.state_scaling)
        lags = jnp.broadcast_to(jnp.arange(self.stack)[::-1], (*rows.shape, self.stack))
        frames = self._frames(jnp.maximum(rows[..., None] - lags, 0))
        return masked(lags <= self.timesteps[rows][..., None], frames)

    def _frames(self, rows: Array) -> Array:
        assert self.frame_moments is not None
        (mean, std), frames = self.frame_moments, self.states[rows].astype(jnp.float32)
        return (frames - jnp.broadcast_to(mean, frames.shape)) / std[0]


def cumulative(weights: np.ndarray) -> np.ndarray:
    """Running sums for `draw_by`, as integers, since single precision would lose light rows."""
    sums = weights.cumsum(dtype=np.float64)
    return (sums / sums[-1] * WEIGHT_LEVELS).astype(np.int32)


def draw_by(levels: Int[Array, " row"], size: int, key: PRNGKeyArray) -> Int[Array, " batch"]:
    return jnp.searchsorted(levels, jax.random.randint(key, (size,), 0, WEIGHT_LEVELS), "right")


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


def returns_to_go(data: Dataset, rewards: np.ndarray) -> np.ndarray:
    """Each row's reward plus all later ones in its episode, undiscounted."""
    return data.per_row(data.per_episode(rewards)) - data.running_sum(rewards) + rewards


def discounted_returns(
    rewards: np.ndarray, discount: float, last_rows: np.ndarray, endings: np.ndarray
) -> np.ndarray:
    """What each row went on to earn, up to the next of the true `endings` or of the `last_rows`.

    Q looks past a time limit, so there the episode's mean reward is taken to go on for ever.
    """
    ends = np.union1d(last_rows, np.flatnonzero(endings))
    lengths = np.diff(ends, prepend=-1)
    means = np.add.reduceat(rewards, ends - lengths + 1, dtype=np.float64) / lengths
    # G − discount · (the next row's G) = reward, as one banded system.
    bands, known = np.ones((2, len(rewards))), rewards.astype(np.float64)
    bands[0], bands[0, ends[:-1] + 1] = -discount, 0
    known[ends] += np.where(endings[ends], 0, discount * means / (1 - discount))
    return scipy.linalg.solve_banded((0, 1), bands, known, overwrite_ab=True, overwrite_b=True)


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
