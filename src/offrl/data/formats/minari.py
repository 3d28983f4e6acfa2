"""Minari folders, read directly: Minari's own loader can run code that the metadata names."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from offrl.data.columns import as_flags, as_numbers, flatten, list_rows, require_rows
from offrl.data.dataset import Dataset, Episode, Origin
from offrl.data.formats.hdf5 import member, open_hdf5, read_array
from offrl.errors import OffrlError, prefixed
from offrl.files import read_json

PASSIVE_WRAPPERS = ("DataCollector", "RecordEpisodeStatistics", "RecordVideo", "TimeLimit")

Space = dict[str, Any]
ReadColumn = Callable[..., np.ndarray]
"""Reads one episode's array, given its path: a column's name, then any Dict or Tuple keys."""


def data_folder(path: Path) -> Path | None:
    """The folder with metadata.json, given it, the dataset's folder or the HDF5 file in it."""
    inner = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else []
    candidates = [path / "data", path, *inner]
    return next((each for each in candidates if (each / "metadata.json").is_file()), None)


def read(folder: Path) -> Dataset:
    metadata = read_json(folder / "metadata.json")
    try:
        observed, acted = (json.loads(metadata[f"{k}_space"]) for k in ("observation", "action"))
        parts = dict(_leaves(observed))
        discrete = acted["type"] == "Discrete"
        origin = _origin(metadata, folder, keys=() if () in parts else tuple(parts))
        count = int(metadata["total_episodes"])
    except OffrlError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise OffrlError(
            f"metadata.json is not Minari's, or lacks a space or a count ({error!r})."
        ) from error
    if not discrete and acted["type"] != "Box":
        raise OffrlError(f"{acted['type']} actions are not supported, only Box and Discrete.")

    storage = metadata.get("data_format", "hdf5")
    if storage not in ("hdf5", "arrow", "parquet"):
        raise OffrlError(f"data_format is {storage!r}; Minari's are hdf5, arrow and parquet.")
    stored = _hdf5_episodes(folder) if storage == "hdf5" else _table_episodes(folder, storage)
    episodes, early_flags = {}, []
    for number, column in stored:
        with prefixed(f"episode {number}"):
            episodes[number], terminals = _episode(column, parts, acted)
        early_flags.append(terminals)
    if len(episodes) != count:
        raise OffrlError(
            f"metadata.json counts {count} episodes but {len(episodes)} are stored. "
            "The copy may be incomplete."
        )

    data = Dataset.from_episodes(list(episodes.values()), discrete=discrete)
    terminals = np.concatenate(early_flags)
    notes = []
    if short := [n for n, each in episodes.items() if len(each.observations) == len(each.rewards)]:
        notes.append(
            f"The final observation is missing from {list_rows(np.array(short), 'episode')}: "
            "there are T observations for T actions, not T + 1."
        )
    if (early := np.flatnonzero(terminals & ~data.terminals)).size:
        notes.append(
            f"Terminal flags before the end of an episode, at {list_rows(early)}. "
            "The episodes stay whole, and no value is backed up across those steps."
        )
    return replace(data, terminals=terminals, origin=origin, notes=tuple(notes))


def _leaves(space: Space, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Space]]:
    """The arrays in an observation space, in the space's own order."""
    if space["type"] == "Dict":
        for key, part in space["subspaces"].items():
            yield from _leaves(part, (*path, key))
    elif space["type"] == "Tuple":
        for index, part in enumerate(space["subspaces"]):
            yield from _leaves(part, (*path, f"_index_{index}"))
    elif space["type"] == "Text":
        raise OffrlError("Text observations are not supported.")
    elif space.get("dtype") == "uint8" and len(space.get("shape", ())) >= 2:
        raise OffrlError("image observations are not supported, only vectors of numbers.")
    else:
        yield path, space


def _episode(
    column: ReadColumn, parts: dict[tuple[str, ...], Space], acted: Space
) -> tuple[Episode, np.ndarray]:
    """One episode, and its terminal flag for every step."""
    arrays = [
        _shaped("/".join(("observations", *path)), column("observations", *path), space)
        for path, space in parts.items()
    ]
    if len({len(array) for array in arrays}) > 1:
        raise OffrlError(f"the observation's parts have {[len(each) for each in arrays]} rows.")
    terminals = as_flags("terminations", column("terminations"))
    timeouts = as_flags("truncations", column("truncations"))
    episode = Episode.checked(
        arrays[0] if () in parts else np.hstack([flatten(array) for array in arrays]),
        _shaped("actions", column("actions"), acted),
        column("rewards"),
        terminated=bool(terminals[-1:].any()),
        truncated=bool(timeouts[-1:].any()),
    )
    require_rows(len(episode.rewards), terminations=terminals, truncations=timeouts)
    return episode, terminals


def _shaped(name: str, stored: np.ndarray, space: Space) -> np.ndarray:
    array = as_numbers(name, stored)
    shape = tuple(space.get("shape") or flatten(array).shape[1:])
    if flatten(array).shape[1] != np.prod(shape):
        raise OffrlError(f"{name!r} has shape {array.shape[1:]}, but its space says {shape}.")
    return array.reshape(len(array), *shape)


def _hdf5_episodes(folder: Path) -> Iterator[tuple[int, ReadColumn]]:
    with open_hdf5(folder / "main_data.hdf5") as file:
        suffixes = (name.removeprefix("episode_") for name in file)
        for number in sorted(int(suffix) for suffix in suffixes if suffix.isdecimal()):
            yield number, partial(read_array, member(file, f"episode_{number}"))


def _table_episodes(folder: Path, storage: str) -> Iterator[tuple[int, ReadColumn]]:
    read_table = pl.read_ipc if storage == "arrow" else pl.read_parquet
    for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
        paths = sorted((folder / str(number)).glob(f"[!._]*.{storage}"))
        try:
            table = pl.concat([read_table(path.read_bytes()) for path in paths])
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError) as e:
            raise OffrlError(f"episode {number} is missing, cut short or damaged ({e}).") from e
        yield number, partial(_table_column, table)


def _table_column(table: pl.DataFrame, name: str, *keys: str) -> np.ndarray:
    try:
        series = table[name]
        for key in keys:
            series = series.struct.field(key.removeprefix("_index_"))
    except pl.exceptions.PolarsError as error:
        raise OffrlError(f"{'/'.join((name, *keys))!r} is missing.") from error
    # Every column has a row for the final observation; in the others that row is padding.
    return series.to_numpy() if name == "observations" else series.to_numpy()[:-1]


def _origin(metadata: dict[str, Any], folder: Path, keys: tuple[tuple[str, ...], ...]) -> Origin:
    collected = json.loads(metadata.get("env_spec") or "{}")
    evaluated = json.loads(metadata.get("eval_env_spec") or "{}") or collected
    before, after = _env_settings(collected), _env_settings(evaluated)
    notes = [
        f"The data was collected with {key} = {before.get(key)!r}; "
        f"its evaluation environment has {after.get(key)!r}."
        for key in sorted(before.keys() | after.keys())
        if collected and before.get(key) != after.get(key)
    ]
    named = (str(each["name"]) for each in evaluated.get("additional_wrappers") or ())
    if wrappers := tuple(name for name in named if name not in PASSIVE_WRAPPERS):
        notes.append(f"The data names wrappers that are not applied: {', '.join(wrappers)}.")
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    references = None
    if low is not None and high is not None and -np.inf < float(low) < float(high) < np.inf:
        references = float(low), float(high)
    return Origin(
        name=str(metadata.get("dataset_id") or folder.resolve().parent.name),
        env=evaluated.get("id"),
        env_kwargs=dict(evaluated.get("kwargs") or {}),
        max_episode_steps=evaluated.get("max_episode_steps"),
        reference_returns=references,
        reference_source=str(metadata.get("ref_source") or "the dataset") if references else None,
        describes_env=bool(evaluated or references),
        observation_keys=keys,
        wrappers=wrappers,
        env_notes=tuple(notes),
    )


def _env_settings(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: spec.get(key) for key in ("id", "max_episode_steps")} | (spec.get("kwargs") or {})
