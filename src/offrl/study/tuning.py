"""Searching for a method's settings on seeds that the study does not report."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from offrl.algorithms import algorithm_type
from offrl.evaluation.objective import RETURN
from offrl.runs.code_hash import short_hash
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError, invalid_values, prefixed
from offrl.study.columns import Column, require_few_runs, values_of
from offrl.study.grid import Grid, Job, Subject
from offrl.study.results import TUNING_FOLDER, setting_text, value_text

TRIALS_PER_ROUND = 4
"""Of a search that learns from its results. It is fixed, so that no machine changes the outcome."""

logger = logging.getLogger("offrl")


class Range(BaseModel):
    """Whole numbers if the setting takes only those, and otherwise real ones."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    low: float
    high: float
    log: bool = False


Space = dict[str, list[Any] | Range]


@dataclass(eq=False)
class Search:
    """For one column, judged by its mean result over `subjects`, all rewards and the seeds."""

    column: Column
    subjects: list[Subject]
    space: Space
    trials: int
    is_grid: bool
    tried: list[tuple[Record, list[Job]]] = field(default_factory=list)
    _optuna: Any = None
    _asked: list[Any] = field(default_factory=list)

    def ask(self) -> list[Record]:
        """The settings to try next."""
        left = self.trials - len(self.tried)
        if self.is_grid:
            every = itertools.product(*self.space.values())
            return [dict(zip(self.space, values, strict=True)) for values in every][:left]
        import optuna  # not above, since most studies never wait for it

        at_random = min(max(TRIALS_PER_ROUND, self.trials // 3), self.trials)
        if self._optuna is None:
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=at_random)
            self._optuna = optuna.create_study(direction="maximize", sampler=sampler)
        for trial, (_, jobs) in zip(self._asked[::-1], self.tried[::-1], strict=False):
            self._optuna.tell(trial, _result(jobs))
        count = min(TRIALS_PER_ROUND if self.tried else at_random, left)
        self._asked = [self._optuna.ask() for _ in range(count)]
        return [{key: self._suggested(trial, key) for key in self.space} for trial in self._asked]

    def _suggested(self, trial: Any, key: str) -> Any:
        if isinstance(values := self.space[key], list):
            return values[trial.suggest_categorical(key, range(len(values)))]
        if _is_whole(self.column, key):
            return trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
        rounded = float(f"{trial.suggest_float(key, values.low, values.high, log=values.log):.3g}")
        return min(max(rounded, values.low), values.high)

    def outcome(self, seeds: list[int]) -> tuple[Record, Record]:
        """The best settings, and what it cost to find them."""
        best, jobs = max(self.tried, key=lambda trial: _result(trial[1]))
        if _result(jobs) == -math.inf:
            failed = next(job for job in jobs if not job.folder.is_done)
            raise OffrlError(
                f"Every trial of {self.column.name} had a run that failed, such as {failed.label}: "
                f"{failed.folder.result().get('error')}"
            )
        runs = {job.folder: job for _, own in self.tried for job in own}.values()
        return best, {
            "search": "grid" if self.is_grid else "TPE",
            "space": {key: _described(values) for key, values in self.space.items()},
            "chosen": {key: value_text(value) for key, value in best.items()},
            "trials": len({repr(settings) for settings, _ in self.tried}),
            "seeds": seeds,
            "runs": len(runs),
            "updates": sum(job.run.algorithm.steps for job in runs),
            "seconds": float(sum(job.folder.result().get("train_seconds", 0) for job in runs)),
            "result": _result(jobs),
            "datasets": [each.problem.summary["name"] for each in self.subjects],
        }


def _result(jobs: list[Job]) -> float:
    """Settings that fail on any seed or dataset are never chosen."""
    values = [job.run.objective.measure.of(job.folder.result()) for job in jobs]
    return -math.inf if None in values else fmean(values)  # type: ignore[arg-type]


def _described(values: list[Any] | Range) -> str:
    if isinstance(values, list):
        return " or ".join(map(value_text, values))
    return f"{values.low:g} to {values.high:g}" + " on a log scale" * values.log


def _is_whole(column: Column, key: str) -> bool:
    own = algorithm_type(column.algorithm).model_fields.get(key)
    return own is not None and own.annotation is int


def searches_of(grid: Grid) -> list[Search]:
    """Checked, so that no mistake shows only after hours."""
    study, searches = grid.study, list[Search]()
    if study.tuning is None:
        return []
    if not all(each.objective.has_curve for each in grid.subjects):
        raise OffrlError(
            "Tuning needs an environment, and no `match`: the held-out episodes that chose the "
            "settings cannot also confirm them. To choose from logs alone, use `offrl improve`."
        )
    groups = [[each] for each in grid.subjects] if study.tuning.per_dataset else [grid.subjects]
    for group in groups:
        is_raw = any(each.objective.measure == RETURN for each in group)
        if is_raw and len({repr((x.problem.task.env, x.objective.measure)) for x in group}) > 1:  # type: ignore[union-attr]
            raise OffrlError(
                "Raw returns in different environments cannot be averaged to choose settings. "
                "Give each dataset reference_returns, or set the tuning's per_dataset to true."
            )
        for name, given in study.tuning.search.items():
            with prefixed(f"[tuning.search.{name}]"):
                searches.append(_search(grid, name, given, group))
    trials = sum(each.trials for each in searches[: len(study.tuning.search)])
    require_few_runs(study, trials, len(study.tuning_seeds))
    return searches


def _search(grid: Grid, name: str, given: Record, subjects: list[Subject]) -> Search:
    study, space = grid.study, Space()
    assert study.tuning is not None
    for subject in subjects:
        column, *others = (each for each in subject.columns if each.name == name)
        if others or not given or given.keys() & column.settings.keys():
            raise OffrlError(
                "A search needs settings that are given nowhere else, of a method with no list "
                "under [settings]. For several such columns, name a variant for each."
            )
    for key, value in given.items():
        if isinstance(value, dict):
            try:
                space[key] = own = Range.model_validate(value)
            except ValidationError as error:
                raise invalid_values(f"key of {key}", error, Range.model_fields) from None
            if not (0 if own.log else -math.inf) < own.low < own.high:
                raise OffrlError(f"{key} needs a low below its high, and above 0 on a log scale.")
        else:
            space[key] = values_of(column.algorithm, "tuning.search", key, value)
    ends = {key: x if isinstance(x, list) else [x.low, x.high] for key, x in space.items()}
    firsts = {key: values[0] for key, values in ends.items()}
    for change in ({key: value} for key in ends for value in ends[key]):
        tried = column.with_settings(firsts | change, is_datasets=False)
        tried.configured(study, subject.problem.traits, False)
    size = math.prod(len(x) if isinstance(x, list) else math.inf for x in space.values())
    trials = min(study.tuning.trials or math.inf, size)
    if trials == math.inf:
        raise OffrlError("A range has no end of values, so say how many `trials` to make.")
    return Search(column, subjects, space, int(trials), trials == size)


def tuned(
    grid: Grid, searches: list[Search], out: Path, carry_out: Callable[[list[Job]], list[Job]]
) -> Grid:
    """`grid` with the best settings in its columns. `carry_out` gives each job in its place."""
    seeds = list(grid.study.tuning_seeds)

    def jobs_of(search: Search, settings: Record) -> list[Job]:
        name, texts = search.column.name, [setting_text(k, x) for k, x in settings.items()]
        label = " ".join([name, *texts])
        label = f"{label[:80]} {short_hash(label)}"  # folders' names drop case and punctuation
        return [
            job
            for subject in search.subjects
            for column in subject.columns
            if column.name == name
            for job in grid.jobs(
                subject,
                [replace(column.with_settings(settings, is_datasets=False), label=label)],
                seeds,
                out / TUNING_FOLDER,
            )
        ]

    while asked := [(x, y, jobs_of(x, y)) for x in searches for y in x.ask()]:
        logger.info("Tuning: %d trials on seeds %s.", len(asked), ", ".join(map(str, seeds)))
        wanted = {job.folder: job for *_, jobs in asked for job in jobs}
        placed = dict(zip(wanted, carry_out(list(wanted.values())), strict=True))
        for search, settings, jobs in asked:
            search.tried.append((settings, [placed[job.folder] for job in jobs]))

    columns = {subject: list(subject.columns) for subject in grid.subjects}
    for search in searches:
        best, budget = search.outcome(seeds)
        chosen = ", ".join(setting_text(key, value) for key, value in best.items())
        logger.info(
            "Tuned %s on %s: %s.", search.column.name, ", ".join(budget["datasets"]), chosen
        )
        is_datasets = len(search.subjects) < len(grid.subjects)
        for own in (columns[subject] for subject in search.subjects):
            place = [each.name for each in own].index(search.column.name)
            with_best = own[place].with_settings(best, is_datasets=is_datasets)
            label = f"{with_best.name} tuned {short_hash(chosen)}"
            own[place] = replace(with_best, label=label, tuning=budget)
    return replace(grid, subjects=[replace(x, columns=own) for x, own in columns.items()])
