"""`offrl finetune`: continuing a stochastic sequence policy online.

Each round plays episodes that ask for more than the best return so far. They replace the oldest
in a replay of whole episodes, labelled with the returns that they really earned, and the policy
is trained on that replay with its offline loss.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from offrl.algorithms.base import Count, Explores, Positive
from offrl.algorithms.conditioning import supported_target
from offrl.algorithms.presets import Settings
from offrl.catalog import data_of_run, shareable
from offrl.data.dataset import Dataset
from offrl.data.episode_replay import EpisodeReplay
from offrl.envs.task import Task, registered_spec
from offrl.evaluation.rollout import MOST_AT_ONCE, task_for
from offrl.evaluation.scoring import curve_point, played
from offrl.evaluation.tracing import trace
from offrl.experiments.run import conclude, env_code, method_code, package_versions
from offrl.pages.drawing import as_svg
from offrl.pages.finetuning_curve import curve
from offrl.policy.episodes import Episodes, controller_for
from offrl.policy.trained import Policy, load_policy
from offrl.runs.folder import RunFolder
from offrl.runs.records import Record
from offrl.runtime.devices import device_name, with_advice
from offrl.runtime.errors import OffrlError, require_count
from offrl.runtime.files import write_atomically
from offrl.runtime.progress import progress_bar
from offrl.runtime.storage import checksum, named_arrays, read_arrays
from offrl.training.loop import updates
from offrl.training.trainer import Trainer, failing_on_divergence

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
    if not isinstance(policy.algorithm, Explores):
        raise OffrlError(
            f"{policy.about.algorithm} cannot explore, as fine-tuning needs. Train odt or odc."
        )
    if policy.about.layout.has_frames:
        raise OffrlError("finetune takes policies with vector observations, not frames.")
    if policy.about.spec.memory:
        raise OffrlError("finetune cannot keep a plant's limits or lookback while it explores.")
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
        "default_target": "supported",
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

    given = policy.algorithm, policy.about.spec, seed, folder, plan.steps
    trainer = Trainer(*given, clock="env_steps", logged_points=CURVE_POINTS)
    trainer.progress |= {"rounds": 0, "best_return": policy.about.return_range[1]}
    trainer.resume()
    if not trainer.done:
        trainer.load(read_arrays(source.checkpoint_file)[0])
    if (replay := EpisodeReplay.stored(trainer.extras)) is None:
        replay = _offline_episodes(policy, data_of_run(source, data, "The replay starts from"))
    elif data is not None and not trainer.done:
        raise OffrlError(f"{source.path} has a replay of its own, so it takes no data.")
    online = _Online(policy, task, plan, trainer, replay.newest(plan.replay_episodes))
    trainer.check = lambda state: curve_point(online.policy, state, stored["eval_episodes"])
    with folder.claim(record), progress_bar("fine-tuning", plan.steps, shown=progress) as advance:
        folder.forget_failure()
        logger.info("Device: %s.", with_advice(device_name()))
        if not trainer.done:
            trainer.progress["step"] = policy.algorithm.steps
            trainer.log(lambda: trainer.state, {})
        with failing_on_divergence(folder):
            trainer.fit(online.rounds(), advance)
        write_atomically(folder.path / "curve.svg", as_svg(curve, folder.metrics()))
        final = played(online.policy, trainer.state, stored["eval_episodes"])
        held_out = {"held_out_episodes": source.result().get("held_out_episodes", [])}
        conclude(trainer, online.policy, held_out | final)
        return online.policy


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
class _Online:
    offline: Policy
    task: Task
    plan: Finetuning
    trainer: Trainer
    replay: EpisodeReplay

    @property
    def policy(self) -> Policy:
        """The present policy, which aims for a return that its replay shows well."""
        about, earned = self.offline.about, [rewards for *_, rewards in self.replay.episodes]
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
        random = np.random.default_rng([policy.about.seed, 2, progress["rounds"]])
        starts, noises = random.integers(2**31, size=(2, plan.episodes_per_round)).tolist()
        controller = controller_for(policy, best + (plan.ambition - 1) * abs(best))
        traces = trace(Episodes(controller, noises, explores=True), self.task, starts)
        episodes = [(each.observations, each.actions, each.earned) for each in traces]
        self.replay = self.replay.adding(episodes, plan.replay_episodes)
        progress["best_return"] = max(best, *(float(each.earned.sum()) for each in traces))
        return sum(len(each.rewards) for each in traces)

    def _learn(self, number: int) -> tuple[Any, Record]:
        plan, about = self.plan, self.offline.about
        constant = {"learning_rate": plan.learning_rate, "schedule": "constant", "warmup": 0}
        algorithm = self.offline.algorithm.model_copy(
            update=constant | {"steps": plan.updates_per_round}
        )
        limit = self.task.max_episode_steps or registered_spec(self.task.env).max_episode_steps
        buffer = self.replay.buffer(
            plan.replay_episodes, max(limit or 0, about.spec.horizon), about.reward_unit
        )
        seed = int(np.random.default_rng([about.seed, 3, number]).integers(2**31))
        *_, (_, state, metrics) = updates(algorithm, self.trainer.state, buffer, seed)
        return state, metrics
