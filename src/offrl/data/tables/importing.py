"""`offrl import`: a table of logs in, a Minari dataset out."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from offrl.data.dataset import Dataset
from offrl.data.formats import minari_writing
from offrl.data.tables.columns import Options, read_columns
from offrl.data.tables.steps import as_dataset
from offrl.data.tables.table import open_table
from offrl.runtime.errors import OffrlError, invalid_values, prefixed, printable
from offrl.runtime.files import built_aside


def import_table(table: Any, *, out: str | PathLike[str] | None = None, **options: Any) -> Dataset:
    """Read a CSV, TSV or Parquet file, or a data frame, and with `out` keep it as a Minari dataset.

    `observations`, `actions` and `reward` are needed. The other options are those of
    `offrl import`, with underscores.
    """
    try:
        chosen = Options(**options)
    except ValidationError as error:
        raise invalid_values("option", error, Options.model_fields) from None
    folder = None if out is None else Path(out).expanduser().resolve()
    if folder and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise OffrlError(f"{out} exists already. Choose another name, or delete it.")
    source = Path(table).expanduser() if isinstance(table, str | PathLike) else table
    path = source if isinstance(source, Path) else None
    with prefixed(str(path or "the data frame")):
        wanted = [*chosen.observations, *chosen.actions]
        columns = read_columns(open_table(source, wanted, chosen.encoding), chosen)
        data = as_dataset(
            columns, chosen, printable(folder.name if folder else path.stem if path else "table")
        )
    if folder is None:
        return data
    with built_aside(folder) as staging:
        minari_writing.write_imported(staging, data)
    return replace(data, source=str(folder))
