"""Playing episodes and keeping what the policy saw and did, for analyses and fine-tuning."""

from typing import Any, NamedTuple

import numpy as np

from offrl.envs.task import Task
from offrl.evaluation.rollout import run_together
from offrl.policy.episodes import Episodes


class Trace(NamedTuple):
    """One episode. Its first three parts are in the networks' units."""

    observations: np.ndarray
    actions: np.ndarray
    asked: np.ndarray
    """The returns-to-go that the policy was told."""
    predicted: np.ndarray
    """The return head's predictions, or NaN."""
    rewards: np.ndarray
    """The environment's own."""
    earned: np.ndarray
    """The rewards under the policy's scheme."""
    terminated: bool = False


def trace(actors: Episodes, task: Task, seeds: list[int]) -> list[Trace]:
    def read(actors: Episodes) -> list[Any]:
        return [*(x[:, -1] for x in actors.state.history[:3]), actors.predicted_returns]

    return [
        Trace._make([*each.columns, each.rewards, each.earned, each.terminated])
        for each in run_together(actors, task, seeds, read=read)
    ]
