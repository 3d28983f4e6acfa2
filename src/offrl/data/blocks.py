"""Working through large arrays without temporary copies of the whole."""

import math
from collections.abc import Callable, Sequence

import numpy as np

ALIGNMENT = 64
BLOCK_VALUES = 2**23


def aligned_empty(shape: tuple[int, ...], dtype: np.typing.DTypeLike = np.uint8) -> np.ndarray:
    """An array that JAX can use on a CPU where it lies. It copies those that NumPy places."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, aligned."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    kind = np.result_type(*{part.dtype for part in parts})
    return np.concatenate(parts, out=aligned_empty(shape, kind))


def blocks(array: np.ndarray) -> list[slice]:
    """Consecutive rows, at least one block of them."""
    rows = max(1, BLOCK_VALUES // max(1, math.prod(array.shape[1:])))
    return [slice(first, first + rows) for first in range(0, max(1, len(array)), rows)]


def by_blocks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """`function(*arrays)`, for a function that treats each row alone."""
    sample = function(*(array[:0] for array in arrays))
    result = aligned_empty((len(arrays[0]), *sample.shape[1:]), sample.dtype)
    for rows in blocks(max(arrays[0], result, key=np.size)):
        result[rows] = function(*(array[rows] for array in arrays))
    return result


def rows_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return by_blocks(lambda a, b: (a != b).any(axis=tuple(range(1, a.ndim))), first, second)
