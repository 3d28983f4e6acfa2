"""From a path to a `Dataset`, by whichever reader fits."""

from dataclasses import replace
from pathlib import Path

import h5py

from offrl.data.dataset import Dataset
from offrl.data.formats import d3rlpy, d4rl, dqn_replay, minari, npz, trajectories
from offrl.data.formats.hdf5 import open_hdf5
from offrl.runtime.errors import OffrlError, prefixed, printable


def read_dataset(path: Path, replay_steps: int = dqn_replay.DEFAULT_STEPS) -> Dataset:
    with prefixed(str(path)):
        if folder := minari.data_folder(path):
            return minari.read(folder)
        if files := dqn_replay.checkpoints(path):
            data = dqn_replay.read(files, replay_steps)
            return replace(data, origin=dqn_replay.origin_of(files[0]))
        if path.is_dir():
            raise OffrlError("not a Minari dataset: it has no data/metadata.json.")
        if path.suffix.lower() == ".npz":
            data = npz.read(path)
        elif path.suffix.lower() in (".pkl", ".pickle"):
            data = trajectories.read(path)
        elif h5py.is_hdf5(path):
            with open_hdf5(path) as file:
                data = d3rlpy.read(file) if d3rlpy.recognises(file) else d4rl.read(file, path.stem)
        else:
            raise OffrlError(
                "not a format that offrl reads: HDF5, .npz, .pkl or a Minari folder. A table goes "
                "through `offrl import` first."
            )
        return replace(data, origin=d4rl.origin_of(printable(path.stem), data))
