"""The pickled lists of episodes that the Decision Transformer code and many courses use."""

from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.columns import as_numbers, missing_key, require_rows
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl, unpickling
from offrl.runtime.errors import OffrlError, prefixed, restated

SPELLINGS = {
    "observations": ("observations", "observation"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "dones", "done"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated"),
}
REQUIRED = ("observations", "actions", "rewards")


def read(path: Path) -> Dataset:
    stored = unpickling.load(path)
    if not (stored and isinstance(stored, list | tuple) and all(type(x) is dict for x in stored)):
        raise OffrlError("it should hold a list of episodes, each a dict of arrays.")
    # A pickle can repeat a reference without repeating its bytes.
    allowance = [8 * path.stat().st_size]
    episodes: list[dict[str, np.ndarray]] = []
    for number, each in enumerate(stored):
        with prefixed(f"episode {number}"):
            episodes.append(_columns(each, allowance))
            shapes = [{k: v.shape[1:] for k, v in episodes[i].items()} for i in (-1, 0)]
            if shapes[0] != shapes[1]:
                raise OffrlError(f"its steps have {shapes[0]}, but the first's have {shapes[1]}.")
    ends = [np.arange(len(each["rewards"]))[::-1] == 0 for each in episodes]
    columns = {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}
    return Dataset.from_arrays(
        **columns, episode_ends=np.concatenate(ends), copy=False, discrete=False, in_order=False
    )


def _columns(episode: dict[Any, Any], allowance: list[int]) -> dict[str, np.ndarray]:
    columns = {}
    for name, spellings in (SPELLINGS | {"next_observations": (d4rl.next_key(episode),)}).items():
        if key := next((each for each in spellings if each and each in episode), None):
            columns[name] = as_numbers(key, _unpacked(episode[key], allowance))
        elif name in REQUIRED:
            raise missing_key(name, episode)
    steps = len(columns["rewards"])
    if len(seen := columns["observations"]) == steps + 1:
        columns = {"next_observations": seen[1:]} | columns | {"observations": seen[:-1]}
    require_rows(steps, **columns)
    return columns


def _unpacked(values: Any, allowance: list[int], depth: int = 0) -> Any:
    """Nested lists with their arrays made real, while the file's size can account for them."""
    is_list = isinstance(values, list | tuple)
    with restated("an array cannot be read", TypeError, ValueError):
        array = None if is_list else np.asarray(values)
    allowance[0] -= 1 if array is None else max(array.size, 1)
    if allowance[0] < 0 or depth > 8:
        raise OffrlError("it unpacks to more than 8 values per byte, or 8 levels of lists.")
    return [_unpacked(each, allowance, depth + 1) for each in values] if is_list else array
