"""Holding a value learner's estimates against what really happened, in the rewards' own units."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from offrl.algorithms.value import ValueLearner
from offrl.data.buffer import Buffer, Transitions, sole_rewards
from offrl.data.dataset import Dataset

MOST_ROWS, MOST_FRAME_ROWS = 2048, 128
ROLLOUT_STRIDE = 10
"""Steps between the estimates that are taken while a policy plays."""


def discounted_to_go(rewards: np.ndarray, discount: float, terminated: bool) -> np.ndarray:
    """Q looks past a time limit, so there the episode's mean reward is taken to go on for ever."""
    beyond = 0.0 if terminated else rewards.mean() / (1 - discount)
    return scipy.signal.lfilter([1], [1, -discount], np.append(beyond, rewards[::-1]))[:0:-1]


@partial(jax.jit, static_argnums=0)
def _on_transitions(algorithm: ValueLearner, state: Any, batch: Transitions) -> Any:
    with jax.default_matmul_precision("highest"):  # as in acting, so that devices agree
        q = algorithm.q(state, batch.observations, batch.actions)
        target = algorithm.backup(batch, algorithm.next_value(state, batch, jax.random.key(0)))
    return jnp.sqrt(jnp.square(q - target).mean()), q.mean()


@partial(jax.jit, static_argnums=0)
def _q(algorithm: ValueLearner, state: Any, observations: Any, actions: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return algorithm.q(state, observations, actions)


@dataclass(frozen=True)
class HeldOutCheck:
    """On logged steps that training never sees."""

    algorithm: ValueLearner
    batch: Transitions
    logged_return: float
    unit: float

    @classmethod
    def of(
        cls, algorithm: ValueLearner, data: Dataset, buffer: Buffer, rows: np.ndarray, unit: float
    ) -> "HeldOutCheck":
        most = MOST_FRAME_ROWS if data.has_frames else MOST_ROWS
        rows = np.random.default_rng(0).permutation(rows)[:most]
        rewards = algorithm.shaped(np.asarray(buffer.rewards, np.float64))
        is_ending = data.terminals | sole_rewards(data, np.asarray(buffer.rewards)[: data.steps])
        ends = np.union1d(data.last_rows, np.flatnonzero(is_ending))
        stretch_of, returns = np.searchsorted(ends, rows), []
        for stretch in np.unique(stretch_of):
            first, last = ends[stretch - 1] + 1 if stretch else 0, ends[stretch]
            to_go = discounted_to_go(rewards[first : last + 1], algorithm.discount, is_ending[last])
            returns += list(to_go[rows[stretch_of == stretch] - first])
        batch = jax.jit(Buffer.transitions_at)(buffer, rows)
        return cls(algorithm, batch, float(np.mean(returns)), unit / algorithm.reward_factor)

    def __call__(self, state: Any) -> dict[str, float]:
        td_error, q = _on_transitions(self.algorithm, state, self.batch)
        found = {"td_error": td_error, "held_out_q": q, "held_out_return": self.logged_return}
        return {name: float(value) * self.unit for name, value in found.items()}


@dataclass
class RolloutCheck:
    """On the policy's own episodes. A better policy than the logs' may rightly expect more."""

    algorithm: ValueLearner
    state: Any
    unit: float
    estimates: list[list[np.ndarray]] = field(default_factory=list)
    """For each group of episodes that was played together, at each stride."""

    def watch(self, step: int, observations: np.ndarray, actions: np.ndarray) -> None:
        if step == 0:
            self.estimates.append([])
        if step % ROLLOUT_STRIDE == 0:
            self.estimates[-1].append(
                np.asarray(_q(self.algorithm, self.state, observations, actions))
            )

    def against(self, earned: list[np.ndarray], terminated: list[bool]) -> dict[str, float]:
        algorithm = self.algorithm
        pairs: list[tuple[float, float]] = []
        by_episode = (column for group in self.estimates for column in np.transpose(group))
        for q, rewards, ended in zip(by_episode, earned, terminated, strict=True):
            shaped = algorithm.shaped(rewards / self.unit)
            real = discounted_to_go(shaped, algorithm.discount, ended)[::ROLLOUT_STRIDE]
            pairs += zip(q, real, strict=False)
        q, real = np.mean(pairs, axis=0) * self.unit / algorithm.reward_factor
        return {"rollout_q": float(q), "rollout_return": float(real)}
