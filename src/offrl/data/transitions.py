"""Steps as a user's reward function sees them, and checking what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offrl.data.columns import list_rows
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.runtime.errors import OffrlError, restated


@dataclass(frozen=True, eq=False)
class Transitions:
    """What a reward function is given: a row for each step, in your own units.

    It has `observations`, `actions`, `rewards` as logged, `terminals` for true endings, and
    `next_observations`, which are NaN where the log has none. Categories appear as their codes.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    _states: np.ndarray
    _next_rows: np.ndarray

    def __post_init__(self) -> None:
        for name, array in list(vars(self).items()):  # so that `rewards -= cost` spoils no data
            vars(self)[name] = view = array.view()
            view.flags.writeable = False

    @classmethod
    def of(cls, data: Dataset, rows: Any = slice(None)) -> "Transitions":
        steps = data.observations[rows], data.actions[rows], data.rewards[rows]
        return cls(*steps, data.terminals[rows], data.states, data.next_rows[rows])

    @classmethod
    def played(cls, seen: Any, taken: Any, paid: Any, ended: Any, reached: Any) -> "Transitions":
        return cls(seen, taken, paid, ended, reached, np.arange(len(reached)))

    @cached_property
    def next_observations(self) -> np.ndarray:
        reached, is_unknown = self._states[self._next_rows], self._next_rows == UNKNOWN
        if is_unknown.any():
            reached = reached.astype(np.promote_types(reached.dtype, np.float32), copy=False)
            reached[is_unknown] = np.nan
        return reached


RewardFunction = Callable[[Transitions], Any]


def checked_rewards(given: Any, steps: Transitions, finite: bool = True) -> np.ndarray:
    with restated("Rewards must be numbers", TypeError, ValueError):
        rewards, count = np.array(given, np.float64), len(steps.rewards)
    if rewards.shape not in ((count,), (count, 1)):
        raise OffrlError(
            f"There must be one reward for each of the {count:,} steps, but their shape is "
            f"{rewards.shape}."
        )
    if finite and (bad := np.flatnonzero(~np.isfinite(rewards))).size:
        is_unknown = (steps._next_rows[bad] == UNKNOWN).all()
        hint = " The log has no next observation there, so that is NaN." * bool(is_unknown)
        raise OffrlError(f"The new reward is not finite at {list_rows(bad)}.{hint}")
    return rewards.ravel()
