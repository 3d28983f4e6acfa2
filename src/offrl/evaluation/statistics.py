"""Intervals and comparisons. The unit is the training seed, never the evaluation episode."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

CONFIDENCE = 0.95
RESAMPLES = 2000

Seeds = Sequence[float] | np.ndarray
"""One value per training seed."""
ByDataset = Mapping[str, Seeds]


class Estimate(NamedTuple):
    value: float
    margin: float | None
    """Half the interval's width; None where one seed gives no interval."""

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        return self.value - self.margin, self.value + self.margin


def mean_estimate(values: Seeds) -> Estimate:
    """Student's t interval. A percentile bootstrap would cover about 75% at 3 seeds."""
    if len(values) < 2:
        return Estimate(float(values[0]), None)
    return Estimate(float(np.mean(values)), student_t(len(values)) * standard_error(values))


def clearly_above(first: Seeds, second: Seeds, methods: int) -> bool:
    """The Games–Howell test, which allows for every pair among `methods` being compared."""
    if min(len(first), len(second)) < 2:
        return False
    lead = float(np.mean(first) - np.mean(second))
    a, b = _mean_variance(first), _mean_variance(second)
    if lead <= 0 or a + b == 0:
        return lead > 0
    share = a / (a + b)
    freedom = 1 / (share**2 / (len(first) - 1) + (1 - share) ** 2 / (len(second) - 1))
    spread = lead / math.sqrt((a + b) / 2)
    # The exact chance is an integral. It lies between that for one pair and Bonferroni's bound.
    alone = 2 * scipy.special.stdtr(freedom, -spread / math.sqrt(2))
    if not alone < 1 - CONFIDENCE <= alone * math.comb(methods, 2):
        return bool(alone < 1 - CONFIDENCE)
    return bool(scipy.stats.studentized_range.cdf(spread, methods, freedom) > CONFIDENCE)


def interquartile_mean(scores: ByDataset) -> Estimate:
    """The mean of the middle half of all runs, each dataset weighing the same.

    Seeds are resampled within each dataset. With so few, the bootstrap's own percentiles are too
    narrow, so its standard error is corrected for sample size and used in a t interval.
    """
    groups = [np.asarray(values, float) for values in scores.values()]
    weights = np.concatenate([np.full(len(g), 1 / len(g) / len(groups)) for g in groups])
    value = float(_middle_half(np.concatenate(groups)[None], weights)[0])
    seeds = min(len(group) for group in groups)
    if seeds < 2:
        return Estimate(value, None)
    random = np.random.default_rng(0)
    resampled = np.hstack([random.choice(group, (RESAMPLES, len(group))) for group in groups])
    error = _middle_half(resampled, weights).std() * math.sqrt(seeds / (seeds - 1))
    return Estimate(value, student_t(seeds) * float(error))


def performance_profile(scores: ByDataset, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, averaged over datasets."""
    shares = [np.greater.outer(values, thresholds).mean(axis=0) for values in scores.values()]
    return np.mean(shares, axis=0)


def probability_of_improvement(first: ByDataset, second: ByDataset) -> float:
    """How often a run of `first` beats one of `second` on the same dataset; ties count half."""
    signs = [np.sign(np.subtract.outer(first[name], second[name])).mean() for name in first]
    return float((np.mean(signs) + 1) / 2)


def improvement_interval(first: ByDataset, second: ByDataset) -> tuple[float, float]:
    """For `probability_of_improvement`, by Newcombe's (2006) score method.

    A bootstrap would give no width at all where a few runs all beat a few others.
    """
    chance, variance = np.linspace(0, 1, 2001), np.zeros(2001)
    for name in first:
        m, n = len(first[name]), len(second[name])
        overlap = ((m + n) / 2 - 1) * ((1 - chance) / (2 - chance) + chance / (1 + chance))
        variance += chance * (1 - chance) * (1 + overlap) / (m * n * len(first) ** 2)
    gap = np.abs(chance - probability_of_improvement(first, second))
    inside = chance[gap <= scipy.special.ndtri((1 + CONFIDENCE) / 2) * np.sqrt(variance) + 5e-4]
    return float(inside[0]), float(inside[-1])


def student_t(count: int, confidence: float = CONFIDENCE) -> float:
    """From scipy.special, since importing scipy.stats takes longer than many a command."""
    return float(scipy.special.stdtrit(count - 1, (1 + confidence) / 2))


def standard_error(values: Seeds) -> float:
    return math.sqrt(_mean_variance(values))


def _mean_variance(values: Seeds) -> float:
    return float(np.var(values, ddof=1) / len(values))


def _middle_half(samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(samples, axis=1)
    above = np.cumsum(weights[order], axis=1)
    inside = above.clip(0.25, 0.75) - (above - weights[order]).clip(0.25, 0.75)
    return 2 * (np.take_along_axis(samples, order, axis=1) * inside).sum(axis=1)
