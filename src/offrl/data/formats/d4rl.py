"""D4RL's HDF5 layout, and the names that D4RL gives its files."""

import re

import h5py

from offrl.data.dataset import Dataset, Origin
from offrl.data.formats.hdf5 import read_array
from offrl.errors import OffrlError

# The closest Gymnasium environments: -v5 changes rewards, and Walker2d's friction.
LOCOMOTION = {
    "ant": "Ant-v4",
    "halfcheetah": "HalfCheetah-v4",
    "hopper": "Hopper-v4",
    "walker2d": "Walker2d-v4",
}
QUALITIES = ("random", "medium", "medium-replay", "medium-expert", "expert", "full-replay")
_NAME = re.compile(rf"({'|'.join(LOCOMOTION)})-({'|'.join(QUALITIES)})-v\d(?!\d)")


def read(file: h5py.File) -> Dataset:
    required = ("observations", "actions", "rewards", "terminals")
    arrays = {key: read_array(file, key) for key in required}
    if "timeouts" not in file and (near := {"timeout", "truncations", "truncated"} & set(file)):
        raise OffrlError(f"it has {near.pop()!r} where D4RL's layout has 'timeouts'. Rename it.")
    arrays |= {
        key: read_array(file, key) for key in ("timeouts", "next_observations") if key in file
    }
    return Dataset.from_arrays(**arrays, discrete=False)


def origin_of(name: str) -> Origin:
    """A file named as D4RL names it says which environment it belongs to."""
    if match := _NAME.match(name.lower().replace("_", "-")):
        return Origin(name=name, env=LOCOMOTION[match[1]])
    return Origin(name=name)
