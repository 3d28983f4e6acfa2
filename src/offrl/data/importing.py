"""`offrl import`: logs and what the user says of them in, a Minari dataset out."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.declaring import as_plant
from offrl.data.formats import saving
from offrl.data.formats.keys import OPTIONS, Declared
from offrl.data.reading import holds_arrays, read_dataset
from offrl.data.tables.joining import as_sources
from offrl.data.tables.reading import read_tables
from offrl.data.tables.roles import Options
from offrl.runtime.errors import OffrlError, prefixed, unknown_name


def import_table(
    table: Any,
    *,
    out: str | PathLike[str] | None = None,
    no_hidden_causes: bool = False,
    disturbances: str | Iterable[str] = (),
    limit: str | Iterable[str] = (),
    max_move: Any = None,
    **options: Any,
) -> Dataset:
    """Read a log, and with `out` keep it as a Minari dataset.

    `table` is a CSV, TSV or Parquet file, a data frame, a list of them or a pattern for files. It
    needs `observations` and `actions`. It may also be anything that `load_dataset` opens from a
    path, whose keys those options then name. The options are those of `offrl import`.
    `limit` is a text such as "temp <= 85" or a list of them, and `max_move` a dict by action.
    """
    if out is not None:
        saving.free_folder(out)  # before the work of reading
    sources = as_sources(table)
    paths = [each for each in sources if isinstance(each, Path)]
    if (arrays := [path for path in paths if holds_arrays(path)]) and len(sources) > 1:
        raise OffrlError(f"{arrays[0]} is no table, and only tables can be imported as one.")
    if arrays:
        data = read_dataset(arrays[0], _declared(options))
    else:
        place = (
            f"{len(sources)} tables"
            if len(sources) > 1
            else paths[0]
            if paths
            else "the data frame"
        )
        with prefixed(str(place)):
            name = paths[0].stem if len(paths) == 1 else "table"
            data, disturbances = read_tables(sources, name, options, disturbances)
    data = as_plant(data.vouched(no_hidden_causes), disturbances, limit, max_move)
    return data if out is None else data.save(out)


def _declared(options: Mapping[str, Any]) -> Declared:
    for option, value in options.items():
        if option not in Options.model_fields:
            raise unknown_name("option", option, Options.model_fields)
        is_known = option in (*OPTIONS, "discrete", "categories")
        if not is_known and value not in (None, Options.model_fields[option].default):
            raise OffrlError(f"--{option.replace('_', '-')} is for tables, and this is none.")
    named = {part: options[k] for k, part in OPTIONS.items() if options.get(k) is not None}
    keys = {
        part: ",".join(x) if isinstance(x, list | tuple) else str(x) for part, x in named.items()
    }
    return Declared(keys, bool(options.get("discrete")), options.get("categories") or ())
