"""Working out, for a method that follows examples, what it is told at each logged step."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from offrl.algorithms.conditioning import Statistic
from offrl.data.blocks import aligned_empty
from offrl.data.columns import require_size, thinned
from offrl.data.dataset import Dataset
from offrl.data.hindsight import Example, Extent, Hindsight
from offrl.data.scaling import Scaling, without_glitches
from offrl.runtime.errors import OffrlError


def logged_features(
    feature: Callable[[Example], np.ndarray], data: Dataset
) -> tuple[list[np.ndarray], Extent]:
    """Each episode's, and their range."""
    features = [feature(data.episode(n)) for n in range(data.episodes)]
    if len({each.shape[1] for each in features}) > 1:
        raise OffrlError("The feature gives rows of different sizes for different episodes.")
    return features, Extent(*without_glitches(np.concatenate(features)))


def logged_conditions(
    statistic: Statistic,
    data: Dataset,
    rewards: np.ndarray,
    scaling: Scaling,
    best: int,
    kept: Hindsight | None = None,
) -> tuple[np.ndarray, Hindsight]:
    """A row per step, and what the policy needs to make such rows of a new example.

    `kept` is that of networks that are trained already, whose range and unit then hold.
    """
    features, extent = logged_features(statistic.features, replace(data, rewards=rewards))
    extent = kept or extent
    if not extent.width.any():
        raise OffrlError(f"What is to be followed never changes in the data: {extent.low}.")
    size = statistic.per_step(features[0][:1], extent, scaling).shape[1]
    require_size("conditions", 4 * data.steps * size)
    conditions = aligned_empty((data.steps, size), np.float32)
    for first, own in zip(data.offsets, features, strict=False):
        rows = statistic.per_step(own, extent, scaling)
        if rows.shape[1] != size:
            raise OffrlError("The aggregator gives rows of different sizes for different episodes.")
        conditions[first : first + len(own)] = rows
    unit = kept.unit if kept else statistic.unit(conditions).astype(np.float32)
    conditions /= unit
    # Second halves, since an episode begins by getting up to speed.
    halves = (features[n][len(features[n]) // 2 :] for n in thinned(np.arange(data.episodes), 500))
    wobble = np.median([half.std(axis=0) for half in halves], axis=0)
    if statistic.aggregator != "histogram":
        wobble = np.zeros_like(wobble)
    return conditions, Hindsight(extent.low, extent.high, wobble, unit, features[best])
