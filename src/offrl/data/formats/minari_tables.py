"""The episodes of a Minari dataset that is stored as Arrow or Parquet files."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from offrl.data.columns import require_size
from offrl.data.parts import TUPLE_KEY
from offrl.data.tables.table import POLARS_ERRORS
from offrl.runtime.errors import restated

BYTES_PER_ROW = 200
"""At least, while an episode is read."""
_TABLE_ERRORS = *POLARS_ERRORS, OSError, ValueError


def table_episodes(folder: Path, storage: str) -> Iterator[tuple[int, Callable[..., np.ndarray]]]:
    scan = pl.scan_ipc if storage == "arrow" else pl.scan_parquet
    for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
        paths = sorted((folder / str(number)).glob(f"[!._]*.{storage}"))
        damaged = f"episode {number} is missing, cut short or damaged"
        with restated(damaged, *_TABLE_ERRORS):
            stored = pl.concat([scan(path.read_bytes()) for path in paths])
            rows = stored.select(pl.len()).collect().item()  # from the headers alone
        require_size(f"episode {number}, of {rows:,} rows,", rows * BYTES_PER_ROW)
        with restated(damaged, *_TABLE_ERRORS):
            table = stored.collect()
        yield number, partial(_table_column, table)


def _table_column(table: pl.DataFrame, name: str, *keys: str) -> np.ndarray:
    with restated(f"{'/'.join((name, *keys))!r} is missing", pl.exceptions.PolarsError):
        series = table[name]
        for key in keys:
            series = series.struct.field(key.removeprefix(TUPLE_KEY))
    # Every column has a row for the final observation; in the others that row is padding.
    return series.to_numpy() if name in ("observations", "infos") else series.to_numpy()[:-1]
