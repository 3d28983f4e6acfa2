"""Asking a policy about many observations at once, outside any episode."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from offrl.data.columns import list_rows
from offrl.envs.observations import labelled
from offrl.nets.frames import Frames
from offrl.policy.critic import compiled_q
from offrl.policy.episodes import controller_for
from offrl.policy.inputs import checked_observation, coded_action, require_known_labels
from offrl.policy.outputs import as_given
from offrl.runtime.errors import OffrlError, prefixed

if TYPE_CHECKING:
    from offrl.policy.trained import Policy

MOST_VALUES = 2**19
"""Of observations, in one call of a network."""
MOST_ROWS = 4096


def predict(policy: "Policy", observations: Any) -> Any:
    rows, layout = _observations(policy, observations), policy.about.layout
    actions = _own_actions(policy, rows)
    if not (layout.schema.actions or layout.schema.action_parts):
        return actions
    given = [as_given(action, layout) for action in actions]
    return given if layout.schema.action_parts else np.array(given)


def q_values(policy: "Policy", observations: Any, actions: Any) -> np.ndarray:
    about, scaling = policy.about, policy.scaling
    if not policy.critic:
        raise OffrlError(
            f"This {about.algorithm} policy holds no Q. Those of qcs and of the value learners but "
            "awr do, unless they have frames or a lookback, or are files of format 1."
        )
    if about.q_units is None:
        raise OffrlError(
            "This critic learned shifted rewards in episodes that can end, so its values cannot be "
            "given in the logged reward's units. Train it with reward_shift=0."
        )
    rows = _observations(policy, observations)
    taken = _own_actions(policy, rows) if actions is None else _actions(policy, actions, len(rows))

    def values(seen: np.ndarray, taken: np.ndarray) -> Any:
        inputs = scaling.encode_observations(seen), scaling.encode_actions(taken, limit=np.inf)
        return compiled_q(*policy.restored_critic, *inputs)

    factor, offset = about.q_units
    return factor * _by_blocks(values, rows, taken).astype(np.float64) + offset


def _own_actions(policy: "Policy", rows: np.ndarray) -> np.ndarray:
    algorithm, spec = policy.algorithm, policy.about.spec
    stack = inputs.stack if isinstance(inputs := algorithm.inputs(spec), Frames) else 1
    carried = jax.tree.leaves(algorithm.fresh_memory(policy.actor, 1))
    if max(algorithm.history, stack) > 1 or spec.memory or carried or algorithm.conditioning:
        raise OffrlError(
            f"This {policy.about.algorithm} policy goes by its episode so far, so it has no action "
            "for an observation alone. Use episode = policy.start(), and episode.act for each step."
        )
    controller = controller_for(policy)
    if policy.about.layout.schema.masks:
        stuck = np.flatnonzero(controller.is_stuck(rows.reshape(len(rows), -1)))
        if stuck.size:
            raise OffrlError(f"The mask allows no logged action in {list_rows(stuck)}.")
    return _by_blocks(lambda x: controller.step(controller.start(len(x)), x, None)[0], rows)


def _by_blocks(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Blocks are filled up to a power of 2, so that few sizes are ever compiled."""
    count, parts = len(arrays[0]), []
    most = min(MOST_ROWS, 2 ** (MOST_VALUES // arrays[0][0].size + 1).bit_length())
    size = min(most, 2 ** (count - 1).bit_length())
    for first in range(0, count, size):
        rows = np.minimum(np.arange(first, first + size), count - 1)
        parts.append(np.asarray(function(*(array[rows] for array in arrays))))
    return np.concatenate(parts)[:count]


def _split(given: Any, what: str, named: Mapping[str, Any] | None) -> list[Any]:
    """A table or a dict of arrays as a dict for each row, and anything else by its first axis."""
    try:
        if named is None:
            return list(np.asarray(given) if hasattr(given, "columns") else given)
        columns = (_split(x, what, x if isinstance(x, Mapping) else None) for x in named.values())
        return [dict(zip(named, row, strict=True)) for row in zip(*columns, strict=True)]
    except (TypeError, ValueError):
        raise OffrlError(f"The {what} must be a batch, with a row for each.") from None


def _observations(policy: "Policy", given: Any) -> np.ndarray:
    layout, scaling = policy.about.layout, policy.scaling
    shape, named = layout.observation_shape, labelled(given, layout.origin)
    if named is not None and layout.origin.observation_names and not layout.schema.observations:
        columns = [np.asarray(named.get(name, "")) for name in layout.origin.observation_names]
        if {(x.dtype.kind in "iuf", x.shape) for x in columns} == {(True, (columns[0].size,))}:
            given, named = np.column_stack(columns), None
    if named is None and hasattr(given, "columns"):  # the policy has no names to read it by
        given = np.asarray(given)
    if isinstance(given, np.ndarray) and named is None:
        if given.shape == shape != (1,) and given.ndim == 1:
            raise OffrlError(f"This is one observation. A batch has shape (n, {shape[0]}).")
        is_plain = given.shape[1:] == shape and len(given) and not scaling.levels.size
        if is_plain and given.dtype.kind in "iuf" and np.isfinite(given).all():
            checked_observation(given[0], layout)
            return given
    rows = []
    for number, row in enumerate(_split(given, "observations", named)):
        with prefixed(f"Row {number}"):
            rows.append(checked_observation(row, layout))
            require_known_labels(row, rows[-1], layout, scaling)
    if not rows:
        raise OffrlError("The batch has no observations.")
    return np.array(rows)


def _actions(policy: "Policy", given: Any, count: int) -> np.ndarray:
    layout, scaling = policy.about.layout, policy.scaling
    names, size = layout.origin.action_names, math.prod(layout.action_shape)
    is_numbers = isinstance(given, np.ndarray) and given.dtype.kind in "biuf" and given.ndim
    if is_numbers and not any(each.has_numerals for each in layout.schema.actions):
        codes = given.astype(float).reshape(len(given), -1)
    else:
        if names and hasattr(given, "columns"):
            given = {name: given[name] for name in given.columns}
        named = given if isinstance(given, Mapping) else None
        rows = [coded_action(x, names, layout.schema) for x in _split(given, "actions", named)]
        codes = np.array([x if x.size == size else np.full(size, np.nan) for x in rows])
    if codes.shape != (count, size):
        raise OffrlError(
            f"For {count:,} observations, the actions have shape {(count, *layout.action_shape)}, "
            f"not {codes.shape}."
        )
    is_known = np.isfinite(codes).all(1)
    for column, options in scaling.options.items():
        is_known &= np.isin(codes[:, column], options)
    if not is_known.all():
        raise OffrlError(
            f"The action in {list_rows(np.flatnonzero(~is_known))} is not {size} finite "
            f"value{'s' * (size > 1)}, or has a discrete value that the logs lack."
        )
    return codes[:, 0] if scaling.discrete else codes
