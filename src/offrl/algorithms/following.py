"""Methods that are told a statistic of an example's future, where DT is told a return."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from jaxtyping import Array
from pydantic import ValidationInfo, model_validator

from offrl.algorithms.base import Algorithm, Count, Share, one_of
from offrl.algorithms.custom import Custom, named_or_custom
from offrl.algorithms.sequence import SequenceMethod
from offrl.data import hindsight
from offrl.data.hindsight import Example, Extent
from offrl.data.scaling import Scaling


class Follower(Algorithm):
    """Unless it says otherwise, it is shown the example's observations."""

    takes: ClassVar[frozenset[str]] = frozenset({"discrete"})

    @property
    def aim(self) -> Literal["example", "return"]:
        return "example"

    def features(self, example: Example) -> np.ndarray:
        """What is read of each step of an example, in the user's units."""
        return hindsight.feature_values("obs", example)

    def statistic(self, features: np.ndarray, extent: Extent, scaling: Scaling) -> np.ndarray:
        """What is stored for each step of one episode, in the buffer's `conditions`."""
        return scaling.encode_observations(features)

    def statistic_unit(self, statistic: np.ndarray) -> np.ndarray:
        """What its columns are divided by, given those of all the data."""
        return np.ones(statistic.shape[1])

    def conditions(self, actor: Any, statistic: Array) -> Array:
        """What `act` is shown at each step of an example. The last row serves all later steps."""
        return statistic


class WithStatistic(Follower, SequenceMethod):
    """Hindsight information matching. The summed reward is DT's return-to-go."""

    takes: ClassVar[frozenset[str]] = SequenceMethod.takes

    feature: Annotated[str | Custom, *named_or_custom(hindsight.checked_feature)] = "reward"
    """What to match: reward, obs, columns as in obs:13,14 or, from Python, a function."""
    aggregator: Annotated[str | Custom, *named_or_custom(one_of(hindsight.AGGREGATORS))] = "sum"
    """What is told of its future: sum, histogram, last or, from Python, a function."""
    bins: Count = hindsight.BINS
    """Histograms: bins for each column, over the data's range."""
    histogram_discount: Share = 1.0
    """Histograms: how much a step counts against the one before."""
    counts: bool = False
    """Histograms: leave them as counts, not shares."""

    @model_validator(mode="after")
    def _histogram_settings_need_one(self, info: ValidationInfo) -> Self:
        chosen = (info.context or {}).keys()
        idle = chosen & {"bins", "histogram_discount", "counts"}
        if idle and "aggregator" not in chosen and self.aggregator != "histogram":
            raise ValueError(f"{min(idle)} has no effect without aggregator=histogram")
        return self

    @property
    def aim(self) -> Literal["example", "return"]:
        return "return" if (self.feature, self.aggregator) == ("reward", "sum") else "example"

    def features(self, example: Example) -> np.ndarray:
        return hindsight.feature_values(self.feature, example)

    def statistic(self, features: np.ndarray, extent: Extent, scaling: Scaling) -> np.ndarray:
        if self.aggregator == "histogram":
            return extent.future_histograms(
                features, self.bins, self.histogram_discount, self.counts
            )
        if self.aggregator == "last":
            return np.broadcast_to(2 * extent.shares(features[-1]) - 1, features.shape)
        aggregate: Callable[..., Any] = (
            hindsight.sums if isinstance(self.aggregator, str) else self.aggregator
        )
        return hindsight.per_step(str(self.aggregator), aggregate(features), len(features))

    def statistic_unit(self, statistic: np.ndarray) -> np.ndarray:
        if self.aggregator in ("histogram", "last"):
            return super().statistic_unit(statistic)
        if self.aggregator == "sum" and self.return_scale != "auto":
            return np.full(statistic.shape[1], self.return_scale)
        largest = np.maximum(statistic.max(axis=0), -statistic.min(axis=0))
        return np.where(largest > 0, largest, 1)
