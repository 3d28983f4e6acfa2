"""Rows under the header that hold units or descriptions, and no step."""

import polars as pl

from offrl.data.columns import table_rows
from offrl.data.tables.numbers import WORDS

MOST_ROWS, SAMPLE = 3, 50
_VALUE = r"^[^\p{L}%°]*\d[^\p{L}%°]*$|\d\d:\d\d|^\W*[\d.,]+[eE][+-]?\d+$"
_RANGE = r"^\W*(1|0[^\w.,]+1(00)?|0\.\.+1(00)?)\W*$"
"""These are units too, as in 1 for a ratio and 0/1 for a switch."""


def without_unit_rows(frame: pl.DataFrame, used: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """Such a row has words where the rows below have numbers, and no number of its own."""
    texts = [name for name in used if frame[name].dtype == pl.String]
    is_blank = pl.all_horizontal(
        True, *(pl.col(name).is_null() for name in used if name not in texts)
    )
    if not texts or not frame.head(1).with_columns(blank=is_blank)["blank"].any():
        return frame, []
    cells, count, used = frame.select(texts).head(MOST_ROWS + SAMPLE), 0, texts
    values = cells.select(pl.all().str.contains(_VALUE))
    numeric = [name for name in used if values[name][1:].sum() > values[name][1:].count() / 2]
    for row in cells.head(MOST_ROWS).select(numeric).iter_rows() if numeric else ():
        given = pl.Series(row, dtype=pl.String).drop_nulls()
        given = given.filter(~given.str.contains(_RANGE))
        is_dashes = len(given) == len(used) > 1 and (given == "-").all()
        is_missing = given.str.to_lowercase().is_in(list(WORDS)).all() and not is_dashes
        if is_missing or given.str.contains(_VALUE).any():
            break
        count += 1
    if not count:
        return frame, []
    # They recur where files were joined.
    kept = frame.join(cells.head(count), used, "anti", nulls_equal=True, maintain_order="left")
    return kept, [f"Left out as units, and no step: {table_rows(frame['row'].head(count))}."]
