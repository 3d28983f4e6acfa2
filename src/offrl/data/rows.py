"""From flat arrays to a dataset: where episodes end, and where each step led."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.data import boundaries, declaring, order
from offrl.data.blocks import joined, rows_differ
from offrl.data.columns import as_flags, as_numbers, as_scalars, flatten, list_rows, require_rows
from offrl.data.dataset import UNKNOWN, Dataset, Origin, ended_if_bandit
from offrl.data.frames import is_frame
from offrl.data.parts import Coder
from offrl.data.schema import Schema
from offrl.runtime.errors import OffrlError


def from_rows(
    observations: Any,
    actions: Any,
    rewards: ArrayLike | None = None,
    terminals: ArrayLike | None = None,
    timeouts: ArrayLike | None = None,
    next_observations: Any = None,
    episode_ends: ArrayLike | None = None,
    action_masks: ArrayLike | None = None,
    next_action_masks: ArrayLike | None = None,
    *,
    discrete: bool = False,
    categories: str | Iterable[str] = (),
    in_order: bool = False,
    copy: bool = False,
    joins_terminal_runs: bool = False,
) -> Dataset:
    """`Dataset.from_arrays`, with what only a reader can know of a file."""
    observed, acted = Coder(), Coder(labels_booleans=True)
    taken = acted("actions", actions, copy=copy)
    earned = np.zeros(len(taken)) if rewards is None else as_scalars("rewards", rewards)
    steps = len(earned)
    if steps == 0:
        raise OffrlError(
            f"There are no steps: '{'rewards' if len(taken) else 'actions'}' is empty."
        )
    names = getattr(observations, "columns", ())
    seen = observed("observations", _by_name(observations, names), copy=copy)
    has_episode_axis = (
        seen.ndim == 3 and seen.shape[1] - taken.shape[1] in (0, 1) and taken.ndim == 3
    )
    if has_episode_axis and rewards is None and terminals is None and episode_ends is None:
        raise OffrlError(
            f"'actions' has shape {taken.shape}, which looks like episodes, steps and values. Give "
            "one row per step, with 'timeouts' or 'terminals' to mark where episodes end."
        )
    flags = {"terminals": terminals, "timeouts": timeouts, "episode_ends": episode_ends}
    ended, timed_out, known = (
        np.zeros(steps, bool) if values is None else as_flags(name, values)
        for name, values in flags.items()
    )
    require_rows(steps, actions=taken, terminals=ended, timeouts=timed_out, episode_ends=known)

    reached = None
    flagged = boundaries.offsets_of(ended | timed_out | known)
    if next_observations is not None:
        reached = observed("next_observations", _by_name(next_observations, names), copy=False)
    elif len(seen) == steps + len(flagged) - 1:
        seen, reached = _split_off_finals(seen, flagged)
    require_rows(steps, observations=seen)
    if reached is not None and reached.shape != seen.shape:
        raise OffrlError(
            f"'next_observations' has shape {reached.shape}, 'observations' {seen.shape}."
        )

    has_frames, unmasked, width = (
        is_frame(seen.shape[1:], seen.dtype),
        np.zeros_like(known),
        seen[0].size,
    )
    if action_masks is not None:
        masks = as_numbers("action_masks", action_masks)
        if len(masks) == steps + len(flagged) - 1:
            masks, next_action_masks = _split_off_finals(masks, flagged)
        given = masks, next_action_masks, ended, timed_out | known
        seen, reached, unmasked = _beside_masks(seen, reached, *given)
    rows, notes = order.real_steps(seen, reached, earned, ended | timed_out | known, list_rows)
    if rows is not None:
        columns = seen, taken, earned, ended, timed_out, known, unmasked
        seen, taken, earned, ended, timed_out, known, unmasked = (
            joined([x[rows]]) for x in columns
        )
        reached = None if reached is None else reached[rows]

    def place(found: np.ndarray) -> str:
        return list_rows(found if rows is None else rows[found])

    if terminals is None and not has_frames and known.any():
        outcomes = [earned, *flatten(seen if reached is None else reached).T]
        candidates = np.flatnonzero(known & ~timed_out)
        if (found := boundaries.evident_endings(outcomes, known | timed_out, candidates)).size:
            ended[found] = True
            notes.append(boundaries.endings_note(len(found), "'terminals' with all values 0"))
    # Pixels are no measure of how far a step went, so frames are cut by their flags alone.
    clues = (seen[:, 0, :0], None) if has_frames else (seen, reached)
    declared = None if timeouts is None else timed_out
    cuts = boundaries.find(*clues, ended, declared, known, place, joins_terminal_runs)
    states, next_rows = link(seen, reached, cuts.offsets, cuts.false_next | unmasked)
    if reached is None and not has_frames and not in_order:
        shown = order.evidence([seen, taken, earned], next_rows == UNKNOWN, bool(known.any()))
        notes += [order.ASSUMED_ORDER] * (shown == "assumed")
        if shown == "absent":
            next_rows[:] = UNKNOWN
    mask_size = seen[0].size - width
    data = Dataset(
        states=states,
        next_rows=next_rows,
        actions=taken,
        rewards=earned,
        terminals=cuts.terminals,
        timeouts=cuts.timeouts,
        offsets=cuts.offsets,
        origin=Origin(observation_keys=tuple(part.path for part in observed.parts)),
        notes=(*notes, *cuts.notes),
        has_breaks=bool(len(cuts.offsets) > len(boundaries.offsets_of(ended | timed_out | known))),
        table_rows=None if rows is None else np.append(rows, rows[next_rows >= len(rows)]),
        schema=Schema(
            *(observed.categories, acted.categories, acted.parts),
            mask_size=mask_size,
            has_rewards=rewards is not None,
        ),
    )
    data = declaring.declared(ended_if_bandit(data), discrete, categories, observed.parts)
    if mask_size:
        return declaring.with_mask_columns(data, range(width, width + mask_size))
    return declaring.with_mask_part(data, observed.parts)


def _by_name(given: Any, names: Any) -> Any:
    """A data frame's columns keep their names, so that a policy reads a row by them."""
    if not len(names) or len({x for x in names if isinstance(x, str)}) < len(names):
        return given
    is_frame_alike = len(getattr(given, "columns", ())) == len(names)
    own = given.columns if is_frame_alike and set(given.columns) != set(names) else names
    columns = [np.asarray(given[x]) for x in own] if is_frame_alike else np.asarray(given).T
    return dict(zip(names, columns, strict=False))


def _beside_masks(
    seen: np.ndarray,
    reached: np.ndarray | None,
    masks: np.ndarray,
    next_masks: ArrayLike | None,
    terminals: np.ndarray,
    other_ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """What is allowed is a part of the state. Also the rows whose next mask is unknown."""
    if is_frame(seen.shape[1:], seen.dtype):
        raise OffrlError("A mask of allowed actions needs observation columns, and not frames.")
    require_rows(len(seen), action_masks=masks)
    unknown, later = np.zeros_like(terminals), masks
    if reached is not None and next_masks is not None:
        if (later := as_numbers("next_action_masks", next_masks)).shape != masks.shape:
            raise OffrlError(f"'next_action_masks' has shape {later.shape}, not {masks.shape}.")
    elif reached is not None:
        follows = np.append(~rows_differ(reached[:-1], seen[1:]), False) & ~(terminals | other_ends)
        if (rows := np.flatnonzero(~(follows | terminals | other_ends)[:-1])).size:
            raise OffrlError(
                f"The next observation is not the following row in {list_rows(rows)}, so nothing "
                "says what is allowed there. Add 'next_action_masks'."
            )
        unknown, later = ~follows & ~terminals, masks[np.arange(len(masks)) + follows]

    def beside(states: np.ndarray, flags: np.ndarray) -> np.ndarray:
        return np.hstack([flatten(states), flatten(flags)], dtype=states.dtype)

    return beside(seen, masks), None if reached is None else beside(reached, later), unknown


def _split_off_finals(states: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step's state and its next, where every episode has one more state than steps."""
    finals = offsets[1:] + np.arange(len(offsets) - 1)
    return np.delete(states, finals, 0), np.delete(states, finals - np.diff(offsets), 0)


def link(
    seen: np.ndarray, reached: np.ndarray | None, offsets: np.ndarray, unusable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`states` and `next_rows`, storing a next observation only if it is not the next row."""
    next_rows = np.arange(1, len(seen) + 1)
    next_rows[offsets[1:] - 1] = next_rows[unusable] = UNKNOWN
    if reached is None:
        return seen, next_rows
    apart = next_rows == UNKNOWN
    apart[:-1] |= rows_differ(reached[:-1], seen[1:])
    apart &= ~unusable
    next_rows[apart] = len(seen) + np.arange(apart.sum())
    return joined([seen, reached[apart]]), next_rows
