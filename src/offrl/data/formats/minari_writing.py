"""Writing datasets that Minari itself loads."""

import io
import json
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import h5py
import numpy as np

from offrl.data.frames import is_frame
from offrl.data.parts import TUPLE_KEY
from offrl.runtime.errors import OffrlError

MINARI_VERSION = "0.5.3"
"""The layout has not changed since, and Minari refuses versions later than its own."""
# h5py's own layer takes several times as long as these calls, which shows with many episodes.
_UNDATED, _UNDATED_GROUP = map(h5py.h5p.create, (h5py.h5p.DATASET_CREATE, h5py.h5p.GROUP_CREATE))
_UNDATED.set_obj_track_times(False)
_UNDATED_GROUP.set_obj_track_times(False)
_UNDATED_GROUP.set_link_creation_order(h5py.h5p.CRT_ORDER_TRACKED)  # makes a group compact
_SCALAR = h5py.h5s.create(h5py.h5s.SCALAR)
_stored_type = cache(partial(h5py.h5t.py_create, logical=True))
_stored_shape = lru_cache(h5py.h5s.create_simple)


class Recording(NamedTuple):
    """One episode as its environment gave it: T + 1 observations, nested as their space is."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    seed: int | None
    is_finished: bool = True
    """If it did not terminate, it met its time limit."""
    flags: Mapping[str, np.ndarray] | None = None
    """Each step's terminations and truncations, if it is several episodes in a row."""


def write(
    folder: Path,
    episodes: Iterable[Recording],
    observation_space: gym.Space,
    action_space: gym.Space,
    metadata: Mapping[str, Any],
) -> None:
    described = {
        "observation_space": json.dumps(describe_space(observation_space)),
        "action_space": json.dumps(describe_space(action_space)),
    }
    (folder / "data").mkdir(parents=True)
    arrays = folder / "data" / "main_data.hdf5"
    lengths = []
    flags: dict[tuple[int, bool], bytes] = {}  # alike in many episodes, so stored once and linked
    content = io.BytesIO()  # since HDF5 crashes the process if a write to the disk fails
    with h5py.File(content, "w", track_order=True) as file:
        for number, episode in enumerate(episodes):
            path, steps = f"episode_{number}".encode(), len(episode.rewards)
            group = h5py.Group(h5py.h5g.create(file.id, path, gcpl=_UNDATED_GROUP))
            for key, value in {"id": number, "total_steps": steps, "seed": episode.seed}.items():
                if value is not None:
                    attribute = h5py.h5a.create(group.id, key.encode(), h5py.h5t.STD_I64LE, _SCALAR)
                    attribute.write(np.array(value, np.int64), h5py.h5t.NATIVE_INT64)
            for name in ("observations", "actions", "rewards"):
                _store(group, name, getattr(episode, name))
            for name in ("terminations", "truncations"):
                is_set = episode.is_finished and episode.terminated == (name == "terminations")
                if episode.flags:
                    _store(group, name, episode.flags[name])
                elif (steps, is_set) in flags:
                    group.id.links.create_hard(name.encode(), file.id, flags[steps, is_set])
                else:
                    _store(group, name, is_set & (np.arange(steps) == steps - 1))
                    flags[steps, is_set] = b"/".join([path, name.encode()])
            lengths.append(steps)
    arrays.write_bytes(content.getbuffer())
    counted = {
        "total_episodes": len(lengths),
        "total_steps": sum(lengths),
        "dataset_size": round(arrays.stat().st_size / 1e6, 1),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": MINARI_VERSION,
    }
    (folder / "data" / "metadata.json").write_text(json.dumps({**metadata, **counted, **described}))


def describe_space(space: gym.Space) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Box):
        limits = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", "dtype": str(space.dtype), "shape": list(space.shape), **limits}
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", "dtype": "int64", "start": int(space.start), "n": int(space.n)}
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "subspaces": {k: describe_space(v) for k, v in space.items()}}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "subspaces": [describe_space(part) for part in space]}
    raise OffrlError(f"Cannot record {space}: only Box, Discrete, Dict and Tuple spaces.")


def _store(group: h5py.Group, name: str, values: Any) -> None:
    if isinstance(values, tuple):
        values = {f"{TUPLE_KEY}{index}": part for index, part in enumerate(values)}
    if isinstance(values, Mapping):
        for key, part in values.items():
            _store(group.require_group(name), key, part)
    elif is_frame(values.shape[1:], values.dtype):
        group.create_dataset(name, data=values, chunks=(1, *values.shape[1:]), compression="lzf")
    else:
        kind, shape = _stored_type(values.dtype), _stored_shape(values.shape)
        stored = h5py.h5d.create(group.id, name.encode(), kind, shape, _UNDATED)
        stored.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(values), kind)
