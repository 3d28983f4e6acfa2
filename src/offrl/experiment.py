"""One run from start to finish: check everything, train, evaluate, record."""

import logging
import platform
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import jax

from offrl.algorithms import configure
from offrl.algorithms.base import Algorithm
from offrl.catalog import as_dataset
from offrl.data.dataset import Dataset
from offrl.data.inspection import require_sane_values, summarise
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.envs.making import checked
from offrl.envs.task import Layout, Task, choose_task, import_named_module, own_task
from offrl.errors import OffrlError, require_count
from offrl.evaluation.rollout import episode_seeds, roll_out
from offrl.policy import Description, Policy, load_policy
from offrl.progress import progress_bar
from offrl.runs import Record, RunFolder
from offrl.training.fitting import failing_on_divergence, fit
from offrl.training.preparation import prepare

CURVE_EPISODES = 4
PACKAGES = ("offrl", "jax", "equinox", "optax", "numpy", "gymnasium", "mujoco")

logger = logging.getLogger("offrl")


@dataclass(frozen=True, eq=False)
class Problem:
    """What all runs on one dataset share, checked once."""

    summary: Record
    scaling: Scaling
    layout: Layout
    task: Task | None
    cut_short_rule: str
    source: str | None

    @classmethod
    def of(
        cls, data: Dataset, env: str | None, references: tuple[float, float] | None = None
    ) -> "Problem":
        if data.discrete:
            raise OffrlError(
                f"{data.origin.name} has discrete actions, and every method needs continuous ones."
            )
        require_sane_values(data)
        scaling, summary = Scaling.fit(data), summarise(data)
        layout = Layout(
            observation_shape=data.observations.shape[1:],
            action_shape=data.actions.shape[1:],
            columns_needed=int(scaling.columns.max(initial=-1)) + 1,
            action_low=tuple(scaling.action_low.tolist()),
            action_high=tuple(scaling.action_high.tolist()),
            horizon=int(data.lengths.max()),
            origin=data.origin,
        )
        task = None
        if env:
            task = checked(choose_task(import_named_module(env), layout, references), layout)
        elif data.origin.env:
            try:
                task = checked(own_task(layout, references), layout)
            except OffrlError as error:  # training needs no environment, and none was asked for
                summary["warnings"].append(f"There will be no scores. {error}")
        elif references:
            raise OffrlError("Reference returns need an environment to score in. Give one.")
        rule = "returns used as logged" if data.whole.all() else "kept, but not ranked by return"
        return cls(summary, scaling, layout, task, rule, data.source)

    def log_warnings(self) -> None:
        notes = [*self.summary["warnings"], *(self.task.notes if self.task else ())]
        for note in dict.fromkeys(notes):
            logger.warning("%s: %s", self.summary["name"], note)


@dataclass(frozen=True, eq=False)
class Run:
    """Everything that decides a result, except the data itself."""

    name: str
    algorithm: Algorithm
    preset: str
    reward: RewardScheme
    seed: int
    eval_episodes: int
    problem: Problem

    @property
    def record(self) -> Record:
        problem = self.problem
        return {
            "algorithm": self.name,
            "preset": self.preset,
            "settings": self.algorithm.model_dump(mode="json"),
            "reward": asdict(self.reward),
            "seed": self.seed,
            "eval_episodes": self.eval_episodes,
            "data": problem.summary | {"cut_short_rule": problem.cut_short_rule},
            "source": problem.source,
            "task": asdict(problem.task) if problem.task else None,
            "versions": package_versions(),
        }

    def execute(self, data: Dataset, folder: RunFolder, on_step: Callable[[int], None]) -> Policy:
        """Train, resume or, if the folder's run is done, just load it."""
        task, scaling = self.problem.task, self.problem.scaling
        prepared = prepare(self.algorithm, data, scaling, self.reward)
        about = Description(
            algorithm=self.name,
            settings=self.algorithm.model_dump(mode="json"),
            seed=self.seed,
            spec=prepared.spec,
            layout=self.problem.layout,
            reward=self.reward,
            reward_unit=prepared.reward_unit,
            target_return=prepared.target_return,
            return_range=prepared.return_range,
            goal=prepared.goal,
            task=task,
        )

        def assess(actor: Any) -> Record:
            assert task is not None
            seeds = episode_seeds(self.seed, min(CURVE_EPISODES, self.eval_episodes), stream=1)
            outcome = roll_out(Policy(self.algorithm, actor, scaling, about), task, seeds)
            return {"return_mean": outcome.return_mean, "score": outcome.score}

        with folder.claim(self.record):
            if folder.is_done:
                logger.info("%s is already trained.", folder.path)
                return load_policy(folder.path)
            with failing_on_divergence(folder):
                actor, seconds = fit(
                    self.algorithm,
                    prepared,
                    self.seed,
                    folder,
                    assess=assess if task else None,
                    on_step=on_step,
                )
            policy = Policy(self.algorithm, actor, scaling, about)
            conclude(folder, policy, seconds, self.eval_episodes)
            return policy


def conclude(folder: RunFolder, policy: Policy, seconds: float, episodes: int) -> None:
    """Save the final policy, score it if it has a task, and mark the run done."""
    policy.save(folder.policy_file)
    result = {"status": "done", "train_seconds": seconds, "device": device_name()}
    if task := policy.about.task:
        result |= roll_out(policy, task, episode_seeds(policy.about.seed, episodes)).to_dict()
    folder.finish(result)


def package_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def device_name() -> str:
    return jax.devices()[0].device_kind


def train(
    algorithm: str,
    data: Dataset | str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    env: str | None = None,
    reward: str = "dense",
    preset: str = "fast",
    steps: int | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    eval_episodes: int = 10,
    reference_returns: tuple[float, float] | None = None,
    progress: bool = True,
) -> Policy:
    """Train `algorithm` on `data` and return the final policy.

    With `out`, the run is kept in that folder, and the same call resumes it. With an environment,
    given or named by the data, the folder also gets a learning curve and a final score.
    """
    method = configure(algorithm, preset, settings, steps)
    seed = require_count("seed", seed, least=0)
    eval_episodes = require_count("eval_episodes", eval_episodes, least=1)
    data = as_dataset(data)
    scheme = RewardScheme.fit(reward, data)
    problem = Problem.of(data, env, reference_returns)
    problem.log_warnings()
    run = Run(algorithm, method, preset, scheme, seed, eval_episodes, problem)
    with ExitStack() as stack:
        path = Path(out).expanduser() if out else stack.enter_context(tempfile.TemporaryDirectory())
        label = f"{algorithm} on {device_name()}"
        advance = stack.enter_context(progress_bar(label, method.steps, shown=progress))
        return run.execute(data, RunFolder(Path(path)), advance)
