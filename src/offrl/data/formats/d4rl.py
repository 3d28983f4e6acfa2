"""D4RL's HDF5 layout, and the names that D4RL gives its files."""

import re
from collections.abc import Callable, Collection

import h5py
import numpy as np

from offrl.data.dataset import Dataset, Origin, from_rows
from offrl.data.formats.hdf5 import loaded_size, member, names, read_array
from offrl.data.order import later_twins
from offrl.runtime.errors import OffrlError
from offrl.runtime.memory import ROOM_FOR_DATA, require_memory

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
_OBSERVATIONS = ("observations", "observation", "obs", "states", "state")
_TIMEOUTS = re.compile(r"time.?(out|limit)|trunc", re.IGNORECASE)
_ANTMAZE, _MAZE2D = re.compile(r"ant-?maze"), re.compile(r"maze2d-")
ANTMAZE_NOTE = (
    "D4RL's AntMaze has its own ant, time step and coordinates, which no Gymnasium environment "
    "has. A score from another simulator is not comparable with published ones."
)
_NAME = re.compile(rf"({'|'.join(LOCOMOTION)})-({'|'.join(QUALITIES)})-v\d(?!\d)")


def read(file: h5py.File, name: str) -> Dataset:
    present = names(file)
    stored = [member(file, key) for key in (*NEEDED, *OPTIONAL) if key in present]
    size = sum(loaded_size(each) for each in stored if isinstance(each, h5py.Dataset))
    require_memory("reading it", ROOM_FOR_DATA * size, "Use a part of the data.")
    return from_columns(lambda key: read_array(file, key), present, name)


def next_key(present: Collection[object]) -> str | None:
    """The next observations, under any plain name. Ignoring them could chain unrelated rows."""
    keys = [key for key in present if isinstance(key, str)]
    return next(iter(later_twins(_OBSERVATIONS, keys).values()), "obs2" if "obs2" in keys else None)


def from_columns(
    column: Callable[[str], np.ndarray], present: Collection[str], name: str
) -> Dataset:
    keys = {key: key for key in NEEDED} | {"next_observations": next_key(present)}
    arrays = {key: column(own) for key, own in keys.items() if own}
    later = arrays.get("next_observations", seen := arrays["observations"])
    if "next_observations" not in present and (later.shape, later.dtype.kind) != (
        seen.shape,
        seen.dtype.kind,
    ):
        del arrays["next_observations"]  # it is only alike in name
    if "timeouts" in present:
        arrays["timeouts"] = column("timeouts")
    # Ignoring time limits under another name would join their episodes into one.
    elif near := [key for key in present if _TIMEOUTS.search(key)]:
        raise OffrlError(f"it has {near[0]!r} where D4RL's layout has 'timeouts'. Rename it.")
    sizes = arrays["observations"].shape[1:], arrays["actions"].shape[1:]
    is_maze = _is_antmaze(name, sizes) or (_MAZE2D.match(_plain(name)) and sizes == ((4,), (2,)))
    return from_rows(
        **arrays, discrete=False, in_order=False, copy=False, joins_terminal_runs=bool(is_maze)
    )


def origin_of(name: str, data: Dataset) -> Origin:
    """A file named as D4RL names it says which environment it belongs to."""
    if _is_antmaze(name, (data.observations.shape[1:], data.actions.shape[1:])):
        return Origin(name=name, env_notes=(ANTMAZE_NOTE,), is_maze=True)
    if match := _NAME.match(_plain(name)):
        return Origin(name=name, env=LOCOMOTION[match[1]])
    return Origin(name=name)


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _is_antmaze(name: str, sizes: tuple[tuple[int, ...], ...]) -> bool:
    return bool(_ANTMAZE.match(_plain(name))) and sizes == ((29,), (8,))
