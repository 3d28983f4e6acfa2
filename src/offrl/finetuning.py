"""`offrl finetune`: continuing a stochastic sequence policy online.

Each round plays episodes that ask for more than the best return so far. They replace the oldest
in a replay of whole episodes, labelled with the returns that they really earned, and the policy
is trained on that replay with its offline loss.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from offrl.algorithms.base import Count, Positive, Settings
from offrl.algorithms.odt import OnlineMethod
from offrl.catalog import data_of_run, shareable
from offrl.data.dataset import Dataset
from offrl.data.episode_replay import EpisodeReplay
from offrl.devices import device_name, with_advice
from offrl.envs.task import Task, registered_spec
from offrl.errors import OffrlError, require_count
from offrl.evaluation.rollout import MOST_AT_ONCE, episode_seeds, roll_out, task_for
from offrl.evaluation.tracing import trace
from offrl.experiment import conclude, env_code, method_code, package_versions
from offrl.files import write_atomically
from offrl.pages.drawing import as_svg
from offrl.pages.finetuning_curve import curve
from offrl.policy import Episodes, Policy, load_policy
from offrl.progress import progress_bar
from offrl.records import Record
from offrl.runs import RunFolder
from offrl.storage import Arrays, checksum, named_arrays, read_arrays, restore, write_arrays
from offrl.training.fitting import checkpoint_interval, failing_on_divergence
from offrl.training.loop import initial_state, updates

CURVE_POINTS = 8

logger = logging.getLogger("offrl")


class Finetuning(Settings):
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


@dataclass
class Progress:
    best_return: float
    rounds: int = 0
    env_steps: int = 0
    train_seconds: float = 0.0


def finetune(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    env: str | None = None,
    data: Dataset | str | PathLike[str] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Policy:
    """Continue an `odt` or `odc` run for `steps` environment steps, in the new run folder `out`.

    The same call resumes. `data` is needed only if the run's own can no longer be found.
    """
    source, folder = RunFolder(Path(run).expanduser()), RunFolder(Path(out).expanduser())
    policy, stored = load_policy(source.finished_policy()), source.record()
    if not isinstance(policy.algorithm, OnlineMethod):
        raise OffrlError(
            f"{policy.about.algorithm} cannot explore, as fine-tuning needs. Train odt or odc."
        )
    if policy.about.layout.has_frames:
        raise OffrlError("finetune takes policies with vector observations, not frames.")
    if not source.checkpoint_file.exists():
        raise OffrlError(f"{source.checkpoint_file} is missing. Train the run again.")
    plan = Finetuning.configured("finetune", stored["preset"], settings, steps)
    seed = policy.about.seed if seed is None else require_count("seed", seed, least=0)
    task = task_for(policy, env)
    policy = replace(policy, about=replace(policy.about, task=task, seed=seed))
    record = stored | {
        "seed": seed,
        "task": asdict(task),
        "settings": stored["settings"] | {f"finetune.{k}": v for k, v in plan.model_dump().items()},
        "finetuned_from": checksum(named_arrays(policy.actor, "actor")),
        "source": stored["source"] and shareable(stored["source"]),
        "estimated": False,
        "matched": None,
        "code": method_code(type(policy.algorithm)),
        "env_code": env_code(task),
        "versions": package_versions(task),
    }
    folder.require_free_for(record)
    if folder.is_done:
        logger.info("%s is already fine-tuned.", folder.path)
        return load_policy(folder.path)

    start, (arrays, described) = _checkpoint(folder, source)
    if (replay := EpisodeReplay.stored(arrays)) is None:
        replay = _offline_episodes(policy, data_of_run(source, data, "The replay starts from"))
    elif data is not None and start is source:
        raise OffrlError(f"{source.path} has a replay of its own, so it takes no data.")
    replay = replay.newest(plan.replay_episodes)
    state = restore(initial_state(policy.algorithm, policy.about.spec, 0), arrays, "state")
    with folder.claim(record), progress_bar("fine-tuning", plan.steps, shown=progress) as advance:
        if start is folder:
            done = Progress(**described["progress"])
            logger.info(
                "Resuming %s from %s environment steps.", folder.path, f"{done.env_steps:,}"
            )
        else:
            done = Progress(best_return=policy.about.return_range[1])
        loop = _Loop(policy, task, plan, folder, stored["eval_episodes"], state, replay, done)
        folder.forget_failure()
        logger.info("Device: %s.", with_advice(device_name()))
        with failing_on_divergence(folder):
            loop.run(advance)
        write_atomically(folder.path / "curve.svg", as_svg(curve, folder.metrics()))
        final = roll_out(loop.policy, task, episode_seeds(seed, stored["eval_episodes"]))
        held_out = {"held_out_episodes": source.result().get("held_out_episodes", [])}
        conclude(folder, loop.policy, done.train_seconds, held_out | final.to_dict())
        return loop.policy


def _checkpoint(own: RunFolder, source: RunFolder) -> tuple[RunFolder, tuple[Arrays, Record]]:
    if own.checkpoint_file.exists():
        try:
            own.metrics()
            return own, read_arrays(own.checkpoint_file)
        except OffrlError as error:
            logger.warning("%s Starting again from %s.", error, source.path)
    return source, read_arrays(source.checkpoint_file)


def _offline_episodes(policy: Policy, data: Dataset) -> EpisodeReplay:
    """Those that were not held out. Worst first, so that those are the first to be replaced."""
    rewards, scaling = policy.about.reward.relabel(data), policy.scaling
    columns = (
        scaling.encode_observations(data.observations),
        scaling.encode_actions(data.actions),
        rewards,
    )
    episodes = list(zip(*(np.split(column, data.offsets[1:-1]) for column in columns), strict=True))
    order = np.argsort(data.per_episode(rewards), kind="stable")
    usable = data.whole & ~policy.algorithm.held_out_rows(data)[data.last_rows]
    return EpisodeReplay([episodes[number] for number in order[usable[order]]])


@dataclass
class _Loop:
    offline: Policy
    task: Task
    plan: Finetuning
    folder: RunFolder
    eval_episodes: int
    state: Any
    replay: EpisodeReplay
    done: Progress
    lines: list[Record] = field(default_factory=list)

    @property
    def policy(self) -> Policy:
        """The present policy, which aims for the best return in the data or earned since."""
        about, best = self.offline.about, self.done.best_return
        about = replace(about, target_return=best, return_range=(about.return_range[0], best))
        return replace(self.offline, actor=self.state.actor, about=about)

    def run(self, on_step: Callable[[int], None]) -> None:
        plan, done = self.plan, self.done
        if done.rounds == 0:
            self._assess({})
        else:
            self.lines = [x for x in self.folder.metrics() if x["env_steps"] <= done.env_steps]
        saved_at = done.train_seconds
        while (before := done.env_steps) < plan.steps:
            clock = time.perf_counter()
            self._explore()
            metrics = self._learn()
            done.rounds += 1
            done.train_seconds += time.perf_counter() - clock
            if done.env_steps * CURVE_POINTS // plan.steps > before * CURVE_POINTS // plan.steps:
                self._assess(metrics)
            is_due = done.train_seconds - saved_at >= checkpoint_interval(done.train_seconds)
            if is_due or done.env_steps >= plan.steps:
                self.folder.write_metrics(self.lines)
                arrays = named_arrays(self.state, "state") | self.replay.arrays()
                write_arrays(self.folder.checkpoint_file, arrays, {"progress": asdict(done)})
                saved_at = done.train_seconds
            on_step(done.env_steps)

    def _explore(self) -> None:
        policy, done, count = self.policy, self.done, self.plan.episodes_per_round
        random = np.random.default_rng([policy.about.seed, 2, done.rounds])
        asked = done.best_return + (self.plan.ambition - 1) * abs(done.best_return)
        actors, shape = (
            Episodes(policy, [None] * count, asked),
            (count, policy.about.spec.action_size),
        )
        actors.decide = lambda seen: policy.call(
            "explore", seen, random.standard_normal(shape, "f")
        )
        traces = trace(actors, self.task, random.integers(2**31, size=count).tolist())
        self.replay = self.replay.adding(
            [(each.observations, each.actions, each.earned) for each in traces],
            self.plan.replay_episodes,
        )
        done.best_return = max(done.best_return, *(float(each.earned.sum()) for each in traces))
        done.env_steps += sum(len(each.rewards) for each in traces)

    def _learn(self) -> dict[str, float]:
        plan, about = self.plan, self.offline.about
        constant = {"learning_rate": plan.learning_rate, "schedule": "constant", "warmup": 0}
        algorithm = self.offline.algorithm.model_copy(
            update=constant | {"steps": plan.updates_per_round}
        )
        limit = self.task.max_episode_steps or registered_spec(self.task.env).max_episode_steps
        buffer = self.replay.buffer(
            plan.replay_episodes, max(limit or 0, about.spec.horizon), about.reward_unit
        )
        seed = int(np.random.default_rng([about.seed, 3, self.done.rounds]).integers(2**31))
        *_, (_, self.state, metrics) = updates(algorithm, self.state, buffer, seed)
        return metrics

    def _assess(self, metrics: dict[str, float]) -> None:
        seeds = episode_seeds(self.offline.about.seed, self.eval_episodes, stream=1)
        outcome, done = roll_out(self.policy, self.task, seeds), self.done
        step = self.offline.algorithm.steps + done.rounds * self.plan.updates_per_round
        scores = {"return_mean": outcome.return_mean, "score": outcome.score}
        self.lines.append({"step": step, "env_steps": done.env_steps, **metrics, **scores})
