"""The columns of a study's table: each listed name, at each combination of its settings."""

import itertools
import math
import typing
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from offrl.algorithms import algorithm_type, configure
from offrl.algorithms.base import Algorithm
from offrl.data.holdout import LOGS_SHARE
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError
from offrl.study.definition import MOST_RUNS, ForDataset, Study
from offrl.study.results import setting_text


@dataclass(frozen=True)
class Column:
    name: str
    """As the study lists it."""
    algorithm: str
    label: str
    settings: dict[str, Any]
    dataset_settings: tuple[str, ...] = ()
    """Those that are this dataset's own, and so make no other column."""
    tuning: Record | None = field(default=None)

    def configured(self, study: Study, traits: Collection[str], estimated: bool) -> Algorithm:
        return configure(self.algorithm, study.preset, self.given(study, estimated), traits=traits)

    def given(self, study: Study, estimated: bool) -> dict[str, Any]:
        """With what the study sets for all methods."""
        held_out = "targets" if study.match else LOGS_SHARE * estimated
        common = {"steps": study.steps, "feature": study.match, "held_out": held_out}
        fields = algorithm_type(self.algorithm).model_fields
        return {key: x for key, x in common.items() if x and key in fields} | self.settings

    def with_settings(self, settings: dict[str, Any], *, is_datasets: bool) -> "Column":
        own = (*self.dataset_settings, *settings) if is_datasets else self.dataset_settings
        return replace(self, settings=self.settings | settings, dataset_settings=own)


def values_of(algorithm: str, table: str, key: str, value: Any) -> list[Any]:
    """A list is several values. For layer sizes one list is one, and a list of lists several."""
    if value == []:
        raise OffrlError(f"[{table}] {key} lists no values.")
    own = algorithm_type(algorithm).model_fields.get(key)
    takes_list = own is not None and typing.get_origin(own.annotation) in (tuple, list)
    is_axis = isinstance(value, list) and (not takes_list or isinstance(value[0], list))
    return value if is_axis else [value]


def axes_of(study: Study, name: str) -> dict[str, list[Any]]:
    algorithm, given = study.algorithm_of(name), study.settings.get(name, {})
    keys = (key for key in given if key != "algorithm")
    return {key: values_of(algorithm, f"settings.{name}", key, given[key]) for key in keys}


def require_few_runs(study: Study, columns: int, seeds: int) -> None:
    rows = len(study.datasets) * len(study.data_fractions or [1]) * len(study.rewards)
    if (runs := columns * rows * seeds) > MOST_RUNS:
        raise OffrlError(f"The grid has {runs:,} runs; the limit is {MOST_RUNS:,}. Split it.")


def columns_of(study: Study, own: ForDataset) -> list[Column]:
    """Checked, as far as they can be without the data."""
    axes = {name: axes_of(study, name) for name in study.algorithms}
    count = sum(math.prod(map(len, each.values())) for each in axes.values())
    require_few_runs(study, count, len(study.seed_list))
    columns, labels = [], dict[tuple[str, Algorithm], str]()
    for name, values in axes.items():
        algorithm, varied = study.algorithm_of(name), [k for k in values if len(values[k]) > 1]
        for key, value in (for_dataset := own.settings.get(name, {})).items():
            if key in varied or len(values_of(algorithm, "per_dataset", key, value)) > 1:
                raise OffrlError(
                    f"{name}'s {key} cannot both be set for one dataset and take several values."
                )
        single = {k: values_of(algorithm, "per_dataset", k, x)[0] for k, x in for_dataset.items()}
        for combination in itertools.product(*values.values()):
            chosen = dict(zip(values, combination, strict=True))
            label = " ".join([name, *(setting_text(key, chosen[key]) for key in varied)])
            column = Column(name, algorithm, label, chosen).with_settings(single, is_datasets=True)
            same = name, column.configured(study, (), False)
            if same in labels:
                raise OffrlError(
                    f"[settings.{name}] lists one value twice: {labels[same]} and {label}."
                )
            labels[same] = label
            columns.append(column)
    return columns
