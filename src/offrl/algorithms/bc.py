"""Behaviour cloning, of all episodes or of the best: minimise (π(s) − a)² or cross-entropy."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from offrl.algorithms.base import Metrics, Share, Sizes, Spec, Tailoring, Versatile
from offrl.algorithms.learner import Learner, WithAdam
from offrl.data.buffer import Transitions
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.nets.actors import CategoricalActor, DeterministicActor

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


class State(NamedTuple):
    policy: Learner[DeterministicActor | CategoricalActor]

    @property
    def actor(self) -> DeterministicActor | CategoricalActor:
        return self.policy.net


class BC(Versatile, WithAdam):
    """Behaviour cloning: copy the logged actions."""

    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 10_000,
        "learning_rate": 2e-3,
        "schedule": "cosine",
    }
    tailored: ClassVar[Tailoring] = {"fast frames": {"learning_rate": 1e-3}}

    hidden: Sizes = (256, 256)
    """Hidden layer sizes."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        kind = CategoricalActor if spec.discrete else DeterministicActor
        actor = kind(self.inputs(spec), self.hidden, spec.action_size, key=key)
        return State(Learner.start(actor, self.optimiser))

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        policy, loss, _ = state.policy.descend(
            lambda actor: (actor.error(batch.observations, batch.actions), None), self.optimiser
        )
        return State(policy), {"action_loss": loss}


class FilteredBC(BC):
    """Behaviour cloning of the episodes with the highest returns."""

    fast: ClassVar[Mapping[str, Any]] = {**BC.fast, "allow_for_start": True}

    fraction: Share = 0.1
    """The share of episodes to keep."""
    allow_for_start: bool = False
    """Where the start state decides much of the return, rank by what an episode adds to that."""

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
