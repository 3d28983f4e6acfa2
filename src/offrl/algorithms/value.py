"""What the value learners share: their common settings and the Bellman backup."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from offrl.algorithms.base import Algorithm, BelowOne, Share, Spec
from offrl.data.buffer import Transitions, has_target
from offrl.data.dataset import Dataset
from offrl.nets.critics import TwinCritic


def critic_error(q: Float[Array, "2 batch"], target: Float[Array, " batch"]) -> Array:
    """Each critic's mean squared error, summed."""
    return jnp.square(q - jax.lax.stop_gradient(target)[None]).mean(-1).sum()


class ValueLearner(Algorithm):
    discount: BelowOne = 0.99
    """How much a reward one step later counts."""
    target_rate: Share = 0.005
    """How far the target critics move towards the critics per update."""
    reward_scaling: Literal["none", "deviation", "range"] = "none"
    """Divide rewards by their deviation, or so that returns span 1000. 0/1 schemes stay raw."""
    layer_norm: bool = False
    """Standardise the hidden layers of the value networks."""
    start_at_mean_value: bool = False
    """Start the critics at the data's mean value, not at 0."""

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return has_target(data, rewards)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        if binary or self.reward_scaling == "none":
            return 1.0
        if self.reward_scaling == "range":
            unit = np.ptp(data.per_episode(rewards)[data.whole]) / 1000
        else:
            unit = rewards.std()
        size = np.abs(rewards).mean()
        return float(unit if unit > 1e-6 * size else size or 1.0)

    def start_value(self, spec: Spec) -> float:
        if not self.start_at_mean_value:
            return 0.0
        return spec.reward_mean / (1 - self.discount * (1 - spec.terminal_share))

    def backup(self, batch: Transitions, next_value: Float[Array, " batch"]) -> Array:
        return batch.rewards + self.discount * (1 - batch.terminals) * next_value

    def follow(self, target: TwinCritic, critic: TwinCritic) -> TwinCritic:
        return optax.incremental_update(critic, target, self.target_rate)
