"""Turning what a file or a caller gives into checked arrays with one row per step."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from offrl.data.blocks import aligned_empty, by_blocks
from offrl.data.frames import is_frame
from offrl.runtime.errors import OffrlError, did_you_mean, restated
from offrl.runtime.memory import require_memory

LARGEST_ARRAY_BYTES = 32 * 2**30
ROWS_PER_FILE = 10**10
"""Of several tables, the nth has its rows numbered from n times this."""


def as_numbers(name: str, values: ArrayLike, *, copy: bool = True) -> np.ndarray:
    """Finite floats of shape (rows, ...). Doubles stay doubles: large offsets need the digits.

    Frames stay as they are.
    """
    problem = f"{name!r} must be numbers in rows of equal length"
    with restated(problem, TypeError, ValueError):
        array = np.asarray(values)
    if is_frame(array.shape[1:], array.dtype):
        return array
    if array.dtype.kind not in "biufO":
        raise OffrlError(f"{problem}: its values are of type {array.dtype}.")
    precision = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    if copy or array.dtype != precision or not array.flags.c_contiguous:
        given, array = array, aligned_empty(array.shape, precision)
        with restated(problem, TypeError, ValueError):
            array[...] = given
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise OffrlError(f"{name!r} must have values for each step, not shape {array.shape}.")
    if array.ndim == 1:
        array = array[:, None]
    if not math.isfinite(array.min(initial=0)) or not math.isfinite(array.max(initial=0)):
        bad, faults = ~flatten(np.isfinite(array)), []
        for column in np.flatnonzero(bad.any(axis=0))[:10]:
            rows = np.flatnonzero(bad[:, column])
            kind = "NaN" if np.isnan(array[rows[0]].flat[column]) else "infinite"
            place = f", column {column}" if bad.shape[1] > 1 else ""
            faults.append(f"{kind} at {list_rows(rows)}{place}")
        raise OffrlError(
            f"{name!r} is {'; '.join(faults)} (counting from 0; {bad.sum():,} such in all). "
            "Repair these values or remove their episodes."
        )
    return array


def as_scalars(name: str, values: ArrayLike) -> np.ndarray:
    """Finite doubles of shape (rows,); a single column is accepted too."""
    array = as_numbers(name, values, copy=False)
    if array.shape[1:] != (1,):
        raise OffrlError(f"{name!r} must hold one value per step, not shape {array.shape}.")
    return array[:, 0].astype(np.float64)


def as_flags(name: str, values: ArrayLike) -> np.ndarray:
    array = as_scalars(name, values)
    if (other := np.flatnonzero((array != 0) & (array != 1))).size:
        raise OffrlError(f"{name!r} must be 0 or 1, but row {other[0]} is {array[other[0]]:g}.")
    return array == 1


def require_rows(steps: int, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        if len(array) != steps:
            raise OffrlError(
                f"Unequal lengths: {name!r} has {len(array)} rows but there are {steps} steps."
            )


def size_as_numbers(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """The bytes that a stored array will take: small types are widened, and a step has indices."""
    if is_frame(shape[1:], dtype):
        return math.prod(shape)
    widened = max(dtype.itemsize, 4 if np.can_cast(dtype, np.float32) else 8)
    return math.prod(shape) * (widened if len(shape) > 1 else max(widened, 16))


def require_size(name: str, size: int) -> None:
    if size > LARGEST_ARRAY_BYTES:
        raise OffrlError(
            f"{name!r} takes {size / 2**30:,.0f} GiB; the limit for one array is "
            f"{LARGEST_ARRAY_BYTES // 2**30} GiB. Use a part of the data."
        )
    if size > 2**26:  # asking the system takes longer than reading a small array
        require_memory(repr(name), size, "Use a part of the data.")


def missing_key(key: str, present: Iterable[object], hints: bool = True) -> OffrlError:
    names = [str(name) for name in present]
    found = ", ".join(names[:12]) or "nothing"
    hint = did_you_mean(key, names).replace("Did you mean", "Should that be the name of")
    return OffrlError(f"the key {key!r} is missing; found {found}.{hint * hints}")


def flatten(array: np.ndarray) -> np.ndarray:
    """One row per step, one column per value."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def whole_columns(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(by_blocks(lambda x: x == np.round(x), flatten(values)).all(axis=0))


def thinned(array: np.ndarray, most: int = 50_000) -> np.ndarray:
    """Enough rows for quantiles. Drawn at random, since a stride can lock on to episodes."""
    if len(array) <= most:
        return array
    return array[np.sort(np.random.default_rng(0).integers(len(array), size=most))]


def list_rows(rows: np.ndarray | list[str], noun: str = "row") -> str:
    shown = ", ".join(str(row) for row in rows[:5])
    more = f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
    return f"{noun}{'s' if len(rows) > 1 else ''} {shown}{more}"


def table_rows(rows: ArrayLike) -> str:
    numbers = np.sort(np.asarray(rows, np.int64))
    places = zip(*np.divmod(numbers[:5], ROWS_PER_FILE), strict=True)
    shown = [f"{row} of table #{file}" if file else str(row) for file, row in places]
    return list_rows(shown + [""] * (len(numbers) - 5), "table row")


def naming_files(text: str, files: Sequence[str]) -> str:
    """`text` with the tables' names where `table_rows` wrote their numbers."""
    names = {str(number): name for number, name in enumerate(files, 1)}
    return re.sub(r"table #(\d+)", lambda found: names.get(found[1], found[0]), text)
