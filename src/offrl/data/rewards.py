"""Reward schemes. One rule serves training and acting, so the two cannot drift apart."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.transitions import RewardFunction, Transitions, checked_rewards
from offrl.runs.code_hash import code_hash
from offrl.runtime.errors import OffrlError, prefixed, unknown_name

SCHEMES = {
    "dense": "the logged reward",
    "sparse": "1 on each step whose running sum exceeds the threshold, if the return does too",
    "sparse-final": "1 on the last step of an episode whose return exceeds the threshold",
    "delayed": "the episode's whole return, on its last step",
}
THRESHOLD_PERCENTILE = 75
MOST_FALLING_BACK = 0.1
"""Of the episodes that pass the threshold. If more end below it, passing is no achievement."""


@dataclass(frozen=True)
class RewardScheme:
    name: str = "dense"
    threshold: float | None = None
    limit: float | None = None
    """What the logged rewards were clipped to, and so the environment's are too."""
    steps_cost: bool = False
    """Running sums fall, so only an episode's end shows whether it is above the threshold."""
    code: str | None = None
    """The hash of a user's function, which then gives each step's reward."""
    function: RewardFunction | None = field(default=None, compare=False)

    @classmethod
    def fit(cls, name: str, data: Dataset, function: Any = None) -> "RewardScheme":
        """The scheme `name`, with its threshold taken from the returns in `data`."""
        if function:
            data.require_rewards(f"The {name} reward")
            scheme = cls(name, None, data.origin.reward_limit, False, hash_of(function), function)
            scheme._require_stepwise(data)
            return scheme
        if not isinstance(name, str) or name not in SCHEMES:
            raise unknown_name("reward", name, SCHEMES)
        if name != "dense":
            data.require_rewards(f"The {name} scheme")
            data.require_episodes(f"The {name} reward")
        if not name.startswith("sparse"):
            return cls(name, limit=data.origin.reward_limit)
        # The very sums that `pay` compares, so that rounding cannot split a tie.
        totals = data.running_sum(data.rewards)
        returns = totals[data.last_rows][data.whole]
        threshold = np.percentile(returns, THRESHOLD_PERCENTILE)
        if threshold >= returns.max():  # a tie at the top would leave nothing to reward
            lower = returns[returns < returns.max()]
            if lower.size == 0:
                raise OffrlError(
                    f"{data.origin.name}: the {name!r} reward needs episodes with different "
                    f"returns, but every return is {returns[0]:g}. Use 'dense' or 'delayed'."
                )
            threshold = (lower.max() + returns.max()) / 2
        passes = np.maximum.reduceat(totals, data.offsets[:-1])[data.whole] > threshold
        steps_cost = threshold < 0 or np.mean(returns[passes] <= threshold) > MOST_FALLING_BACK
        return cls(name, float(threshold), data.origin.reward_limit, bool(steps_cost))

    @property
    def stored(self) -> "RewardScheme":
        """No file holds code."""
        return replace(self, function=None)

    @property
    def is_dense(self) -> bool:
        return self.name == "dense" or self.code is not None

    @property
    def is_binary(self) -> bool:
        return self.threshold is not None

    @property
    def pays_early(self) -> bool:
        """Whether any step but an episode's last can earn something."""
        return self.is_dense or (self.name == "sparse" and not self.steps_cost)

    def pay(self, reward: Any, total: Any, last: np.ndarray | bool, arrays: Any = np) -> Any:
        """What steps earn, given their dense reward and its running `total`, that step included.

        An episode is taken to end above the threshold once it has passed it, as those that a policy
        copies did. `arrays` is NumPy, or JAX's copy of it.
        """
        if self.threshold is None:
            return reward if self.is_dense else arrays.where(last, total, 0.0)
        return arrays.where((total > self.threshold) & (last | self.pays_early), 1.0, 0.0)

    def as_logged(self, rewards: Any) -> Any:
        """A function's rewards are not clipped, though those that it is shown are."""
        return rewards if self.limit is None or self.code else rewards.clip(-self.limit, self.limit)

    def require_function(self) -> None:
        if self.code and self.function is None:
            raise OffrlError(
                f"The {self.name} reward is a function of your own, which no file holds. Pass it "
                'again from Python, as functions={"reward": ...}, or to train as `reward`.'
            )

    def by_function(self, steps: Transitions, finite: bool = True) -> np.ndarray:
        self.require_function()
        assert self.function is not None
        if self.limit is not None:
            steps = replace(steps, rewards=steps.rewards.clip(-self.limit, self.limit))
        with prefixed(f"The {self.name} reward"):
            return checked_rewards(self.function(steps), steps, finite)

    def _require_stepwise(self, data: Dataset) -> None:
        """While a policy plays, the function is shown one step at a time."""
        whole = self.relabel(data)
        for row in np.linspace(0, data.steps - 1, 5).astype(int):
            with np.errstate(all="ignore"):
                alone = self.by_function(Transitions.of(data, [row]), finite=False)[0]
            if not abs(alone - whole[row]) <= 1e-4 * np.abs(whole).max():
                raise OffrlError(
                    f"The {self.name} reward of a step depends on other steps, or on chance: row "
                    f"{row} gets {whole[row]:g} among all, and {alone:g} alone. For such "
                    "rewards, use data.relabel."
                )

    def over_episode(self, rewards: np.ndarray) -> np.ndarray:
        """What each step of one whole episode earns, given the environment's rewards."""
        if self.code:
            raise OffrlError("A policy with a reward function of your own takes no logged rewards.")
        logged = self.as_logged(rewards)
        totals = logged.cumsum()
        paid = self.pay(logged, totals, np.arange(len(logged)) == len(logged) - 1)
        return paid if self.threshold is None else paid * (totals[-1] > self.threshold)

    def relabel(self, data: Dataset) -> np.ndarray:
        """The reward of every row of `data` under this scheme."""
        if self.code:
            return self.by_function(Transitions.of(data))
        last, totals = np.zeros(data.steps, bool), data.running_sum(data.rewards)
        last[data.last_rows] = True
        paid = self.pay(data.rewards, totals, last)
        return paid if self.threshold is None else paid * data.per_row(self._succeed(data, totals))

    def withheld(self, data: Dataset) -> int:
        """How many steps are above the threshold where the scheme looks, and yet earn nothing."""
        if self.threshold is None:
            return 0
        totals = data.running_sum(data.rewards)
        above = (totals if self.name == "sparse" else totals[data.last_rows]) > self.threshold
        return int(above.sum() - self.relabel(data).sum())

    def _succeed(self, data: Dataset, totals: np.ndarray) -> np.ndarray:
        """Where steps cost, an episode that was cut short only seems to be a good one."""
        return (totals[data.last_rows] > self.threshold) & (data.whole | (not self.steps_cost))


def hash_of(function: RewardFunction) -> str:
    return code_hash(function) or "installed"


def function_name(function: RewardFunction) -> str:
    """What reports call a reward function that was given no name."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name not in SCHEMES else "custom"
