"""Calibrated Q-Learning (Nakamoto et al., 2023): CQL whose values are fit to go on with online.

With G(s) the discounted return that the logs went on to earn from s, CQL's gap takes
    max(Q(s, a_j), G(s)) in place of Q(s, a_j), for the a_j that are drawn from the policy
So the penalty stops pushing the policy's values down once they reach those of the logs.
"""

from typing import Any, ClassVar, Self, final

import numpy as np
from jaxtyping import Array, PRNGKeyArray
from pydantic import ValidationInfo, model_validator

from offrl.algorithms import shared
from offrl.algorithms.base import BelowOne, Count, Metrics, NonNegative, Phase, Spec, Values
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner
from offrl.algorithms.value.cql import CQL, require_lagrange_for_gap
from offrl.data.buffer import Buffer, discounted_returns, sole_rewards
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch


@final
class CalQL(ValueLearner):
    """Cal-QL: CQL that never pushes the policy's values below what the logs really earned."""

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=20_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset(
        (256, 256), fast=(64, 64), paper_maze=(256, 256, 256, 256, 256)
    )
    actor_rate: shared.ActorRate = by_preset(3e-5, fast=3e-4, fast_maze=1e-3, paper_maze=1e-4)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = by_preset(1.0, fast=3.0, maze=10.0)
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-5.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.99)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    penalty_weight: NonNegative = by_preset(10.0, fast=150.0, fast_maze=1.0, paper_maze=5.0)
    """How strongly unseen actions are pushed down."""
    online_penalty_weight: NonNegative = by_preset(10.0, fast=1.0, paper_maze=5.0)
    """The same, while `finetune` goes on online."""
    lowest_gap: float | None = by_preset(None, paper_maze=-200.0)
    """Gaps below this count as this."""
    lagrange: bool = by_preset(False, paper_maze=True)
    """Tune the penalty's weight so that the gap stays at `target_gap`."""
    target_gap: float = by_preset(10.0, paper_maze=0.8)
    """The gap that `lagrange` allows."""
    action_samples: Count = by_preset(10, fast=2)
    """How many actions are drawn from each of the penalty's three sources."""
    best_backup: bool = by_preset(False, maze=True)
    """Back up the best of those drawn at the next state, not just one."""
    cloning_share: BelowOne = by_preset(0.0, fast=0.5)
    """The share of the updates that fit a clone, first. 0 uses none."""
    target_entropy: float = by_preset(-1.0, fast=-1.3)
    """The entropy that the actor is held at, per dimension."""

    @model_validator(mode="after")
    def _lagrange_fits(self, info: ValidationInfo) -> Self:
        require_lagrange_for_gap(self.lagrange, info)
        return self

    @property
    def cql(self) -> CQL:
        return CQL.model_construct(**dict(self))

    @property
    def online(self) -> Self:
        return self.model_copy(update={"penalty_weight": self.online_penalty_weight})

    @property
    def phases(self) -> list[Phase]:
        return [Phase(self.cql.clone, self.cloning_share), Phase(self.update)]

    @property
    def needs_episodes(self) -> bool:
        return True

    def extras(
        self, data: Dataset, rewards: np.ndarray, scaling: Scaling, weights: np.ndarray
    ) -> np.ndarray:
        """G for each row."""
        endings = data.terminals | sole_rewards(data, rewards)
        return discounted_returns(self.shaped(rewards), self.discount, data.last_rows, endings)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batches:
        """With G as the return-to-go of the examples that the penalty is taken on."""
        uniform, weighted = self.cql.sample(buffer, key)
        floored = weighted._replace(returns_to_go=buffer.extras[weighted.rows])
        return Batches(floored if uniform is weighted else uniform, floored)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        return self.cql.init(key, spec)

    def q(self, state: Any, observations: Array, actions: Array) -> Values:
        return self.cql.q(state, observations, actions)

    def next_value(self, state: Any, batch: Batch, key: PRNGKeyArray) -> Values:
        return self.cql.next_value(state, batch, key)

    def update(self, state: Any, batches: Batches, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        return self.cql.update(state, batches, key, floor=batches.weighted.returns_to_go)
