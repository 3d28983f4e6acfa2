"""Fine-tuning a stochastic sequence policy, as Online DT does.

Each round plays episodes that ask for more than the best return so far. They replace the oldest
in a replay of whole episodes, labelled with the returns that they really earned, and the policy
is trained on that replay with its offline loss.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from offrl.algorithms.base import Count, Positive
from offrl.algorithms.conditioning import supported_target
from offrl.algorithms.presets import Settings
from offrl.data.dataset import Dataset, Episode
from offrl.data.episode_replay import EpisodeReplay, replay_buffer
from offrl.evaluation.rollout import MOST_AT_ONCE
from offrl.experiments.exploring import explored, longest_episode
from offrl.policy.episodes import controller_for
from offrl.policy.trained import Policy
from offrl.runs.records import Record
from offrl.training.loop import updates
from offrl.training.trainer import Trainer


class SequencePlan(Settings):
    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "episodes_per_round": 4,
        "updates_per_round": 100,
        "replay_episodes": 40,
        "learning_rate": 3e-4,
    }

    steps: Count = 1_500_000
    """Environment steps."""
    episodes_per_round: Annotated[Count, Field(le=MOST_AT_ONCE)] = 1
    """Episodes played between updates."""
    updates_per_round: Count = 300
    """Gradient updates between episodes."""
    replay_episodes: Count = 1000
    """Episodes in the replay, which starts with the best of the data."""
    learning_rate: Positive = 1e-4
    """The optimiser's learning rate, which is constant."""
    ambition: Positive = 2.0
    """Exploration asks for this many times the best return so far."""

    @model_validator(mode="after")
    def _a_round_fits_the_replay(self) -> Self:
        if self.episodes_per_round > self.replay_episodes:
            raise ValueError("episodes_per_round exceeds replay_episodes")
        return self


def _offline_episodes(policy: Policy, data: Dataset) -> EpisodeReplay:
    """Those that were not held out. Worst first, so that those are the first to be replaced."""
    rewards, scaling = policy.about.reward.relabel(data), policy.scaling
    columns = (
        scaling.encode_observations(data.observations),
        scaling.encode_actions(data.actions),
        rewards,
    )
    parts = zip(*(np.split(column, data.offsets[1:-1]) for column in columns), strict=True)
    episodes = [Episode(seen, taken, paid, False, True) for seen, taken, paid in parts]
    order = np.argsort(data.per_episode(rewards), kind="stable")
    usable = data.whole & ~policy.algorithm.held_out_rows(data)[data.last_rows]
    return EpisodeReplay([episodes[number] for number in order[usable[order]]])


@dataclass
class OnlineSequences:
    offline: Policy
    plan: SequencePlan
    trainer: Trainer
    replay: EpisodeReplay

    @classmethod
    def of(
        cls, policy: Policy, plan: SequencePlan, trainer: Trainer, logs: Callable[[], Dataset]
    ) -> "OnlineSequences":
        """The logs are read only if the trainer's checkpoint has no replay."""
        trainer.progress.setdefault("best_return", policy.about.return_range[1])
        replay = EpisodeReplay.stored(trainer.extras) or _offline_episodes(policy, logs())
        return cls(policy, plan, trainer, replay.newest(plan.replay_episodes))

    @property
    def policy(self) -> Policy:
        """The present policy, which aims for a return that its replay shows well."""
        about, earned = self.offline.about, [each.rewards for each in self.replay.episodes]
        target = supported_target(*np.array([(x.sum(), len(x)) for x in earned]).T)
        best, (low, high) = self.trainer.progress["best_return"], about.to_go_range
        longest = max(about.longest_episode, *map(len, earned))
        is_endless = about.layout.origin.endless
        about = replace(
            about,
            target_return=target,
            return_range=(about.return_range[0], best),
            to_go_range=(low, max(high, best)),
            longest_episode=about.longest_episode if is_endless else longest,
        )
        return replace(self.offline, actor=self.trainer.state.actor, about=about)

    def rounds(self) -> Iterator[tuple[int, Any, Record]]:
        """The environment steps so far, the state and the metrics, after each round."""
        trainer, progress = self.trainer, self.trainer.progress
        while not trainer.is_finished:
            steps = self._explore(progress)
            state, metrics = self._learn(progress["rounds"])
            progress["rounds"] += 1
            updated = progress["rounds"] * self.plan.updates_per_round
            progress["step"] = self.offline.algorithm.steps + updated
            trainer.extras = self.replay.arrays()
            yield trainer.done + steps, state, metrics

    def _explore(self, progress: Record) -> int:
        policy, plan, best = self.policy, self.plan, progress["best_return"]
        controller = controller_for(policy, best + (plan.ambition - 1) * abs(best))
        episodes = explored(controller, plan.episodes_per_round, progress["rounds"])
        self.replay = self.replay.adding(episodes, plan.replay_episodes)
        progress["best_return"] = max(best, *(float(each.rewards.sum()) for each in episodes))
        return sum(len(each.rewards) for each in episodes)

    def _learn(self, number: int) -> tuple[Any, Record]:
        plan, about = self.plan, self.offline.about
        constant = {"learning_rate": plan.learning_rate, "schedule": "constant", "warmup": 0}
        algorithm = self.offline.algorithm.model_copy(
            update=constant | {"steps": plan.updates_per_round}
        )
        data, horizon = self.replay.data, longest_episode(self.offline)
        rewards, weights = data.rewards / about.reward_unit, np.ones(data.steps, bool)
        buffer = replay_buffer(data, rewards, weights, plan.replay_episodes * horizon, horizon)
        seed = int(np.random.default_rng([about.seed, 3, number]).integers(2**31))
        *_, (_, state, metrics) = updates(algorithm, self.trainer.state, buffer, seed)
        return state, metrics
