"""Dates and times as seconds, in any of the usual spellings."""

import re
from datetime import date

import numpy as np
import polars as pl

from offrl.data.columns import table_rows
from offrl.data.tables.table import converted
from offrl.runtime.errors import OffrlError

DAY = 86_400
DATE_ORDERS = ("dmy", "mdy", "ymd")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ISO = "%Y-%m-%d %H:%M:%S%.f"
_COMPACT = r"^((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)(?:T?([0-2]\d)([0-5]\d)([0-5]\d)?)?$"
_PARTS = (
    r"(?i)^(?<date>.*?)(?:(?:^|[T ,_]+)(?<hour>\d\d?):(?<minute>\d\d)"
    r"(?::(?<second>\d\d(?:[.,]\d+)?))?\s?(?<half>[AP]M)?"
    r" ?(?<zone>Z|UTC|GMT|(?<sign>[+-])(?<zone_hours>\d\d):?(?<zone_minutes>\d\d)?)?)?$"
).replace(r"\d", "[0-9]")  # digits of other scripts cannot be cast to numbers


def is_numeric(column: pl.Series) -> bool:
    """Whether it counts steps or seconds, and is no date."""
    if column.dtype != pl.String and not column.dtype.is_integer():
        return column.dtype.is_numeric()
    first = column.drop_nulls().head(1000).cast(pl.String)
    if first.str.contains(_COMPACT).all():
        return False
    return not first.str.contains(r"\d[:/-]\d|[A-Za-z]{3}|^\d\d?\.\d\d?\.\d{2,4}$").any()


def readings(name: str, column: pl.Series, rows: pl.Series, order: str | None) -> list[np.ndarray]:
    """Seconds, once for each order of day and month that fits all dates. NaN where missing."""
    if column.dtype.is_temporal():
        kind = {pl.Time: pl.Duration("us"), pl.Duration: pl.Duration("us")}.get(
            column.dtype.base_type(), pl.Datetime("us")
        )
        return [converted(name, column, kind).to_physical().to_numpy() / 1e6]
    column = converted(name, column)
    if column.str.contains(_COMPACT).all():
        column = column.str.replace(_COMPACT, "${1} ${2}:${3}:${4}").str.strip_chars_end(": ")
    if column.str.contains(r"^\d{4}-").all():
        plain = column.str.replace("T", " ", literal=True).str.strip_suffix("Z")
        parsed = plain.str.to_datetime(_ISO, time_unit="us", strict=False, cache=False)
        if parsed.null_count() == column.null_count():
            return readings(name, parsed, rows, order)

    parts = column.str.extract_groups(_PARTS).struct.unnest()
    clock = parts.select(_seconds_into_the_day()).to_series()
    if 0 < parts["zone"].count() < column.count() and parts["sign"].count():
        zoneless = rows.filter(parts["zone"].is_null() & column.is_not_null())
        raise OffrlError(f"Column {name!r} gives a time zone, but not in {table_rows(zoneless)}.")
    spellings = parts["date"].drop_nulls().unique().to_list()
    if spellings == [""]:  # a clock with no date passes midnight
        steps = np.diff(clock.to_numpy(), prepend=np.nan)
        if np.mean((steps < 0) & (steps > -DAY / 2)) < 0.05:  # unless the rows are in no order
            clock += pl.Series(DAY * np.cumsum(steps <= -DAY / 2))
    found: list[pl.Series] = []
    fewest_bad = column.is_not_null()
    for each in (order,) if order else DATE_ORDERS:
        days = (
            {"": 0}
            if spellings == [""]
            else {text: _day(text, each, bool(order)) for text in spellings}
        )
        seconds = parts["date"].replace_strict(days, return_dtype=pl.Float64) * DAY + clock
        is_bad = seconds.is_null() & column.is_not_null()
        fewest_bad = min(fewest_bad, is_bad, key=lambda bad: bad.sum())
        if not is_bad.any() and not any(seconds.equals(other) for other in found):
            found.append(seconds)
    if not found:
        raise OffrlError(
            f"Column {name!r} has {column.filter(fewest_bad)[0][:40]!r}, which is not a date or "
            f"time like the others, in {table_rows(rows.filter(fewest_bad))}."
        )
    return [seconds.to_numpy() for seconds in found]


def _seconds_into_the_day() -> pl.Expr:
    def number(part: str) -> pl.Expr:
        return pl.col(part).str.replace(",", ".", literal=True).cast(pl.Float64).fill_null(0)

    is_afternoon = pl.col("half").str.to_lowercase() == "pm"
    hour = (number("hour") % 12 + 12 * is_afternoon.cast(pl.Float64)).fill_null(number("hour"))
    east = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    minutes = (
        60 * hour + number("minute") - east * (60 * number("zone_hours") + number("zone_minutes"))
    )
    return pl.when(number("minute") < 60).then(60 * minutes + number("second"))


def _day(text: str, order: str, is_declared: bool) -> int | None:
    """Days since 1970. A year in full that comes first, points and month names fix the order."""
    words = re.findall(r"\d+|[a-z]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text.lower()))
    words = [
        word for word in words if word[:3] not in ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
    ]
    if len(words) != 3:
        return None
    if len(words[0]) == 4 and words[0].isdigit():
        order = "ymd"
    elif words[0].isalpha():
        order = "mdy"
    elif words[1].isalpha() or ("." in text and not is_declared):
        order = "dmy"
    year, month, day = (words[order.index(part)] for part in "ymd")
    try:
        month_number = MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
        century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
        if len(year) not in (2, 4):
            return None
        return (date(century + int(year), month_number, int(day)) - date(1970, 1, 1)).days
    except (ValueError, OverflowError):
        return None
