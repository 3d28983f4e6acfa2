"""Between the user's units and the networks'. Done in doubles, so that any offset or unit works."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from offrl.data.blocks import blocks, by_blocks
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.runtime.errors import OffrlError

EXTREME = 100
"""A value is extreme this many times the width of the central 98% away from that range."""
LARGEST_INPUT = 100.0
"""Standardised observations are clipped to this, so that one glitch cannot swamp a batch."""
MOST_CHOICES = 1000
SAMPLED_FRAMES = 1000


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
    """Standardises observations, and maps the logged actions to [-1, 1] or to one-hot rows."""

    columns: np.ndarray
    """The observation columns that vary."""
    mean: np.ndarray
    std: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    choices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The discrete actions that were logged. No other is ever taken."""

    @classmethod
    def fit(cls, data: Dataset) -> "Scaling":
        seen = _frame_moments(data.observations) if data.has_frames else _moments(data.observations)
        if data.discrete:
            choices = np.unique(data.actions)
            if len(choices) > MOST_CHOICES:
                raise OffrlError(
                    f"{data.origin.name} has {len(choices):,} different discrete actions; the "
                    f"limit is {MOST_CHOICES:,}. Are they continuous?"
                )
            return cls(*seen, choices[:1], choices[-1:], choices)
        return cls(*seen, *without_glitches(flatten(data.actions)))

    @property
    def discrete(self) -> bool:
        return len(self.choices) > 0

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """Empty unless observations are frames."""
        return self.mean.shape if self.mean.ndim > 1 else ()

    def encode_observations(self, observations: np.ndarray) -> np.ndarray:
        if self.frame_shape:
            return (observations.astype(np.float32) - self.mean) / self.std
        standard = (flatten(observations)[:, self.columns] - self.mean) / self.std
        return standard.clip(-LARGEST_INPUT, LARGEST_INPUT).astype(np.float32)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        if self.discrete:
            return (actions[:, None] == self.choices).astype(np.float32)
        low, high = self.action_low.astype(np.float64), self.action_high.astype(np.float64)
        centred = (flatten(actions) - low) - (high - flatten(actions))
        return (centred / np.where(high > low, high - low, np.inf)).clip(-1, 1).astype(np.float32)


def without_glitches(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's lowest and highest value."""
    least, most = range_without_glitches(values, EXTREME)
    usual = by_blocks(lambda x: (least <= x) & (x <= most), values)
    low = values.min(axis=0, where=usual, initial=np.inf)
    return low, values.max(axis=0, where=usual, initial=-np.inf)


def _moments(observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    flat = flatten(observations)
    columns = np.flatnonzero(flat.min(axis=0) < flat.max(axis=0))
    low, high = (limit[columns] for limit in range_without_glitches(flat, EXTREME))

    def total(term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        parts = (flat[rows][:, columns] for rows in blocks(flat))
        sums = [term(x).sum(0, np.float64, where=(low <= x) & (x <= high)) for x in parts]
        return np.sum(sums, axis=0)

    count = total(np.ones_like)
    mean = total(lambda x: x) / count
    return columns, mean, np.sqrt(total(lambda x: np.square(x - mean)) / count)


def _frame_moments(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean frame, so that what moves stands out, and one deviation for all pixels."""
    sample = thinned(frames, SAMPLED_FRAMES).astype(np.float32)
    mean = sample.mean(axis=0)
    return np.arange(0), mean, np.array([max((sample - mean).std(), 1.0)], np.float32)
