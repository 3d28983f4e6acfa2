"""What a policy can be conditioned on: a return, a goal, or a statistic of an example's future."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from offrl.data import hindsight
from offrl.data.hindsight import Example, Extent
from offrl.data.scaling import Scaling

CEILING_SHARE = 0.025
"""Of the steps. A best return that episodes with so many share is a ceiling, and not luck."""
SMALLEST_GROUP = 3


@dataclass(frozen=True)
class Statistic:
    """Hindsight information matching: a feature of each step, aggregated over the later ones.

    With no aggregator, each step keeps its own feature, and the method learns to summarise them.
    """

    feature: Any = "obs"
    """A name, a function, or `step` for the observation, action and reward side by side."""
    aggregator: Any = None
    bins: int = hindsight.BINS
    discount: float = 1.0
    counts: bool = False
    scale: float | Literal["auto"] = "auto"
    """What sums are divided by."""
    is_marked: bool = False
    """Each row ends in a 1, which tells it from padding."""
    ahead: int = 0
    """How many of an example's later steps the policy is shown."""

    def features(self, example: Example) -> np.ndarray:
        """What is read of each step of an example, in the user's units."""
        if self.feature != "step":
            return hindsight.feature_values(self.feature, example)
        rest = (example.part(name) for name in ("actions", "rewards"))
        return np.column_stack([hindsight.feature_values("obs", example), *rest])

    def per_step(self, features: np.ndarray, extent: Extent, scaling: Scaling) -> np.ndarray:
        """What is stored for each step of one episode, as the buffer's `conditions`."""
        if self.aggregator is None:
            others = 1 + len(scaling.action_low) if self.feature == "step" else 0
            rest = 2 * extent.shares(features)[:, features.shape[1] - others :] - 1
            mark = np.ones((len(features), int(self.is_marked)))
            return np.hstack([scaling.encode_observations(features), rest, mark])
        if self.aggregator == "histogram":
            return extent.future_histograms(features, self.bins, self.discount, self.counts)
        if self.aggregator == "last":
            return np.broadcast_to(2 * extent.shares(features[-1]) - 1, features.shape)
        aggregate = hindsight.sums if self.aggregator == "sum" else self.aggregator
        return hindsight.per_step(str(self.aggregator), aggregate(features), len(features))

    def unit(self, values: np.ndarray) -> np.ndarray:
        """What its columns are divided by, given those of all the data."""
        if self.aggregator in (None, "histogram", "last"):
            return np.ones(values.shape[1])
        if self.aggregator == "sum" and self.scale != "auto":
            return np.full(values.shape[1], self.scale)
        largest = np.maximum(values.max(axis=0), -values.min(axis=0))
        return np.where(largest > 0, largest, 1)


Conditioning = Literal["return", "goal"] | Statistic | None


def chosen_statistic(method: Any) -> Conditioning:
    """By the settings of DT, DC or CDT. The summed reward is the usual return-to-go."""
    if (method.feature, method.aggregator) == ("reward", "sum"):
        return "return"
    histogram = method.bins, method.histogram_discount, method.counts
    return Statistic(method.feature, method.aggregator, *histogram, method.return_scale)


def supported_target(returns: np.ndarray, lengths: np.ndarray) -> float:
    """A high return that the data shows well: its 90th percentile, by episodes or else by steps."""
    low, high = np.quantile(returns, [0.1, 0.9], method="inverted_cdf")
    is_best = returns == returns.max()
    if is_best.sum() > 1 and lengths[is_best].sum() >= CEILING_SHARE * lengths.sum():
        return float(returns.max())
    # A group beyond a wide gap is another behaviour. Where the rest all tie, one success is too.
    top = np.sort(returns[returns >= high])
    for gap in np.flatnonzero(np.diff(top) > high - low):
        if len(group := top[gap + 1 :]) >= SMALLEST_GROUP or high == low:
            high = group[len(group) // 2]
            break
    return float(max(high, np.quantile(returns, 0.9, weights=lengths, method="inverted_cdf")))
