"""HDF5 files of named arrays: for all steps at once, or in a group for each episode."""

import re
from dataclasses import replace

import h5py
import numpy as np

from offrl.data.columns import as_flags
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl
from offrl.data.formats.hdf5 import loaded_size, member, names, source_of
from offrl.data.formats.keys import Declared, chosen_keys, episode_columns
from offrl.data.rows import from_rows
from offrl.runtime.errors import printable
from offrl.runtime.memory import ROOM_FOR_DATA, require_memory

_NUMBERED = re.compile(r"(\D*)([0-9]{1,9})")
_EPISODE = re.compile(r"(?i)(demo|episode|ep|trajectory|traj|trial|run|rollout)?[_ -]?")


def read(file: h5py.File, declared: Declared, name: str) -> Dataset:
    images: set[str] = set()
    inner = _holding_the_log(file)
    keys = {part: key.replace(f"{inner.name[1:]}/", "") for part, key in declared.keys.items()}
    declared = declared if inner is file else replace(declared, keys=keys)
    numbered = filter(None, map(_NUMBERED.fullmatch, names(inner)))
    found = sorted((int(x[2]), x[0]) for x in numbered if _EPISODE.fullmatch(x[1]))
    groups = [x for _, key in found if isinstance(x := member(inner, key), h5py.Group)]
    notes: list[str] = []
    if not groups:
        _require_room(inner, declared)
        data = d4rl.read(source_of(inner, images), declared, name)
    else:
        columns, notes = episode_columns((source_of(each, images) for each in groups), declared)
        is_robomimic = inner is not file and found[0][1].startswith("demo_")
        data = _robomimic(columns) if is_robomimic else from_rows(**columns)
    if images:
        notes.append(f"These images were left out: {printable(', '.join(sorted(images)))}.")
    return replace(data, notes=(*data.notes, *notes))


def _holding_the_log(file: h5py.File) -> h5py.Group:
    """The file, or a group such as `data` where the file has no arrays of its own."""
    keys = names(file)
    usual = [key for key in keys if key in ("data", "episodes", "trajectories")]
    if not usual and (len(keys) != 1 or _NUMBERED.fullmatch(keys[0])):
        return file
    are_groups = all(isinstance(member(file, key), h5py.Group) for key in keys)
    return member(file, (usual or keys)[0]) if are_groups else file


def _require_room(file: h5py.Group, declared: Declared) -> None:
    present = names(file)
    keys = (key for keys in chosen_keys(present, declared.keys).values() for key in keys)
    stored = [member(file, key) for key in keys if key in present]
    size = sum(loaded_size(each) for each in stored if isinstance(each, h5py.Dataset))
    require_memory("reading it", ROOM_FOR_DATA * size, "Use a part of the data.")


def _robomimic(columns: dict) -> Dataset:
    """Its `dones` mark every step of a success, or every last step, or both."""
    ends = columns["episode_ends"]
    dones = as_flags("dones", columns.pop("terminals", np.zeros_like(ends)))
    succeeds = dones & (~ends | (np.roll(dones & ~ends, 1)))
    if "rewards" in columns:
        succeeds |= dones & (np.ravel(columns["rewards"]) >= 1)
    flags = {"terminals": succeeds & ends, "timeouts": ends & ~succeeds}
    data = from_rows(**columns | flags, in_order=True)
    # Demonstrations go on for a little after their success, and no value is backed up from there.
    return replace(data, terminals=data.terminals | succeeds) if data.steps == len(ends) else data
