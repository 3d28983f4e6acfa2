"""Run folders, read and sorted into the cells of a comparison. Unlike runs never share a cell."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from offrl.algorithms import algorithm_names
from offrl.algorithms.custom import Custom
from offrl.data.rewards import SCHEMES
from offrl.envs.task import normalised
from offrl.evaluation.objective import CURVE_KEYS, DISTANCE, SCORE, SUCCESS, Measure, Objective
from offrl.evaluation.statistics import mean_estimate
from offrl.runs.folder import RunFolder, runs_under, without_paths
from offrl.runs.records import Record, provenance
from offrl.runtime.errors import OffrlError, printable

TUNING_FOLDER = "tuning"
"""In a study's folder. Its runs chose settings, so they are no part of the results."""

logger = logging.getLogger("offrl")


@dataclass(frozen=True, eq=False)
class RunResult:
    folder: RunFolder
    record: Record
    result: Record
    dataset: str
    method: str
    """The algorithm's or the variant's name, with any settings in which its runs differ."""

    @property
    def in_study(self) -> Record:
        return self.record.get("study", {})

    @property
    def name(self) -> str:
        return _name(self.record)

    @property
    def data_fraction(self) -> float | None:
        return self.in_study.get("data_fraction")

    @property
    def whole_dataset(self) -> str:
        """Its dataset's label, without the fraction."""
        own, whole = printable(self.record["data"]["name"]), self.in_study.get("whole_dataset")
        return self.dataset.replace(own, printable(whole), 1) if whole else self.dataset

    @property
    def reward(self) -> str:
        return printable(self.record["reward"]["name"])

    @property
    def seed(self) -> int:
        return self.record["seed"]

    @property
    def status(self) -> str:
        return self.result["status"]

    @cached_property
    def measure(self) -> Measure:
        return Objective.of(self.record).measure

    @cached_property
    def value(self) -> float | None:
        return self.measure.of(self.result)

    @property
    def logged_return(self) -> float:
        """The mean of the data's whole episodes."""
        data = self.record["data"]
        return self.result.get("behaviour", data.get("whole_return_mean", data["return_mean"]))

    @property
    def logged_value(self) -> float | None:
        """The data's own episodes, in the same measure."""
        data = self.record["data"]
        is_in_other_units = data.get("is_relabelled") and self.record["task"]
        if self.measure == DISTANCE or not data.get("has_rewards", True) or is_in_other_units:
            return None
        if self.measure == SCORE:
            return normalised(self.logged_return, self.record["task"]["reference_returns"])
        is_success = self.measure == SUCCESS
        return 100 * data["rewarded_share"] if is_success else self.logged_return

    def lines(self, key: str = "") -> list[Record]:
        """Its log, or the lines with `key`. The last has the final result."""
        try:
            lines = self.folder.metrics(key)
        except (OffrlError, OSError) as error:
            logger.warning("A learning curve is left out: %s", error)
            return []
        final = {key: self.result[key] for key in CURVE_KEYS if key in self.result}
        return [*lines[:-1], *(last | final for last in lines[-1:])]

    @cached_property
    def curve(self) -> list[tuple[int, float]]:
        points = ((line["step"], self.measure.of(line)) for line in self.lines(self.measure.key))
        return [(step, value) for step, value in points if value is not None]


@dataclass(frozen=True)
class Cell:
    """The seeds of one method on one dataset with one reward."""

    runs: list[RunResult]

    @property
    def by_seed(self) -> dict[int, float]:
        return {run.seed: run.value for run in self.runs if run.value is not None}

    @property
    def values(self) -> list[float]:
        return list(self.by_seed.values())

    @property
    def estimated_interval(self) -> tuple[float, float] | None:
        """From the lowest to the highest end of the seeds' intervals, if they are estimates.

        Seeds share the estimator's error, so no number of them narrows it.
        """
        return (min(lows), max(self.field("high"))) if (lows := self.field("low")) else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """All that is uncertain about the mean."""
        return self.estimated_interval or mean_estimate(self.values).interval

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def field(self, key: str) -> list[Any]:
        return [run.result[key] for run in self.runs if run.result.get(key) is not None]


@dataclass(frozen=True)
class Comparison:
    folder: Path
    runs: list[RunResult]
    unread: list[str]
    """Why each folder that is left out could not be read."""
    order: tuple[str, ...] = ()
    """Of the methods, if the user has asked for one."""

    @cached_property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(run.dataset for run in self.runs))

    @cached_property
    def independent_datasets(self) -> list[str]:
        """Of a dataset's fractions only the largest, since it holds the others."""
        return list({run.whole_dataset: run.dataset for run in self.runs}.values())

    @cached_property
    def rewards(self) -> list[str]:
        return sorted({run.reward for run in self.runs}, key=_reward_order)

    @cached_property
    def methods(self) -> list[str]:
        ordered = sorted(self.runs, key=_method_order)
        return list(dict.fromkeys([*self.order, *(run.method for run in ordered)]))

    @cached_property
    def rows(self) -> list[tuple[str, str]]:
        """Each dataset and reward that has runs."""
        return list(dict.fromkeys((run.dataset, run.reward) for run in self.runs))

    @cached_property
    def critic_warnings(self) -> list[str]:
        """One for each cell in which a critic has collapsed or diverged."""
        faulty = (
            [x for x in runs if x.result.get("critic_warning")] for runs in self._cells.values()
        )
        return [
            f"{runs[0].method} on {runs[0].dataset}, {runs[0].reward} reward, seed "
            f"{', '.join(str(run.seed) for run in runs)}. {runs[0].result['critic_warning']}"
            for runs in faulty
            if runs
        ]

    @cached_property
    def budgets(self) -> dict[str, list[Record]]:
        """By method, the searches that chose its settings."""
        found: dict[str, dict[str, Record]] = {method: {} for method in self.methods}
        for run in self.runs:
            if tuning := run.in_study.get("tuning"):
                found[run.method][json.dumps(tuning)] = tuning
        return {method: list(own.values()) for method, own in found.items()}

    @cached_property
    def siblings(self) -> dict[str, int]:
        """By method, how many columns its algorithm has."""
        algorithms = {run.method: run.record["algorithm"] for run in self.runs}
        counts = Counter(algorithms.values())
        return {method: counts[algorithm] for method, algorithm in algorithms.items()}

    @cached_property
    def _cells(self) -> dict[Hashable, list[RunResult]]:
        return _grouped(self.runs, lambda run: (run.dataset, run.reward, run.method))

    def cell(self, dataset: str, reward: str, method: str) -> Cell:
        return Cell(self._cells.get((dataset, reward, method), []))

    def scored(self, dataset: str, reward: str) -> dict[str, list[float]]:
        """The values of each method that has any in this row."""
        values = {method: self.cell(dataset, reward, method).values for method in self.methods}
        return {method: seeds for method, seeds in values.items() if seeds}

    def by_settings(self, method: str) -> list[list[RunResult]]:
        """Its runs, in groups that were set up alike."""
        own = (run for run in self.runs if run.method == method)
        return list(
            _grouped(own, lambda x: repr((x.record["traits"], x.record["settings"]))).values()
        )

    def example(self, dataset: str) -> RunResult:
        """A run on `dataset`, finished if any is, for the facts that all of them share."""
        return self._examples[dataset]

    @cached_property
    def _examples(self) -> dict[Hashable, RunResult]:
        by_dataset = _grouped(self.runs, lambda run: run.dataset).items()
        return {k: min(runs, key=lambda run: run.status != "done") for k, runs in by_dataset}

    def location(self, cell: Cell) -> str:
        """Where a cell's runs are, relative to the study, so that no private path is shown."""
        paths = [run.folder.path.relative_to(self.folder) for run in cell.runs]
        shared = {path.parent for path in paths}
        is_tidy = len(shared) == 1 and all(path.name.startswith("seed-") for path in paths)
        return printable(", ".join(path.as_posix() for path in (shared if is_tidy else paths)))

    def measure(self, dataset: str) -> Measure:
        return self.example(dataset).measure

    def across_datasets(self, reward: str) -> dict[str, dict[str, list[float]]]:
        """Scores by method, then dataset. Raw returns, and methods with a gap, cannot be pooled."""
        datasets = (each for each in self.independent_datasets if self.measure(each) == SCORE)
        rows = {dataset: self.scored(dataset, reward) for dataset in datasets}
        rows = {dataset: row for dataset, row in rows.items() if row}
        return {
            method: {dataset: row[method] for dataset, row in rows.items()}
            for method in self.methods
            if rows and all(method in row for row in rows.values())
        }


def read_comparison(folder: Path, folders: list[RunFolder] | None = None) -> Comparison:
    found, unread = [], []
    for run in folders or _reported(folder):
        try:
            found.append((run, _record(run), _result(run, folder)))
        except (OffrlError, OSError) as error:
            unread.append(_within(folder, error))
            logger.warning("A folder is left out: %s", error)
    if not found:
        reason = unread[0] if unread else "Give the --out folder of `offrl study`."
        raise OffrlError(f"There are no runs in {folder}. {reason}")
    read, records, results = map(list, zip(*found, strict=True))
    datasets = _datasets(records, results)
    labelled = zip(read, records, results, datasets, _methods(records, datasets), strict=True)
    runs = [RunResult(*fields) for fields in labelled]
    # A copied run is not another seed.
    copies = _grouped(runs, lambda run: (run.dataset, run.reward, run.method, run.seed))
    runs = [min(group, key=lambda run: run.status != "done") for group in copies.values()]
    runs.sort(key=lambda r: (_dataset_order(r), _reward_order(r.reward), _method_order(r), r.seed))
    return Comparison(folder, runs, unread)


def _reported(folder: Path) -> list[RunFolder]:
    """Without any study's tuning, unless `folder` is that itself."""
    return [
        run
        for run in runs_under(folder)
        if (TUNING_FOLDER, "runs") not in pairwise(run.path.relative_to(folder).parts)
    ]


def _record(run: RunFolder) -> Record:
    record = run.record()
    low, high = (record["task"] or {}).get("reference_returns") or (0, 1)
    if not (record["reward"]["name"] in SCHEMES or record["reward"].get("code")) or low >= high:
        raise OffrlError(f"{run.record_file} is damaged: its reward or references are not offrl's.")
    return record


def _result(run: RunFolder, folder: Path) -> Record:
    """A seed whose result is lost counts as failed, so that every table shows the gap."""
    try:
        return run.result()
    except (OffrlError, OSError) as error:
        logger.warning("A run counts as failed: %s", error)
        return {"status": "failed", "error": _within(folder, error)}


def _within(folder: Path, error: Exception) -> str:
    return printable(without_paths(str(error).replace(f"{folder}{os.sep}", "")))


def value_text(value: Any) -> str:
    if isinstance(value, str) or callable(value):
        return str(Custom.of(value) if callable(value) else value)
    return json.dumps(value, separators=(",", ":"), default=repr)


def setting_text(key: str, value: Any) -> str:
    return f"{key}={value_text(value)}"


def _name(record: Record) -> str:
    return record.get("study", {}).get("variant") or record["algorithm"]


def _dataset_order(run: RunResult) -> tuple[str, float]:
    return run.whole_dataset, run.data_fraction or 1


def _reward_order(name: str) -> tuple[int, str]:
    return list(SCHEMES).index(name) if name in SCHEMES else len(SCHEMES), name


def _method_order(run: RunResult) -> tuple[Any, ...]:
    """Variants come after their algorithm."""
    names, name = algorithm_names(), run.record["algorithm"]
    values = run.record["settings"].values()
    settings = [(v, "") if isinstance(v, int | float) else (0, str(v)) for v in values]
    place = names.index(name) if name in names else len(names)
    return place, name, run.in_study.get("variant") or "", settings


def _grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Hashable, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _distinctions(facts: list[Record], groups: list[Hashable]) -> list[list[str]]:
    """For each item, the keys of its facts on which those of its group that state them differ."""
    members = _grouped(zip(groups, facts, strict=True), lambda pair: pair[0])
    disputed: dict[Hashable, list[Any]] = {}
    for group, pairs in members.items():
        stated = _grouped((item for _, each in pairs for item in each.items()), lambda x: x[0])
        disputed[group] = [key for key, x in stated.items() if any(each != x[0] for each in x)]
    return [disputed[group] for group in groups]


def _methods(records: list[Record], datasets: list[str]) -> list[str]:
    """Each run's algorithm, and whatever sets it apart from other runs of that algorithm."""
    stages = {"continued_from": " continued", "finetuned_from": " finetuned"}
    names = [_name(r) + "".join(x for key, x in stages.items() if key in r) for r in records]
    rows = list(zip(names, datasets, (r["reward"]["name"] for r in records), strict=True))
    labels = [[name] for name in names]

    def tell_apart(facts: list[Record], *groupings: list[Any]) -> None:
        disputes = zip(*(_distinctions(facts, groups) for groups in groupings), strict=True)
        for label, own, keys in zip(labels, facts, disputes, strict=True):
            shown = [key for key in dict.fromkeys(chain(*keys)) if own.get(key) is not None]
            label += [
                own[k] if k in ("algorithm", "preset") else setting_text(k, own[k]) for k in shown
            ]

    for key in ("algorithm", "preset"):
        tell_apart([{key: record[key]} for record in records], names)
    # A preset may differ by the kind of data, and is the same column for all that.
    kinds = [
        (name, r["preset"], r["matched"], r["estimated"], *r["traits"])
        for name, r in zip(names, records, strict=True)
    ]
    cells = [(*row, record["preset"]) for row, record in zip(rows, records, strict=True)]
    every_key = dict.fromkeys(key for record in records for key in record["settings"])
    # So is a setting that was made for each dataset.
    local = {
        (name, key)
        for name, record in zip(names, records, strict=True)
        for key in record.get("study", {}).get("dataset_settings", ())
    }
    settings = [(x, every_key | r["settings"]) for x, r in zip(names, records, strict=True)]
    for is_local, groupings in ((False, [kinds, cells]), (True, [cells])):
        facts = [
            {k: x for k, x in own.items() if ((n, k) in local) == is_local} for n, own in settings
        ]
        tell_apart(facts, *groupings)
    made = [provenance(r) | {"eval_episodes": r["eval_episodes"]} for r in records]
    for each in made:  # runs on the same data lack adjustments only if an earlier offrl made them
        each["rewards"] = None if each.pop("adjustments") else "outdated"
    of_rows = ("rewards", "reward code", "environment code", "eval_episodes")
    tell_apart([{k: x for k, x in each.items() if k not in of_rows} for each in made], names)
    tell_apart([{k: x for k, x in each.items() if k in of_rows} for each in made], rows)
    tell_apart([{"base": record.get("base")} for record in records], rows)
    seeds = [(*row, *label, r["seed"]) for row, label, r in zip(rows, labels, records, strict=True)]
    tell_apart([{"from": r.get("finetuned_from", r.get("continued_from"))} for r in records], seeds)
    return [printable(" ".join(label)) for label in labels]


def _datasets(records: list[Record], results: list[Record]) -> list[str]:
    names = [record["data"]["name"] for record in records]
    # An unfinished run has met no simulator yet, so it joins its finished siblings.
    simulators = {
        n: r["simulator"] for n, r in zip(names, results, strict=True) if "simulator" in r
    }
    facts = []
    for name, record, result in zip(names, records, results, strict=True):
        task = record["task"] or {}
        facts.append(
            {
                "data": record["data"]["hash"][:8],
                "env": task.get("env", "no environment"),
                "matched": record["matched"],
                "estimated": record["estimated"],
                "simulator": result.get("simulator", simulators.get(name)) if task else None,
                **{k: task.get(k) for k in ("kwargs", "max_episode_steps", "reference_returns")},
            }
        )
    labels = []
    for name, own, keys in zip(names, facts, _distinctions(facts, [*names]), strict=True):
        parts = [
            own[k] if isinstance(own[k], str) else setting_text(k, own[k]) for k in keys if own[k]
        ]
        labels.append(printable(f"{name} ({', '.join(parts)})" if parts else name))
    return labels
