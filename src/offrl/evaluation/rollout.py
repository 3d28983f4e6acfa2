"""Scoring a policy in its environment, on seeded episodes that are stepped together."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offrl.data.transitions import Transitions
from offrl.envs.families import simulator_packages
from offrl.envs.given import Env, env_id
from offrl.envs.making import as_reward, checked, make_env
from offrl.envs.observations import from_env
from offrl.envs.spaces import for_env
from offrl.envs.task import (
    Task,
    choose_task,
    own_task,
    plainest_id,
    registered_spec,
    require_own_rewards,
)
from offrl.evaluation.video import film_path, filmed_env
from offrl.policy.controller import Controller
from offrl.policy.episodes import Episodes, controller_for
from offrl.policy.trained import Policy
from offrl.runtime.errors import OffrlError, require_count

MOST_AT_ONCE = 50
"""Environments open at one time; each may hold a simulator."""
UNFAMILIARITY_LOOKS = 20
"""In an episode of the logs' length. Each costs as much as an action."""

Read = Callable[[Episodes], list[np.ndarray]]
"""Gives what is to be kept of a step, with a row per episode, once its actions are chosen."""


class Played(NamedTuple):
    rewards: np.ndarray
    terminated: bool
    unfamiliarity: np.ndarray
    earned: np.ndarray
    """The rewards under the policy's scheme, or NaN if that is a function that it lacks."""
    columns: tuple[np.ndarray, ...]
    """What was read."""


@dataclass(frozen=True)
class Evaluation:
    """How a policy played. Returns are the environment's own, whatever it was trained on."""

    played: list[Played] = field(repr=False, compare=False)
    returns: list[float]
    """One for each episode."""
    target_return: float | None
    task: Task

    @property
    def lengths(self) -> list[int]:
        """The number of steps in each episode."""
        return [len(each.rewards) for each in self.played]

    @property
    def success_rate(self) -> float | None:
        """In a task with a goal, the share of episodes that reached it."""
        return float(np.mean(np.greater(self.returns, 0))) if self.task.has_goal else None

    @property
    def unfamiliar_share(self) -> float:
        """Of the steps, where the policy was further from its logs than it should be trusted."""
        return float(np.mean(np.concatenate([each.unfamiliarity for each in self.played]) > 1))

    @property
    def return_mean(self) -> float:
        """The mean of the returns."""
        return float(np.mean(self.returns))

    @property
    def return_max(self) -> float:
        """The best episode's return."""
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
            "success_rate": self.success_rate,
            "unfamiliar_share": self.unfamiliar_share,
            "lengths": self.lengths,
            "target_return": self.target_return,
            "env": self.task.env,
            "simulator": simulator(self.task),
            "reference_source": self.task.reference_source,
            "notes": list(self.task.notes),
        }


def simulator(task: Task) -> str:
    packages = ("gymnasium", *simulator_packages(registered_spec(task.env)))
    return ", ".join(f"{name} {version(name)}" for name in packages)


def evaluate(
    policy: Policy,
    env: Env | None = None,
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
    film, about = film_path(video), policy.about
    seed = about.seed if seed is None else require_count("seed", seed, least=0)
    task = task_for(policy, env, reference_returns)
    return roll_out(
        controller_for(policy, target_return), task, episode_seeds(seed, episodes), film
    )


def task_for(
    policy: Policy, env: Env | None, references: tuple[float, float] | None = None
) -> Task:
    """The checked task for `env`, by default the one that the policy was trained for."""
    task, layout = policy.about.task, policy.about.layout
    name = plainest_id(env_id(env), layout.origin) if env else task.env if task else None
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
    controller: Controller, task: Task, seeds: list[int], film: Path | None = None, **reading: Any
) -> Evaluation:
    played: list[Played] = []
    for first in range(0, len(seeds), MOST_AT_ONCE):
        group = seeds[first : first + MOST_AT_ONCE]
        actors = Episodes(controller, group)
        played += run_together(actors, task, group, None if first else film, **reading)
    aimed = controller.target_return if controller.counts_down else None
    return Evaluation(played, [float(each.rewards.sum()) for each in played], aimed, task)


def run_together(
    actors: Episodes,
    task: Task,
    seeds: list[int],
    film: Path | None = None,
    *,
    read: Read | None = None,
    stride: int = 1,
) -> list[Played]:
    layout, count = actors.policy.about.layout, len(seeds)
    scheme, steps_taken = actors.policy.about.reward, []
    require_own_rewards(actors.controller.needs_rewards, layout, task)
    looking = max(1, layout.horizon // UNFAMILIARITY_LOOKS)
    with ExitStack() as stack:
        envs = [stack.enter_context(filmed_env(task, film) if film else make_env(task))]
        envs += [stack.enter_context(make_env(task)) for _ in seeds[1:]]
        space: Any = envs[0].action_space
        resets = zip(envs, seeds, strict=True)
        starts = [from_env(env, *env.reset(seed=seed), layout) for env, seed in resets]
        observations = np.array(starts, np.uint8 if layout.has_frames else np.float64)
        rewards, steps, running = np.zeros(count), np.zeros(count, int), np.ones(count, bool)
        ended, paid, strangeness, readings = ~running, [], [], []
        while running.any():
            if not layout.has_frames and not np.isfinite(observations[running]).all():
                raise OffrlError(f"{task.env} gave an observation that is not finite.")
            actions = for_env(actors.act(observations, rewards), space, layout)
            if (actors.step - 1) % looking == 0:
                strangeness.append(actors.unfamiliarity())
            if read and (actors.step - 1) % stride == 0:
                readings.append([np.array(column) for column in read(actors)])
            if scheme.function:
                steps_taken.append((observations.copy(), actors.actions))
            paid.append(rewards := np.zeros(count))
            for index in np.flatnonzero(running):
                seen, reward, ended[index], truncated, info = envs[index].step(actions[index])
                rewards[index], running[index] = as_reward(reward), not (ended[index] or truncated)
                steps[index] += 1
                if running[index] or scheme.function:
                    observations[index] = from_env(envs[index], seen, info, layout)
    if not np.isfinite(paid).all():
        raise OffrlError(f"{task.env} gave a reward that is not finite, so there is no score.")

    def by_episode(rows: Any, every: int) -> list[np.ndarray]:
        return [x[: -(-n // every)] for x, n in zip(np.stack(rows, 1), steps, strict=True)]

    def earned(index: int) -> np.ndarray:
        rewards = np.array([each[index] for each in paid[: steps[index]]])
        if not scheme.function:
            return np.nan * rewards if scheme.code else scheme.over_episode(rewards)
        own = ((x[index], y[index]) for x, y in steps_taken[: len(rewards)])
        seen, taken = map(np.array, zip(*own, strict=True))
        ends = ended[index] & (np.arange(len(seen)) == len(seen) - 1)
        reached = np.concatenate([seen[1:], observations[index][None]])
        return scheme.by_function(Transitions.played(seen, taken, rewards, ends, reached))

    columns = [by_episode(column, stride) for column in zip(*readings, strict=True)]
    parts = by_episode(paid, 1), ended.tolist(), by_episode(strangeness, looking)
    episodes = enumerate(zip(*parts, *columns, strict=True))
    return [Played._make([*own[:3], earned(n), own[3:]]) for n, own in episodes]
