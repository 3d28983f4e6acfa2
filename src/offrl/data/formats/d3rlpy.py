"""The .h5 files of d3rlpy, versions 1 and 2."""

from itertools import pairwise

import h5py
import numpy as np

from offrl.data.boundaries import offsets_of
from offrl.data.columns import as_flags, as_numbers, as_scalars, require_rows
from offrl.data.dataset import Dataset, Episode
from offrl.data.formats.hdf5 import read_array
from offrl.errors import OffrlError, prefixed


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
    offsets = offsets_of(ends)
    episodes = [
        # `terminals` may mark the row before the last too, so only the last is read.
        Episode(
            observations[start:stop],
            actions[start:stop],
            rewards[start:stop],
            terminated=terminals[stop - 1],
            truncated=ends[stop - 1],
        )
        for start, stop in pairwise(offsets)
        if stop > start
    ]
    return Dataset.from_episodes(episodes, discrete=bool(read_array(file, "discrete_action")))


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
    return Dataset.from_episodes(episodes, discrete=whole_numbers)
