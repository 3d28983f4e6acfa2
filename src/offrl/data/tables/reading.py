"""One or more tables, and what the user says of them, as a dataset."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from offrl.data.columns import naming_files
from offrl.data.dataset import Dataset
from offrl.data.tables.columns import read_columns
from offrl.data.tables.joining import joined, source_names
from offrl.data.tables.roles import Options
from offrl.data.tables.steps import as_dataset
from offrl.data.tables.table import open_table
from offrl.runtime.errors import OffrlError, invalid_values, prefixed, printable


def read_tables(
    sources: Sequence[Any], name: str, options: Mapping[str, Any], disturbances: Any = ()
) -> tuple[Dataset, list[str]]:
    """Also the disturbances' names. Those that are not listed as observations come after them."""
    try:
        chosen = Options(**options, disturbances=disturbances)
    except ValidationError as error:
        raise invalid_values("option", error, Options.model_fields) from None
    files, tables = source_names(sources), []
    for file, source in zip(files, sources, strict=True):
        with prefixed(file) if len(sources) > 1 else nullcontext():
            tables.append(
                open_table(source, [*chosen.observations, *chosen.actions], chosen.encoding)
            )
    table = joined(tables, files)
    if chosen.time is None:
        chosen = chosen.model_copy(update={"time": table.clock})
    outside = [table.names[n] for n in table.positions(chosen.disturbances)]
    try:
        data = as_dataset(read_columns(table, chosen), chosen, printable(name))
    except OffrlError as error:
        raise OffrlError(naming_files(str(error), files)) from error.__cause__
    origin = replace(data.origin, files=tuple(files) if len(files) > 1 else ())
    notes = tuple(naming_files(x, files) for x in data.notes)
    return replace(data, origin=origin, notes=notes), outside
