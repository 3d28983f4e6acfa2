"""Playing policies in an environment, and keeping the episodes as Minari datasets."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from offrl.collection.snapshot import Snapshot, as_vector, in_limits
from offrl.data.formats import minari_writing
from offrl.data.formats.minari_writing import Recording
from offrl.envs.making import as_reward, make_env
from offrl.envs.task import Task, register_in_worker, registered_spec
from offrl.runtime.errors import OffrlError
from offrl.runtime.progress import progress_bar
from offrl.runtime.workers import run_jobs

REPLAY_SNAPSHOTS = 4
"""How many snapshots from before `medium` join it in medium-replay."""
QUALITIES = {
    "medium": ("medium",),
    "medium-replay": (*(f"early-{n}" for n in range(REPLAY_SNAPSHOTS)), "medium"),
    "medium-expert": ("medium", "expert"),
    "expert": ("expert",),
}
"""Each quality's snapshots, which share its steps equally."""
DEFAULT_STEPS, MOST_STEPS = 200_000, 10_000_000
SHARD_STEPS = 10_000

Controller = Callable[[Any, float | None], Any]
"""One episode's policy: the action, given the observation and the previous action's reward."""
Player = Callable[[gym.Env, np.random.Generator], Controller]


@dataclass(frozen=True)
class SnapshotPlayer:
    path: Path

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot.load(self.path)

    def __call__(self, env: gym.Env, random: np.random.Generator) -> Controller:
        space: Any = env.action_space

        def control(observation: Any, reward: float | None) -> np.ndarray:
            return in_limits(self.snapshot.sample(as_vector(env, observation), random), space)

        return control


class Part(NamedTuple):
    """One player's share of a dataset."""

    task: Task
    player: Player


def play(env: gym.Env, control: Controller, seed: int) -> Recording:
    observation, _ = env.reset(seed=seed)
    # Copies, since an environment or a policy may reuse its arrays.
    observations, actions = [deepcopy(observation)], []
    rewards: list[float | None] = [None]
    terminated = truncated = False
    while not (terminated or truncated):
        actions.append(np.array(control(observation, rewards[-1]), env.action_space.dtype))
        observation, reward, terminated, truncated, _ = env.step(actions[-1].copy()[()])
        observations.append(deepcopy(observation))
        rewards.append(as_reward(reward))
    space = env.observation_space
    empty: Any = create_empty_array(space, len(observations))
    stacked = concatenate(space, observations, empty)
    return Recording(stacked, np.array(actions), np.array(rewards[1:]), bool(terminated), seed)


def until(steps: int, episodes: Iterator[Recording]) -> Iterator[Recording]:
    """Whole episodes, up to the one that brings the total to `steps`."""
    while steps > 0:
        episode = next(episodes)
        steps -= len(episode.rewards)
        yield episode


@dataclass(frozen=True)
class Shard:
    """A fixed piece of a recording, so that the number of workers cannot change the data."""

    part: Part
    spec: EnvSpec
    entropy: tuple[int, ...]
    steps: int


def play_shard(shard: Shard, report: Callable[[float], None]) -> list[Recording]:
    (task, player), random = shard.part, np.random.default_rng(shard.entropy)
    register_in_worker(shard.spec)
    with make_env(task) as env:
        controls = (player(env, random) for _ in itertools.count())
        episodes = (play(env, control, int(random.integers(2**31))) for control in controls)
        played = list(until(shard.steps, episodes))
    return played


def play_parts(
    parts: Sequence[Part], steps: int, entropy: tuple[int, ...], workers: int, label: str
) -> list[list[Recording]]:
    """At least `steps` steps of each part, on all workers."""
    plans = [
        [
            Shard(
                part,
                registered_spec(part.task.env),
                (*entropy, place, start),
                min(SHARD_STEPS, steps - start),
            )
            for start in range(0, steps, SHARD_STEPS)
        ]
        for place, part in enumerate(parts)
    ]
    shards, played = [shard for plan in plans for shard in plan], {}
    with progress_bar(label, len(shards)) as advance:
        for outcome in run_jobs(play_shard, shards, workers):
            if outcome.failure:
                raise OffrlError(f"Recording {outcome.job.spec.id} failed. {outcome.failure}")
            played[outcome.job.entropy] = outcome.value
            advance(len(played))
    return [
        list(until(steps, (episode for shard in plan for episode in played[shard.entropy])))
        for plan in plans
    ]


def record_parts(
    parts: Sequence[Part], steps: int, entropy: tuple[int, ...], workers: int, label: str
) -> list[Recording]:
    """At least `steps` steps in all."""
    played = play_parts(parts, math.ceil(steps / len(parts)), entropy, workers, label)
    return [episode for part in played for episode in part]


def quality_parts(task: Task, snapshots: Path, quality: str) -> list[Part]:
    """From a folder of chosen snapshots."""
    paths = (snapshots / f"{name}.safetensors" for name in QUALITIES[quality])
    return [Part(task, SnapshotPlayer(path)) for path in paths]


def save(
    folder: Path,
    episodes: Sequence[Recording],
    task: Task,
    metadata: Mapping[str, Any],
    played_in: Task | None = None,
) -> None:
    """Write `episodes` with what is needed to score a policy trained on them in `task`."""
    with make_env(task) as env:
        spaces = env.observation_space, env.action_space
    about: dict[str, Any] = {"env_spec": _described(played_in or task), **metadata}
    if played_in and played_in != task:
        about["eval_env_spec"] = _described(task)
    if task.reference_returns:
        about["ref_min_score"], about["ref_max_score"] = task.reference_returns
        about["ref_source"] = task.reference_source
    minari_writing.write(folder, episodes, *spaces, about)


def _described(task: Task) -> str:
    """As Gymnasium's EnvSpec."""
    with make_env(task) as env:
        spec = env.spec
    assert spec is not None
    preprocessing = [asdict(w) for w in spec.additional_wrappers if w.name == "AtariPreprocessing"]
    described = {
        "id": spec.id,
        # An entry point that is a class has no name to store; the id is enough to find it again.
        "entry_point": spec.entry_point if isinstance(spec.entry_point, str) else None,
        "max_episode_steps": spec.max_episode_steps,
        "kwargs": spec.kwargs if preprocessing else task.kwargs,
        "additional_wrappers": preprocessing,
    }
    return json.dumps(described)
