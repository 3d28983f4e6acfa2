"""Several tables as one, with their columns matched by name."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from offrl.data.columns import ROWS_PER_FILE
from offrl.data.tables.table import POLARS_ERRORS, Names, Table, named
from offrl.runtime.errors import OffrlError, prefixed, printable, restated

FILE_COLUMN = "file"


def as_sources(given: Any) -> list[Any]:
    """Paths and frames. A pattern gives its files in their natural order, with 2 before 10."""

    def natural(path: str) -> list[Any]:
        return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", path))]

    def is_source(each: Any) -> bool:
        return isinstance(each, str | PathLike) or hasattr(each, "columns")

    sources: list[Any] = []
    if isinstance(given, Iterator):  # as from Path.glob, which has no order
        given = list(given)
        given = sorted(given, key=lambda x: natural(str(x)) if isinstance(x, Path) else [])
    for each in (
        given if isinstance(given, list | tuple) and all(map(is_source, given)) else [given]
    ):
        if not isinstance(each, str | PathLike):
            sources.append(each)
        elif (path := Path(each).expanduser()).exists() or not re.search(r"[*?\[]", str(path)):
            sources.append(path)
        elif found := glob.glob(str(path), recursive=True):  # noqa: PTH207 (it may be absolute)
            sources += map(Path, sorted(found, key=natural))
        else:
            raise OffrlError(f"No file matches {each}.")
    paths = [each.resolve() for each in sources if isinstance(each, Path)]
    if not sources:
        raise OffrlError("Give at least one table.")
    if len(set(paths)) < len(paths):
        raise OffrlError(f"{max(paths, key=paths.count)} is given twice.")
    return sources


def source_names(sources: Sequence[Any]) -> list[str]:
    """As short as tells them apart, since datasets get shared."""
    parts = [x.parts if isinstance(x, Path) else (f"frame {n}",) for n, x in enumerate(sources)]
    depths = range(1, max(map(len, parts)) + 1)
    depth = next((n for n in depths if len({x[-n:] for x in parts}) == len(parts)), depths[-1])
    return [printable("/".join(each[-depth:])) for each in parts]


def joined(tables: Sequence[Table], files: Sequence[str]) -> Table:
    """With a further column, of each row's file."""
    names, hidden, faults = tables[0].names, set(tables[0].hidden), {}
    places = [{n: n for n in range(len(names))}]
    for table in tables[1:]:
        places.append({})
        for own, name in enumerate(table.names):
            if name and not named(names, name):
                hidden |= {len(names)} if own in table.hidden else set()
                names = Names([*names, name])
            for position in named(names, name)[:1] if name else ():
                places[-1][position] = own if position not in places[-1] else -1
    for file, found in zip(files, places, strict=True):
        for position, name in enumerate(names):
            if found.get(position, -1) < 0:
                faults[position] = f"{file} has no column {name!r}, or more than one."
    own_column = None if named(names, FILE_COLUMN) else len(names)

    def fetch(positions: list[int]) -> pl.DataFrame:
        frames = []
        for number, (table, found) in enumerate(zip(tables, places, strict=True)):
            kept = {n: found[n] for n in positions if found.get(n, -1) >= 0}
            with prefixed(files[number]) if len(tables) > 1 else nullcontext():
                frame = table.fetch(sorted(kept.values()))
            row = pl.col("row").cast(pl.Int64) + (len(tables) > 1) * (number + 1) * ROWS_PER_FILE
            cells = [pl.col(str(own)).alias(str(n)) for n, own in kept.items()]
            cells += [pl.lit(files[number]).alias(str(own_column))] * (own_column in positions)
            frames.append(frame.select(row, *cells))
        with restated(
            "A column holds other kinds of values in one table than in another", *POLARS_ERRORS
        ):
            return pl.concat(frames, how="diagonal_relaxed")

    if own_column is not None:
        names, hidden = Names([*names, FILE_COLUMN]), hidden | {own_column}
    # The one that leaves the decimal mark most in doubt.
    delimiter = max((each.delimiter for each in tables), key=[None, ",", "|", "\t", ";"].index)
    return replace(
        tables[0], names=names, fetch=fetch, delimiter=delimiter, hidden=hidden, faults=faults
    )
