"""What `trust-ac` and `model-ac` share: their clone, and rewards that have no unit or offset."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from offrl.algorithms.base import Algorithm, Metrics
from offrl.algorithms.cloning.weighted_bc import WeightedBC
from offrl.algorithms.learner import Learner, PolicyState
from offrl.algorithms.weighting import return_weights
from offrl.data.buffer import has_target, sole_rewards
from offrl.data.dataset import Dataset

BLOCK = 50
"""Consecutive rows that stay together when the logs are halved."""
MOST_FORFEIT = 2.0


class Stakes(NamedTuple):
    """Rewards in a unit such that about 1 is at stake in each step."""

    rewards: np.ndarray
    worst: float
    """What steps are taken to earn for ever, once the policy is lost."""
    ending: float
    """What an ending earns beside its reward."""
    ends: np.ndarray
    """Per row, whether nothing follows it."""

    @classmethod
    def of(cls, data: Dataset, rewards: np.ndarray, chances: np.ndarray, discount: float) -> Any:
        """`chances` say how often each row is drawn."""
        ends, rewards = data.terminals | sole_rewards(data, rewards), rewards.astype(np.float64)
        can_end = data.can_end_early
        low = np.quantile(rewards[chances > 0], 0.005)
        if not can_end:
            rewards, low = rewards - low, 0.0
        low, goes_on = min(low, 0.0), chances * ~ends
        # Where every step costs the same, what is at stake is that cost.
        unit = max(chances @ np.abs(rewards - low), chances @ np.abs(rewards)) or 1.0
        # An ending forfeits half an episode on average, and the discount sees only a part of that.
        unseen = np.clip(data.lengths.max() / 2 * (1 - discount) - 1, 0, MOST_FORFEIT)
        forfeit = can_end * unseen * (goes_on @ rewards) / (goes_on.sum() or 1) / (1 - discount)
        return cls(rewards / unit, float(low / unit), float(-forfeit / unit), ends)


def halves(chances: np.ndarray) -> list[np.ndarray]:
    """`chances` over two random halves of the rows, so that two networks are two witnesses."""
    rows = np.flatnonzero(chances)
    blocks = np.arange(len(rows)) // np.clip(len(rows) // 100, 1, BLOCK)
    sides = np.zeros(len(chances), int)
    sides[rows] = np.random.default_rng(0).permutation(blocks[-1] + 1)[blocks] % 2
    return [chances * (sides == side) if len(rows) > 1 else chances for side in (0, 1)]


class Improver(Algorithm):
    """It has no settings of its own. Each method declares these, with its values."""

    if TYPE_CHECKING:
        actor_hidden: tuple[int, ...]
        cloning_rate: float
        cloning_share: float
        return_temperature: float

    @property
    def cloning(self) -> WeightedBC:
        """The first phase."""
        return WeightedBC.model_construct(
            steps=self.cloning_share * self.steps,  # type: ignore[arg-type]
            hidden=self.actor_hidden,
            learning_rate=self.cloning_rate,
        )

    def clone(self, state: Any, batch: Any, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        (clone,), metrics = self.cloning.update(PolicyState(state.clone), batch.cloning, key)
        return self.with_clone(state, clone), metrics

    def with_clone(self, state: Any, clone: Learner) -> Any:
        """The policy is the clone so far, and keeps its own optimiser for later."""
        return state._replace(policy=Learner(clone.net, state.policy.optimiser_state), clone=clone)

    @property
    def needs_order(self) -> bool:
        return True

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        weights = return_weights(data, rewards, self.held_out_rows(data), self.return_temperature)
        return weights * has_target(data, rewards)
