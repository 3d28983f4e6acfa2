"""Writing a `Dataset` as Minari's, with the flat arrays that `imported` reads."""

from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.formats import minari_writing
from offrl.data.formats.imported import ARRAYS, OPTIONAL, STEPS_FILE, About
from offrl.data.formats.minari_writing import Recording
from offrl.runtime.errors import OffrlError, printable
from offrl.runtime.files import built_aside

MOST_EPISODES, PACKS = 100_000, 1000
"""Minari has an HDF5 group for each episode, so more than this are packed into that many."""


def free_folder(out: str | PathLike[str]) -> Path:
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise OffrlError(f"{out} exists already. Choose another name, or delete it.")
    return folder


def save(data: Dataset, out: str | PathLike[str]) -> Dataset:
    folder = free_folder(out)
    data = replace(data, origin=replace(data.origin, name=printable(folder.name)))
    with built_aside(folder) as staging:
        write(staging, data)
    return replace(data, source=str(folder))


def write(folder: Path, data: Dataset) -> None:
    """Minari needs a final observation. One that the log lacks repeats the last."""
    origin, is_packed = data.origin, data.episodes > MOST_EPISODES

    def recording(first: int, stop: int) -> Recording:
        final, steps, last = data.next_rows[stop - 1], slice(first, stop), stop - 1
        states = np.append(np.arange(first, stop), last if final == UNKNOWN else final)
        is_finished = bool(data.terminals[last] | data.timeouts[last])
        outcome = data.rewards[steps], bool(data.terminals[last]), None, is_finished
        flags = {"terminations": data.terminals[steps], "truncations": is_cut[steps]}
        return Recording(
            data.states[states], data.actions[steps], *outcome, flags if is_packed else None
        )

    is_cut = np.zeros(data.steps, bool)
    is_cut[data.last_rows] = ~data.terminated
    bounds = data.offsets
    if is_packed:
        bounds = bounds[np.linspace(0, data.episodes, PACKS + 1).astype(int)]
    about = About(origin, data.schema, data.discrete, data.notes, data.has_breaks)
    metadata: dict[str, Any] = {
        "dataset_id": origin.name,
        "observation_names": origin.observation_names,
        "action_names": origin.action_names,
        "offrl": asdict(about),
    }
    if origin.reference_returns:
        metadata["ref_min_score"], metadata["ref_max_score"] = origin.reference_returns
    minari_writing.write(folder, map(recording, bounds, bounds[1:]), *_spaces(data), metadata)
    arrays = {key: x for key in (*ARRAYS, *OPTIONAL) if (x := getattr(data, key)) is not None}
    np.savez(folder / "data" / STEPS_FILE, **arrays)


def _spaces(data: Dataset) -> tuple[gym.Space, gym.Space]:
    least, most = (0, 255) if data.has_frames else (-np.inf, np.inf)
    observations = gym.spaces.Box(least, most, data.states.shape[1:], data.states.dtype.type)
    low, high = np.array(data.origin.action_limits or (data.actions.min(0), data.actions.max(0)))
    if data.discrete:
        return observations, gym.spaces.Discrete(high - low + 1, start=low)
    return observations, gym.spaces.Box(low, high, dtype=data.actions.dtype.type)
