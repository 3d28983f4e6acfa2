"""D4RL's HDF5 layout, and the names that D4RL gives its files."""

import re
from collections.abc import Callable, Collection

import h5py
import numpy as np

from offrl.data.dataset import Dataset, Origin
from offrl.data.formats.hdf5 import member, read_array
from offrl.errors import OffrlError
from offrl.memory import ROOM_FOR_DATA, require_memory

# The closest Gymnasium environments: -v5 changes rewards, and Walker2d's friction.
LOCOMOTION = {
    "ant": "Ant-v4",
    "halfcheetah": "HalfCheetah-v4",
    "hopper": "Hopper-v4",
    "walker2d": "Walker2d-v4",
}
QUALITIES = ("random", "medium", "medium-replay", "medium-expert", "expert", "full-replay")
NEEDED = ("observations", "actions", "rewards", "terminals")
OPTIONAL = ("timeouts", "next_observations")
_TIMEOUTS = re.compile(r"time.?(out|limit)|trunc", re.IGNORECASE)
_ANTMAZE = re.compile(r"ant-?maze")
ANTMAZE_NOTE = (
    "D4RL's AntMaze has its own ant, time step and coordinates, which no Gymnasium environment "
    "has. A score from another simulator is not comparable with published ones."
)
_NAME = re.compile(rf"({'|'.join(LOCOMOTION)})-({'|'.join(QUALITIES)})-v\d(?!\d)")


def read(file: h5py.File) -> Dataset:
    stored = [member(file, key) for key in (*NEEDED, *OPTIONAL) if key in file]
    size = sum(each.nbytes for each in stored if isinstance(each, h5py.Dataset) and each.shape)
    require_memory("reading it", ROOM_FOR_DATA * size, "Use a part of the data.")
    return from_columns(lambda key: read_array(file, key), file)


def from_columns(column: Callable[[str], np.ndarray], present: Collection[str]) -> Dataset:
    arrays = {key: column(key) for key in (*NEEDED, *OPTIONAL) if key in NEEDED or key in present}
    # Ignoring time limits under another name would join their episodes into one.
    if "timeouts" not in present and (near := [k for k in present if _TIMEOUTS.search(k)]):
        raise OffrlError(f"it has {near[0]!r} where D4RL's layout has 'timeouts'. Rename it.")
    return Dataset.from_arrays(**arrays, discrete=False, copy=False)


def origin_of(name: str) -> Origin:
    """A file named as D4RL names it says which environment it belongs to."""
    plain = name.lower().replace("_", "-")
    if _ANTMAZE.match(plain):
        return Origin(name=name, env_notes=(ANTMAZE_NOTE,), is_maze=True)
    if match := _NAME.match(plain):
        return Origin(name=name, env=LOCOMOTION[match[1]])
    return Origin(name=name)
