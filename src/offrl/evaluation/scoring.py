"""Measuring a trained policy by its run's objective."""

from typing import Any

from offrl.algorithms.base import HasCritic
from offrl.data.dataset import Dataset
from offrl.evaluation.estimation.estimating import estimate
from offrl.evaluation.matching import match
from offrl.evaluation.objective import CURVE_KEYS, Objective
from offrl.evaluation.rollout import episode_seeds, roll_out
from offrl.policy.episodes import controller_for
from offrl.policy.trained import Policy
from offrl.runs.records import Record
from offrl.training.value_checks import RolloutCheck

CURVE_EPISODES = 4


def final_result(
    objective: Objective, policy: Policy, state: Any, data: Dataset, episodes: int
) -> Record:
    if objective.matched:
        return match(policy, data, feature=objective.matched, episodes=episodes).to_dict()
    if objective.estimated:
        return estimate(policy, data).to_dict()
    return played(policy, state, episodes) if objective.task else {}


def curve_point(policy: Policy, state: Any, episodes: int) -> Record:
    """From other starts than the final result."""
    found = played(policy, state, episodes, stream=1)
    return {key: found[key] for key in CURVE_KEYS if key in found}


def played(policy: Policy, state: Any, episodes: int, stream: int = 0) -> Record:
    """How the policy plays in its task and, for a value learner, what its critics expected."""
    about, controller = policy.about, controller_for(policy)
    assert about.task is not None
    seeds = episode_seeds(about.seed, episodes, stream)
    if not isinstance(policy.algorithm, HasCritic) or about.layout.origin.is_relabelled:
        return roll_out(controller, about.task, seeds).to_dict()
    check = RolloutCheck(policy.algorithm, state, about.reward_unit)
    outcome = roll_out(
        controller,
        about.task,
        seeds,
        read=lambda x: [check.q(x.state.history)],
        stride=check.stride,
    )
    episodes_played = [(each.columns[0], each.earned, each.terminated) for each in outcome.played]
    return outcome.to_dict() | check.against(episodes_played)
