"""Gymnasium's spaces beside the data's columns: which is which, and what fits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offrl.data.parts import TUPLE_KEY, Part, nested, part_columns
from offrl.data.schema import Path, Schema
from offrl.envs.task import Layout
from offrl.runtime.errors import OffrlError

Misfit = Callable[[str], OffrlError]
Placed = dict[Path, tuple[Any, range]]
"""Each simple space within an action space, and the data's columns for it."""

COUNTED = gym.spaces.Discrete | gym.spaces.MultiDiscrete


def leaves(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, gym.spaces.Dict):
        for key, part in space.items():
            yield from leaves(part, (*path, key))
    elif isinstance(space, gym.spaces.Tuple):
        for index, part in enumerate(space):
            yield from leaves(part, (*path, f"{TUPLE_KEY}{index}"))
    else:
        yield path, space


def placed(space: gym.Space, names: Sequence[str], schema: Schema) -> Placed | None:
    """None for a Dict whose keys the data does not name, since their order would be a guess."""
    found = dict(leaves(space))
    order = [part.path for part in schema.action_parts] or list(found)
    if isinstance(space, gym.spaces.Dict) and not schema.action_parts:
        order = list(dict.fromkeys((name.partition("[")[0],) for name in names))
    if set(order) != found.keys():
        return None
    columns = part_columns([Part(path, found[path].shape or ()) for path in order])
    return {path: (found[path], own) for path, own in zip(order, columns, strict=True)}


def as_taken(actions: Any, space: Any) -> np.ndarray:
    """Within a Box's limits, and of the space's type."""
    if isinstance(space, gym.spaces.Box):
        actions = (actions.round() if is_whole_box(space) else actions).clip(space.low, space.high)
    return actions.astype(space.dtype)


def is_whole_box(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and np.dtype(space.dtype).kind != "f"


def for_env(actions: np.ndarray, space: Any, layout: Layout) -> Any:
    """A policy's rows of numbers, each as the environment takes it."""
    count, words = len(actions), layout.schema.categories("action")
    if space.shape is not None:
        return as_taken(actions.reshape(count, *space.shape), space)
    rows, parts = actions.reshape(count, -1), {}
    for path, (leaf, own) in (
        placed(space, layout.origin.action_names, layout.schema) or {}
    ).items():
        if isinstance(leaf, gym.spaces.Text):
            parts[path] = [words[own[0]].by_code[int(code)] for code in rows[:, own[0]]]
        else:
            parts[path] = list(as_taken(rows[:, own].reshape(count, *leaf.shape), leaf))
    return [nested({path: own[n] for path, own in parts.items()}) for n in range(count)]


def action_notes(env: str, space: gym.Space, layout: Layout, misfit: Misfit) -> list[str]:
    """Raises unless `space` can take all the actions of a policy with this layout."""
    parts = placed(space, layout.origin.action_names, layout.schema)
    if parts is None:
        raise misfit(f"its actions are {space}, and the data's have other parts or names")
    size = sum(len(columns) for _, columns in parts.values())
    is_box = isinstance(space, gym.spaces.Box) and not layout.discrete
    if size != len(layout.action_low) or (is_box and (space.shape or (1,)) != layout.action_shape):
        shape = (size,) if space.shape is None else space.shape
        raise misfit(f"its actions have shape {shape}, the data's {layout.action_shape}")
    return [note for part in parts.values() for note in _leaf_notes(env, *part, layout, misfit)]


def _leaf_notes(env: str, leaf: Any, columns: range, layout: Layout, misfit: Misfit) -> list[str]:
    categories = layout.schema.categories("action")
    has_words = any(n in categories and categories[n].needs_words for n in columns)
    if isinstance(leaf, gym.spaces.Text):
        if columns[0] not in categories or not categories[columns[0]].has_words:
            raise misfit(f"its actions are {leaf}, and the data's are no words")
        return []
    if has_words:
        raise misfit(f"its actions are {leaf}, and the data's are words, which need a Text space")
    logged_low, logged_high = np.array([layout.action_low, layout.action_high])[:, columns]
    logged = f"actions from {logged_low.min():g} to {logged_high.max():g} are logged"
    if not isinstance(leaf, gym.spaces.Box):
        is_discrete = layout.discrete or set(columns) <= set(layout.discrete_columns)
        if not is_discrete:
            raise misfit(f"its actions are {leaf}, and the data's are not declared discrete")
        ends = (x.reshape(leaf.shape).astype(leaf.dtype)[()] for x in (logged_low, logged_high))
        if not all(end in leaf for end in ends):
            raise misfit(f"{logged}, and it takes {leaf}")
        return []
    if layout.discrete and not (categories or is_whole_box(leaf)):
        raise misfit(f"its actions are {leaf}, and the data's are discrete")
    low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
    ranges = f"{logged}, and it takes {low.min():g} to {high.max():g}"
    beyond = np.maximum(low - logged_low, logged_high - high) / np.maximum(high - low, 1e-12)
    # Unclipped exploration noise overshoots a little; other units overshoot by far.
    if (beyond > 4).any() or (logged_low > high).any() or (logged_high < low).any():
        raise misfit(ranges)
    return [f"Actions are clipped for {env}: {ranges}."] if (beyond > 0.01).any() else []


def counted_marks(space: gym.Space) -> Any:
    """Something shaped as a member of `space`, that is 1 within its `COUNTED` spaces."""
    marks = {p: np.full(x.shape or (), float(isinstance(x, COUNTED))) for p, x in leaves(space)}
    return nested(marks)
