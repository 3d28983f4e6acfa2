"""From a dataset in the user's units to what one method trains on."""

from typing import NamedTuple

import numpy as np

from offrl.algorithms.base import Algorithm, Spec
from offrl.data.buffer import Buffer, returns_to_go
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.errors import OffrlError


class Prepared(NamedTuple):
    buffer: Buffer
    spec: Spec
    reward_unit: float
    target_return: float | None
    """For methods that aim for a return: the best in the data, under the reward scheme."""
    return_range: tuple[float, float]
    goal: list[float] | None
    """For methods that aim for a goal: where the best episode ended."""


def prepare(
    algorithm: Algorithm, data: Dataset, scaling: Scaling, scheme: RewardScheme
) -> Prepared:
    rewards = scheme.relabel(data)
    eligible = algorithm.eligible_rows(data, rewards)
    if not eligible.any():
        raise OffrlError(
            f"{data.origin.name}: no step has a known next observation, so there is nothing to "
            "learn from. Add 'next_observations', or use bc."
        )
    unit = algorithm.reward_unit(data, rewards, scheme.is_binary)
    spec = Spec(
        observation_size=len(scaling.columns),
        action_size=len(scaling.action_low),
        horizon=int(data.lengths.max()),
        reward_mean=float(rewards.mean() / unit),
        terminal_share=float(data.terminals.mean()),
        binary_returns=bool(np.isin(returns_to_go(data, rewards), (0, 1)).all()),
        columns=tuple(scaling.columns.tolist()),
    )
    returns = data.per_episode(rewards)[data.whole]
    last = data.last_rows[data.whole][returns.argmax()]
    ending = data.states[last if data.next_rows[last] == UNKNOWN else data.next_rows[last]]
    return Prepared(
        buffer=Buffer.build(data, scaling, rewards / unit, eligible),
        spec=spec,
        reward_unit=unit,
        target_return=float(returns.max()) if algorithm.aim == "return" else None,
        return_range=(float(returns.min()), float(returns.max())),
        goal=ending.ravel().tolist() if algorithm.aim == "goal" else None,
    )
