"""The .h5 files of d3rlpy, versions 1 and 2."""

from dataclasses import replace

import h5py
import numpy as np

from offrl.data.boundaries import offsets_of
from offrl.data.columns import as_flags, as_numbers, as_scalars, require_rows
from offrl.data.dataset import Dataset, Episode, from_rows
from offrl.data.formats.hdf5 import read_array
from offrl.errors import OffrlError, prefixed

LATE_NOTE = (
    "As in all files from before d3rlpy 1, each reward was stored a row after its action, and an "
    "episode's last row holds only its final observation. They are read so."
)
UNVERSIONED_NOTE = (
    "There is no 'version', but episodes do not start with the reward of 0 that d3rlpy wrote "
    "before version 1. So each reward is taken to be for the action in its own row."
)


def recognises(file: h5py.File) -> bool:
    return "discrete_action" in file or "num_episodes" in file


def read(file: h5py.File) -> Dataset:
    return _read_version_2(file) if "num_episodes" in file else _read_version_1(file)


def _read_version_1(file: h5py.File) -> Dataset:
    rewards = as_scalars("rewards", read_array(file, "rewards"))
    observations = as_numbers("observations", read_array(file, "observations"))
    actions = as_numbers("actions", read_array(file, "actions"))
    terminals = as_flags("terminals", read_array(file, "terminals"))
    ends = terminals
    if "episode_terminals" in file:
        ends = as_flags("episode_terminals", read_array(file, "episode_terminals"))
    require_rows(
        len(rewards),
        observations=observations,
        actions=actions,
        terminals=terminals,
        episode_terminals=ends,
    )
    discrete, offsets = bool(read_array(file, "discrete_action")), offsets_of(ends)
    terminals &= ends  # it may mark the row before the last too
    if "version" in file or len(rewards) == 0 or rewards[offsets[:-1]].any():
        data = from_rows(
            observations, actions, rewards, terminals, ends & ~terminals, discrete=discrete
        )
        return data if "version" in file else replace(data, notes=(*data.notes, UNVERSIONED_NOTE))
    rows = np.delete(np.arange(len(rewards)), offsets[1:] - 1)
    outcomes = (each[rows + 1] for each in (rewards, terminals, ends & ~terminals, observations))
    data = from_rows(observations[rows], actions[rows], *outcomes, discrete=discrete)
    return replace(data, notes=(LATE_NOTE, *data.notes))


def _read_version_2(file: h5py.File) -> Dataset:
    episodes, whole_numbers = [], True
    for number in range(int(read_array(file, "num_episodes"))):
        with prefixed(f"episode {number}"):
            if f"observations_{number}_0" in file:
                raise OffrlError("tuple observations are not read. Join them into one array.")
            observations, actions, rewards, terminated = (
                read_array(file, f"{key}_{number}")
                for key in ("observations", "actions", "rewards", "terminated")
            )
            whole_numbers &= np.issubdtype(actions.dtype, np.integer) and actions[:1].size == 1
            episodes.append(
                Episode.checked(
                    observations, actions, rewards, terminated=bool(terminated), truncated=True
                )
            )
    # Version 2 stores no action type, so the array's type is all that declares one.
    data = Dataset.from_episodes(episodes, discrete=whole_numbers)
    if len(data.states) > data.steps:
        return data
    # d3rlpy cut these episodes from flat arrays by their flags, so they may have any of its faults.
    columns = data.states, data.actions, data.rewards, data.terminals, data.timeouts
    return from_rows(*columns, discrete=whole_numbers)
