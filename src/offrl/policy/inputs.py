"""Checking the observations and examples that a user hands to a policy."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from offrl.data.columns import as_numbers, as_scalars
from offrl.data.hindsight import Example
from offrl.envs.making import as_logged, as_reward, labelled
from offrl.envs.task import Layout
from offrl.runtime.errors import OffrlError, prefixed


def checked_observation(observation: Any, layout: Layout) -> np.ndarray:
    if _is_from_reset(observation, layout):
        raise OffrlError("reset gives a pair. Pass its first part: observation, _ = env.reset().")
    values = as_logged(observation, layout)
    if values.shape != layout.observation_shape:
        raise OffrlError(
            f"The observation has shape {values.shape}, but this policy was trained on "
            f"{layout.observation_shape}."
        )
    if layout.has_frames and values.dtype.kind not in "iu":
        raise OffrlError(f"A frame is whole numbers from 0 to 255, not {values.dtype}.")
    if values.dtype.kind not in "biuf":
        raise OffrlError(f"The observation must be numbers, not {values.dtype}.")
    if np.count_nonzero(finite := np.isfinite(values)) < values.size:
        raise OffrlError(f"The observation is not finite at column {finite.argmin()}.")
    return values


def _is_from_reset(given: Any, layout: Layout) -> bool:
    is_pair = type(given) is tuple and len(given) == 2 and isinstance(given[1], Mapping)
    return is_pair and all(path[0] != "_index_1" for path in layout.origin.observation_keys)


def checked_reward(reward: Any) -> np.ndarray:
    if not math.isfinite(value := 0.0 if reward is None else as_reward(reward)):
        raise OffrlError(f"The reward must be finite, not {reward}.")
    return np.array([value])


def as_example(target: Any, layout: Layout) -> Example:
    """Of one observation, several, an `Example`, or a dict with its fields."""
    if isinstance(target, Mapping) and "observations" in target:
        target = Example._make(target.get(name) for name in Example._fields)
    observations, actions, rewards = target if isinstance(target, Example) else Example(target)
    with prefixed("target"):
        seen = _observations(observations, layout)
        taken = None if actions is None else as_numbers("actions", actions)
        earned = None if rewards is None else as_scalars("rewards", rewards)
        if taken is not None and taken.shape[1:] != (layout.action_shape or (1,)):
            raise OffrlError(f"actions have shape {taken.shape[1:]}, not {layout.action_shape}.")
        steps = {len(each) for each in (taken, earned) if each is not None} or {len(seen)}
        if len(steps) > 1 or len(seen) - min(steps) not in (0, 1):
            raise OffrlError("its observations, actions and rewards have unequal lengths.")
    if taken is not None and layout.discrete:
        taken = taken[:, 0].astype(np.int64)
    return Example(seen[: min(steps)], taken, earned)


def _observations(given: Any, layout: Layout) -> np.ndarray:
    shape = layout.observation_shape
    if (row := labelled(given, layout)) is not None:
        is_table = hasattr(given, "columns") or isinstance(given, np.ndarray)
        rows = (
            zip(*(np.atleast_1d(x) for x in row.values()), strict=True)
            if is_table
            else [row.values()]
        )
        given = [dict(zip(row, each, strict=True)) for each in rows]
    elif not (isinstance(given, list) and given and labelled(given[0], layout) is not None):
        given = as_numbers("observations", [given])[0]
        is_several = given.ndim > len(shape) or shape == (1,)
        given = given if is_several else given[None]
    return np.array([checked_observation(each, layout) for each in given])
