"""Which states the logs speak for: those near logged ones, and within each column's range."""

from dataclasses import dataclass

import numpy as np

from offrl.data.columns import thinned
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.familiarity import Familiarity
from offrl.data.scaling import Scaling

MARGIN = 0.02
"""In standard deviations. A state this close to the end of a column's range is at that end."""
PILED_SHARE = 0.003
"""With this share of the logs at an end, it is a hard limit, as where a sensor saturates."""
FURTHEST = 1.0


@dataclass(frozen=True, eq=False)
class Support:
    """In the networks' units."""

    familiarity: Familiarity
    ranges: np.ndarray
    """Each column's lowest and highest value."""
    accumulates: np.ndarray
    """Per column, whether it only adds up, as a clock or a distance covered does."""
    floor: np.ndarray
    ceiling: np.ndarray
    """What a model's state is kept under."""

    @classmethod
    def fit(cls, data: Dataset, scaling: Scaling, is_process: bool) -> "Support":
        states = scaling.encode_observations(thinned(data.states, 2**25 // data.states[0].size))
        low, high = states.min(0), states.max(0)
        below, above = (
            FURTHEST * ((abs(states - end) < MARGIN).sum(0) < max(PILED_SHARE * len(states), 10))
            for end in (low, high)
        )
        rows = thinned(np.flatnonzero(data.next_rows != UNKNOWN))
        here, there = (
            scaling.encode_observations(data.states[x]) for x in (rows, data.next_rows[rows])
        )
        changes = there - here if rows.size else 0 * states[:1]
        accumulates, ranges = abs(changes.mean(0)) > changes.std(0), np.stack([low, high])
        familiarity = Familiarity.fit(data, scaling)
        familiarity = familiarity.of_process(data, scaling) if is_process else familiarity
        return cls(familiarity, ranges, accumulates, low - below, high + above)

    def beyond(self, states: np.ndarray) -> np.ndarray:
        """Per row and column, whether it lies outside the logged range."""
        low, high = self.ranges
        return ((states < low - MARGIN) | (states > high + MARGIN)) & ~self.accumulates
