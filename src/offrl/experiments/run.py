"""One run from start to finish: check everything, train, evaluate, record."""

import logging
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import load_env_creator

from offrl.algorithms.base import Algorithm
from offrl.catalog import shareable_source
from offrl.data.buffer import sole_rewards
from offrl.data.dataset import Dataset
from offrl.data.familiarity import Familiarity
from offrl.data.inspection import require_sane_values, summarise
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling, discrete_columns
from offrl.data.steps import Steps
from offrl.envs.families import is_maze, simulator_packages
from offrl.envs.making import checked
from offrl.envs.task import (
    Layout,
    Task,
    choose_task,
    own_task,
    registered_spec,
    require_own_rewards,
)
from offrl.evaluation.objective import Objective
from offrl.evaluation.scoring import CURVE_EPISODES, curve_point, final_result
from offrl.experiments.continuing import Start
from offrl.experiments.probing import Probe, probed
from offrl.policy.critic import critic_arrays, logged_units
from offrl.policy.trained import Description, Policy, load_policy
from offrl.runs.code_hash import SHIPPED_METHODS, code_hash, is_library, short_hash, source_hash
from offrl.runs.folder import RunFolder
from offrl.runs.records import Record
from offrl.runtime.devices import device_name
from offrl.runtime.errors import OffrlError
from offrl.runtime.files import FORMAT_VERSION
from offrl.runtime.memory import require_memory
from offrl.training.cost import free_on_accelerator, update_cost
from offrl.training.loop import updates
from offrl.training.preparation import Prepared, prepare
from offrl.training.trainer import Trainer, failing_on_divergence
from offrl.training.value_checks import critic_warning

PACKAGES = ("offrl", "jax", "equinox", "optax", "numpy")

logger = logging.getLogger("offrl")
_compiled_code: WeakKeyDictionary[type, str | None] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Problem:
    """What all runs on one dataset share, checked once."""

    summary: Record
    scaling: Scaling
    familiarity: Familiarity
    reward_range: tuple[float, float]
    layout: Layout
    task: Task | None
    cut_short_rule: str
    source: str | None
    data_bytes: int
    ends_at_goal: bool
    """Its only reward is a 1 that ends the episode."""
    env_code: str | None
    versions: dict[str, str]

    @classmethod
    def of(
        cls,
        data: Dataset,
        env: str | None,
        references: tuple[float, float] | None = None,
        scaling: Scaling | None = None,
    ) -> "Problem":
        """`env` is a registered id. `scaling` is that of networks that are already trained."""
        require_sane_values(data)
        scaling, summary = scaling or Scaling.fit(data), summarise(data)
        layout = Layout(
            observation_shape=data.observations.shape[1:],
            action_shape=data.actions.shape[1:],
            columns_needed=int(scaling.columns.max(initial=-1)) + 1,
            action_low=tuple(scaling.action_low.tolist()),
            action_high=tuple(scaling.action_high.tolist()),
            horizon=int(data.lengths.max()),
            origin=data.origin,
            discrete=data.discrete,
            has_frames=data.has_frames,
            schema=data.schema,
            discrete_columns=tuple(discrete_columns(data)),
        )
        task = None
        if env:
            task = checked(choose_task(env, layout, references), layout)
        elif data.origin.env:
            try:
                task = checked(own_task(layout, references), layout)
            except OffrlError as error:  # training needs no environment, and none was asked for
                summary["warnings"].append(f"There will be no scores. {error}")
        elif references:
            raise OffrlError("Reference returns need an environment to score in. Give one.")
        rule = "returns used as logged" if data.whole.all() else "kept, but not ranked by return"
        return cls(
            summary,
            scaling,
            Familiarity.fit(data, scaling),
            (float(data.rewards.min()), float(data.rewards.max())),
            layout,
            task,
            rule,
            shareable_source(data),
            data.states.nbytes + data.actions.nbytes,
            np.array_equal(data.rewards, data.terminals),
            env_code(task) if task else None,
            package_versions(task),
        )

    @property
    def traits(self) -> list[str]:
        """What presets are tailored to."""
        layout, origin = self.layout, self.layout.origin
        has = {
            "discrete": layout.discrete,
            "frames": layout.has_frames,
            # By the data alone, so that giving an environment to score in changes no policy.
            "maze": self.ends_at_goal and (origin.is_maze or is_maze(origin.env or "")),
            "logs": layout.schema.has_rewards
            and not (origin.env or origin.is_maze or layout.has_frames),
        }
        return [trait for trait, holds in has.items() if holds]

    def require_scorable(self, algorithm: Algorithm, scheme: RewardScheme) -> None:
        if self.task:
            require_own_rewards(
                algorithm.heeds_rewards and scheme.pays_early, self.layout, self.task
            )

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
    objective: Objective
    code: str | None = None
    """See `method_code`."""
    adjustments: dict[str, int] = field(default_factory=dict)
    """See `adjustments_for`."""
    start: Start | None = None
    probe: Probe | None = None
    in_study: Record = field(default_factory=dict)
    """How a report is to name it, and how it was tuned."""

    @property
    def record(self) -> Record:
        problem, algorithm = self.problem, self.algorithm
        asks_less = algorithm.conditioning == "return" and not algorithm.supports_best_return
        return {
            "algorithm": self.name,
            "preset": self.preset,
            "traits": problem.traits,
            "settings": self.algorithm.model_dump(mode="json"),
            "reward": asdict(self.reward.stored),
            "matched": self.objective.matched,
            "estimated": self.objective.estimated,
            "seed": self.seed,
            "eval_episodes": self.eval_episodes,
            "data": problem.summary | {"cut_short_rule": problem.cut_short_rule},
            "source": problem.source,
            "task": asdict(problem.task) if problem.task else None,
            "code": self.code,
            "env_code": problem.env_code,
            "revision": self.algorithm.revision,
            "default_target": "supported" if asks_less else None,
            "adjustments": {k: n for k, n in self.adjustments.items() if n and self._heeds(k)},
            "versions": dict(problem.versions),
            **(
                {"continued_from": self.start.checksum, "base": self.start.base}
                if self.start
                else {}
            ),
            **({"study": self.in_study} if self.in_study else {}),
        }

    def _heeds(self, adjustment: str) -> bool:
        return adjustment != "sole_rewards" or "discount" in type(self.algorithm).model_fields

    def execute(
        self,
        data: Dataset,
        folder: RunFolder,
        on_step: Callable[[int], None],
        steps: Steps | None = None,
        donor: "tuple[Run, RunFolder] | None" = None,
    ) -> Policy:
        """Train, resume or, if the folder's run is done, just load it.

        `donor` is a finished run whose first phases were this one's, which are then not repeated.
        """
        with folder.claim(self.record):
            if folder.is_done:
                logger.info("%s is already trained.", folder.path)
                stored = load_policy(folder.path)  # which lacks the user's functions
                reward = replace(stored.about.reward, function=self.reward.function)
                about = replace(stored.about, reward=reward)
                return replace(stored, algorithm=self.algorithm, about=about)
            folder.forget_failure()
            with failing_on_divergence(folder):
                return self._train(data, self.prepared(data, steps), folder, on_step, donor)

    def require_same_code(self) -> None:
        """A worker imports the method afresh, from a file that may have been edited since."""
        kind = type(self.algorithm)
        is_imported = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
        if is_imported and method_code(kind) != self.code:
            raise OffrlError(
                f"The code of {self.name} in its file is not what the study started with. Start "
                "the study again, in a new process."
            )

    def prepared(self, data: Dataset, steps: Steps | None) -> Prepared:
        earlier = self.start.policy if self.start else None
        found = prepare(self.algorithm, data, self.problem.scaling, self.reward, steps, earlier)
        if self.start:
            return found._replace(inherited=self.start.inherited(self.algorithm, data))
        return found

    def trainer(self, prepared: Prepared, folder: RunFolder, **curve: Any) -> Trainer:
        """Resumed, and refused if its updates would not fit in memory."""
        algorithm, spec = self.algorithm, prepared.spec
        trainer = Trainer(algorithm, spec, self.seed, folder, algorithm.steps, **curve)

        def check(state: Any) -> Record:
            found = prepared.check(state) if prepared.check else {}
            if self.probe:  # with a copy, since training goes on to reuse the state's memory
                policy = self.policy(prepared, jax.tree.map(jnp.copy, state))
                found |= probed(self.probe, trainer.done, policy)
            return found

        trainer.check = check if prepared.check or self.probe else None
        trainer.resume()
        if self.start and not trainer.done:
            trainer.start_from(self.start.state)
            trainer.extras = {}  # a fine-tuned run's replay
        if not trainer.is_finished:
            needed = update_cost(algorithm, spec, prepared.buffer).memory
            advice = "Use a smaller network or batch."
            require_memory("An update", needed, advice, free_on_accelerator())
        return trainer

    def policy(self, prepared: Prepared, state: Any) -> Policy:
        critic, spec, units = self.algorithm.critic_of(state)[0], prepared.spec, None
        if critic:
            can_end = spec.terminal_share > 0
            units = logged_units(critic, prepared.reward_unit, can_end, prepared.ends_at_goal)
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
            to_go_range=prepared.to_go_range,
            reward_range=prepared.reward_range if self.reward.code else self.problem.reward_range,
            longest_episode=max(spec.horizon, self.problem.layout.horizon),
            goal=prepared.goal,
            task=self.problem.task,
            data_hash=self.problem.summary["hash"],
            q_units=units,
        )
        kept = prepared.familiarity or self.problem.familiarity, prepared.hindsight, prepared.seen
        later = critic_arrays(self.algorithm, state, spec), prepared.inherited
        return Policy(self.algorithm, state.actor, self.problem.scaling, about, *kept, *later)

    def _train(
        self,
        data: Dataset,
        prepared: Prepared,
        folder: RunFolder,
        on_step: Callable[[int], None],
        donor: "tuple[Run, RunFolder] | None",
    ) -> Policy:
        def assess(state: Any) -> Record:
            episodes = min(CURVE_EPISODES, self.eval_episodes)
            return curve_point(self.policy(prepared, state), state, episodes)

        trainer = self.trainer(
            prepared, folder, assess=assess if self.objective.has_curve else None
        )
        if donor and not trainer.done:
            trainer.take_over(donor[0].trainer(prepared, donor[1]))
        if not trainer.is_finished:
            trainer.fit(updates(*trainer.member(prepared.buffer)), on_step)
        state, policy = trainer.state, self.policy(prepared, trainer.state)
        held = np.flatnonzero(~policy.has_seen(data)).tolist() if self.start else prepared.held_out
        findings: Record = {"held_out_episodes": held}
        findings |= prepared.check(state) if prepared.check else {}
        if fault := critic_warning(
            self.algorithm, state, data, prepared.buffer, prepared.reward_unit
        ):
            findings["critic_warning"] = fault
        findings |= final_result(self.objective, policy, state, data, self.eval_episodes)
        conclude(trainer, policy, findings)
        return policy


def conclude(trainer: Trainer, policy: Policy, findings: Record) -> None:
    """Save the final policy, and mark the run done."""
    folder, progress = trainer.folder, {"device": device_name()} | trainer.progress
    folder.policy_file.unlink(missing_ok=True)  # it may be damaged, and so not known as ours
    policy.save(folder.policy_file)
    costs = {key: progress[key] for key in ("train_seconds", "device")}
    folder.finish({"status": "done", **costs, **findings})


def package_versions(task: Task | None) -> dict[str, str]:
    """Of the packages that take part in a run."""
    simulators = ("gymnasium", *simulator_packages(registered_spec(task.env))) if task else ()
    found = {name: version(name) for name in (*PACKAGES, *simulators)}
    return {"python": platform.python_version()} | found


def method_code(kind: type[Algorithm]) -> str | None:
    """A hash of whatever in a method is not offrl's as released; None if nothing is."""
    code = code_hash(kind)
    if source_hash() != SHIPPED_METHODS:
        code = short_hash((code, source_hash()))
    if _compiled_code.setdefault(kind, code) != code:  # JAX knows a class by its identity alone
        _compiled_code[kind] = code
        jax.clear_caches()
    return code


def env_code(task: Task) -> str | None:
    """A hash of the environment, if it is the user's own or registered by the user."""
    spec = registered_spec(task.env)
    entry = spec.entry_point
    maker = load_env_creator(entry) if isinstance(entry, str) else entry
    is_installed = not isinstance(maker, partial) and is_library(getattr(maker, "__module__", None))
    own = None if is_installed else maker, spec.kwargs, spec.max_episode_steps
    return code_hash([*own, *((x.entry_point, x.kwargs) for x in spec.additional_wrappers)])


def adjustments_for(data: Dataset, scheme: RewardScheme) -> dict[str, int]:
    """How many steps count otherwise than the logs and the scheme's plain rule would have it."""
    sole = sole_rewards(data, scheme.relabel(data)).sum()
    return {"withheld_rewards": scheme.withheld(data), "sole_rewards": int(sole)}


def begun_with(folder: RunFolder, name: str, preset: str) -> Record:
    """The settings of a run from an earlier release, whose defaults were others, so it goes on."""
    with suppress(OffrlError, OSError):  # claiming the folder says what is wrong with it
        record = folder.record() if folder.holds_work else {}
        is_same_method = (record.get("algorithm"), record.get("preset")) == (name, preset)
        if is_same_method and record["format"] < FORMAT_VERSION:
            return record["settings"]
    return {}
