"""Checking the observations and examples that a user hands to a policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offrl.data.columns import as_numbers, as_scalars
from offrl.data.hindsight import Example
from offrl.data.parts import TUPLE_KEY, leaves
from offrl.data.scaling import Scaling
from offrl.data.schema import Schema
from offrl.envs.making import as_reward
from offrl.envs.observations import as_logged, column_name, labelled, laid_out
from offrl.envs.task import Layout
from offrl.runtime.errors import OffrlError, prefixed, printable


def checked_observation(
    observation: Any, layout: Layout, allowed: Any = None, may_lack: bool = False
) -> np.ndarray:
    """With `may_lack`, a reading may be None or not finite."""
    if may_lack:
        observation = _with_gaps_as_nan(observation, layout)
    if _is_from_reset(observation, layout):
        raise OffrlError("reset gives a pair. Pass its first part: observation, _ = env.reset().")
    size = layout.schema.mask_size
    if allowed is not None and not size:
        raise OffrlError(
            "This policy reads its mask from the observation, so give no `allowed`."
            if layout.schema.masks
            else "This policy was trained on logs with no mask, so it takes no `allowed`."
        )
    if allowed is not None and np.size(allowed) != size:
        raise OffrlError(f"`allowed` is a 0 or a 1 for each of the {size} actions, not {allowed}.")
    values = as_logged(observation, layout, allowed)
    if size and allowed is None and values.size + size == layout.observation_shape[0]:
        raise OffrlError(
            "This policy needs to know what is allowed: act(observation, allowed=mask)."
        )
    if values.shape != layout.observation_shape:
        raise OffrlError(
            f"The observation has shape {values.shape}, but this policy was trained on "
            f"{layout.observation_shape}."
        )
    if layout.has_frames and values.dtype.kind not in "iu":
        raise OffrlError(f"A frame is whole numbers from 0 to 255, not {values.dtype}.")
    if values.dtype.kind not in "biuf":
        raise OffrlError(f"The observation must be numbers, not {values.dtype}.")
    if not may_lack and np.count_nonzero(finite := np.isfinite(values)) < values.size:
        raise OffrlError(f"The observation is not finite at column {finite.argmin()}.")
    for mask in layout.schema.masks:
        if values.flat[mask.column] not in (0, 1):
            raise OffrlError(f"A mask is 1 or 0, not {values.flat[mask.column]:g}.")
    return values


def _with_gaps_as_nan(given: Any, layout: Layout) -> Any:
    if (row := labelled(given, layout.origin)) is not None:
        return {name: np.nan if value is None else value for name, value in row.items()}
    if isinstance(given, list | tuple):
        return type(given)(np.nan if value is None else value for value in given)
    return np.nan if given is None else given


def checked_action(action: Any, layout: Layout) -> np.ndarray:
    """Flat, with labels as their codes. NaN stands for the policy's own."""
    size = math.prod(layout.action_shape)
    codes = coded_action(action, layout.origin.action_names, layout.schema)
    if codes.size != size:
        names = f" ({', '.join(layout.origin.action_names)})" if layout.origin.action_names else ""
        raise OffrlError(
            f"`applied` is the last action, of {size} value{'s' * (size > 1)}{names}, not "
            f"{printable(repr(action))[:60]}."
        )
    return codes


def coded_action(given: Any, names: Sequence[str], schema: Schema) -> np.ndarray:
    """A number, a label, a list or a dict as a flat row. It is empty if `given` is no action."""
    try:
        if isinstance(given, Mapping):
            parts = {} if names else dict(leaves("action", given))
            given = [given[name] for name in names] or [
                x for part in schema.action_parts for x in parts[part.path].ravel()
            ]
        cells = np.ravel(np.array(given, object if schema.actions else float))
        for category in schema.actions:
            cells[category.column] = category.code_of(cells[category.column])
        return cells.astype(float)
    except (TypeError, ValueError, LookupError):
        return np.zeros(0)


def require_known_labels(given: Any, values: np.ndarray, layout: Layout, scaling: Scaling) -> None:
    """`values` are the observation `given`, as checked."""
    unseen = scaling.unseen_columns(values) if scaling.levels.size else np.arange(0)
    for column in unseen[np.isfinite(values.ravel()[unseen])].tolist():
        (label,) = laid_out(given, layout.origin, has_labels=True).ravel()[[column]].tolist()
        category = layout.schema.categories("observation")[column]
        codes = scaling.levels[scaling.columns == column].astype(int).tolist()
        logged = replace(category, labels=tuple(category.by_code[code] for code in codes))
        raise OffrlError(
            f"The label {printable(repr(label))[:60]} in the column "
            f"{column_name(layout.origin, column)} is not in the logs, which have "
            f"{logged.listed()}. To act anyway, and count such steps as unfamiliar, use "
            "policy.start(allow_unseen=True)."
        )


def _is_from_reset(given: Any, layout: Layout) -> bool:
    is_pair = type(given) is tuple and len(given) == 2 and isinstance(given[1], Mapping)
    return is_pair and all(path[0] != f"{TUPLE_KEY}1" for path in layout.origin.observation_keys)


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
    if (row := labelled(given, layout.origin)) is not None:
        is_table = hasattr(given, "columns") or isinstance(given, np.ndarray)
        rows = (
            zip(*(np.atleast_1d(x) for x in row.values()), strict=True)
            if is_table
            else [row.values()]
        )
        given = [dict(zip(row, each, strict=True)) for each in rows]
    elif not (isinstance(given, list) and given and labelled(given[0], layout.origin) is not None):
        given = as_numbers("observations", [given])[0]
        is_several = given.ndim > len(shape) or shape == (1,)
        given = given if is_several else given[None]
    return np.array([checked_observation(each, layout) for each in given])
