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
            action_low=actions.min(axis=0, where=allowed, initial=np.inf).astype(np.float64),
            action_high=actions.max(axis=0, where=allowed, initial=-np.inf).astype(np.float64),
        )

    def encode_observations(self, observations: np.ndarray) -> np.ndarray:
        standard = (flatten(observations)[:, self.columns] - self.mean) / self.deviation
        return standard.clip(-LARGEST_INPUT, LARGEST_INPUT).astype(np.float32)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        width = self.action_high - self.action_low
        centred = 2 * flatten(actions) - (self.action_low + self.action_high)
        return (centred / np.where(width > 0, width, np.inf)).clip(-1, 1).astype(np.float32)

    def decode_actions(self, actions: np.ndarray) -> np.ndarray:
        share = (actions.astype(np.float64) + 1) / 2
        raw = self.action_low + share * (self.action_high - self.action_low)
        return raw.clip(self.action_low, self.action_high)


def _usual(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`values`, and which of them are not extreme."""
    low, high = plausible_range(values, EXTREME)
    return values, (low <= values) & (values <= high)
