"""Pickles: a dict of arrays, or a list of episodes as the Decision Transformer code has them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.columns import missing_key
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl, unpickling
from offrl.data.formats.keys import Declared, Source, chosen_keys, episode_columns
from offrl.data.parts import leaves
from offrl.data.rows import from_rows
from offrl.runtime.errors import OffrlError, prefixed, restated


def read(path: Path, declared: Declared) -> Dataset:
    stored = unpickling.load(path)
    # A pickle can repeat a reference without repeating its bytes.
    allowance = [8 * path.stat().st_size]
    if type(stored) is dict and all(
        type(x) is dict and str(k)[-1:].isdigit() for k, x in stored.items()
    ):
        stored = list(stored.values())
    if type(stored) is dict:
        return d4rl.read(_source(stored, allowance), declared, path.stem)
    if not (stored and isinstance(stored, list | tuple) and all(type(x) is dict for x in stored)):
        raise OffrlError(
            "it should hold one dict of arrays, or a list of episodes or steps that are each a "
            "dict. Give anything else to Dataset.from_arrays."
        )
    if _are_steps(stored, declared, allowance):
        with restated("its steps have different keys", KeyError):
            arrays = {key: [step[key] for step in stored] for key in stored[0]}
        return d4rl.read(_source(arrays, allowance), declared, path.stem)
    columns, notes = episode_columns((_source(each, allowance) for each in stored), declared)
    data = from_rows(**columns)
    return replace(data, notes=(*data.notes, *notes))


def _are_steps(stored: Sequence[dict[Any, Any]], declared: Declared, allowance: list[int]) -> bool:
    """Whether each dict is one step, and no episode."""
    first = _source(stored[0], allowance.copy())
    with prefixed("episode 0"):
        chosen = chosen_keys(first.keys, declared.keys)
        shapes = {
            part: next(leaves(part, first.read(chosen[part][0])))[1].shape
            for part in ("observations", "actions", "rewards", "terminals")
            if part in chosen
        }
    if "rewards" in shapes or len(shapes["actions"]) != 1:
        return not shapes.get("rewards", shapes["actions"])
    if len(shapes["observations"]) != 1 or shapes.get("terminals"):
        return False
    if "terminals" in shapes or shapes["observations"][0] - shapes["actions"][0] not in (0, 1):
        return True
    key = chosen["actions"][0]
    if len({np.shape(_source(x, allowance.copy()).read(key)) for x in stored[:100]}) == 1:
        raise OffrlError(
            "each dict may be one step or a whole episode. Add a 'done' to each step, or give the "
            "arrays to Dataset.from_arrays."
        )
    return False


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
