"""What `offrl import` and `save` write: a Minari dataset, and the same steps as flat arrays.

offrl reads the flat ones. They open at once, however many episodes there are, and they say where
each step led, which Minari takes to be the following row.
"""

from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from offrl.data.columns import flatten
from offrl.data.dataset import UNKNOWN, Dataset, Origin
from offrl.data.formats import minari_writing, npz
from offrl.data.formats.minari_writing import Recording
from offrl.data.schema import Schema
from offrl.runtime.errors import OffrlError, prefixed, printable
from offrl.runtime.files import built_aside

STEPS_FILE = "steps.npz"
ARRAYS = ("states", "next_rows", "actions", "rewards", "terminals", "timeouts", "offsets")
MOST_EPISODES, PACKS = 100_000, 1000
"""Minari has an HDF5 group for each episode, so more than this are packed into that many."""


@dataclass(frozen=True)
class About:
    """A dataset's fields that are no arrays."""

    origin: Origin
    schema: Schema
    discrete: bool
    notes: tuple[str, ...]
    has_breaks: bool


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
    arrays = {key: x for key in (*ARRAYS, "table_rows") if (x := getattr(data, key)) is not None}
    np.savez(folder / "data" / STEPS_FILE, **arrays)


def _spaces(data: Dataset) -> tuple[gym.Space, gym.Space]:
    least, most = (0, 255) if data.has_frames else (-np.inf, np.inf)
    observations = gym.spaces.Box(least, most, data.states.shape[1:], data.states.dtype.type)
    low, high = np.array(data.origin.action_limits or (data.actions.min(0), data.actions.max(0)))
    if data.discrete:
        return observations, gym.spaces.Discrete(high - low + 1, start=low)
    return observations, gym.spaces.Box(low, high, dtype=data.actions.dtype.type)


def read(folder: Path, about: About, steps: int) -> Dataset:
    """`steps` is Minari's count, which differs if Minari has added episodes since."""
    damaged = f"{STEPS_FILE} is missing or damaged. Import the log again"
    with prefixed(damaged), npz.opened(folder / STEPS_FILE) as (keys, column):
        arrays: Any = {key: column(key) for key in (*ARRAYS, *{"table_rows"}.intersection(keys))}
        data = Dataset(**vars(about) | arrays)
        if not _is_sound(data, steps):
            raise OffrlError("its arrays do not fit metadata.json.")
    return data


def _is_sound(data: Dataset, steps: int) -> bool:
    each_step = data.next_rows, data.actions, data.rewards, data.terminals, data.timeouts
    if {x.shape[:1] for x in each_step} != {(steps,)} or data.states.shape[:1] < (steps,):
        return False
    seen, taken, schema = flatten(data.states).shape[1], data.actions[0].size, data.schema
    declared = data.origin.declared
    return bool(
        UNKNOWN <= data.next_rows.min() <= data.next_rows.max() < len(data.states)
        and np.array_equal(data.offsets[[0, -1]], [0, steps])
        and (data.lengths > 0).all()
        and all(0 <= number < data.episodes for number in data.origin.targets)
        and len(data.origin.observation_names) in (0, seen)
        and len(data.origin.action_names) in (0, taken)
        and all(0 <= x.column < seen and x.labels for x in schema.observations)
        and all(0 <= x.column < taken and x.labels for x in schema.actions)
        and all(
            0 <= n < seen for n in (*declared.disturbances, *(x.column for x in declared.limits))
        )
        and all(0 <= n < taken and size > 0 for n, size in declared.max_moves)
        and all(0 <= x.column < seen and 0 <= x.action < taken for x in schema.masks)
    )
