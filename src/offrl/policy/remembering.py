"""The part of acting that a plant needs: its past, what was really applied, faults and moves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offrl.data.memory import Memory
from offrl.data.plant import Declarations
from offrl.data.scaling import Scaling

ABSURD_WIDTHS = 10
"""An applied action this many widths of the logged range beyond it is a fault."""
ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Past(NamedTuple):
    """With one row for each episode. It starts as zeros."""

    rows: Any
    """The network's last inputs."""
    action: Any
    """The last one, in the user's units."""
    has_begun: Any
    has_fault: Any


@dataclass(frozen=True, eq=False)
class Remembering:
    """Observations and actions are flat, and `xp` is as the controller's."""

    memory: Memory
    scaling: Scaling
    declared: Declarations
    xp: Any

    def start(self, count: int) -> Past:
        rows, action = (
            np.zeros((count, self.memory.width), "f"),
            np.zeros((count, len(self.memory.resting))),
        )
        return Past(rows, action, np.zeros(count, bool), np.zeros(count, bool))

    def faults(self, observation: Any) -> Any:
        """Per column, whether the reading is missing or absurd."""
        low, high = np.array(self.memory.plausible, self._kind)[:, None]
        return ~((observation > low) & (observation < high))

    def observed(self, past: Past, observation: Any, seen: Any, applied: Any) -> Past:
        """`seen` is in the networks' units. A faulty reading keeps its last value."""
        memory, xp, has_begun = self.memory, self.xp, past.has_begun[:, None]
        own = xp.where(has_begun, past.action, np.array([memory.resting], self._kind))
        middle, half = self._range
        is_sound = abs(applied - middle) <= (2 * ABSURD_WIDTHS + 1) * xp.where(
            half > 0, half, np.inf
        )
        applied, is_absurd = xp.where(is_sound, applied, own), ~is_sound & (abs(applied) > 0)
        faults = self.faults(observation)
        seen = xp.where(faults[:, self.scaling.columns], past.rows[:, : memory.inputs], seen)
        rows = memory.advanced(past.rows, seen, self.encoded(applied), xp).astype("f")
        rows = xp.where(has_begun | (np.arange(memory.width) < len(memory.paces))[None], rows, 0)
        has_fault = xp.where(xp.concatenate([faults, is_absurd], 1), 1.0, 0.0).max(1) > 0
        return Past(rows, applied, past.has_begun | True, has_fault)

    def limited(self, past: Past, action: Any) -> Any:
        """Within a move of the last action, even if that is out of range. A fault holds it."""
        xp, last, most = self.xp, past.action, self._largest_moves
        return xp.where(
            past.has_fault[:, None], last, xp.minimum(xp.maximum(action, last - most), last + most)
        )

    def encoded(self, actions: Any) -> Any:
        """As `Scaling.encode_actions`, but not clipped, and for a graph too."""
        (columns, codes), (middle, half) = self.scaling.outputs, self._range
        scaled = ((actions - middle) / np.where(half > 0, half, np.inf))[:, columns]
        if not self.scaling.options:
            return scaled
        is_chosen = actions[:, columns] == np.nan_to_num(codes[None]).astype(self._kind)
        return self.xp.where(
            np.isnan(codes)[None],
            scaled,
            self.xp.where(is_chosen, 1.0, self.scaling.discrete - 1.0),
        )

    @property
    def _kind(self) -> Any:
        return np.float64 if self.xp is np else np.float32

    @cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = (
            np.array([x], float).reshape(1, -1)
            for x in (self.scaling.action_low, self.scaling.action_high)
        )
        return ((low + high) / 2).astype(self._kind), ((high - low) / 2).astype(self._kind)

    @cached_property
    def _largest_moves(self) -> np.ndarray:
        """A little less than those declared, so that single precision cannot round past them."""
        (middle, half), declared = (
            self._range,
            self.declared.largest_moves(len(self.memory.resting)),
        )
        own = np.zeros(len(declared))
        own[self.scaling.outputs[0]] = self.memory.reach
        most = np.minimum(np.where(own > 0, own * half, 1e30), declared)
        return (most - ROUNDING * (abs(middle) + 3 * half + most)).clip(0).astype(self._kind)
