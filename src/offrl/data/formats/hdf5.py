"""Reading HDF5 without following it anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from offrl.data.blocks import aligned_empty
from offrl.data.columns import missing_key, require_size, size_as_numbers
from offrl.errors import OffrlError

MOST_COMPRESSION = 2000
"""Twice what gzip can reach."""


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (OffrlError, PermissionError):
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:  # all seen from h5py
        raise OffrlError(
            f"not a readable HDF5 file; it may be cut short or damaged. Copy it again. ({error})"
        ) from error


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    with _damage_reported(), h5py.File(path, "r") as file:
        yield file


def member(group: h5py.Group, key: str) -> h5py.Group | h5py.Dataset:
    link = group.get(key, getlink=True)
    if link is None:
        raise missing_key(key, group)
    if not isinstance(link, h5py.HardLink):
        raise OffrlError(f"{key!r} is a link, which may lead outside the file. Store it directly.")
    return group[key]


def loaded_size(node: h5py.Dataset) -> int:
    return size_as_numbers(node.shape, node.dtype) if node.shape else 0


@_damage_reported()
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
    require_size(node.name, size := loaded_size(node))
    if size > 2**26 and node.nbytes > MOST_COMPRESSION * node.id.get_storage_size():
        raise OffrlError(
            f"{node.name!r} declares the shape {node.shape}, but the file holds next to none of "
            "those values. It may never have been filled."
        )
    if node.shape and node.size and node.dtype.kind in "uf":
        node.read_direct(array := aligned_empty(node.shape, node.dtype))
        return array
    return np.asarray(node[()])
