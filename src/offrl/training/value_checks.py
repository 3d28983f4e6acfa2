"""Holding a value learner's estimates against what really happened, in the rewards' own units."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from offrl.algorithms.base import Algorithm, HasCritic
from offrl.data.buffer import Buffer, discounted_returns, sole_rewards
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.policy.critic import compiled_q

MOST_ROWS, MOST_FRAME_ROWS = 2048, 128
COLLAPSE = 0.75
"""The share of the way from the logged returns to the worst that a cautious critic may go."""


def discounted_to_go(rewards: np.ndarray, discount: float, terminated: bool) -> np.ndarray:
    """For one episode."""
    last = len(rewards) - 1
    endings = terminated & (np.arange(len(rewards)) == last)
    return discounted_returns(rewards, discount, np.array([last]), endings)


@partial(jax.jit, static_argnums=0)
def _on_transitions(algorithm: HasCritic, state: Any, batch: Batch) -> Any:
    with jax.default_matmul_precision("highest"):  # as in acting, so that devices agree
        q = algorithm.q(state, batch.observations, batch.actions)
        target = algorithm.backup(batch, algorithm.next_value(state, batch, jax.random.key(0)))
    return jnp.sqrt(jnp.square(q - target).mean()), q.mean()


@dataclass(frozen=True)
class HeldOutCheck:
    """On logged steps: for the figures in a run's log, those that training never sees."""

    algorithm: HasCritic
    batch: Batch
    logged_return: float
    unit: float

    @classmethod
    def of(
        cls, algorithm: HasCritic, data: Dataset, buffer: Buffer, rows: np.ndarray, unit: float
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
        batch = jax.jit(Buffer.at)(buffer, rows)
        return cls(algorithm, batch, float(np.mean(returns)), unit / algorithm.reward_factor)

    def __call__(self, state: Any) -> dict[str, float]:
        td_error, q = _on_transitions(self.algorithm, state, self.batch)
        found = {"td_error": td_error, "held_out_q": q, "held_out_return": self.logged_return}
        return {name: float(value) * self.unit for name, value in found.items()}


def critic_warning(
    algorithm: Algorithm, state: Any, data: Dataset, buffer: Buffer, unit: float
) -> str | None:
    """Why the critics cannot be right about the very steps that they learned from, if so."""
    critic, state = algorithm.critic_of(state)
    if critic is None:
        return None
    rows = np.asarray(buffer.eligible)[: int(buffer.eligible_count)]
    check = HeldOutCheck.of(critic, data, buffer, rows, unit)
    found = check(state)
    rewards = check.unit * critic.shaped(np.asarray(buffer.rewards, np.float64)[rows])
    ends, q, earned = (
        np.asarray(buffer.terminals)[rows],
        found["held_out_q"],
        found["held_out_return"],
    )
    # An ending's reward comes once, and any other at most for ever.
    sums = np.where(ends, rewards, rewards / (1 - critic.discount))
    least, most = (
        sums[ends].min(initial=0) + sums[~ends].min(initial=0),
        sums[ends].max(initial=0) + sums[~ends].max(initial=0),
    )
    low = min(np.quantile(sums, 0.01), 0 if ends.any() else np.inf)
    # Logs that are cut short hide the endings that were still to come.
    earned = min(earned, rewards.mean() / (1 - critic.discount * (1 - ends.mean())))
    facts = f"it values the logged steps at {q:.3g}, where they were worth about {earned:.3g}"
    margin = (most - least) / 4
    if margin and not least - margin <= q <= most + margin:
        return (
            f"The critic has diverged: {facts}, and no policy could earn that. Do not trust this "
            "policy. Try a lower critic_rate or discount, layer_norm=true, or trust-ac."
        )
    if margin and earned - q > COLLAPSE * max(earned - low, abs(earned)):
        return (
            f"The critic has collapsed, or is far from trained: {facts}. Failing may then look as "
            "good as going on. Try more steps, a weaker penalty, or trust-ac."
        )
    return None


@dataclass(frozen=True)
class RolloutCheck:
    """On the policy's own episodes. A better policy than the logs' may rightly expect more."""

    algorithm: HasCritic
    state: Any
    unit: float
    stride: int = 10
    """Steps between the estimates that are taken while a policy plays."""

    def q(self, history: Batch) -> np.ndarray:
        newest = history.observations[:, -1], history.actions[:, -1]
        return np.asarray(compiled_q(self.algorithm, self.state, *newest))

    def against(self, episodes: list[tuple[np.ndarray, np.ndarray, bool]]) -> dict[str, float]:
        """Each episode is its estimates, its rewards, and whether it terminated."""
        algorithm = self.algorithm
        pairs: list[tuple[float, float]] = []
        for q, rewards, ended in episodes:
            real = discounted_to_go(
                algorithm.shaped(rewards / self.unit), algorithm.discount, ended
            )
            pairs += zip(q, real[:: self.stride], strict=True)
        q, real = np.mean(pairs, axis=0) * self.unit / algorithm.reward_factor
        return {"rollout_q": float(q), "rollout_return": float(real)}
