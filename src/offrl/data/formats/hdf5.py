"""Reading HDF5 without following it anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import h5py
import numpy as np

from offrl.errors import OffrlError

LARGEST_ARRAY_BYTES = 32 * 2**30


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:  # h5py raises all three on damage
        raise OffrlError(
            f"not a readable HDF5 file; it may be cut short or damaged. Copy it again. ({error})"
        ) from error


def member(group: h5py.Group, key: str) -> h5py.Group | h5py.Dataset:
    link = group.get(key, getlink=True)
    if link is None:
        found = ", ".join(islice(group, 12)) or "nothing"
        raise OffrlError(f"the key {key!r} is missing; found {found}.")
    if not isinstance(link, h5py.HardLink):
        raise OffrlError(f"{key!r} is a link, which may lead outside the file. Store it directly.")
    return group[key]


def read_array(group: h5py.Group, *path: str) -> np.ndarray:
    node = group
    for key in path:
        if not isinstance(node, h5py.Group):
            raise OffrlError(f"{node.name!r} should be a group that holds {key!r}.")
        node = member(node, key)
    if not isinstance(node, h5py.Dataset):
        raise OffrlError(f"{node.name!r} should be an array, not a group.")
    if node.external or node.is_virtual:
        raise OffrlError(f"{node.name!r} is stored in external files. Store it in the file itself.")
    if node.shape is not None and node.nbytes > LARGEST_ARRAY_BYTES:
        raise OffrlError(
            f"{node.name!r} takes {node.nbytes / 2**30:,.0f} GiB; the limit for one array is "
            f"{LARGEST_ARRAY_BYTES // 2**30} GiB. Use a part of the data."
        )
    return np.asarray(node[()])
