"""Which columns play which part, and their values."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from offrl.data.order import later_twins
from offrl.data.tables import times
from offrl.data.tables.expression import Expression
from offrl.data.tables.numbers import as_columns
from offrl.data.tables.table import ENCODING_HINT, UNREADABLE, Table, converted, named, table_rows
from offrl.data.tables.unused import Unused, plain_role
from offrl.runtime.errors import OffrlError

Named = dict[str, np.ndarray]


def _listed(names: Any) -> Any:
    if not isinstance(names, str):
        return () if names is None else names
    return [name for name in next(csv.reader([names], skipinitialspace=True), []) if name]


def _limits(given: Any) -> Any:
    return [pair.split(":") for pair in given.split(",")] if isinstance(given, str) else given


Limits = Annotated[Sequence[tuple[float, float]] | tuple[float, float], BeforeValidator(_limits)]
Names = Annotated[Sequence[str], BeforeValidator(_listed)]


class Options(BaseModel):
    """What the user says of a table. `offrl import --help` explains each."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    observations: Annotated[Names, Field(min_length=1)]
    actions: Annotated[Names, Field(min_length=1)]
    reward: str
    next_observations: Names | None = None
    episode: Names = ()
    time: str | None = None
    terminal: str | None = None
    timeout: str | None = None
    discrete: bool = False
    reward_timing: Literal["same", "next"] = "same"
    action_limits: Limits | None = None
    gap: Annotated[float, Field(gt=0)] | None = None
    episode_steps: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    drop_missing: bool = False
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Columns:
    """In the file's order, without its empty rows. NaN is a missing value."""

    rows: np.ndarray
    observations: Named
    next_observations: Named
    """Empty, or a column for each of the observations, in their order."""
    actions: Named
    reward: Expression
    reward_uses_flag: bool
    reward_inputs: Named
    """By the names that the expression uses."""
    flags: Named
    """terminal and timeout, where they are given."""
    ids: np.ndarray | None
    times: Sequence[np.ndarray | None]
    """Each way to read the time column."""
    unused: Unused


def read_columns(table: Table, options: Options) -> Columns:
    def single(role: str, name: str) -> int:
        if len(found := table.positions([name])) > 1:
            raise OffrlError(f"The {role} must be one column, but {name!r} matches {len(found)}.")
        return found[0]

    def expression(role: str, text: str) -> Expression:
        if table.matches(text):
            return Expression.of_column(text)
        return Expression(text, role, has_pi=bool(named(table.names, "pi")))

    texts = {role: getattr(options, role) for role in ("reward", "terminal", "timeout")}
    formulas = {role: expression(role, x) for role, x in texts.items() if x or role == "reward"}
    inputs = {
        role: {name: single(role, name) for name in formula.columns}
        for role, formula in formulas.items()
    }
    clock = single("time", options.time) if options.time else None
    episode = table.positions(options.episode)
    taken = {*episode, *(() if clock is None else (clock,))}
    taken |= {n for role, own in inputs.items() if formulas[role].is_column for n in own.values()}
    actions = table.positions(options.actions, taken)
    observations, later = _observations(table, options, {*taken, *actions})
    if both := set(actions) & set(observations):
        raise OffrlError(f"{table.names[min(both)]!r} is both an observation and an action.")

    numeric = {*observations, *later, *actions, *(n for x in inputs.values() for n in x.values())}
    used = numeric | taken
    spare = [n for n, name in enumerate(table.names) if n not in used and plain_role(name)]
    frame = table.fetch(sorted({*used, *spare}))
    if frame.is_empty():
        raise OffrlError("it has no rows below its header.")
    rows = frame["row"]
    if clock is not None and times.is_numeric(frame[str(clock)]):
        numeric.add(clock)
    cells = {table.names[position]: frame[str(position)] for position in sorted(numeric)}
    values = as_columns(cells, rows, options.decimal, table.delimiter, options.drop_missing)

    def several(positions: list[int]) -> Named:
        return {n: x for position in positions for n, x in values[table.names[position]].items()}

    def scalar(position: int) -> np.ndarray:
        if len(parts := list(values[table.names[position]].values())) != 1:
            raise OffrlError(f"Column {table.names[position]!r} must hold one number per row.")
        return parts[0]

    readings: Sequence[np.ndarray | None] = [None]
    if clock in numeric:
        readings = [scalar(clock)]
    elif clock is not None:
        readings = times.readings(table.names[clock], frame[str(clock)], rows, options.date_order)
    given = {role: {name: scalar(n) for name, n in own.items()} for role, own in inputs.items()}
    reward, flags = formulas.pop("reward"), {}
    for role, formula in formulas.items():
        flag = np.broadcast_to(formula(given[role]), len(rows))
        if (odd := ~np.isin(flag, (0, 1)) & ~np.isnan(flag)).any():
            raise OffrlError(
                f"The {role} must be 0 or 1, or true or false, but it is {flag[odd][0]:g} "
                f"in {table_rows(rows.filter(odd))}."
            )
        flags[role] = flag == 1
    seen, reached = several(observations), several(later)
    if reached and len(reached) != len(seen):
        raise OffrlError(
            f"There are {len(seen)} observation columns, but {len(reached)} next observations."
        )
    flag_columns = {n for role in flags if formulas[role].is_column for n in inputs[role].values()}
    ids = [_id_column(table.names[each], frame[str(each)], rows) for each in episode]
    plain = {table.names[n]: frame[str(n)] for n in spare if not frame[str(n)].dtype.is_nested()}
    return Columns(
        rows=rows.to_numpy().astype(np.int64),
        observations=seen,
        next_observations=reached,
        actions=several(actions),
        reward=reward,
        reward_uses_flag=not flag_columns.isdisjoint(inputs["reward"].values()),
        reward_inputs=given["reward"],
        flags=flags,
        ids=_numbered(ids) if ids else None,
        times=readings,
        unused=Unused(plain, rows),
    )


def _observations(table: Table, options: Options, taken: set[int]) -> tuple[list[int], list[int]]:
    """The positions of the observations, and of their next values if the table has those."""
    names, later = table.names, table.positions(options.next_observations or (), taken)
    seen = table.positions(options.observations, {*taken, *later})
    if both := set(seen) & set(later):
        raise OffrlError(f"{names[min(both)]!r} is both an observation and a next observation.")
    if options.next_observations is not None:
        twins = later_twins((names[n] for n in seen), (names[n] for n in later))
        is_named = len(set(twins.values())) == len(seen) == len(later)
        return seen, [names.index(twin) for twin in twins.values()] if is_named else later
    listed = {n for name in options.observations for n in named(names, name)}
    free = (name for n, name in enumerate(names) if n not in taken and n not in listed)
    twins = later_twins((names[n] for n in seen), free)
    matched = [names[n] for n in seen if names[n] in twins.values()]
    present = [n for n in seen if names[n] not in matched]
    if all(names[n] in twins for n in present):
        return present, table.positions([twins[names[n]] for n in present])
    if matched:
        raise OffrlError(
            f"The observations' pattern takes in {matched[0]!r}, which looks like a next "
            "observation, and so is not known when the policy acts. List them by name."
        )
    return seen, []


def _id_column(name: str, column: pl.Series, rows: pl.Series) -> pl.Series:
    if column.null_count():
        raise OffrlError(f"{name!r} is missing in {table_rows(rows.filter(column.is_null()))}.")
    text = converted(name, column)
    if text.str.contains(UNREADABLE, literal=True).any():
        raise OffrlError(f"{name!r} has characters that cannot be read. {ENCODING_HINT}")
    whole = text.str.replace(r"[.,]0$|^0\d.*", "").cast(pl.Int64, strict=False)
    return text if whole.null_count() else whole


def _numbered(ids: list[pl.Series]) -> np.ndarray:
    numbers = np.zeros(len(ids[0]), np.int64)
    for column in ids:
        own = column.rank("dense").to_numpy().astype(np.int64)
        numbers = pl.Series(numbers * len(own) + own).rank("dense").to_numpy().astype(np.int64) - 1
    return numbers
