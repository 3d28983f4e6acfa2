"""From a dataset in the user's units to what one method trains on."""

from typing import NamedTuple

from offrl.algorithms.base import Algorithm, Spec
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.errors import OffrlError


class Prepared(NamedTuple):
    buffer: Buffer
    spec: Spec
    reward_unit: float
    target_return: float | None
    """For methods that aim for a return: the best in the data, under the reward scheme."""


def prepare(
    algorithm: Algorithm, data: Dataset, scaling: Scaling, scheme: RewardScheme
) -> Prepared:
    rewards = scheme.relabel(data)
    eligible = algorithm.eligible_rows(data, rewards)
    if not eligible.any():
        raise OffrlError(
            f"{data.origin.name}: no step has a known next observation, so there is nothing to "
            "learn values from. Add 'next_observations', or use bc."
        )
    unit = algorithm.reward_unit(data, rewards, scheme.is_binary)
    spec = Spec(
        observation_size=len(scaling.columns),
        action_size=len(scaling.action_low),
        horizon=int(data.lengths.max()),
        reward_mean=float(rewards.mean() / unit),
        terminal_share=float(data.terminals.mean()),
    )
    best = float(data.per_episode(rewards)[data.whole].max())
    return Prepared(
        buffer=Buffer.build(data, scaling, rewards / unit, eligible),
        spec=spec,
        reward_unit=unit,
        target_return=best if algorithm.conditions_on_return else None,
    )
