"""Which columns play which part, and their values."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from offrl.data.columns import table_rows
from offrl.data.order import later_twins
from offrl.data.schema import Category
from offrl.data.tables import times
from offrl.data.tables.expression import Expression
from offrl.data.tables.numbers import as_columns
from offrl.data.tables.table import ENCODING_HINT, UNREADABLE, Table, converted, named
from offrl.data.tables.units import without_unit_rows
from offrl.data.tables.unused import Unused, plain_role
from offrl.data.tables.words import as_labels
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

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    observations: Annotated[Names, Field(min_length=1)]
    actions: Annotated[Names, Field(min_length=1)]
    reward: str | None = None
    next_observations: Names | None = None
    episode: Names = ()
    time: str | None = None
    terminal: str | None = None
    timeout: str | None = None
    discrete: bool = False
    categories: Names = ()
    allowed: Names = ()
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
    labels: dict[str, Category]
    """Of the columns of words or Booleans, whose values are codes. Their `column` means nothing."""
    declared: list[str]
    """The columns that the user calls categories."""
    allowed: list[str]
    """The observations that say which actions were allowed."""
    notes: list[str]


@dataclass(frozen=True)
class Roles:
    """The positions of the columns that play each part."""

    observations: list[int]
    later: list[int]
    actions: list[int]
    allowed: list[int]
    episode: list[int]
    clock: int | None
    declared: list[int]
    formulas: dict[str, Expression]
    inputs: dict[str, dict[str, int]]
    """For each formula, its columns by the names that it uses."""

    @classmethod
    def of(cls, table: Table, options: Options) -> "Roles":
        def single(role: str, name: str) -> int:
            if len(found := table.positions([name])) > 1:
                raise OffrlError(
                    f"The {role} must be one column, but {name!r} matches {len(found)}."
                )
            return found[0]

        def expression(role: str, text: str) -> Expression:
            if table.matches(text):
                return Expression.of_column(text, role)
            return Expression(text, role, table.names)

        texts = {role: getattr(options, role) for role in ("reward", "terminal", "timeout")}
        formulas = {"reward": Expression("0")} | {
            k: expression(k, x) for k, x in texts.items() if x
        }
        inputs = {
            role: {name: single(role, name) for name in formula.columns}
            for role, formula in formulas.items()
        }
        clock = single("time", options.time) if options.time else None
        episode = table.positions(options.episode)
        taken = {*episode, *(() if clock is None else (clock,))}
        taken |= {
            n for role, own in inputs.items() if formulas[role].is_column for n in own.values()
        }
        allowed = table.positions(options.allowed, taken)
        actions = table.positions(options.actions, {*taken, *allowed})
        observations, later = _observations(table, options, {*taken, *actions})
        if both := set(actions) & set(observations):
            raise OffrlError(f"{table.names[min(both)]!r} is both an observation and an action.")
        declared = table.positions(options.categories)
        roles = cls(
            observations, later, actions, allowed, episode, clock, declared, formulas, inputs
        )
        if idle := [
            n for n in declared if n not in roles.valued and table.names[n] in options.categories
        ]:
            raise OffrlError(f"{table.names[idle[0]]!r} is in --categories, but plays no part.")
        paid = [x for x in table.names if re.fullmatch(r"(?i)(.*\W|.*_)?rewards?|rews?|r", x)]
        if options.reward is None and (
            paid := [
                x for x in paid if x.casefold() != "r" or table.names.index(x) not in roles.valued
            ]
        ):
            raise OffrlError(
                f"The option 'reward' is missing, though there is a column {paid[0]!r}. Give "
                f"--reward {paid[0]!r}, or --reward '' for demonstrations without rewards."
            )
        return roles

    @property
    def valued(self) -> set[int]:
        """Those whose cells are numbers or labels."""
        inputs = (n for own in self.inputs.values() for n in own.values())
        return {*self.observations, *self.later, *self.actions, *inputs}


def read_columns(table: Table, options: Options) -> Columns:
    roles, names = Roles.of(table, options), table.names
    clock, valued, formulas = roles.clock, roles.valued, dict(roles.formulas)
    used = sorted({*valued, *roles.episode, *(() if clock is None else (clock,))})
    spare = [n for n, name in enumerate(names) if n not in used and plain_role(name)]
    frame, notes = without_unit_rows(table.fetch(sorted({*used, *spare})), [*map(str, used)])
    if frame.is_empty():
        raise OffrlError("it has no rows below its header.")
    rows = frame["row"]
    values, labels = _labelled(frame, names, roles)
    if clock is not None and times.is_numeric(frame[str(clock)]):
        valued.add(clock)
    cells = {names[n]: frame[str(n)] for n in sorted(valued) if names[n] not in values}
    values |= as_columns(cells, rows, options.decimal, table.delimiter, options.drop_missing)

    def several(positions: list[int]) -> Named:
        return {n: x for position in positions for n, x in values.get(names[position], {}).items()}

    def scalar(position: int) -> np.ndarray:
        if len(parts := list(values[names[position]].values())) != 1:
            raise OffrlError(f"Column {names[position]!r} must hold one number per row.")
        return parts[0]

    readings: Sequence[np.ndarray | None] = [None]
    if clock in valued:
        readings = [scalar(clock)]
    elif clock is not None:
        readings = times.readings(names[clock], frame[str(clock)], rows, options.date_order)
    given = {
        role: {name: scalar(n) for name, n in own.items()} for role, own in roles.inputs.items()
    }
    for role, own in roles.inputs.items():
        formulas[role].categories = {
            k: labels[names[n]] for k, n in own.items() if names[n] in labels
        }
    reward = formulas.pop("reward")
    flags = {role: _flags(role, formula(given[role]), rows) for role, formula in formulas.items()}
    seen, reached, actions = map(several, (roles.observations, roles.later, roles.actions))
    if reached and len(reached) != len(seen):
        raise OffrlError(
            f"There are {len(seen)} observation columns, but {len(reached)} next observations."
        )
    flag_columns = {n for k in flags if formulas[k].is_column for n in roles.inputs[k].values()}
    is_idle = has_no_action(actions)
    ids = [_id_column(names[each], frame[str(each)], rows, is_idle) for each in roles.episode]
    plain = {
        names[n]: x
        for n in spare
        if not (x := frame[str(n)]).dtype.is_nested()
        and x.dtype not in (pl.Object, pl.Binary)
        and not isinstance(x.dtype, pl.Duration)
    }
    return Columns(
        rows=rows.to_numpy().astype(np.int64),
        observations=seen,
        next_observations=reached,
        actions=actions,
        reward=reward,
        reward_uses_flag=not flag_columns.isdisjoint(roles.inputs["reward"].values()),
        reward_inputs=given["reward"],
        flags=flags,
        ids=_numbered(ids) if ids else None,
        times=readings,
        unused=Unused(plain, rows),
        labels=labels,
        declared=list(several(roles.declared)),
        allowed=list(several(roles.allowed)),
        notes=notes,
    )


def has_no_action(actions: Named) -> np.ndarray:
    return np.logical_and.reduce([np.isnan(values) for values in actions.values()])


def _labelled(
    frame: pl.DataFrame, names: list[str], roles: Roles
) -> tuple[dict[str, Named], dict[str, Category]]:
    """The codes of the columns of labels, and their labels. A next observation shares its own's."""
    twins = dict(zip(roles.observations, roles.later, strict=False))
    values, labels = {}, {}
    for position in sorted(roles.valued - set(roles.later)):
        own = [position, *([twins[position]] if position in twins else ())]
        columns = [frame[str(n)] for n in own]
        if len({column.dtype for column in columns}) > 1:
            if any(column.dtype.is_numeric() or column.dtype.is_nested() for column in columns):
                continue
            columns = [converted(names[n], x) for n, x in zip(own, columns, strict=True)]
        if found := as_labels(names[position], pl.concat(columns), position in roles.declared):
            for n, codes in zip(own, np.split(found[0], len(own)), strict=True):
                values[names[n]], labels[names[n]] = {names[n]: codes}, Category(n, found[1])
    return values, labels


def _flags(role: str, values: np.ndarray, rows: pl.Series) -> np.ndarray:
    flags = np.broadcast_to(values, len(rows))
    if (odd := ~np.isin(flags, (0, 1)) & ~np.isnan(flags)).any():
        raise OffrlError(
            f"The {role} must be 0 or 1, or true or false, but it is {flags[odd][0]:g} "
            f"in {table_rows(rows.filter(odd))}."
        )
    return flags == 1


def _observations(table: Table, options: Options, taken: set[int]) -> tuple[list[int], list[int]]:
    """The positions of the observations, and of their next values if the table has those."""
    names, later = table.names, table.positions(options.next_observations or (), taken)
    seen = table.positions([*options.observations, *options.allowed], {*taken, *later})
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


def _id_column(name: str, column: pl.Series, rows: pl.Series, is_idle: np.ndarray) -> pl.Series:
    # A row that only shows where its episode ended may leave it blank. One alone may be a total.
    if column.null_count() > 1:
        column = column.fill_null(strategy="forward", limit=1).zip_with(pl.Series(is_idle), column)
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
