"""Reading HDF5 without following it anywhere else."""

from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offrl.data.blocks import aligned_empty
from offrl.data.columns import missing_key, require_size, size_as_numbers
from offrl.data.formats.keys import Source
from offrl.data.frames import is_frame
from offrl.runtime.errors import OffrlError, restated

MOST_PARTS, DEEPEST_PART = 256, 2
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


def source_of(group: h5py.Group, images: set[str]) -> Source:
    """A group within is a Dict. Its images are left out, and their names added to `images`."""

    def tree(node: h5py.Group, key: str, depth: int) -> Any:
        if not isinstance(inner := member(node, key), h5py.Group):
            return read_array(node, key)
        if len(keys := names(inner)) > MOST_PARTS or depth == DEEPEST_PART:
            raise OffrlError(f"{inner.name!r} has over {MOST_PARTS} parts, or too many levels.")
        pictures = {each for each in keys if _is_picture(member(inner, each))}
        images.update(pictures)
        return {each: tree(inner, each, depth + 1) for each in keys if each not in pictures}

    def read(path: str) -> Any:
        node, (*above, key) = group, path.strip("/").split("/")
        for each in above:
            if not isinstance(node := member(node, each), h5py.Group):
                raise OffrlError(f"{node.name!r} should be a group that holds {key!r}.")
        return tree(node, key, 0)

    return Source(names(group), read)


def _is_picture(node: h5py.Group | h5py.Dataset) -> bool:
    with _reading():
        shape = node.shape if isinstance(node, h5py.Dataset) else None
    return bool(shape and is_frame(shape[1:], np.uint8))
