"""Reading HDF5 without following it anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from offrl.data.blocks import aligned_empty
from offrl.data.columns import missing_key, require_size
from offrl.errors import OffrlError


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
    require_size(node.name, 0 if node.shape is None else node.nbytes)
    if node.shape and node.size and node.dtype.kind in "uf":
        node.read_direct(array := aligned_empty(node.shape, node.dtype))
        return array
    return np.asarray(node[()])
