"""Cells as numbers, however they are written. A spelling with two readings is an error."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from offrl.data.columns import table_rows
from offrl.data.schema import TRUTHS
from offrl.runtime.errors import OffrlError

MARKS = (".", ",")
MISSING = ["na", "n/a", "#n/a", "#nv", "nan", "null", "-", "?"]
WORDS = {word: str(int(x)) for word, x in TRUTHS.items()} | dict.fromkeys([*MISSING, "none"], "NaN")
_VECTOR = r"(?s)^(\[.*\]|\(.*\S,?\s+\S.*\))$"
"""Not (12.50), which is an accountant's negative number."""


def as_columns(
    cells: Mapping[str, pl.Series],
    rows: pl.Series,
    decimal: str | None,
    delimiter: str | None,
    text_is_missing: bool,
) -> dict[str, dict[str, np.ndarray]]:
    """Doubles, NaN where missing. Each column gives one array, or several if it holds vectors."""
    parts = {name: _unpacked(name, column, rows) for name, column in cells.items()}
    texts = {n: c for own in parts.values() for n, c in own.items() if c.dtype == pl.String}
    proven = {name: _proven_marks(column) for name, column in texts.items()}
    in_file = set().union(*proven.values())

    def parsed(name: str, column: pl.Series) -> np.ndarray:
        if column.dtype == pl.String:
            marks = {decimal} if decimal else proven[name] or in_file
            column = _from_text(name, column, rows, marks, delimiter, text_is_missing)
        elif not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null)):
            raise OffrlError(f"Column {name!r} holds {column.dtype}, not numbers.")
        return column.cast(pl.Float64).to_numpy()

    return {name: {n: parsed(n, c) for n, c in own.items()} for name, own in parts.items()}


def _unpacked(name: str, column: pl.Series, rows: pl.Series) -> dict[str, pl.Series]:
    if column.dtype in (pl.Categorical, pl.Enum):
        column = column.cast(pl.String)
    if column.dtype == pl.String and has_vectors(column):
        is_missing = column.str.to_lowercase().replace(WORDS) == "NaN"
        column = column.set(is_missing, None).str.extract_all(r"[^\s,;\[\]()]+")
    elif column.dtype == pl.Array:
        column = column.arr.to_list()
    if column.dtype != pl.List:
        return {name: column}
    sizes = column.list.len()
    if not sizes.max():
        raise OffrlError(f"Column {name!r} holds no values.")
    usual = int(sizes.drop_nulls().mode().max())  # type: ignore[arg-type]
    if len(odd := rows.filter(sizes != usual)):
        raise OffrlError(
            f"Column {name!r} has length {usual} in most rows, but "
            f"{sizes.filter(sizes != usual)[0]} in {table_rows(odd)}. Every row needs the "
            "same; import runs of different kinds apart."
        )
    return {f"{name}[{n}]": column.list.get(n, null_on_oob=True) for n in range(usual)}


def has_vectors(column: pl.Series) -> bool:
    opens = column.str.starts_with("[") | column.str.starts_with("(")  # far quicker than a pattern
    return column.filter(opens).str.contains(_VECTOR).any()


def _proven_marks(column: pl.Series) -> set[str]:
    """The marks that some cell can only mean as its decimal mark, as in 0,5 but not 1,500."""

    def proof(mark: str, other: str) -> str:
        unlike_thousands = (
            rf"(?:^|[^\d{mark}]|\d{{4}}|^\W?0)[{mark}]\d|[{mark}](?:\d\d?|\d{{4,}})\b"
        )
        return rf"{unlike_thousands}|[{mark}]\d+[eE]|[{other}]\d{{3}}[{mark}]"

    def proves(mark: str, other: str) -> bool:
        pattern = proof(mark, other)
        return column.head(1000).str.contains(pattern).any() or (
            column.str.contains(mark, literal=True).any() and column.str.contains(pattern).any()
        )

    return {mark for mark, other in (MARKS, MARKS[::-1]) if proves(mark, other)}


def _from_text(
    name: str,
    column: pl.Series,
    rows: pl.Series,
    marks: set[str],
    delimiter: str | None,
    text_is_missing: bool,
) -> pl.Series:
    if len(marks) != 1:
        has_comma, has_point = (column.str.contains(mark, literal=True).any() for mark in ",.")
        # Where commas divide the cells, a point is decimal. So it is if every cell has one.
        may_group = delimiter == ";" or (delimiter == "\t" and column.str.contains(r"^\d+$").any())
        if has_comma or (has_point and may_group):
            first = column.str.contains("," if has_comma else r"\.").arg_true()[0]
            raise OffrlError(
                f"Column {name!r} has {column[first]!r} in {table_rows([rows[first]])}, and the "
                "file does not settle which is its decimal mark. Give --decimal . or --decimal ,"
            )
    mark = "," if marks == {","} else "."
    other = "." if mark == "," else ","
    if not column.str.contains(other, literal=True).any():
        simple = column.str.replace(",", ".", literal=True) if mark == "," else column
        if (numbers := simple.cast(pl.Float64, strict=False)).null_count() == column.null_count():
            return numbers
    text = column.str.strip_chars().str.to_lowercase().replace(WORDS | {"": "NaN"})
    text = text.str.replace("−", "-", literal=True)
    separator = rf"[{other}\s'’]"
    is_grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+(?:[{mark}]\d*)?$")
    text = text.str.replace_all(separator, "").zip_with(is_grouped, text)
    numbers = text.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    is_bad = column.is_not_null() & (numbers.is_null() | text.str.contains(other, literal=True))
    # A cell that would be a number with other marks, or in brackets, is not just missing.
    is_bad &= column.str.contains(r"\d") & ~column.str.starts_with("#") | (not text_is_missing)
    if is_bad.any():
        raise OffrlError(
            f"Column {name!r} has {column.filter(is_bad)[0][:40]!r}, which is not a number with "
            f"the decimal mark {mark!r}, in {table_rows(rows.filter(is_bad))}. Repair it; "
            "--drop-missing leaves out rows with words and error codes. If the column holds "
            "labels, name it in --categories."
        )
    return numbers
