"""A study's runs and their logs as Polars frames."""

from collections import defaultdict
from typing import Any

import polars as pl

from offrl.runs.records import Record
from offrl.study.results import Comparison, RunResult, value_text
from offrl.study.tables import MEASURED


def runs_frame(comparison: Comparison) -> pl.DataFrame:
    varied, rows = _varied_settings(comparison), []
    for run in comparison.runs:
        row = _identity(run, varied) | {"status": run.status, "value": run.value}
        row |= {"unit": run.measure.unit, "data_steps": run.record["data"]["steps"]}
        row |= {key: run.result[key] for key in MEASURED if key in run.result}
        rows.append(row | {"error": run.result.get("error"), "folder": str(run.folder.path)})
    return _frame(rows)


def curves_frame(comparison: Comparison) -> pl.DataFrame:
    varied, rows = _varied_settings(comparison), []
    for run in comparison.runs:
        identity = _identity(run, varied)
        for line in run.lines():
            own = identity | {"step": line.pop("step"), "value": run.measure.of(line)}
            rows.append(own | {f"logged_{k}" if k in own else k: x for k, x in line.items()})
    empty = _identity(comparison.runs[0], varied) | {"step": 0, "value": None}
    return _frame(rows) if rows else _frame([empty]).clear()


def _identity(run: RunResult, varied: list[str]) -> Record:
    row = {
        "algorithm": run.name,
        "variant": run.method,
        "dataset": run.whole_dataset,
        **({"data_fraction": run.data_fraction} if run.data_fraction else {}),
        "reward": run.reward,
        "seed": run.seed,
    }
    taken = (*row, *MEASURED, "status", "value", "unit", "error", "folder", "step")
    settings = run.record["settings"]
    return row | {f"setting_{k}" if k in taken else k: settings.get(k) for k in varied}


def _varied_settings(comparison: Comparison) -> list[str]:
    """Those that were tuned, or in which runs of one algorithm differ, whatever their variants."""
    values = defaultdict(set)
    for run in comparison.runs:
        for key, value in run.record["settings"].items():
            values[run.record["algorithm"], key].add(repr(value))
        for key in run.in_study.get("tuning", {}).get("chosen", ()):
            values[run.record["algorithm"], key].add("")
    return list(dict.fromkeys(key for (_, key), own in values.items() if len(own) > 1))


def _frame(rows: list[Record]) -> pl.DataFrame:
    keys = dict.fromkeys(key for row in rows for key in row)
    return pl.DataFrame([_column(key, [row.get(key) for row in rows]) for key in keys])


def _column(name: str, values: list[Any]) -> pl.Series:
    """Layer sizes, and a setting that is a number or a word, are text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({int}, {bool}):
        return pl.Series(name, values)
    if kinds <= {int, float} and name != "error":
        return pl.Series(name, values, pl.Float64, strict=False)
    return pl.Series(name, [x if x is None else value_text(x) for x in values], pl.String)
