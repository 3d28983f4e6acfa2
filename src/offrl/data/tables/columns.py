"""The values of the columns that play a part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from offrl.data.columns import table_rows
from offrl.data.schema import Category
from offrl.data.tables import times
from offrl.data.tables.expression import Expression
from offrl.data.tables.numbers import as_columns
from offrl.data.tables.roles import Options, Roles
from offrl.data.tables.table import ENCODING_HINT, UNREADABLE, Table, converted
from offrl.data.tables.units import without_unit_rows
from offrl.data.tables.unused import Unused, plain_role
from offrl.data.tables.words import as_labels
from offrl.runtime.errors import OffrlError

Named = dict[str, np.ndarray]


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
    plain = {names[n]: frame[str(n)] for n in spare if _is_plain(frame[str(n)].dtype)}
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


def _is_plain(kind: pl.DataType) -> bool:
    return not kind.is_nested() and kind not in (pl.Object, pl.Binary, pl.Duration)


def has_no_action(actions: Named) -> np.ndarray:
    return np.logical_and.reduce([np.isnan(values) for values in actions.values()])


def _labelled(
    frame: pl.DataFrame, names: list[str], roles: Roles
) -> tuple[dict[str, Named], dict[str, Category]]:
    """The codes of the columns of labels, and their labels. Next observations share them."""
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


def _id_column(name: str, column: pl.Series, rows: pl.Series, is_idle: np.ndarray) -> pl.Series:
    # A row that only shows where its episode ended may leave it blank. One alone may be a total.
    if column.null_count() > 1:
        column = column.fill_null(strategy="forward", limit=1).zip_with(pl.Series(is_idle), column)
    if column.null_count():
        raise OffrlError(f"{name!r} is missing in {table_rows(rows.filter(column.is_null()))}.")
    text = converted(name, column)
    if not column.dtype.is_numeric():
        text = text.str.replace_all(r"[\s\x00]+", " ").str.strip_chars()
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
