"""NumPy archives of named arrays."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from offrl.data.columns import (
    missing_key,
    require_size,
    size_as_numbers,
)
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl, imitation
from offrl.data.formats.keys import Declared, Source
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


def read(path: Path, declared: Declared) -> Dataset:
    with opened(path) as (keys, column):

        def tree(key: str) -> Any:
            """Keys such as obs/joints are the parts of a Dict."""
            parts = [each for each in keys if each.startswith(f"{key}/") and key not in keys]
            return {x.removeprefix(f"{key}/"): column(x) for x in parts} if parts else column(key)

        source = Source(list(dict.fromkeys(key.partition("/")[0] for key in keys)), tree)
        if imitation.recognises(source):
            return imitation.read_archive(source, declared)
        return d4rl.read(source, declared, path.stem)
