"""Playing policies in an environment, and keeping the episodes as Minari datasets."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from offrl.collection.snapshot import Snapshot, as_vector, in_limits
from offrl.data.formats import minari_writing
from offrl.data.formats.minari_writing import Recording
from offrl.envs.making import make_env
from offrl.envs.task import Task, registered_spec
from offrl.errors import OffrlError
from offrl.progress import progress_bar
from offrl.workers import run_jobs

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
        rewards.append(float(reward))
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

    task: Task
    spec: EnvSpec
    snapshot: Path
    entropy: tuple[int, ...]
    steps: int


def play_shard(shard: Shard, report: Callable[[float], None]) -> list[Recording]:
    gym.registry.setdefault(shard.task.env, shard.spec)
    snapshot, random = Snapshot.load(shard.snapshot), np.random.default_rng(shard.entropy)
    with make_env(shard.task) as env:
        space: Any = env.action_space

        def control(observation: Any, reward: float | None) -> np.ndarray:
            return in_limits(snapshot.sample(as_vector(env, observation), random), space)

        episodes = (play(env, control, int(random.integers(2**31))) for _ in itertools.count())
        played = list(until(shard.steps, episodes))
    return played


def play_snapshots(
    task: Task,
    snapshots: Sequence[Path],
    steps: int,
    entropy: tuple[int, ...],
    workers: int,
    label: str,
) -> list[list[Recording]]:
    """At least `steps` steps of each snapshot, on all workers."""
    spec = registered_spec(task.env)
    plans = [
        [
            Shard(task, spec, path, (*entropy, place, start), min(SHARD_STEPS, steps - start))
            for start in range(0, steps, SHARD_STEPS)
        ]
        for place, path in enumerate(snapshots)
    ]
    shards, played = [shard for plan in plans for shard in plan], {}
    with progress_bar(label, len(shards)) as advance:
        for outcome in run_jobs(play_shard, shards, workers):
            if outcome.failure:
                raise OffrlError(f"Recording {task.env} failed. {outcome.failure}")
            played[outcome.job.entropy] = outcome.value
            advance(len(played))
    return [
        list(until(steps, (episode for shard in plan for episode in played[shard.entropy])))
        for plan in plans
    ]


def record_quality(
    task: Task, snapshots: Path, quality: str, steps: int, seed: int, workers: int
) -> list[Recording]:
    """The episodes of one quality, from a folder of chosen snapshots."""
    paths = [snapshots / f"{name}.safetensors" for name in QUALITIES[quality]]
    entropy, share = (seed, list(QUALITIES).index(quality)), math.ceil(steps / len(paths))
    label = f"recording {task.env} {quality}"
    parts = play_snapshots(task, paths, share, entropy, workers, label)
    return [episode for part in parts for episode in part]


def save(
    folder: Path, episodes: Sequence[Recording], task: Task, metadata: Mapping[str, Any]
) -> None:
    """Write `episodes` with what is needed to score a policy trained on them."""
    with make_env(task) as env:
        spec, spaces = env.spec, (env.observation_space, env.action_space)
    assert spec is not None
    # An entry point that is a class has no name to store; the id is enough to find it again.
    named = spec.entry_point if isinstance(spec.entry_point, str) else None
    described: dict[str, Any] = {
        "id": spec.id,
        "entry_point": named,
        "max_episode_steps": spec.max_episode_steps,
        "kwargs": task.kwargs,
        "additional_wrappers": [],
    }
    about: dict[str, Any] = {"env_spec": json.dumps(described), **metadata}
    if task.reference_returns:
        about["ref_min_score"], about["ref_max_score"] = task.reference_returns
        about["ref_source"] = task.reference_source
    minari_writing.write(folder, episodes, *spaces, about)
