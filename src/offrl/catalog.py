"""From what a user calls a dataset to the dataset."""

from os import PathLike
from pathlib import Path

from offrl.data.dataset import Dataset
from offrl.data.reading import read_dataset
from offrl.errors import OffrlError, did_you_mean


def load_dataset(source: str | PathLike[str]) -> Dataset:
    """Read an HDF5 file in D4RL's or d3rlpy's layout, or a Minari folder."""
    path = Path(source).expanduser()
    if not path.exists():
        beside = [each.name for each in path.parent.glob("*")]
        raise OffrlError(f"{path} does not exist.{did_you_mean(path.name, beside)}")
    return read_dataset(path)
