"""From a table's columns to a dataset: which rows are steps, and where each one led."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.data import boundaries
from offrl.data.dataset import UNKNOWN, Dataset, Origin
from offrl.data.tables import episodes
from offrl.data.tables.columns import Columns, Named, Options
from offrl.data.tables.episodes import Arrangement
from offrl.data.tables.table import table_rows
from offrl.errors import OffrlError

MOST_NAMED_COLUMNS = 10


class Rows(NamedTuple):
    """A table's rows in sequence."""

    numbers: np.ndarray
    seen: Named
    taken: Named
    rewards: np.ndarray
    terminals: np.ndarray
    ends: np.ndarray
    is_final: np.ndarray
    """It is no step, and only shows where its episode ended."""


def as_dataset(columns: Columns, options: Options, name: str) -> Dataset:
    plan = _arrangement(columns, options)
    data = _episodes(_in_sequence(columns, plan, options), options, name, plan.notes)
    return _as_choices(data, options) if options.discrete else _within_limits(data, options)


def _in_sequence(columns: Columns, plan: Arrangement, options: Options) -> Rows:
    order, notes, rows = plan.order, plan.notes, columns.rows[plan.order]
    seen, taken = (
        {n: x[order] for n, x in each.items()} for each in (columns.observations, columns.actions)
    )
    none = np.zeros(len(columns.rows), bool)
    terminals, timeouts = (columns.flags.get(k, none)[order] for k in ("terminal", "timeout"))
    terminals = _without_runs(terminals, plan.ends | timeouts, rows, notes)
    terminals = boundaries.true_endings(terminals, timeouts)
    ends = plan.ends | terminals | timeouts

    is_late = options.reward_timing == "next"
    inputs = {}
    for key, values in columns.reward_inputs.items():
        is_action = any(values is action for action in columns.actions.values())
        inputs[key] = np.roll(values[order], -1) if is_late and not is_action else values[order]
    rewards = np.broadcast_to(columns.reward(inputs), len(order))
    has_no_action = np.logical_and.reduce([np.isnan(values) for values in taken.values()])
    has_no_reward = ~(np.abs(rewards) > 0) | (not columns.reward.is_column)
    is_final = ends & (is_late | (has_no_action & has_no_reward))
    if not is_late and (unpaid := is_final & (np.abs(rewards) > 0)).any():
        lost = (
            f"No action follows {table_rows(rows[unpaid])}, so no step gets the reward there. If a "
            "row's reward is for the action before it, give --reward-timing next."
        )
        if columns.reward_uses_flag:
            raise OffrlError(lost)
        notes.append(lost)
    return Rows(rows, seen, taken, rewards, terminals, ends, is_final)


def _episodes(table: Rows, options: Options, name: str, notes: list[str]) -> Dataset:
    rows, seen, taken, rewards, terminals, ends, is_final = table
    is_seen, faults = _finite(seen, np.ones_like(ends), rows)
    is_whole, more = _finite(taken | {f"the reward {options.reward}": rewards}, ~is_final, rows)
    if faults := (faults + more)[:MOST_NAMED_COLUMNS]:
        listed = f"Missing or infinite values: {'; '.join(faults)}."
        if not options.drop_missing:
            raise OffrlError(f"{listed} Repair them, or leave those rows out with --drop-missing.")
        notes.append(f"{listed} Those steps were left out, and episodes are cut there.")
    is_step = is_seen & is_whole & ~is_final
    if not is_step.any():
        raise OffrlError("no row is a whole step, with its observation, action and reward.")
    reached = ~ends & np.roll(is_seen, -1)
    before_final = ~ends & np.roll(is_final, -1)
    terminals = terminals | (before_final & np.roll(terminals, -1))
    ends = (ends | ~np.roll(is_step, -1))[is_step]

    steps, terminals = np.flatnonzero(is_step), terminals[is_step]
    piece = options.episode_steps
    if not piece and episodes.is_endless(
        ends, bool(options.episode or options.terminal or options.timeout)
    ):
        piece = episodes.PIECE_STEPS
        notes.append(
            f"The process is endless, so it is cut into episodes of {piece} steps. "
            "--episode-steps sets their length."
        )
    offsets = boundaries.offsets_of(ends | episodes.piece_ends(ends, piece) if piece else ends)
    if not options.timeout and terminals[at_limit := boundaries.at_time_limit(offsets)].any():
        terminals[at_limit] = False
        notes.append(
            f"{len(at_limit):,} episodes are flagged after exactly {np.diff(offsets).max():,} "
            "steps, the longest. These count as time limits. If they are true endings, give "
            "--timeout with a column of 0."
        )
    last_rows = offsets[1:] - 1
    has_final = reached[steps[last_rows]]
    kept = np.concatenate([steps, steps[last_rows[has_final]] + 1])
    next_rows, is_last = np.arange(1, len(steps) + 1), np.zeros(len(steps), bool)
    next_rows[last_rows] = np.where(has_final, len(steps) + np.cumsum(has_final) - 1, UNKNOWN)
    is_last[last_rows] = True
    return Dataset(
        states=_side_by_side(seen, kept),
        next_rows=next_rows,
        actions=_side_by_side(taken, steps),
        rewards=rewards[steps],
        terminals=terminals,
        timeouts=is_last & ~terminals,
        offsets=offsets,
        origin=Origin(
            name, endless=bool(piece), observation_names=tuple(seen), action_names=tuple(taken)
        ),
        notes=tuple(notes),
        table_rows=rows[kept],
    )


def _arrangement(columns: Columns, options: Options) -> Arrangement:
    if columns.times[0] is None and options.gap:
        raise OffrlError("--gap needs --time.")
    if columns.times[0] is not None and (lost := ~np.isfinite(columns.times[0])).any():
        raise OffrlError(
            f"The time is missing in {table_rows(columns.rows[lost])}. Delete those rows."
        )
    values = [
        *columns.observations.values(),
        *columns.actions.values(),
        *columns.reward_inputs.values(),
    ]
    first, *others = (
        episodes.arranged(columns.rows, columns.ids, times, values, options.gap)
        for times in columns.times
    )
    for other in others:
        if not (
            np.array_equal(first.order, other.order) and np.array_equal(first.ends, other.ends)
        ):
            raise OffrlError(
                f"The dates in {options.time!r} can be read with the day, month and year in more "
                "than one order, which gives other episodes. Give --date-order dmy, mdy or ymd."
            )
    return first


def _without_runs(
    terminals: np.ndarray, ends: np.ndarray, rows: np.ndarray, notes: list[str]
) -> np.ndarray:
    within = terminals & ~ends & np.roll(terminals, -1)
    if terminals.all() or not within.any():  # if all, it is a log of single decisions
        return terminals
    notes.append(
        f"Runs of terminal flags, in {table_rows(rows[within])}. Each run stays in one episode, "
        "which ends at its last flag."
    )
    return terminals & ~within


def _finite(columns: Named, needed: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    usable, faults = np.ones(len(rows), bool), []
    for name, values in columns.items():
        if (bad := needed & ~np.isfinite(values)).any():
            usable &= ~bad
            faults.append(f"{name!r} in {table_rows(rows[bad])}")
    return usable, faults


def _side_by_side(columns: Named, rows: np.ndarray) -> np.ndarray:
    return np.stack([values[rows] for values in columns.values()], axis=1)


def _as_choices(data: Dataset, options: Options) -> Dataset:
    if data.actions.shape[1] > 1 or options.action_limits:
        raise OffrlError("Discrete actions are one column of whole numbers, and have no limits.")
    choices = data.actions[:, 0]
    if (odd := np.flatnonzero((choices != np.round(choices)) | (np.abs(choices) > 2**31))).size:
        raise OffrlError(
            f"Discrete actions are whole numbers, but there is {choices[odd[0]]:g} in "
            f"{data.rows_text(odd)}."
        )
    return replace(data, actions=choices.astype(np.int64), discrete=True)


def _within_limits(data: Dataset, options: Options) -> Dataset:
    if options.action_limits is None:
        return data
    names, limits = data.origin.action_names, np.reshape(options.action_limits, (-1, 2))
    if len(limits) not in (1, len(names)) or (limits[:, 0] >= limits[:, 1]).any():
        raise OffrlError(f"Action limits are a low and a higher number, for each of {names}.")
    low, high = np.broadcast_to(limits, (len(names), 2)).T
    notes = list(data.notes)
    for column, name in enumerate(names):
        values = data.actions[:, column]
        beyond = np.flatnonzero((values < low[column]) | (values > high[column]))
        fault = (
            f"{name!r} is beyond {low[column]:g} to {high[column]:g} in {data.rows_text(beyond)}."
        )
        if len(beyond) > data.steps / 2:
            raise OffrlError(f"{fault} Are the limits in other units?")
        if len(beyond):
            notes.append(f"{fault} The actuator is taken to have stopped at its limit.")
    origin = replace(data.origin, action_limits=(tuple(low.tolist()), tuple(high.tolist())))
    return replace(data, actions=data.actions.clip(low, high), origin=origin, notes=tuple(notes))
