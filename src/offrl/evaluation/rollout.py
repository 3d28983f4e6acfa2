"""Scoring a policy in its environment, on seeded episodes that are stepped together."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from offrl.envs.making import as_logged, checked, make_env
from offrl.envs.task import Task, choose_task, import_named_module, own_task, registered_spec
from offrl.errors import OffrlError, require_count
from offrl.evaluation.video import filmed_env, prepare_filming
from offrl.policy import Episodes, Policy

MOST_AT_ONCE = 50
"""Environments open at one time; each may hold a simulator."""


@dataclass(frozen=True)
class Evaluation:
    """Returns are the environment's own, whatever reward the policy was trained on."""

    returns: list[float]
    lengths: list[int]
    target_return: float | None
    task: Task

    @property
    def return_mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def return_max(self) -> float:
        return max(self.returns)

    @property
    def score(self) -> float | None:
        """The mean return, normalised; None without reference returns."""
        return self.task.score(self.return_mean)

    def to_dict(self) -> dict[str, Any]:
        return {
            "returns": self.returns,
            "return_mean": self.return_mean,
            "return_max": self.return_max,
            "score": self.score,
            "lengths": self.lengths,
            "target_return": self.target_return,
            "env": self.task.env,
            "simulator": simulator(self.task),
            "reference_source": self.task.reference_source,
            "notes": list(self.task.notes),
        }


def simulator(task: Task) -> str:
    uses_mujoco = "mujoco" in str(registered_spec(task.env).entry_point)
    packages = ["gymnasium", "mujoco"] if uses_mujoco else ["gymnasium"]
    return ", ".join(f"{name} {version(name)}" for name in packages)


def evaluate(
    policy: Policy,
    env: str | None = None,
    *,
    episodes: int = 10,
    target_return: float | None = None,
    seed: int | None = None,
    reference_returns: tuple[float, float] | None = None,
    video: str | PathLike[str] | None = None,
) -> Evaluation:
    """Run `episodes` episodes in `env`, by default the one that the policy was trained for.

    The seed defaults to the training seed, which repeats the run's own final evaluation.
    `video` names an .mp4 or .gif file for a film of the first episode.
    """
    require_count("episodes", episodes, least=1)
    if not isinstance(policy, Policy):
        raise OffrlError("evaluate takes a policy; open a run with offrl.load_policy.")
    film = None if video is None else Path(video).expanduser()
    if film:
        prepare_filming(film)
    about = policy.about
    seed = about.seed if seed is None else require_count("seed", seed, least=0)
    task = task_for(policy, env, reference_returns)
    return roll_out(policy, task, episode_seeds(seed, episodes), target_return, film)


def task_for(
    policy: Policy, env: str | None, references: tuple[float, float] | None = None
) -> Task:
    """The checked task for `env`, by default the one that the policy was trained for."""
    task, layout = policy.about.task, policy.about.layout
    name = import_named_module(env) if env else task.env if task else None
    if name is None:
        task = own_task(layout, references)
    elif task is None or task.env != name or references:
        task = choose_task(name, layout, references)
    task = checked(task, layout)
    return replace(task, notes=tuple(dict.fromkeys(task.notes)))


def episode_seeds(seed: int, count: int, stream: int = 0) -> list[int]:
    """Start states differ between training seeds, so that spread over seeds includes their luck."""
    return np.random.SeedSequence([seed, stream]).generate_state(count).tolist()


def roll_out(
    policy: Policy,
    task: Task,
    seeds: list[int],
    target_return: float | None = None,
    film: Path | None = None,
) -> Evaluation:
    returns: list[float] = []
    lengths: list[int] = []
    for first in range(0, len(seeds), MOST_AT_ONCE):
        group = seeds[first : first + MOST_AT_ONCE]
        actors = Episodes(policy, len(group), target_return)
        played = run_together(actors, task, group, None if first else film)
        returns += [float(rewards.sum()) for rewards in played]
        lengths += map(len, played)
    aimed = policy.about.target_return if target_return is None else target_return
    return Evaluation(returns, lengths, aimed, task)


def run_together(
    actors: Episodes,
    task: Task,
    seeds: list[int],
    film: Path | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> list[np.ndarray]:
    """Each episode's rewards."""
    layout = actors.policy.about.layout
    with ExitStack() as stack:
        envs = [stack.enter_context(filmed_env(task, film) if film else make_env(task))]
        envs += [stack.enter_context(make_env(task)) for _ in seeds[1:]]
        space: Any = envs[0].action_space
        starts = (env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True))
        observations = np.array([as_logged(start, layout) for start in starts], np.float64)
        rewards, history = np.zeros(len(envs)), []
        steps, running = np.zeros(len(envs), int), np.ones(len(envs), bool)
        while running.any():
            actions = actors.act(observations, rewards).reshape(len(envs), *space.shape)
            on_step()
            actions = actions.clip(space.low, space.high).astype(space.dtype)
            rewards = np.zeros(len(envs))
            for index in np.flatnonzero(running):
                observation, reward, terminated, truncated, _ = envs[index].step(actions[index])
                observations[index], rewards[index] = as_logged(observation, layout), reward
                steps[index] += 1
                running[index] = not (terminated or truncated)
            history.append(rewards)
    if not np.isfinite(history).all():
        raise OffrlError(f"{task.env} gave a reward that is not finite, so there is no score.")
    return [column[:length] for column, length in zip(np.transpose(history), steps, strict=True)]
