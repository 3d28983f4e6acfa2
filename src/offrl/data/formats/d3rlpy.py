"""The .h5 files of d3rlpy, versions 1 and 2."""

from dataclasses import replace

import h5py
import numpy as np

from offrl.data.boundaries import offsets_of
from offrl.data.columns import as_flags, as_numbers, as_scalars, require_rows
from offrl.data.dataset import Dataset, Episode
from offrl.data.formats.hdf5 import names, read_array
from offrl.data.formats.keys import is_one_integer
from offrl.data.rows import from_rows
from offrl.runtime.errors import OffrlError, prefixed

LATE_NOTE = (
    "As in all files from before d3rlpy 1, each reward was stored a row after its action, and an "
    "episode's last row holds only its final observation. They are read so."
)
UNVERSIONED_NOTE = (
    "There is no 'version', but episodes do not start with the reward of 0 that d3rlpy wrote "
    "before version 1. So each reward is taken to be for the action in its own row."
)


def recognises(file: h5py.File) -> bool:
    return not {"discrete_action", "num_episodes"}.isdisjoint(names(file))


def read(file: h5py.File) -> Dataset:
    keys = set(names(file))
    return (_read_version_2 if "num_episodes" in keys else _read_version_1)(file, keys)


def _number(file: h5py.File, key: str) -> float:
    return as_scalars(key, read_array(file, key).reshape(1, -1))[0]


def _read_version_1(file: h5py.File, keys: set[str]) -> Dataset:
    rewards = as_scalars("rewards", read_array(file, "rewards"))
    observations = as_numbers("observations", read_array(file, "observations"))
    actions = as_numbers("actions", read_array(file, "actions"))
    terminals = as_flags("terminals", read_array(file, "terminals"))
    ends = terminals
    if "episode_terminals" in keys:
        ends = as_flags("episode_terminals", read_array(file, "episode_terminals"))
    require_rows(
        len(rewards),
        observations=observations,
        actions=actions,
        terminals=terminals,
        episode_terminals=ends,
    )
    discrete, offsets = bool(_number(file, "discrete_action")), offsets_of(ends)
    terminals &= ends  # it may mark the row before the last too
    if "version" in keys or len(rewards) == 0 or rewards[offsets[:-1]].any():
        data = from_rows(
            observations, actions, rewards, terminals, ends & ~terminals, discrete=discrete
        )
        return data if "version" in keys else replace(data, notes=(*data.notes, UNVERSIONED_NOTE))
    rows = np.delete(np.arange(len(rewards)), offsets[1:] - 1)
    outcomes = (each[rows + 1] for each in (rewards, terminals, ends & ~terminals, observations))
    data = from_rows(observations[rows], actions[rows], *outcomes, discrete=discrete)
    return replace(data, notes=(LATE_NOTE, *data.notes))


def _read_version_2(file: h5py.File, keys: set[str]) -> Dataset:
    episodes, whole_numbers = [], True
    for number in range(int(_number(file, "num_episodes"))):
        with prefixed(f"episode {number}"):
            if f"observations_{number}_0" in keys:
                raise OffrlError("tuple observations are not read. Join them into one array.")
            seen, actions, rewards = (
                read_array(file, f"{key}_{number}")
                for key in ("observations", "actions", "rewards")
            )
            end = bool(_number(file, f"terminated_{number}"))
            episodes.append(Episode.checked(seen, actions, rewards, terminated=end, truncated=True))
            whole_numbers &= is_one_integer(actions)
    # Version 2 stores no action type, so the array's type is all that declares one.
    data = Dataset.from_episodes(episodes, discrete=whole_numbers)
    if len(data.states) > data.steps:
        return data
    # d3rlpy cut these episodes from flat arrays by their flags, so they may have any of its faults.
    columns = data.states, data.actions, data.rewards, data.terminals, data.timeouts
    return from_rows(*columns, discrete=whole_numbers)
