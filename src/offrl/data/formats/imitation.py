"""The trajectories that the imitation library saves: as a folder of Arrow files, or earlier an npz.

An episode has one more observation than actions. Its `terminal` says that it is whole, whether it
met a true ending or a time limit. Its `infos` are pickled, and never read.
"""

from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.columns import as_flags, as_scalars, require_size
from offrl.data.dataset import Dataset
from offrl.data.formats.keys import Declared, Source, is_one_integer
from offrl.data.rows import from_rows
from offrl.runtime.errors import OffrlError, restated

KEYS = ("obs", "acts", "terminal")


def recognises(source: Source) -> bool:
    return {*KEYS, "indices"} <= set(source.keys)


def arrow_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("data-*.arrow")) if (folder / "state.json").is_file() else []


def read_archive(source: Source, declared: Declared) -> Dataset:
    arrays = {key: source.read(key) for key in (*KEYS, "rews") if key in source.keys}
    starts = as_scalars("indices", source.read("indices")).astype(int)
    return _dataset(arrays, np.append(starts, len(np.atleast_1d(arrays["acts"]))), declared)


def read_folder(folder: Path, declared: Declared) -> Dataset:
    import polars as pl  # not above, since every .npz file is read through this module

    from offrl.data.tables.table import POLARS_ERRORS

    files = arrow_files(folder)
    require_size(folder.name, sum(file.stat().st_size for file in files))
    if not files[0].stem.endswith(f"-of-{len(files):05}"):
        raise OffrlError(f"it has {len(files)} of the files that {files[0].name} counts.")
    with restated("not a whole folder of imitation's trajectories", *POLARS_ERRORS, OSError):
        table = pl.concat([pl.read_ipc_stream(file.read_bytes()) for file in files])
        arrays = {key: _stacked(table[key]) for key in ("obs", "acts", "rews") if key in table}
        stops, arrays["terminal"] = table["acts"].list.len().cum_sum(), table["terminal"].to_numpy()
    return _dataset(arrays, stops.to_numpy().astype(int), declared)


def _stacked(episodes: Any) -> np.ndarray:
    """Nested lists, with the episodes' steps as the first axis."""
    import polars as pl

    values, shape = episodes.explode(), list[int]()
    while values.dtype == pl.List:
        if (sizes := values.list.len()).n_unique() != 1:
            raise OffrlError(f"the steps of {episodes.name!r} differ in size.")
        values, shape = values.explode(), [*shape, sizes[0]]
    array = values.to_numpy().reshape(-1, *shape)
    is_frame = len(shape) > 1 and array.dtype.kind == "i" and 0 <= array.min() <= array.max() < 256
    return array.astype(np.uint8) if is_frame else array


def _dataset(arrays: dict[str, np.ndarray], stops: np.ndarray, declared: Declared) -> Dataset:
    declared.require_no_keys("imitation's layout")
    is_whole, steps = as_flags("terminal", arrays["terminal"]), stops.max(initial=0)
    is_sound = len(is_whole) == len(stops) and (np.diff(stops, prepend=0) > 0).all()
    if not is_sound or np.shape(arrays["obs"])[:1] != (steps + len(stops),):
        raise OffrlError("its episodes' lengths do not fit its arrays, so it may be damaged.")
    ends, terminals = np.zeros((2, steps), bool)
    ends[stops - 1], terminals[stops - 1] = True, is_whole
    return from_rows(
        *(arrays["obs"], arrays["acts"], arrays.get("rews"), terminals),
        episode_ends=ends,
        discrete=declared.discrete or is_one_integer(arrays["acts"]),
        categories=declared.categories,
    )
