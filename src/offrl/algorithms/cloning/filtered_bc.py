"""Filtered behaviour cloning, or %BC: cloning only the episodes with the highest returns."""

import math
from typing import ClassVar, final

import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Algorithm, Metrics, Share, Spec
from offrl.algorithms.cloning.bc import BC
from offrl.algorithms.learner import PolicyState
from offrl.algorithms.presets import by_preset
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch

NEIGHBOURS, MOST_REFERENCES = 8, 2000


def beyond_luck(returns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns less those of episodes that started nearby, if starts explain most of the order.

    Otherwise the best episodes would be the easiest, and show nothing of what to do elsewhere.
    """
    if len(returns) < 4 * NEIGHBOURS or len(np.unique(returns)) <= 2:  # successes stay successes
        return returns
    deviation = starts.std(axis=0, dtype=np.float64)
    starts = starts / np.where(deviation > 0, deviation, 1)
    references = thinned(np.arange(len(returns)), MOST_REFERENCES)
    nearest = references[scipy.spatial.KDTree(starts[references]).query(starts, NEIGHBOURS + 1)[1]]
    others = nearest != np.arange(len(returns))[:, None]
    # Ranks and medians, since a few failures can outweigh all that the starts explain.
    ranks = scipy.stats.rankdata(returns)
    if (ranks - ranks[nearest].mean(axis=1, where=others)).var() > ranks.var() / 2:
        return returns
    return returns - np.nanmedian(np.where(others, returns[nearest], np.nan), axis=1)


@final
class FilteredBC(Algorithm):
    """Behaviour cloning of the episodes with the highest returns."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=10_000, fast_frames=6000),
        "batch_size": by_preset(256, fast_frames=64),
    }

    hidden: shared.Hidden = (256, 256)
    learning_rate: shared.LearningRate = by_preset(3e-4, fast=2e-3, fast_frames=1e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))
    fraction: Share = 0.1
    """The share of episodes to keep."""
    allow_for_start: bool = by_preset(False, fast=True)
    """Where the start state decides much of the return, rank by what an episode adds to that."""

    @property
    def cloning(self) -> BC:
        return BC.model_construct(**{name: getattr(self, name) for name in BC.model_fields})

    def init(self, key: PRNGKeyArray, spec: Spec) -> PolicyState:
        return self.cloning.init(key, spec)

    def update(
        self, state: PolicyState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[PolicyState, Metrics]:
        return self.cloning.update(state, batch, key)

    @property
    def needs_episodes(self) -> bool:
        return True

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        returns = data.per_episode(rewards)
        if self.allow_for_start and not data.has_frames:
            starts = flatten(data.observations[data.offsets[:-1]])[data.whole]
            returns[data.whole] = beyond_luck(returns[data.whole], starts)
        usable = data.whole & ~self.held_out_rows(data)[data.last_rows]
        ranked = np.sort(returns[usable])[::-1]
        cutoff = ranked[math.ceil(round(self.fraction * len(ranked), 9)) - 1]
        # Ties are kept together, unless that keeps every failure of a sparse reward.
        drop_ties = self.fraction < 1 and cutoff == ranked[-1] < ranked[0]
        return data.per_row(usable & (returns > cutoff if drop_ties else returns >= cutoff))
