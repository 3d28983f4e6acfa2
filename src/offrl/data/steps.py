"""The part of the training data that no method or reward changes, which runs can share."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from offrl.data.blocks import by_blocks, joined
from offrl.data.columns import flatten
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.scaling import LARGEST_INPUT, Scaling

LARGEST_COPY = 2**28
"""Bytes of observations. More are scaled batch by batch, since a scaled copy would double them."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rescaling:
    """Standardises as `Scaling` does, and as exactly in single precision."""

    columns: np.ndarray
    centre: np.ndarray
    rounding: np.ndarray
    """What the centre lost, which matters where a column varies little beside its size."""
    unit: np.ndarray
    limit: float = field(metadata={"static": True})
    levels: np.ndarray | None = None
    """Whether each input indicates a label, and that label's code."""

    @classmethod
    def of(
        cls,
        columns: np.ndarray,
        centre: np.ndarray,
        unit: np.ndarray,
        limit: float,
        kind: Any = "f",
    ) -> "Rescaling":
        near = centre.astype(kind)
        return cls(columns, near, (centre - near).astype(kind), unit.astype(kind), limit)

    @classmethod
    def of_observations(cls, scaling: Scaling, kind: Any = "f") -> "Rescaling":
        plain = cls.of(scaling.columns, scaling.mean, scaling.std, LARGEST_INPUT, kind)
        if not scaling.levels.size:
            return plain
        is_label = ~np.isnan(scaling.levels)
        return replace(plain, levels=np.array([is_label, np.nan_to_num(scaling.levels)], kind))

    def __call__(self, raw: Array) -> Array:
        keeps_all = self.levels is None and len(self.columns) == raw.shape[-1]
        kept, axes = raw if keeps_all else raw[..., self.columns], (None,) * (raw.ndim - 1)
        if self.levels is not None:
            is_label, codes = (each[axes] for each in self.levels)
            kept = (1 - is_label) * kept + is_label * (kept == codes).astype(kept.dtype)
        standard = (kept - self.centre[axes] - self.rounding[axes]) / self.unit[axes]
        return standard.clip(-self.limit, self.limit)


class Steps(NamedTuple):
    """Their meanings are those of `Buffer`'s fields."""

    states: np.ndarray
    actions: np.ndarray
    next_rows: np.ndarray
    terminals: np.ndarray
    timesteps: np.ndarray
    last_rows: np.ndarray
    state_scaling: Rescaling | None = None
    action_scaling: Rescaling | None = None

    @classmethod
    def scaled(cls, data: Dataset, scaling: Scaling) -> "Steps":
        return cls._of(data, _scaled_states(data, scaling), _scaled_actions(data, scaling))

    @classmethod
    def for_training(cls, data: Dataset, scaling: Scaling) -> "Steps":
        """Small data is padded to a round size, so that similar datasets share one program."""
        if data.has_frames:
            return cls.scaled(data, scaling)
        if max(data.states.nbytes, 4 * len(data.states) * len(scaling.columns)) <= LARGEST_COPY:
            unit = 2 ** max(0, len(data.states).bit_length() - 4)
            rows = -(-len(data.states) // unit) * unit
            return jax.tree.map(lambda array: padded(array, rows), cls.scaled(data, scaling))
        seen, taken, states = None, None, flatten(data.states)
        if scaling.levels.size and states.dtype != np.float32:  # indicators would be far wider
            offsets = np.zeros(states.shape[1])
            offsets[scaling.columns] = scaling.mean
            states = by_blocks(lambda rows: (rows - offsets).astype(np.float32), states)
            seen = Rescaling.of_observations(replace(scaling, mean=0 * scaling.mean))
        elif states.dtype == np.float32:  # a copy of doubles is only half their size
            seen = Rescaling.of_observations(scaling)
        if data.actions.dtype == np.float32 and not scaling.options:
            low, high = (x.astype(np.float64) for x in (scaling.action_low, scaling.action_high))
            reach = np.where(high > low, (high - low) / 2, np.inf)
            taken = Rescaling.of(np.arange(len(low)), (low + high) / 2, reach, 1.0)
        states = states if seen else _scaled_states(data, scaling)
        actions = flatten(data.actions) if taken else _scaled_actions(data, scaling)
        return cls._of(data, states, actions)._replace(state_scaling=seen, action_scaling=taken)

    @classmethod
    def _of(cls, data: Dataset, states: np.ndarray, actions: np.ndarray) -> "Steps":
        def indices(values: np.ndarray) -> np.ndarray:
            return joined([values.astype(np.int32)])

        return cls(
            states,
            actions,
            indices(np.where(data.next_rows == UNKNOWN, np.arange(data.steps), data.next_rows)),
            joined([data.terminals | data.leads_nowhere]),  # no step may bootstrap from itself
            indices(data.timesteps),
            indices(data.per_row(data.last_rows)),
        )


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    return joined([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def _scaled_states(data: Dataset, scaling: Scaling) -> np.ndarray:
    if data.has_frames:
        return data.states
    return by_blocks(scaling.encode_observations, data.states)


def _scaled_actions(data: Dataset, scaling: Scaling) -> np.ndarray:
    return by_blocks(scaling.encode_actions, data.actions)
