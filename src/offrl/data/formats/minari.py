"""Minari folders, read directly: Minari's own loader can run code that the metadata names."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Json, ValidationError

from offrl.data import declaring
from offrl.data.blocks import aligned_empty
from offrl.data.columns import (
    as_flags,
    as_numbers,
    flatten,
    list_rows,
    require_rows,
    require_size,
)
from offrl.data.dataset import UNKNOWN, Dataset, Episode, Origin, ended_if_bandit
from offrl.data.formats import imported, npz
from offrl.data.formats.hdf5 import member, names, open_hdf5, read_array
from offrl.data.formats.keys import Declared
from offrl.data.frames import ATARI_SHAPE, decoded, is_atari_screen, is_frame, shrunk
from offrl.data.parts import TUPLE_KEY, part_columns
from offrl.data.schema import Category, Part, Schema
from offrl.runtime.errors import OffrlError, invalid_values, prefixed, printable, restated
from offrl.runtime.files import read_json

PASSIVE_WRAPPERS = ("DataCollector", "RecordEpisodeStatistics", "RecordVideo", "TimeLimit")
STANDARD_ATARI = {"frame_skip": 4, "screen_size": 84, "terminal_on_life_loss": False}
"""The arguments of AtariPreprocessing with which we apply it ourselves."""

TABLE_ROWS_FILE = "table_rows.npy"
"""Beside a table that was imported in format 1: its row for each stored observation."""
MANY_STEPS = 2_000_000
_DAMAGED = "is missing or damaged. Import the table again"

ReadColumn = Callable[..., np.ndarray]
"""Reads one episode's array, given its path: a column's name, then any Dict or Tuple keys."""


class Space(BaseModel):
    type: str
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    subspaces: "dict[str, Space] | list[Space]" = []
    nvec: list[int] | list[list[int]] | list[list[list[int]]] = []
    n: int | tuple[int, ...] = 1

    @property
    def dimensions(self) -> tuple[int, ...]:
        if self.type == "MultiBinary":
            return tuple(np.atleast_1d(self.n).tolist())
        return np.array(self.nvec, object).shape if self.type == "MultiDiscrete" else self.shape


class _Wrapper(BaseModel):  # type: ignore[no-redef]  # the plugin adds its own kwargs
    name: str
    kwargs: dict[str, Any] | None = None

    def matters(self) -> bool:
        if self.name == "AtariPreprocessing":
            return not STANDARD_ATARI.items() <= (self.kwargs or {}).items()
        return self.name not in PASSIVE_WRAPPERS


class _EnvSpec(BaseModel):  # type: ignore[no-redef]  # the plugin adds its own kwargs
    id: str | None = None
    max_episode_steps: int | None = None
    kwargs: dict[str, Any] | None = None
    additional_wrappers: list[_Wrapper] | None = None

    def settings(self) -> dict[str, Any]:
        return {"id": self.id, "max_episode_steps": self.max_episode_steps} | (self.kwargs or {})


class _Metadata(BaseModel):
    observation_space: Json[Space]
    action_space: Json[Space]
    total_episodes: int
    total_steps: int = 0
    data_format: Literal["hdf5", "arrow", "parquet"] = "hdf5"
    dataset_id: str = ""
    env_spec: Json[_EnvSpec] = _EnvSpec()
    eval_env_spec: Json[_EnvSpec] = _EnvSpec()
    ref_min_score: float = math.nan
    ref_max_score: float = math.nan
    ref_source: str = "the dataset"
    target_episodes: tuple[int, ...] = ()
    endless: bool = False
    offrl: imported.About | None = None
    import_notes: tuple[str, ...] = ()
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()


def data_folder(path: Path) -> Path | None:
    """The folder with metadata.json, given it, the dataset's folder or the HDF5 file in it."""
    inner = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else []
    candidates = [path / "data", path, *inner]
    return next((each for each in candidates if (each / "metadata.json").is_file()), None)


def _metadata(file: Path) -> _Metadata:
    if isinstance(stored := read_json(file), dict):
        stored = {key: value for key, value in stored.items() if value not in (None, "")}
    try:
        return _Metadata.model_validate(stored)
    except ValidationError as error:
        problem = invalid_values("key", error, _Metadata.model_fields)
        raise OffrlError(f"metadata.json is not Minari's. {str(problem)[:300]}") from None


def read(folder: Path, declared: Declared) -> Dataset:
    metadata = _metadata(folder / "metadata.json")
    declared.require_no_keys("Minari's layout", but=() if metadata.offrl else ["action_masks"])
    if metadata.offrl:
        data = imported.read(folder, metadata.offrl, metadata.total_steps)
        data = replace(data, origin=replace(data.origin, name=printable(data.origin.name)))
        return declaring.declared(data, declared.discrete, declared.categories)
    seen = _Columns("observations", metadata.observation_space)
    taken = _Columns("actions", metadata.action_space)
    mask = tuple(filter(None, declared.keys.get("action_masks", "").split("/")))
    data = _recorded(folder, metadata, seen, taken, mask)
    width, parts = seen.width, () if () in seen.spaces else seen.parts
    schema = Schema(
        *(seen.words(), taken.words(), () if () in taken.spaces else taken.parts),
        mask_size=data.states[0].size - width if mask else 0,
    )
    counted = ("Discrete", "MultiDiscrete")
    columns = seen.columns_in(*counted), taken.columns_in(*counted, "MultiBinary")
    data = declaring.with_categories(replace(data, schema=schema), *columns)
    data = declaring.declared(data, declared.discrete, declared.categories, parts)
    if mask:
        return declaring.with_mask_columns(data, range(width, width + schema.mask_size))
    return declaring.with_mask_part(data, parts)


def _recorded(
    folder: Path, metadata: _Metadata, seen: "_Columns", taken: "_Columns", mask: tuple[str, ...]
) -> Dataset:
    observed = metadata.observation_space
    origin = _origin(metadata, folder, keys=() if () in seen.spaces else tuple(seen.spaces))
    count, steps, storage = metadata.total_episodes, metadata.total_steps, metadata.data_format
    store = _StateStore(steps, count) if _is_image(observed) or steps > MANY_STEPS else None
    if storage == "hdf5":
        stored = _hdf5_episodes(folder)
    else:
        from offrl.data.formats.minari_tables import table_episodes  # Polars is slow to load

        stored = table_episodes(folder, storage)
    episodes, early_flags = {}, []
    for number, column in stored:
        with prefixed(f"episode {number}"):
            episode, terminals = _episode(column, seen, taken, mask)
            episodes[number] = store.taking(episode) if store else episode
        early_flags.append(terminals)
    if len(episodes) != count:
        raise OffrlError(
            f"metadata.json counts {count} episodes but {len(episodes)} are stored. "
            "The copy may be incomplete."
        )

    data = Dataset.from_episodes(list(episodes.values()))
    if store:
        data = replace(data, states=store.states(len(data.states)))
    terminals = np.concatenate(early_flags)
    notes = list(metadata.import_notes)
    if origin.observation_names:
        data = _as_imported(data, origin, folder / TABLE_ROWS_FILE)
    elif short := [
        n for n, each in episodes.items() if len(each.observations) == len(each.rewards)
    ]:
        notes.append(
            f"The final observation is missing from {list_rows(np.array(short), 'episode')}: "
            "there are T observations for T actions, not T + 1."
        )
    if (early := np.flatnonzero(terminals & ~data.terminals)).size:
        notes.append(
            f"Terminal flags before the end of an episode, at {list_rows(early)}. "
            "The episodes stay whole, and no value is backed up across those steps."
        )
    terminals |= data.terminals
    return ended_if_bandit(replace(data, terminals=terminals, origin=origin, notes=tuple(notes)))


def _as_imported(data: Dataset, origin: Origin, file: Path) -> Dataset:
    """With the table's row numbers, and without the final observations that it never had."""
    with restated(f"{file.name} {_DAMAGED}", *npz.STREAM_ERRORS):
        numbers = np.load(file).astype(np.int64)
    named = len(origin.observation_names), len(origin.action_names), numbers.shape
    if named != (data.states[0].size, data.actions[0].size, (data.steps + data.episodes,)):
        raise OffrlError("its column names or row numbers do not fit its arrays. Import it again.")
    places = data.offsets[1:] + np.arange(data.episodes)
    is_real, next_rows = numbers[places] != UNKNOWN, data.next_rows.copy()
    next_rows[data.last_rows] = np.where(is_real, data.steps + np.cumsum(is_real) - 1, UNKNOWN)
    return replace(
        data,
        states=np.delete(data.states, data.steps + np.flatnonzero(~is_real), axis=0),
        next_rows=next_rows,
        table_rows=np.append(np.delete(numbers, places), numbers[places][is_real]),
    )


class _StateStore:
    """Puts large observations in their final place at once, since joining would double them."""

    def __init__(self, steps: int, episodes: int) -> None:
        self.steps, self.episodes, self.row, self.final_row = steps, episodes, 0, steps
        self.rows: np.ndarray | None = None

    def taking(self, episode: Episode) -> Episode:
        """`episode` with no observations left in it."""
        seen, steps = episode.observations, len(episode.rewards)
        if self.rows is None:
            require_size("observations", (self.steps + self.episodes) * seen[0].nbytes)
            self.rows = aligned_empty((self.steps + self.episodes, *seen.shape[1:]), seen.dtype)
        if (seen.dtype, seen.shape[1:]) != (self.rows.dtype, self.rows.shape[1:]):
            raise OffrlError("its observations have another type or shape than the first's.")
        if self.row + steps > self.steps or self.final_row == len(self.rows):
            raise OffrlError("metadata.json counts fewer steps or episodes than are stored.")
        self.rows[self.row : self.row + steps] = seen[:steps]
        self.rows[self.final_row : self.final_row + len(seen) - steps] = seen[steps:]
        self.row, self.final_row = self.row + steps, self.final_row + len(seen) - steps
        return replace(episode, observations=np.empty((len(seen), 0)))

    def states(self, count: int) -> np.ndarray:
        if self.rows is None or self.row != self.steps:
            raise OffrlError(f"metadata.json counts {self.steps} steps but {self.row} are stored.")
        return self.rows[:count]


def _is_image(space: Space) -> bool:
    """A frame, or anything else that Minari may have stored as JPEG."""
    shape = space.shape
    is_picture = len(shape) >= 2 and min(shape[:2]) >= 32 and shape[2:] in ((), (3,))
    return space.dtype == "uint8" and (is_picture or is_frame(shape, np.uint8))


def _leaves(space: Space, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Space]]:
    """The arrays in a space, in its own order."""
    if inner := space.subspaces:
        for key, part in inner.items() if isinstance(inner, dict) else enumerate(inner):
            yield from _leaves(part, (*path, key if isinstance(key, str) else f"{TUPLE_KEY}{key}"))
    elif path and _is_image(space):
        raise OffrlError(f"{'/'.join(path)!r} is an image, which must be the whole observation.")
    else:
        yield path, space


class _Columns:
    """Reads each episode's observations, or its actions, as one array of numbers."""

    def __init__(self, name: str, space: Space) -> None:
        self.name, self.spaces = name, dict(_leaves(space))
        self.parts = tuple(Part(path, leaf.dimensions) for path, leaf in self.spaces.items())
        self.places = dict(zip(self.spaces, part_columns(self.parts), strict=True))
        self.width = sum(map(len, self.places.values()))
        self._codes: dict[tuple[str, ...], dict[str, int]] = {}

    def read(self, column: ReadColumn) -> np.ndarray:
        arrays = [self._leaf(path, column(self.name, *path)) for path in self.spaces]
        if len({len(array) for array in arrays}) > 1:
            raise OffrlError(f"the parts of {self.name} have {[len(x) for x in arrays]} rows.")
        return arrays[0] if () in self.spaces else np.hstack([flatten(array) for array in arrays])

    def _leaf(self, path: tuple[str, ...], stored: np.ndarray) -> np.ndarray:
        if self.spaces[path].type == "Text":
            codes = self._codes.setdefault(path, {})
            words = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in stored.flat)
            stored = np.array([codes.setdefault(str(word), len(codes)) for word in words])
        return _shaped("/".join((self.name, *path)), stored, self.spaces[path])

    def words(self) -> tuple[Category, ...]:
        return tuple(Category(self.places[k][0], tuple(codes)) for k, codes in self._codes.items())

    def columns_in(self, *kinds: str) -> list[int]:
        return [
            n for path, own in self.places.items() if self.spaces[path].type in kinds for n in own
        ]


def _episode(
    column: ReadColumn, seen: _Columns, taken: _Columns, mask: tuple[str, ...]
) -> tuple[Episode, np.ndarray]:
    """One episode, and its terminal flag for every step."""
    observations = seen.read(column)
    if mask:
        allowed = as_numbers("/".join(mask), column(*mask))
        if len(allowed) != len(observations) or observations.dtype == np.uint8:
            raise OffrlError("a mask needs observation columns, and a row for each observation.")
        observations = np.hstack([flatten(observations), flatten(allowed)])
    terminals = as_flags("terminations", column("terminations"))
    timeouts = as_flags("truncations", column("truncations"))
    episode = Episode.checked(
        observations,
        taken.read(column),
        column("rewards"),
        terminated=bool(terminals[-1:].any()),
        truncated=bool(timeouts[-1:].any()),
    )
    require_rows(len(episode.rewards), terminations=terminals, truncations=timeouts)
    return episode, terminals


def _shaped(name: str, stored: np.ndarray, space: Space) -> np.ndarray:
    if _is_image(space) and len(stored):
        return _images(stored, space.shape)
    array = as_numbers(name, stored)
    shape = space.dimensions or (flatten(array).shape[1:] if space.type == "Box" else (1,))
    if flatten(array).shape[1] != np.prod(shape):
        raise OffrlError(f"{name!r} has shape {array.shape[1:]}, but its space says {shape}.")
    return array.reshape(len(array), *shape)


def _images(stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Older datasets hold raw frames without saying so, so their size tells them from JPEG."""
    is_raw = stored.dtype != object and stored[0].size == math.prod(shape)
    if is_raw and not is_atari_screen(shape):
        return stored.reshape(-1, *shape).astype(np.uint8, copy=False)
    frames = (row.reshape(shape) if is_raw else decoded(bytes(row), shape) for row in stored)
    kept = ATARI_SHAPE if is_atari_screen(shape) else shape
    require_size("observations", len(stored) * math.prod(kept))
    return np.fromiter(map(shrunk, frames) if kept != shape else frames, (np.uint8, kept))


def _hdf5_episodes(folder: Path) -> Iterator[tuple[int, ReadColumn]]:
    with open_hdf5(folder / "main_data.hdf5") as file:
        suffixes = (name.removeprefix("episode_") for name in names(file))
        for number in sorted(int(suffix) for suffix in suffixes if suffix.isdecimal()):
            yield number, partial(read_array, member(file, f"episode_{number}"))


def _origin(metadata: _Metadata, folder: Path, keys: tuple[tuple[str, ...], ...]) -> Origin:
    collected = metadata.env_spec
    evaluated = metadata.eval_env_spec if metadata.eval_env_spec.id else collected
    notes, kwargs, before = [], dict(evaluated.kwargs or {}), collected.settings()
    if maze := _unmirrored(kwargs.get("maze_map"), before.get("maze_map")):
        kwargs["maze_map"] = maze
        notes.append(
            "The evaluation maze that the data names is a mirror image of the maze that it was "
            "collected in. It is turned back, with its start and goal."
        )
    after = evaluated.settings() | kwargs
    notes += [
        f"The data was collected with {key} = {before.get(key)!r}; "
        f"its evaluation environment has {after.get(key)!r}."
        for key in sorted(before.keys() | after.keys())
        if collected.id and before.get(key) != after.get(key)
    ]
    if wrappers := tuple(x.name for x in evaluated.additional_wrappers or () if x.matters()):
        notes.append(f"The data names wrappers that are not applied: {', '.join(wrappers)}.")
    low, high = metadata.ref_min_score, metadata.ref_max_score
    references = (low, high) if -np.inf < low < high < np.inf else None
    with restated("metadata.json names a target episode that it does not count", IndexError):
        targets = tuple(range(metadata.total_episodes)[n] for n in metadata.target_episodes)
    return Origin(
        name=printable(metadata.dataset_id or folder.resolve().parent.name),
        env=evaluated.id,
        env_kwargs=kwargs,
        max_episode_steps=evaluated.max_episode_steps,
        reference_returns=references,
        reference_source=metadata.ref_source if references else None,
        describes_env=bool(evaluated.model_fields_set or references),
        observation_keys=keys,
        wrappers=wrappers,
        env_notes=tuple(notes),
        endless=metadata.endless,
        observation_names=metadata.observation_names,
        action_names=metadata.action_names,
        targets=targets,
    )


def _unmirrored(maze: Any, collected: Any) -> list[list[Any]] | None:
    """`maze` flipped so that its walls are those of `collected`, if they are not already."""
    if not (maze and collected):
        return None
    cells, walls = np.array(maze, object), np.array(collected, object) == 1
    flips = (
        (cells, cells[:, ::-1], cells[::-1], cells[::-1, ::-1], cells.T) if cells.ndim == 2 else ()
    )
    fitting = next((each for each in flips if np.array_equal(each == 1, walls)), cells)
    return None if fitting is cells else fitting.tolist()
