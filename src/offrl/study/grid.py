"""The runs that a study stands for."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from offrl.algorithms import algorithm_type, configure
from offrl.algorithms.base import Algorithm
from offrl.algorithms.conditioning import Statistic
from offrl.catalog import load_from
from offrl.data.dataset import Dataset
from offrl.data.editing import fraction_of
from offrl.data.hindsight import feature_values
from offrl.data.holdout import target_episodes
from offrl.data.rewards import RewardScheme
from offrl.envs.making import declared_by_env
from offrl.envs.task import registered_spec
from offrl.evaluation.estimation.estimating import require_estimable
from offrl.evaluation.objective import Objective
from offrl.experiments.probing import Probe
from offrl.experiments.run import Problem, Run, adjustments_for, begun_with, method_code
from offrl.runs.code_hash import short_hash
from offrl.runs.folder import RunFolder
from offrl.runs.records import Record, differences, provenance
from offrl.runtime.errors import OffrlError, prefixed
from offrl.runtime.memory import free_bytes
from offrl.study.columns import Column, columns_of
from offrl.study.definition import Study, entry_name
from offrl.study.sources import Held, Source, reader
from offrl.training.preparation import require_learnable

LONGEST_FOLDER_NAME = 150
HELD_SHARE = 0.1
"""Of the free memory. Datasets beyond it are let go, and read again when they are needed."""


@dataclass(frozen=True, eq=False)
class Job:
    """One run, with what a worker needs to do it."""

    label: str
    run: Run
    source: Source
    folder: RunFolder
    env_spec: EnvSpec | None
    """Carried along, since the user may have registered it in this process only."""
    twin: "Job | None" = None
    """The same training under another reward, which the method ignores."""


@dataclass(frozen=True, eq=False)
class Subject:
    """One dataset, or one fraction of it, checked against the environment and the methods."""

    source: Source
    problem: Problem
    objective: Objective
    schemes: list[tuple[RewardScheme, dict[str, int]]]
    """Each with its adjustments."""
    columns: list[Column]
    amount: Record
    """Which fraction of which dataset it is, if the study varies that."""
    folder_name: str = ""


@dataclass(frozen=True, eq=False)
class Grid:
    study: Study
    subjects: list[Subject]
    held: Held
    codes: dict[str, str | None]
    probe: Probe | None

    @classmethod
    def of(cls, study: Study, base: Path, env: str | None, probe: Probe | None = None) -> "Grid":
        """Paths start at `base`, and `env` replaces the study's own."""
        subjects, held, room = [], Held(), HELD_SHARE * free_bytes()
        columns = [columns_of(study, study.for_dataset(entry)) for entry in study.datasets]
        for entry, own in zip(study.datasets, columns, strict=True):
            for subject, data in _subjects(study, base, entry, env, own):
                subjects.append(subject)
                room -= subject.problem.data_bytes
                if room > 0 or subject.source.read is None:
                    held[subject.source] = data
            del data  # before the next is read
        algorithms = {study.algorithm_of(name) for name in study.algorithms}
        codes = {name: method_code(algorithm_type(name)) for name in algorithms}
        return cls(study, _with_folder_names(subjects), held, codes, probe)

    def planned(self, out: Path) -> list[Job]:
        """The study's own runs."""
        seeds = self.study.seed_list
        jobs = (job for x in self.subjects for job in self.jobs(x, x.columns, seeds, out))
        return list({job.folder: job for job in jobs}.values())

    def jobs(
        self, subject: Subject, columns: list[Column], seeds: Iterable[int], out: Path
    ) -> Iterator[Job]:
        """Seeds come first, so that a study stopped early has something for every cell."""
        study, problem, objective = self.study, subject.problem, subject.objective
        spec = registered_spec(problem.task.env) if problem.task else None
        methods = [each.configured(study, problem.traits, objective.estimated) for each in columns]
        rewards = _folder_names(study.rewards)
        labels = _folder_names([each.label for each in columns])
        for seed, (scheme, adjustments), (column, method) in itertools.product(
            seeds, subject.schemes, zip(columns, methods, strict=True)
        ):
            name, cell = column.algorithm, Path(rewards[scheme.name], labels[column.label])
            folder = RunFolder(out / "runs" / subject.folder_name / cell / f"seed-{seed}")
            in_study = {
                "variant": column.name if column.name != name else None,
                "dataset_settings": list(column.dataset_settings),
                "tuning": column.tuning,
            }
            run = Run(
                *(
                    name,
                    method,
                    study.preset,
                    scheme,
                    seed,
                    study.eval_episodes,
                    problem,
                    objective,
                ),
                code=self.codes[name],
                adjustments=adjustments,
                probe=self.probe,
                in_study={key: x for key, x in in_study.items() if x} | subject.amount,
            )
            earlier = begun_with(folder, name, study.preset)
            # A study sets work from other versions aside, and starts afresh with today's defaults.
            if earlier and not differences(provenance(folder.record()), provenance(run.record)):
                settings = earlier | column.given(study, objective.estimated)
                kept = configure(name, study.preset, settings, traits=problem.traits)
                run = replace(run, algorithm=kept)
            title = f"{column.label}, {subject.folder_name}, {scheme.name}, seed {seed}"
            yield Job(title, run, subject.source, folder, spec)


def _subjects(
    study: Study, base: Path, entry: str | Dataset, env: str | None, columns: list[Column]
) -> Iterator[tuple[Subject, Dataset]]:
    own = study.for_dataset(entry)
    env, references = own.env or env or study.env, own.reference_returns or study.reference_returns
    whole = load_from(base.absolute(), entry) if isinstance(entry, str) else entry
    for fraction in study.data_fractions or [None]:  # type: ignore[list-item]
        data = declared_by_env(fraction_of(whole, fraction), env)
        problem = Problem.of(data, env, references)
        problem.log_warnings()
        is_estimated = problem.task is None and not problem.layout.has_frames
        schemes = [RewardScheme.fit(x, data, study.reward_functions.get(x)) for x in study.rewards]
        with prefixed(data.origin.name):
            if is_estimated:
                require_estimable(data)
            methods = [each.configured(study, problem.traits, is_estimated) for each in columns]
            for column, method in zip(columns, methods, strict=True):
                require_learnable(column.name, method, data)
                for scheme in schemes:
                    problem.require_scorable(method, scheme)
            _check_matching(study, data, problem, methods)
        amount = {"whole_dataset": whole.origin.name, "data_fraction": fraction} if fraction else {}
        subject = Subject(
            Source(entry_name(entry), data.content_hash, reader(base, entry, fraction)),
            problem,
            Objective(problem.task, study.match, is_estimated),
            [(scheme, adjustments_for(data, scheme)) for scheme in schemes],
            columns,
            amount,
        )
        yield subject, data


def _with_folder_names(subjects: list[Subject]) -> list[Subject]:
    names = Counter(_folder_name(each.problem.summary["name"]) for each in subjects)
    named, first_kinds = [], dict[str, str]()
    for subject in subjects:
        summary = subject.problem.summary
        if names[name := _folder_name(summary["name"])] > 1:
            name += "-" + summary["hash"][:8]
        # The same steps may come under two names, or with two environments.
        kind = repr((summary["name"], subject.problem.task))
        if first_kinds.setdefault(name, kind) != kind:
            name += "-" + short_hash(kind)
        named.append(replace(subject, folder_name=name))
    return named


def _check_matching(
    study: Study, data: Dataset, problem: Problem, methods: list[Algorithm]
) -> None:
    if study.match:
        if problem.task is None:
            raise OffrlError("match needs an environment to play in. Give one.")
        feature_values(study.match, data.episode(target_episodes(data)[0]))
    for method in methods:
        if study.match and method.held_out != "targets":
            raise OffrlError("match holds out its targets, so held_out cannot be set.")
        if isinstance(method.conditioning, Statistic):
            method.conditioning.features(data.episode(0))


def _folder_names(labels: list[str]) -> dict[str, str]:
    """No two of them are the same."""
    names = {label: _folder_name(label) for label in labels}
    alike = Counter(names.values())
    return {k: x if alike[x] == 1 else f"{x}-{short_hash(k)}" for k, x in names.items()}


def _folder_name(text: str) -> str:
    name = re.sub(r"[^\w.=+-]+", "_", text).strip("._").lower()
    return name.encode()[:LONGEST_FOLDER_NAME].decode(errors="ignore") or "data"
