"""The DQN Replay dataset: checkpoints of Dopamine's replay buffer, each a ring of steps.

A checkpoint is one gzipped .npy file per column. Every episode in it follows a few blank frames,
which pad its first stack. A game's 50 checkpoints hold 350 GB, so only a part is read.
"""

import gzip
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from offrl.data.blocks import aligned_empty
from offrl.data.columns import as_flags, as_scalars, require_rows, require_size, size_as_numbers
from offrl.data.dataset import Dataset, Origin
from offrl.data.formats.npz import STREAM_ERRORS, array_header
from offrl.data.frames import ATARI_SHAPE
from offrl.runtime.errors import OffrlError, prefixed, restated

DEFAULT_STEPS = 500_000
"""The 1% that the Decision Transformer papers use."""
_FRAMES_FILE = re.compile(r"\$store\$_observation_ckpt\.(\d+)\.gz")
_NOTES = (
    "The logged rewards are clipped to ±1, and target returns are counted so. Scores are not.",
    "The data was played with sticky actions. As in the papers, evaluation has none.",
)
_reading = partial(restated, "cut short, or not a gzipped array of numbers", *STREAM_ERRORS)


def checkpoints(path: Path) -> list[Path]:
    """The files of frames, given one of them, their folder `replay_logs` or the folder above."""
    candidates = [path] if path.is_file() else [*path.glob("*"), *path.glob("replay_logs/*")]
    found = {int(m[1]): each for each in candidates if (m := _FRAMES_FILE.fullmatch(each.name))}
    return [found[number] for number in sorted(found)]


def read(files: list[Path], steps: int = DEFAULT_STEPS) -> Dataset:
    """About `steps` steps: whole episodes from the start of each checkpoint, in equal shares."""
    plans, planned = [], 0
    for done, file in enumerate(files, 1):
        columns = {name: _column(file, name) for name in ("action", "reward", "terminal")}
        spans = []
        for start, stop in _spans(file, columns):
            if planned >= steps * done // len(files):
                break
            spans.append((start, stop))
            planned += stop - start
        plans.append((file, columns, spans))

    require_size("observations", planned * ATARI_SHAPE[0] * ATARI_SHAPE[1])
    frames, filled = aligned_empty((planned, *ATARI_SHAPE)), 0
    kept: dict[str, list[np.ndarray]] = {"action": [], "reward": [], "terminal": []}
    for file, columns, spans in plans:
        for stop, episode in _episodes(file, spans):
            frames[filled : (filled := filled + len(episode))] = episode
            for name, parts in kept.items():
                parts.append(columns[name][stop - len(episode) : stop].copy())
    if filled == 0:
        raise OffrlError("it holds no whole episode.")
    actions, rewards, terminals = map(np.concatenate, kept.values())
    return Dataset.from_arrays(
        observations=frames[:filled],
        actions=actions,
        rewards=rewards,
        terminals=terminals,
        timeouts=np.zeros(filled, bool),
        episode_ends=terminals,
        discrete=True,
    )


def origin_of(file: Path) -> Origin:
    """The published folders are GAME/RUN/replay_logs."""
    match = re.search(r"/([A-Z]\w+)/(\d)/replay_logs$", file.resolve().parent.as_posix())
    return Origin(
        name=f"dqn-replay-{match[1]}-{match[2]}".lower() if match else "dqn-replay",
        env=f"ALE/{match[1]}-v5" if match else None,
        env_kwargs={"repeat_action_probability": 0.0},
        env_notes=_NOTES,
        reward_limit=1.0,
    )


@contextmanager
def _opened(file: Path) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
    """The stream at its first value, with the array's shape and type."""
    with prefixed(file.name):
        if not file.is_file():
            raise OffrlError("this file of the checkpoint is missing.")
        stream: Any
        with gzip.open(file) as stream:
            with _reading():
                shape, dtype = array_header(stream)
            yield stream, shape, dtype


def _column(frames_file: Path, name: str) -> np.ndarray:
    stem = name if name == "add_count" else f"$store$_{name}"
    file = frames_file.with_name(frames_file.name.replace("$store$_observation", stem))
    with _opened(file) as (stream, shape, dtype):
        require_size(name, size_as_numbers(shape, dtype))
        size = math.prod(shape) * dtype.itemsize
        with _reading():
            values = np.frombuffer(stream.read(size), dtype).reshape(shape or 1)
        return as_flags(name, values) if name == "terminal" else as_scalars(name, values)


def _spans(file: Path, columns: dict[str, np.ndarray]) -> Iterator[tuple[int, int]]:
    """The rows up to each terminal flag, but for those that the ring's cursor has cut into."""
    capacity = len(columns["reward"])
    require_rows(capacity, actions=columns["action"], terminals=columns["terminal"])
    cursor = int(_column(file, "add_count")[0]) % max(capacity, 1)
    for start, stop in pairwise([0, *np.flatnonzero(columns["terminal"]) + 1]):
        if not start <= cursor < stop or cursor == 0:
            yield int(start), int(stop)


def _episodes(file: Path, spans: list[tuple[int, int]]) -> Iterator[tuple[int, np.ndarray]]:
    """Each span's end, and its frames without the blank ones before them."""
    with _opened(file) as (stream, shape, dtype):
        if shape[1:] != ATARI_SHAPE or dtype != np.uint8:
            raise OffrlError(f"its frames are {dtype} of shape {shape[1:]}, not 84 × 84 bytes.")
        first, size = stream.tell(), ATARI_SHAPE[0] * ATARI_SHAPE[1]
        for start, stop in spans:
            with _reading():
                stream.seek(first + start * size)
                frames = np.frombuffer(stream.read((stop - start) * size), np.uint8)
                frames = frames.reshape(stop - start, *ATARI_SHAPE)
            blank = int(frames[:8].any(axis=(1, 2)).argmax())
            if blank or start:  # else it began in the checkpoint before
                yield stop, frames[blank:]
