"""A table's columns by name, from a data frame, a Parquet file or delimited text."""

import csv
import fnmatch
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from offrl.data.columns import require_size, table_rows
from offrl.runtime.errors import OffrlError, did_you_mean, restated

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 100
BYTES_PER_CELL = 48
"""While a table is imported."""
LONGEST_HEAD = 2**20
UNREADABLE = "\ufffd"
ENCODING_HINT = "The file is not in UTF-8: name its encoding, as in --encoding cp1252 or utf-16."
POLARS_ERRORS = pl.exceptions.PolarsError, pl.exceptions.PanicException
_reading = partial(restated, "it is damaged, or has a stray quotation mark", *POLARS_ERRORS)


class Names(list[str]):
    """Columns' names, indexed on first use, so that finding many takes no longer for each."""

    @cached_property
    def places(self) -> dict[tuple[bool, str], list[int]]:
        """By whether a name is as spelt, and the name."""
        places = defaultdict(list)
        for position, name in enumerate(self):
            places[True, name].append(position)
            places[False, _plain(name)].append(position)
        return dict(places)


@dataclass(frozen=True)
class Table:
    names: Names
    fetch: Callable[[list[int]], pl.DataFrame]
    """The columns at these positions, named by them, and `row` numbers. No empty rows."""
    delimiter: str | None = None
    hidden: Collection[int] = ()
    """Columns that no pattern takes in, such as an index."""
    clock: str | None = None
    """The name of an index of times."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """Why some columns cannot be given a part."""

    def matches(self, name: str) -> bool:
        """Whether `name` is a column's, or a pattern for one and no product."""
        is_pattern = not re.search(r"\S\s*\*\s*\S", name)
        return bool(named(self.names, name) or (is_pattern and _by_pattern(self.names, name, ())))

    def positions(self, wanted: Sequence[str], taken: Collection[int] = ()) -> list[int]:
        """For names and patterns. A pattern skips the columns that are `taken`."""
        found: list[int] = []
        for name in wanted:
            matches = named(self.names, name) or _by_pattern(
                self.names, name, {*taken, *self.hidden}
            )
            if not matches:
                raise self.missing(name)
            for position in matches:
                if position in self.faults:
                    raise OffrlError(self.faults[position])
                if len(twins := named(self.names, self.names[position])) > 1:
                    raise OffrlError(f"{len(twins)} columns are named {self.names[position]!r}.")
            if len(named(self.names, name)) > 1:
                alike = " or ".join(repr(self.names[position]) for position in matches)
                raise OffrlError(f"{name!r} could be {alike}. Spell it exactly.")
            found += matches
        return list(dict.fromkeys(found))

    def missing(self, name: str) -> OffrlError:
        shown = ", ".join(
            each[:40] for n, each in enumerate(self.names[:30]) if n not in self.hidden
        )
        if re.search(f"[{UNREADABLE}\0]", "".join(self.names)):
            return OffrlError(f"There is no column {name!r}. {ENCODING_HINT}")
        hint = did_you_mean(name, self.names)
        return OffrlError(f"There is no column {name!r}.{hint} The columns are: {shown}.")


def named(names: list[str], name: str) -> list[int]:
    """Spelt exactly or, failing that, apart from letter case and accents."""
    places = (names if isinstance(names, Names) else Names(names)).places
    return [*(places.get((True, _tidy(name))) or places.get((False, _plain(name)), []))]


def converted(name: str, column: pl.Series, kind: Any = pl.String) -> pl.Series:
    with restated(f"Column {name!r} holds {column.dtype}, which cannot be read", *POLARS_ERRORS):
        return column.cast(kind)


def open_table(source: Any, wanted: Sequence[str], encoding: str) -> Table:
    """A text file's header is the first line that has all the `wanted` columns."""
    if isinstance(source, Mapping) or (hasattr(source, "iloc") and hasattr(source, "columns")):
        return _column_by_column(source)
    if not isinstance(source, Path):
        with restated(
            "Not a path or a data frame", TypeError, ValueError, ImportError, *POLARS_ERRORS
        ):
            frame = source.collect() if isinstance(source, pl.LazyFrame) else pl.DataFrame(source)
        return _typed(frame.lazy())
    if not source.is_file():
        raise OffrlError("there is no such file.")
    require_size(source.name, source.stat().st_size)
    if source.suffix.lower() in (".parquet", ".pq"):
        return _typed(pl.scan_parquet(source, glob=False))
    if source.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise OffrlError("only CSV, TSV and Parquet are read. Save or unpack it as one of them.")
    with restated("it cannot be decoded", LookupError):
        text = source.read_text(encoding, errors="replace")
    return _delimited(text, wanted)


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip("\ufeff").strip()


def _plain(name: str) -> str:
    letters = unicodedata.normalize("NFKD", " ".join(_tidy(name).casefold().split()))
    if letters.isascii():
        return letters
    return "".join(each for each in letters if not unicodedata.combining(each))


def _by_pattern(names: list[str], pattern: str, taken: Collection[int]) -> list[int]:
    if not any(mark in pattern for mark in "*?"):
        return []
    literal = _plain(pattern).replace("[", "[[]")  # brackets hold units, not sets of letters
    return [
        position
        for position, name in enumerate(names)
        if name and position not in taken and fnmatch.fnmatchcase(_plain(name), literal)
    ]


def _typed(frame: pl.LazyFrame) -> Table:
    with _reading():
        schema = frame.collect_schema()
    names = Names(map(_tidy, schema.names()))

    def fetch(positions: list[int]) -> pl.DataFrame:
        with _reading():
            rows = frame.select(pl.len()).collect().item()  # from a Parquet file's header alone
        require_size(f"{rows:,} rows", rows * BYTES_PER_CELL * len(positions))
        cells = frame.select(pl.nth(n).alias(str(n)) for n in range(len(names)))
        cells = cells.with_columns(pl.col(pl.Float32, pl.Float64).fill_nan(None))
        known = (str(n) for n, kind in enumerate(schema.dtypes()) if kind != pl.Object)
        filled = cells.with_row_index("row").filter(pl.any_horizontal(pl.col(*known).is_not_null()))
        with _reading():
            return filled.select("row", *map(str, positions)).collect()

    return Table(names, fetch)


def _column_by_column(source: Any) -> Table:
    """Of a dict or a pandas frame. Only what is used is converted, so the rest may be anything."""
    columns, hidden, clock = list(source.items()), range(0), None
    if not isinstance(source, Mapping):
        levels = [source.index.get_level_values(n) for n in range(source.index.nlevels)]
        levels = [x.to_timestamp() if hasattr(x, "to_timestamp") else x for x in levels]
        labels = ["index" if x.name is None else x.name for x in levels]
        index = [x for x in zip(labels, levels, strict=True) if x[0] not in source.columns]
        clock = next((str(label) for label, level in index if level.dtype.kind in "mM"), None)
        hidden, columns = range(len(columns), len(columns) + len(index)), columns + index
    # A header of two rows has the units in its second.
    firsts = [label[0] if isinstance(label, tuple) else label for label, _ in columns]
    labels = firsts if len(set(firsts)) == len(firsts) else [label for label, _ in columns]
    names = Names(_tidy(" ".join(map(str, x)) if isinstance(x, tuple) else str(x)) for x in labels)

    def fetch(positions: list[int]) -> pl.DataFrame:
        with restated("Its columns cannot be read", TypeError, ValueError, *POLARS_ERRORS):
            frame = pl.DataFrame([_series(columns[n][1]).alias(str(n)) for n in positions])
        frame = frame.with_columns(pl.col(pl.Float32, pl.Float64).fill_nan(None))
        is_filled = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()
        if not isinstance(source, Mapping):
            is_filled = source.notna().any(axis=1).to_numpy()
        return frame.with_row_index("row").filter(is_filled)

    return Table(names, fetch, hidden=hidden, clock=clock)


def _series(values: Any) -> pl.Series:
    if not hasattr(values, "isna"):
        is_plain = not isinstance(values, np.ndarray) or values.dtype != object
        return pl.Series(values if is_plain else values.tolist(), strict=False)
    if values.dtype.kind in "mM":
        return pl.Series(values.values)  # in UTC
    if isinstance(values.dtype, np.dtype) and values.dtype != object:
        return pl.Series(values.to_numpy())
    pairs = zip(values.tolist(), values.isna(), strict=True)
    cells = [None if lacks else x.tolist() if hasattr(x, "tolist") else x for x, lacks in pairs]
    if values.dtype == "category":  # its labels may be anything, such as intervals
        cells = [x if isinstance(x, int | float | None) else str(x) for x in cells]
    return pl.Series(cells, strict=False)


def _delimited(text: str, wanted: Sequence[str]) -> Table:
    lines = text[:LONGEST_HEAD].split("\n")[:MOST_TITLE_LINES]

    def fields(number: int, delimiter: str) -> Names:
        line = lines[number].lstrip("\ufeff# ")[: csv.field_size_limit()]
        return Names(
            map(_tidy, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        )

    def fit(place: tuple[int, str]) -> tuple[int, bool, int]:
        names = fields(*place)
        found = sum(bool(named(names, each) or _by_pattern(names, each, ())) for each in wanted)
        worded = sum(bool(re.search(r"[^\W\de]", name)) for name in names)
        return found, len(names) > 1, worded

    header, delimiter = max(((n, each) for n in range(len(lines)) for each in DELIMITERS), key=fit)
    names = fields(header, delimiter)
    # A header of our own with a spare column, in which a row with too many cells shows itself.
    own_header = delimiter.join(map(str, range(len(names) + 1)))
    content = (own_header + text[sum(map(len, lines[: header + 1])) + header :] + "\n").encode()

    def fetch(positions: list[int]) -> pl.DataFrame:
        spare = str(len(names))
        cells = pl.scan_csv(
            io.BytesIO(content), separator=delimiter, infer_schema=False, truncate_ragged_lines=True
        ).select(pl.all().str.strip_chars(' \t\xa0\ufeff"').replace("", None))
        numbered = cells.with_row_index("row", header + 2)  # as a spreadsheet numbers them
        filled = numbered.filter(pl.any_horizontal(pl.exclude("row").is_not_null()))
        with _reading():
            frame = filled.select("row", *map(str, positions), spare).collect(engine="streaming")
        counts, swallows = (
            each[frame["row"].to_numpy() - header - 1] for each in _cell_counts(content, delimiter)
        )
        if swallows.any():
            raise OffrlError(
                f"{table_rows(frame['row'].filter(swallows))}: a quotation mark is not closed, "
                "and takes in the rows after it."
            )
        usual = max(int(np.bincount(counts, minlength=1).argmax()), len(names))
        is_odd = ~np.isin(counts, (usual, len(names))) | frame[spare].is_not_null().to_numpy()
        if is_odd.any():
            raise OffrlError(
                f"{table_rows(frame['row'].filter(is_odd))}: {counts[is_odd][0]} cells where the "
                f"header has {len(names)}. Is the row cut short, or a {delimiter!r} not in quotes?"
            )
        is_header = pl.all_horizontal(
            pl.col(str(n)).is_in(
                [names[n], unicodedata.normalize("NFD", names[n])], nulls_equal=True
            )
            for n in positions
        )
        return frame.drop(spare).filter(~is_header)  # it recurs where files were joined

    return Table(names, fetch, delimiter)


def _cell_counts(content: bytes, delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cells, which Polars does not check, and whether it looks like several rows."""
    text = np.frombuffer(content, np.uint8)
    line_ends = np.flatnonzero(text == ord("\n"))

    is_delimiter = text == ord(delimiter)
    if b'"' not in content:
        cells = 1 + _between(is_delimiter, line_ends)
        return cells, np.zeros(len(cells), bool)
    is_quoted = np.logical_xor.accumulate(text == ord('"'))
    row_ends = np.union1d(line_ends[~is_quoted[line_ends]], line_ends[-1:])
    lines, marks = (
        np.diff(np.searchsorted(line_ends, row_ends), prepend=-1),
        _between(is_delimiter, row_ends),
    )
    cells = 1 + _between(is_delimiter & ~is_quoted, row_ends)
    return cells, (lines > 1) & (marks == lines * np.median(cells - 1)) & (marks > 0)


def _between(marked: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.diff(np.searchsorted(np.flatnonzero(marked), ends), prepend=0)
