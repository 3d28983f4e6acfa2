"""Reading HDF5 without following it anywhere else."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np

from offrl.data.blocks import aligned_empty
from offrl.data.columns import missing_key, require_size, size_as_numbers
from offrl.runtime.errors import OffrlError, restated

MOST_COMPRESSION = 2000
"""Twice what gzip can reach."""

_DAMAGED = "not a readable HDF5 file; it may be cut short or damaged. Copy it again"
# h5py raises each of these for one damaged byte or another.
_reading = partial(restated, _DAMAGED, OSError, KeyError, RuntimeError, TypeError, ValueError)


def open_hdf5(path: Path) -> h5py.File:
    with _reading():
        return h5py.File(path, "r")


def names(group: h5py.Group) -> list[str]:
    with _reading():
        return [name if isinstance(name, str) else name.decode() for name in group]


def member(group: h5py.Group, key: str) -> h5py.Group | h5py.Dataset:
    with _reading():
        if isinstance(link := group.get(key, getlink=True), h5py.HardLink):
            return group[key]
    if link is None:
        raise missing_key(key, names(group))
    raise OffrlError(f"{key!r} is a link, which may lead outside the file. Store it directly.")


def loaded_size(node: h5py.Dataset) -> int:
    with _reading():
        shape, dtype = node.shape, node.dtype
    return size_as_numbers(shape, dtype) if shape else 0


def read_array(group: h5py.Group, *path: str) -> np.ndarray:
    node = group
    for key in path:
        if not isinstance(node, h5py.Group):
            raise OffrlError(f"{node.name!r} should be a group that holds {key!r}.")
        node = member(node, key)
    if not isinstance(node, h5py.Dataset):
        raise OffrlError(f"{node.name!r} should be an array, not a group.")
    with _reading():
        is_elsewhere, stored = node.external or node.is_virtual, node.id.get_storage_size()
    if is_elsewhere:
        raise OffrlError(f"{node.name!r} is stored in external files. Store it in the file itself.")
    require_size(node.name, size := loaded_size(node))
    if size > 2**26 and node.nbytes > MOST_COMPRESSION * stored:
        raise OffrlError(
            f"{node.name!r} declares the shape {node.shape}, but the file holds next to none of "
            "those values. It may never have been filled."
        )
    if node.shape and node.size and node.dtype.kind in "uf":
        array = aligned_empty(node.shape, node.dtype)
        with _reading():
            node.read_direct(array)
        return array
    with _reading():
        return np.asarray(node[()])
