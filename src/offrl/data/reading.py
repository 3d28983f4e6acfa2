"""From a path to a `Dataset`, by whichever reader fits."""

from dataclasses import replace
from pathlib import Path

import h5py

from offrl.data import declaring
from offrl.data.dataset import Dataset
from offrl.data.formats import (
    d3rlpy,
    d4rl,
    dqn_replay,
    groups,
    imitation,
    lerobot,
    minari,
    npz,
    trajectories,
)
from offrl.data.formats.hdf5 import open_hdf5
from offrl.data.formats.keys import Declared
from offrl.runtime.errors import OffrlError, prefixed, printable

READERS = {".npz": npz.read, ".pkl": trajectories.read, ".pickle": trajectories.read}


def holds_arrays(path: Path) -> bool:
    """Whether it is for `read_dataset`, and no table."""
    return path.is_dir() or path.suffix.lower() in READERS or h5py.is_hdf5(path)


def read_dataset(
    path: Path, declared: Declared | None = None, replay_steps: int = dqn_replay.DEFAULT_STEPS
) -> Dataset:
    declared = declared or Declared()
    with prefixed(str(path)):
        if folder := minari.data_folder(path):
            return minari.read(folder, declared)
        if (path / lerobot.INFO).is_file():
            return lerobot.read(path, declared)
        if files := dqn_replay.checkpoints(path):
            data = _declared(dqn_replay.read(files, replay_steps), declared, "DQN Replay")
            return replace(data, origin=dqn_replay.origin_of(files[0]))
        if imitation.arrow_files(path):
            data = imitation.read_folder(path, declared)
        elif path.is_dir():
            raise OffrlError(
                "not a Minari dataset: it has no data/metadata.json. Nor is it LeRobot's or "
                "imitation's. For the tables in a folder, import a pattern such as 'logs/*.csv'."
            )
        elif reader := READERS.get(path.suffix.lower()):
            data = reader(path, declared)
        elif h5py.is_hdf5(path):
            with open_hdf5(path) as file:
                if d3rlpy.recognises(file):
                    data = _declared(d3rlpy.read(file), declared, "d3rlpy")
                else:
                    data = groups.read(file, declared, path.stem)
        else:
            raise OffrlError(
                "not a format that offrl reads: HDF5, .npz, .pkl or a Minari folder. A table goes "
                "through `offrl import` first."
            )
        return replace(data, origin=d4rl.origin_of(printable(path.stem), data))


def _declared(data: Dataset, declared: Declared, layout: str) -> Dataset:
    declared.require_no_keys(f"{layout}'s layout")
    return declaring.declared(data, declared.discrete, declared.categories)
