"""The part of acting that a plant needs: its past, what was really applied, faults and moves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offrl.data.dataset import Origin
from offrl.data.memory import Memory
from offrl.data.scaling import Scaling

ABSURD_WIDTHS = 10
"""An applied action this many widths of the logged range beyond twice its middle is a fault."""
FURTHEST = 3.0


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
    origin: Origin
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
        is_sound = self._is_sound(applied)
        applied, is_absurd = xp.where(is_sound, applied, own), ~is_sound & (abs(applied) >= 0)
        faults = self.faults(observation)
        seen = xp.where(faults[:, self.scaling.columns], past.rows[:, : memory.inputs], seen)
        rows = memory.advanced(
            past.rows, seen, self.encoded(applied).clip(-FURTHEST, FURTHEST), xp
        ).astype("f")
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

    def _is_sound(self, applied: Any) -> Any:
        """Generously, since an operator may well shut a valve that the logs never shut."""
        (middle, half), options = self._range, self.scaling.options
        limits = np.array(self.origin.action_limits or 0, self._kind, ndmin=2)
        largest = np.maximum(2 * abs(middle) + 2 * ABSURD_WIDTHS * half, abs(limits).max(0))
        is_sound = abs(applied) <= largest
        for column, codes in options.items():
            misses = abs(applied[:, column : column + 1] - codes[None].astype(self._kind))
            is_sound &= (np.arange(middle.size) != column)[None] | (misses.min(1) == 0)[:, None]
        return is_sound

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
        """A little less than those declared, so that rounding cannot go past them."""
        (middle, half), declared = (
            self._range,
            self.origin.declared.largest_moves(len(self.memory.resting)),
        )
        own = np.zeros(len(declared))
        own[self.scaling.outputs[0]] = self.memory.reach
        most = np.minimum(np.where(own > 0, own * half, 1e30), declared)
        eps = max(
            np.finfo(x).eps for x in (self._kind, np.result_type(self.scaling.action_low, "f"))
        )
        largest = 2 * abs(middle) + 2 * ABSURD_WIDTHS * half + most
        return (most - eps * largest).clip(0).astype(self._kind)
