"""Pickles: a dict of arrays, or a list of episodes as the Decision Transformer code has them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.columns import missing_key
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl, unpickling
from offrl.data.formats.keys import Declared, Source, episode_columns
from offrl.data.rows import from_rows
from offrl.runtime.errors import OffrlError, restated


def read(path: Path, declared: Declared) -> Dataset:
    stored = unpickling.load(path)
    # A pickle can repeat a reference without repeating its bytes.
    allowance = [8 * path.stat().st_size]
    if type(stored) is dict:
        return d4rl.read(_source(stored, allowance), declared, path.stem)
    if not (stored and isinstance(stored, list | tuple) and all(type(x) is dict for x in stored)):
        raise OffrlError("it should hold a list of episodes, each a dict of arrays; or one dict.")
    columns, notes = episode_columns((_source(each, allowance) for each in stored), declared)
    data = from_rows(**columns)
    return replace(data, notes=(*data.notes, *notes))


def _source(stored: dict[Any, Any], allowance: list[int]) -> Source:
    def read(path: str) -> Any:
        found: Any = stored
        for key in [path] if path in stored else path.split("/"):
            if type(found) is not dict or key not in found:
                raise missing_key(path, found if type(found) is dict else ())
            found = found[key]
        return _unpacked(found, allowance)

    return Source([key for key in stored if isinstance(key, str)], read)


def _unpacked(values: Any, allowance: list[int], depth: int = 0) -> Any:
    """Nested lists with their arrays made real, while the file's size can account for them."""
    is_list = isinstance(values, list | tuple | dict)
    with restated("an array cannot be read", TypeError, ValueError):
        array = None if is_list else np.asarray(values)
    allowance[0] -= 1 if array is None else max(array.size, 1)
    if allowance[0] < 0 or depth > 8:
        raise OffrlError("it unpacks to more than 8 values per byte, or 8 levels of lists.")
    if isinstance(values, dict):
        return {key: _unpacked(each, allowance, depth + 1) for key, each in values.items()}
    return [_unpacked(each, allowance, depth + 1) for each in values] if is_list else array
