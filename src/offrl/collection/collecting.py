"""`offrl collect`: datasets from an agent trained here, or from a policy that the user supplies."""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from offrl.algorithms.value.sac import SAC
from offrl.collection import recording, selection
from offrl.collection.online import AgentFolder, train_agent
from offrl.collection.recording import DEFAULT_STEPS, MOST_STEPS, QUALITIES, Controller
from offrl.data.formats.minari_writing import Recording, describe_space
from offrl.envs.given import Env, env_id
from offrl.envs.making import checked, first_observation, make_env, next_observation
from offrl.envs.spaces import as_taken
from offrl.envs.task import (
    Task,
    registered_spec,
    standard_task,
)
from offrl.policy.functions import for_one_episode, named_policy
from offrl.policy.trained import Policy
from offrl.runtime.errors import OffrlError, require_count
from offrl.runtime.files import (
    built_aside,
    exclusive,
    read_json,
    require_known_format,
    stamped,
    write_json,
)
from offrl.runtime.progress import progress_bar
from offrl.runtime.workers import worker_count

DEFAULT_TIME_LIMIT = 1000

logger = logging.getLogger("offrl")


def collect(
    env: Env,
    out: str | PathLike[str],
    *,
    steps: int | None = None,
    size: int = DEFAULT_STEPS,
    seed: int = 0,
    medium_return: float | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> dict[str, Path]:
    """Train an agent for `steps` environment steps, then record `size` steps of each quality.

    The same call resumes, and one with more `steps` trains on. Returns each quality's folder.
    """
    agent, workers = SAC.configured("collect", "paper", settings, steps), worker_count(workers)
    task, folder = _task(env, size, seed), Path(out).expanduser()
    if medium_return is not None and not np.isfinite(medium_return):
        raise OffrlError(f"The medium return must be finite, not {medium_return}.")
    with make_env(task) as example:
        space = example.action_space
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
        raise OffrlError(
            f"The agent needs continuous actions within limits, and {task.env} has {space}. "
            "Record a policy of your own with --policy."
        )

    with exclusive(folder):
        identity = {"env": task.env, "seed": seed, **agent.model_dump(mode="json")}
        recipe = identity | {"size": size, "medium_return": medium_return}
        del identity["steps"]
        _claim(folder / "agent", identity)
        with progress_bar(f"training an agent for {task.env}", agent.steps) as advance:
            snapshots = train_agent(agent, task, seed, AgentFolder(folder / "agent"), advance)

        places = {quality: _place(folder, task, quality, recipe) for quality in QUALITIES}
        if missing := [quality for quality, place in places.items() if not place.exists()]:
            chosen, own = selection.choose(task, snapshots, medium_return, seed, workers)
            (folder / "snapshots").mkdir(exist_ok=True)
            for name, snapshot in chosen.items():
                snapshot.save(folder / "snapshots" / f"{name}.safetensors")
            if task.reference_returns is None and own:
                source = "random play and the collected expert"
                task = replace(task, reference_returns=own, reference_source=source)
        for quality in missing:
            parts = recording.quality_parts(task, folder / "snapshots", quality)
            entropy, label = (seed, list(QUALITIES).index(quality)), f"recording {quality}"
            episodes = recording.record_parts(parts, size, entropy, workers, label)
            _publish(places[quality], episodes, task, {"algorithm_name": "SAC", "recipe": recipe})
    return places


def record(
    env: Env,
    policy: Policy | Callable[[Any], Any] | str | PathLike[str],
    out: str | PathLike[str],
    *,
    size: int = DEFAULT_STEPS,
    seed: int = 0,
) -> Path:
    """Record `size` steps of `policy`, and return the new dataset's folder.

    `policy` is a function from observation to action, its `module:name`, a `Policy` or a run.
    """
    task, folder = _task(env, size, seed), Path(out).expanduser()
    if isinstance(policy, str | PathLike):
        policy = named_policy(policy)
    if isinstance(policy, Policy):
        task = checked(task, policy.about.layout)
    random, episodes, done = np.random.default_rng(seed), [], 0
    with exclusive(folder), make_env(task) as made, progress_bar("recording", size) as advance:
        played = (
            recording.play(made, _controller(policy, made.action_space, start), start)
            for start in (int(random.integers(2**31)) for _ in itertools.count())
        )
        for episode in recording.until(size, played):
            episodes.append(episode)
            advance(done := done + len(episode.rewards))
        place = _place(folder, task, "policy", None)
        _publish(place, episodes, task, {})
    return place


def _task(env: Env, size: int, seed: int) -> Task:
    require_count("size", size, least=1, most=MOST_STEPS)
    require_count("seed", seed, least=0)
    task = standard_task(env_id(env))
    task = replace(task, max_episode_steps=task.max_episode_steps or DEFAULT_TIME_LIMIT)
    with make_env(task) as example:  # refuse now what could not be written after training
        describe_space(example.observation_space)
        if not isinstance(example.action_space, gym.spaces.Box | gym.spaces.Discrete):
            raise OffrlError(f"Cannot record {example.action_space}: only Box or Discrete actions.")
        first_observation(example, task.env)
        example.action_space.seed(0)
        next_observation(example, task.env, example.action_space.sample())
    return task


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    path = folder / "agent.json"
    folder.mkdir(exist_ok=True)
    if not path.exists():
        write_json(path, stamped(identity))
    require_known_format(stored := read_json(path), path)
    if changes := [f"{k} is {stored.get(k)!r}" for k, v in identity.items() if stored.get(k) != v]:
        raise OffrlError(
            f"{folder} holds another agent, whose {' and '.join(changes)}. Nothing was changed. "
            "Choose another folder."
        )


def _place(folder: Path, task: Task, name: str, recipe: dict[str, Any] | None) -> Path:
    """The dataset already made by `recipe`, or else the next free version: none is overwritten."""
    namespace = re.sub(r"[^\w-]", "_", registered_spec(task.env).name.lower())
    for version in itertools.count():
        place = folder / namespace / f"{name}-v{version}"
        metadata = place / "data" / "metadata.json"
        if not place.exists() or (
            recipe and metadata.exists() and read_json(metadata).get("recipe") == recipe
        ):
            break
    return place


def _publish(place: Path, episodes: list[Recording], task: Task, about: dict[str, Any]) -> None:
    with built_aside(place) as staging:
        identifier = f"{place.parent.name}/{place.name}"
        recording.save(staging, episodes, task, about | {"dataset_id": identifier})
    if not (namespace := place.parent / "namespace_metadata.json").exists():
        write_json(namespace, {})
    mean = np.mean([episode.rewards.sum() for episode in episodes])
    logger.info("%s: %s episodes, mean return %.6g", identifier, f"{len(episodes):,}", mean)


def _controller(policy: Policy | Callable[[Any], Any], space: gym.Space, seed: int) -> Controller:
    """One episode's control, whose actions are checked and kept within the limits."""
    episode = policy.start(seed=seed, allow_unseen=True) if isinstance(policy, Policy) else None
    function: Any = policy if isinstance(policy, Policy) else for_one_episode(policy)

    def control(observation: Any, reward: float | None) -> np.ndarray:
        given = episode.act(observation, reward) if episode else function(observation)
        action = np.asarray(given)
        shape = space.shape or ()
        if action.dtype.kind in "biuf" and action.size == np.prod(shape):
            action = action.reshape(shape)
            if isinstance(space, gym.spaces.Box) and np.isfinite(action).all():
                return as_taken(action, space)
            if action in space:
                return action
        raise OffrlError(f"The policy answered {given!r}, which is not an action in {space}.")

    return control
