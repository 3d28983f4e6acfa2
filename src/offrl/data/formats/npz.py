"""NumPy archives: stable-baselines' expert trajectories, or arrays under D4RL's keys."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from offrl.data.columns import (
    as_flags,
    as_scalars,
    missing_key,
    require_rows,
    require_size,
    size_as_numbers,
)
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl
from offrl.runtime.errors import restated

STREAM_ERRORS = OSError, EOFError, zlib.error, ValueError, SyntaxError, TokenError
"""Of unpacking a damaged stream, and of NumPy's reading of its header."""
_DAMAGED = "not a whole .npz file of plain arrays; pickled objects are never loaded"
# zipfile raises RuntimeError for a password, or a compression that it does not know.
_reading = partial(restated, _DAMAGED, zipfile.BadZipFile, RuntimeError, *STREAM_ERRORS)


def array_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of a .npy stream, which is left at its first value."""
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    reader = getattr(np.lib.format, f"read_array_header_{1 if is_first_version else 2}_0")
    shape, _, dtype = reader(stream)
    return shape, dtype


@contextmanager
def opened(path: Path) -> Iterator[tuple[list[str], Callable[[str], np.ndarray]]]:
    """The keys, and a function that reads an array once its header shows that it fits in memory."""
    with _reading():
        archive = zipfile.ZipFile(path)
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}

    def column(key: str) -> np.ndarray:
        if key not in members:
            raise missing_key(key, members)
        with _reading(), archive.open(members[key]) as stream:
            shape, dtype = array_header(stream)
        require_size(key, size_as_numbers(shape, dtype))
        with _reading(), archive.open(members[key]) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    with archive:
        yield list(members), column


def read(path: Path) -> Dataset:
    with opened(path) as (keys, column):
        if "episode_starts" not in keys and "obs" not in keys:
            return d4rl.from_columns(column, keys, path.stem)
        observations, actions, rewards = map(column, ("obs", "actions", "rewards"))
        starts = as_flags("episode_starts", column("episode_starts"))
        reached = column(key) if (key := d4rl.next_key(keys)) else None
    rewards = as_scalars("rewards", rewards)
    require_rows(len(rewards), episode_starts=starts)
    # A start follows every ending, and the file holds whole episodes only.
    ends = np.append(starts[1:], True)
    return Dataset.from_arrays(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminals=ends,
        next_observations=reached,
        episode_ends=ends,
        discrete=actions.dtype.kind in "iu" and actions.size == len(rewards),
    )
