"""How closely a policy reproduces the distribution of a feature in examples that it never saw."""

from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.algorithms.custom import Custom
from offrl.data import holdout
from offrl.data.dataset import Dataset
from offrl.data.hindsight import (
    Example,
    Extent,
    Feature,
    checked_feature,
    feature_values,
)
from offrl.envs.given import Env
from offrl.evaluation.rollout import Evaluation, episode_seeds, roll_out, task_for
from offrl.evaluation.video import film_path
from offrl.policy.episodes import controller_for
from offrl.policy.trained import Policy
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError, require_count
from offrl.training.conditions import logged_features


@dataclass(frozen=True)
class Match:
    feature: str
    extent: Extent
    targets: list[Record]
    """For each target: its distance, and its histograms, means and lengths beside the rollouts'."""
    held_out: bool
    """Training saw none of the targets. Only a policy that is not shown them may have."""
    evaluation: Evaluation

    @property
    def wasserstein(self) -> float:
        """The mean over targets, in the feature's units."""
        return float(np.mean([each["wasserstein"] for each in self.targets]))

    def to_dict(self) -> Record:
        return self.evaluation.to_dict() | {
            "wasserstein": self.wasserstein,
            "episode_length": float(np.mean(self.evaluation.lengths)),
            "target_length": float(np.mean([each["target_length"] for each in self.targets])),
            "feature": self.feature,
            "feature_range": [self.extent.low.tolist(), self.extent.high.tolist()],
            "held_out": self.held_out,
            "targets": self.targets,
        }


def match(
    policy: Policy,
    data: Dataset | None = None,
    env: Env | None = None,
    *,
    feature: Feature | None = None,
    values: ArrayLike | None = None,
    episodes: int = 5,
    seed: int | None = None,
    video: str | PathLike[str] | None = None,
) -> Match:
    """Play `episodes` episodes against each target of `data`, or against `values` of the feature.

    The feature is by default the policy's own, or else the reward.
    """
    require_count("episodes", episodes, least=1)
    if not isinstance(policy, Policy):
        raise OffrlError("match takes a policy; open a run with offrl.load_policy.")
    seed = policy.about.seed if seed is None else require_count("seed", seed, least=0)
    task, film = task_for(policy, env), film_path(video)
    own = getattr(policy.algorithm, "feature", "reward")
    measured = own if feature is None else as_feature(feature)
    asks: list[tuple[int | None, np.ndarray, dict[str, Any]]]
    if values is not None:
        if measured != own:
            raise OffrlError(f"values are of the policy's own feature, {own}, not of {measured}.")
        asks, held_out = [(None, policy.holding(values), {"values": values})], True
        assert policy.hindsight is not None
        extent: Extent = policy.hindsight
    else:
        if not isinstance(data, Dataset):
            raise OffrlError("match needs the Dataset that has the targets, or values.")
        data = policy.fitted(data)
        numbers, held_out = _targets(policy, data)
        features, extent = logged_features(partial(feature_values, measured), data)
        is_told = policy.algorithm.conditioning is not None
        asks = [(n, features[n], {"target": data.episode(n)} if is_told else {}) for n in numbers]

    records, played = [], []
    for position, (number, wanted, ask) in enumerate(asks):
        seeds = episode_seeds(seed, episodes, stream=2 + position)
        bounded = replace(task, max_episode_steps=len(wanted))
        given = controller_for(policy, **ask), bounded, seeds, None if position else film
        own_played = roll_out(*given, read=lambda x: [x.observations, x.actions]).played
        rollouts = [Example._make([*each.columns, each.rewards]) for each in own_played]
        reached = np.concatenate([feature_values(measured, each) for each in rollouts])
        target, achieved = extent.histogram(wanted), extent.histogram(reached)
        played += own_played
        records.append(
            {
                "episode": number,
                "wasserstein": extent.wasserstein(target, achieved),
                "target_length": len(wanted),
                "episode_length": len(reached) / episodes,
                "target_mean": wanted.mean(axis=0).tolist(),
                "achieved_mean": reached.mean(axis=0).tolist(),
                "target_histogram": target.round(4).tolist(),
                "achieved_histogram": achieved.round(4).tolist(),
            }
        )
    returns = [float(each.rewards.sum()) for each in played]
    return Match(str(measured), extent, records, held_out, Evaluation(played, returns, None, task))


def as_feature(feature: Feature) -> Feature:
    if callable(feature):
        return Custom.of(feature)
    try:
        return checked_feature(feature)
    except ValueError as error:
        raise OffrlError(f"Unknown feature {feature!r}: {error}.") from None


def _targets(policy: Policy, data: Dataset) -> tuple[list[int], bool]:
    numbers = holdout.target_episodes(data)
    held_out = not policy.has_seen(data)[numbers].any()
    if policy.algorithm.conditioning is not None and not held_out:
        raise OffrlError(
            f"This {policy.about.algorithm} policy was trained on the target episodes, so "
            "following them would prove nothing. Train it with --set held_out=targets."
        )
    return numbers, held_out
