"""Statistics of an episode's future: a feature of each step, and an aggregator that runs backwards.

A feature takes an episode's observations, actions and rewards, and gives a row per step. An
aggregator takes those rows, and gives a row per step that depends only on that step and later ones.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from offrl.data.columns import as_numbers, flatten
from offrl.data.frames import is_frame
from offrl.runtime.errors import OffrlError

BINS = 30
AGGREGATORS = ("sum", "histogram", "last")
MOST_CELLS_AT_ONCE = 2**21
MOST_STRAY_SHARE = 0.25
"""Of a target's steps, how many may lie outside the data's range."""
GOLDEN_RATIO = (1 + 5**0.5) / 2

Feature = str | Callable[..., Any]


class Example(NamedTuple):
    """One episode in the user's units. A target may lack actions and rewards."""

    observations: np.ndarray
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None

    def part(self, name: str) -> np.ndarray:
        if (values := getattr(self, name)) is None:
            raise OffrlError(
                f"This policy needs its target's {name} too. Give target=data.episode(n), or a "
                "dict of observations, actions and rewards."
            )
        return values


def checked_feature(name: str) -> str:
    plain = name.replace(" ", "")
    if not re.fullmatch(r"reward|obs(:\d{1,6}(,\d{1,6})*)?", plain):
        raise ValueError("a feature is reward, obs, or columns as in obs:8 and obs:13,14")
    return plain


def feature_values(feature: Feature, example: Example) -> np.ndarray:
    """Doubles, with a row per step."""
    observations = example.observations
    if callable(feature):
        try:
            values = feature(*example)
        except (TypeError, AttributeError):
            example.part("actions"), example.part("rewards")  # the likely cause, if one is missing
            raise
        return per_step(str(feature), values, len(observations))
    if feature == "reward":
        return example.part("rewards").astype(np.float64)[:, None]
    if is_frame(observations.shape[1:], observations.dtype):
        raise OffrlError(f"The feature {feature} takes observation columns, and frames have none.")
    flat, listed = flatten(observations), feature.partition(":")[2]
    columns = [int(each) for each in listed.split(",")] if listed else range(flat.shape[1])
    if max(columns) >= flat.shape[1]:
        raise OffrlError(
            f"The feature {feature} names column {max(columns)}, but observations have columns "
            f"0 to {flat.shape[1] - 1}."
        )
    return flat[:, columns].astype(np.float64)


def per_step(name: str, values: ArrayLike, steps: int) -> np.ndarray:
    """What a user's function gave, checked."""
    array = flatten(as_numbers(name, values)).astype(np.float64)
    if len(array) != steps:
        raise OffrlError(f"{name} must give a row per step, but gave {len(array)} for {steps}.")
    return array


def sums(features: np.ndarray) -> np.ndarray:
    return features[::-1].cumsum(axis=0)[::-1]


@dataclass(frozen=True, eq=False)
class Extent:
    """The range of each column of a feature in the data."""

    low: np.ndarray
    high: np.ndarray

    @property
    def width(self) -> np.ndarray:
        return self.high - self.low

    def shares(self, features: np.ndarray) -> np.ndarray:
        """From 0 at the low end to 1 at the high one, with outliers clipped."""
        return ((features - self.low) / np.where(self.width > 0, self.width, np.inf)).clip(0, 1)

    def bins_of(self, features: np.ndarray, bins: int) -> np.ndarray:
        return np.minimum(self.shares(features) * bins, bins - 1).astype(np.int32)

    def histogram(self, features: np.ndarray, bins: int = BINS) -> np.ndarray:
        """For each column, the share of steps in each bin."""
        counts = [np.bincount(each, minlength=bins) for each in self.bins_of(features, bins).T]
        return np.array(counts) / len(features)

    def wasserstein(self, first: np.ndarray, second: np.ndarray) -> float:
        """Between two histograms, summed over columns."""
        gaps = np.abs((first - second).cumsum(axis=1)).mean(axis=1)
        return float(gaps @ self.width)

    def future_histograms(
        self, features: np.ndarray, bins: int, discount: float, counts: bool = False
    ) -> np.ndarray:
        """For each step, the discounted histogram of it and later ones; columns side by side."""
        backwards, steps = self.bins_of(features, bins)[::-1], len(features)
        total = (
            1 if counts else scipy.signal.lfilter([1], [1, -discount], np.ones((steps, 1)), axis=0)
        )
        found = np.empty((steps, features.shape[1], bins), np.float32)
        group = max(1, MOST_CELLS_AT_ONCE // steps)  # so that one endless episode fits in memory
        for column, taken in enumerate(backwards.T):
            for first in range(0, bins, group):
                hits = taken[:, None] == np.arange(first, min(first + group, bins))
                weights = scipy.signal.lfilter([1.0], [1.0, -discount], hits, axis=0)
                found[::-1, column, first : first + group] = weights / total
        return found.reshape(steps, -1)

    def require_within(self, features: np.ndarray, what: str) -> None:
        slack = 1e-6 * self.width
        strays = ((features < self.low - slack) | (features > self.high + slack)).mean(axis=0)
        if (outside := np.flatnonzero((strays > MOST_STRAY_SHARE) & (self.width > 0))).size:
            column, values = outside[0], features[:, outside[0]]
            place = what if len(strays) == 1 else f"column {column} of {what}"
            span = f"from {values.min():.4g} to" if np.ptp(values) else "at"
            raise OffrlError(
                f"The target is outside the data's range: it has {place} {span} "
                f"{values.max():.4g}, and the data goes from {self.low[column]:.4g} to "
                f"{self.high[column]:.4g}. The policy has learned nothing of that."
            )


@dataclass(frozen=True, eq=False)
class Hindsight(Extent):
    """What a policy that follows examples keeps of its data's features."""

    wobble: np.ndarray
    """How much each column usually varies within a steady episode."""
    unit: np.ndarray
    """What the statistic is divided by."""
    best: np.ndarray
    """The best episode's features, which are followed unless others are given."""

    def holding(self, values: Any, steps: int, what: str) -> np.ndarray:
        """An episode that holds each of `values` in turn, as steadily as the logged ones do."""
        listed: Any = [values] if np.isscalar(values) else values
        wanted, size = as_numbers("values", listed), len(self.low)
        if size > 1 and np.ndim(values) == 1:
            wanted = wanted.T
        if wanted.shape[1:] != (size,) or not 0 < len(wanted) <= steps:
            raise OffrlError(
                f"values has shape {np.shape(values)}. Give from 1 to {steps} values of {what}, "
                f"each of {size} number{'s' * (size > 1)}."
            )
        for value in wanted:
            self.require_within(value[None], what)
        # Multiples of an irrational number spread evenly over any stretch, as random ones do not.
        noise = scipy.special.ndtri((0.5 + GOLDEN_RATIO * np.arange(steps)[:, None]) % 1)
        held = wanted[np.arange(steps) * len(wanted) // steps]
        return (held + self.wobble * noise).clip(self.low, self.high)
