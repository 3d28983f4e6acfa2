"""Between the user's units and the networks'. Done in doubles, so that any offset or unit works."""

from dataclasses import dataclass

import numpy as np

from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset

EXTREME = 100
"""A value is extreme this many times the width of the central 98% away from that range."""
LARGEST_INPUT = 100.0
"""Standardised observations are clipped to this, so that one glitch cannot swamp a batch."""


def plausible_range(values: np.ndarray, widths: float) -> tuple[np.ndarray, np.ndarray]:
    """Per column, the central 98% widened by `widths` each way; unbounded if it has no width."""
    sample = thinned(values)
    low = np.quantile(sample, 0.01, axis=0, method="higher").astype(np.float64)
    high = np.quantile(sample, 0.99, axis=0, method="lower").astype(np.float64)
    margin = np.where(high > low, widths * (high - low), np.inf)
    return low - margin, high + margin


def range_without_glitches(values: np.ndarray, widths: float) -> tuple[np.ndarray, np.ndarray]:
    """As `plausible_range`, but allowing whatever recurs, such as a rare hard brake.

    Only the few most extreme rows, 3 or one in 2,000, can fall outside it.
    """
    low, high = plausible_range(values, widths)
    few = min(max(3, len(values) // 2000), len(values) // 20)
    for column in np.flatnonzero((values.min(axis=0) < low) | (values.max(axis=0) > high)):
        least, most = np.sort(values[:, column])[[few, -1 - few]].astype(np.float64)
        low[column], high[column] = least - widths * (most - least), most + widths * (most - least)
    return low, high


@dataclass(frozen=True, eq=False)
class Scaling:
    """Standardises the observation columns that vary, and maps the logged actions to [-1, 1]."""

    columns: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray

    @classmethod
    def fit(cls, data: Dataset) -> "Scaling":
        observations = flatten(data.observations)
        columns = np.flatnonzero(observations.min(axis=0) < observations.max(axis=0))
        varying, usual = _usual(observations[:, columns])
        actions, allowed = _usual(flatten(data.actions))
        return cls(
            columns=columns,
            mean=varying.mean(axis=0, where=usual, dtype=np.float64),
            deviation=varying.std(axis=0, where=usual, dtype=np.float64),
            action_low=actions.min(axis=0, where=allowed, initial=np.inf),
            action_high=actions.max(axis=0, where=allowed, initial=-np.inf),
        )

    def encode_observations(self, observations: np.ndarray) -> np.ndarray:
        standard = (flatten(observations)[:, self.columns] - self.mean) / self.deviation
        return standard.clip(-LARGEST_INPUT, LARGEST_INPUT).astype(np.float32)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        low, high = self.action_low.astype(np.float64), self.action_high.astype(np.float64)
        centred = (flatten(actions) - low) - (high - flatten(actions))
        return (centred / np.where(high > low, high - low, np.inf)).clip(-1, 1).astype(np.float32)

    def decode_actions(self, actions: np.ndarray) -> np.ndarray:
        """In the logged actions' own type, which is what their environment expects."""
        low, high = self.action_low.astype(np.float64), self.action_high.astype(np.float64)
        raw = low + (actions.astype(np.float64) + 1) / 2 * (high - low)
        return raw.clip(low, high).astype(self.action_low.dtype)


def _usual(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`values`, and which of them are not glitches."""
    low, high = range_without_glitches(values, EXTREME)
    return values, (low <= values) & (values <= high)
