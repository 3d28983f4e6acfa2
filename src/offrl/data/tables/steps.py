"""From a table's columns to a dataset: which rows are steps, and where each one led."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.data import boundaries, order, streams
from offrl.data.columns import table_rows, thinned
from offrl.data.dataset import UNKNOWN, Dataset, Origin, ended_if_bandit
from offrl.data.rows import link
from offrl.data.tables import episodes
from offrl.data.tables.actions import with_declarations
from offrl.data.tables.columns import Columns, Named, has_no_action
from offrl.data.tables.episodes import Arrangement
from offrl.data.tables.roles import Options
from offrl.runtime.errors import OffrlError

MOST_NAMED_COLUMNS = 10


class Rows(NamedTuple):
    """A table's rows in sequence."""

    numbers: np.ndarray
    seen: Named
    later: Named
    taken: Named
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    ends: np.ndarray
    skips: np.ndarray
    is_final: np.ndarray
    """It is no step, and only shows where its episode ended."""
    allowed: list[str]
    advice: str
    """What else a missing value may mean."""


def as_dataset(columns: Columns, options: Options, name: str) -> Dataset:
    plan = _without_resets(columns, _arrangement(columns, options), options)
    twin = next(iter(columns.next_observations), None)
    is_doubtful = bool(twin) and options.next_observations is None and not _follow(columns, plan)
    if is_doubtful:  # a forecast, perhaps, which only looks like a next observation
        columns = replace(columns, next_observations={})
        plan.notes.append(
            f"{twin!r} is named like a next observation, but is not the following row's value, so "
            "it is not used. Name it in --next-observations or --observations to use it."
        )
    data = _episodes(_in_sequence(columns, plan, options), options, name, plan.notes)
    shown = "shown" if columns.next_observations or options.time else _evidence(data, options)
    if shown != "shown" and is_doubtful:
        raise OffrlError(
            f"The rows are not in order: {twin!r} and the other next observations are not what the "
            "following rows start from. Give --time and --episode to order them, or "
            "--next-observations to import each row as a transition of its own. If those columns "
            "are no next observations, give --next-observations ''."
        )
    if shown == "absent" and (options.episode or options.terminal or options.timeout):
        raise OffrlError(order.NOT_IN_ORDER + order.way_out(is_table=True))
    if shown == "absent":
        assert data.table_rows is not None
        unknown, numbers = np.full(data.steps, UNKNOWN), data.table_rows[: data.steps]
        data = replace(data, states=data.observations, next_rows=unknown, table_rows=numbers)
    data = replace(data, notes=data.notes + (order.ASSUMED_ORDER,) * (shown == "assumed"))
    return with_declarations(ended_if_bandit(data), columns, options)


def _follow(columns: Columns, plan: Arrangement) -> bool:
    """Whether the next observations are mostly the following rows, as far as those are steps."""
    goes_on = ~np.logical_or.reduce([plan.ends, *(x[plan.order] for x in columns.flags.values())])
    rows = thinned(np.flatnonzero(goes_on))
    seen = _side_by_side(columns.observations, plan.order[rows + 1])
    reached = _side_by_side(columns.next_observations, plan.order[rows])
    if not len(rows):
        return True
    return bool((np.abs(reached - seen) <= 1e-3 * np.nanstd(seen, axis=0)).all(axis=1).mean() > 0.6)


def _evidence(data: Dataset, options: Options) -> order.Evidence:
    ends = np.zeros(data.steps, bool)
    ends[-1 if data.origin.endless and not options.episode else data.last_rows] = True
    parts = [data.observations, data.actions, data.rewards]
    return order.evidence(parts, ends, has_ids=bool(options.episode))


def _without_resets(columns: Columns, plan: Arrangement, options: Options) -> Arrangement:
    """Without what a vector environment adds to its steps."""
    if options.reward_timing == "next" or not columns.reward.is_column:
        return plan
    flagged = np.logical_or.reduce([np.zeros(len(columns.rows), bool), *columns.flags.values()])
    ends = flagged[plan.order] if flagged.any() else plan.ends
    rewards = columns.reward(columns.reward_inputs)[plan.order]
    if not (columns.next_observations or (flagged.any() and (rewards[1:][ends[:-1]] == 0).any())):
        return plan
    seen = _side_by_side(columns.observations, plan.order)
    later = columns.next_observations
    reached = _side_by_side(later, plan.order) if later else None
    rows = columns.rows[plan.order]
    kept, notes = order.real_steps(seen, reached, rewards, ends, lambda x: table_rows(rows[x]))
    if kept is None:
        return plan
    ends = np.append(plan.ends[kept][:-1], True)
    return Arrangement(plan.order[kept], ends, plan.skips[kept], [*plan.notes, *notes])


def _in_sequence(columns: Columns, plan: Arrangement, options: Options) -> Rows:
    used, notes, rows = plan.order, plan.notes, columns.rows[plan.order]
    seen, later, taken = (
        {name: values[used] for name, values in each.items()}
        for each in (columns.observations, columns.next_observations, columns.actions)
    )
    none = np.zeros(len(columns.rows), bool)
    terminals, timeouts = (columns.flags.get(k, none)[used] for k in ("terminal", "timeout"))
    if options.episode:
        terminals = _once_per_id(terminals, plan.ends, rows, notes)
    terminals, is_idle = boundaries.true_endings(terminals, timeouts), has_no_action(taken)
    # A flag may stand on the last step, before a row that only shows where it led.
    is_early = ~plan.ends & ~is_idle & np.roll(is_idle, -1)
    terminals, timeouts = (
        (x & ~is_early) | np.roll(x & is_early, 1) for x in (terminals, timeouts)
    )
    ends = plan.ends | terminals | timeouts
    columns.unused.require_no_other_ends(used, ends, has_ids=bool(options.episode))
    if not (options.time or later):
        columns.unused.require_steady_clocks(used, ends)

    is_late = options.reward_timing == "next"
    inputs = {}
    for key, values in columns.reward_inputs.items():
        is_action = any(values is action for action in columns.actions.values())
        inputs[key] = np.roll(values[used], -1) if is_late and not is_action else values[used]
    rewards = np.broadcast_to(columns.reward(inputs), len(used))
    has_no_reward = ~(np.abs(rewards) > 0) | (not columns.reward.is_column)
    is_final = ends & (is_late | (is_idle & has_no_reward))
    if not is_late and (unpaid := is_final & (np.abs(rewards) > 0)).any():
        lost = (
            f"No action follows {table_rows(rows[unpaid])}, so no step gets the reward there. If a "
            "row's reward is for the action before it, give --reward-timing next."
        )
        if columns.reward_uses_flag:
            raise OffrlError(lost)
        notes.append(lost)
    flags = terminals, timeouts, ends, plan.skips, is_final
    advice = " If NA or - is a label, name its column in --categories." * bool(columns.labels)
    if (ends & is_idle & ~is_final).any():
        advice += " If a row's reward is for the action before it, give --reward-timing next."
    return Rows(rows, seen, later, taken, rewards, *flags, columns.allowed, advice)


def _usable(table: Rows, options: Options, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Per row, whether it has a whole observation, and whether it is a whole step."""
    rows, reward = table.numbers, {f"the reward {options.reward}": table.rewards}
    masks = {name: table.seen[name] for name in table.allowed}
    others = {name: x for name, x in table.seen.items() if name not in masks}
    is_seen, faults = _finite(others, np.ones_like(table.ends), rows)
    faults += _finite(masks, ~table.is_final, rows)[1]
    is_seen &= _finite(masks, np.ones_like(table.ends), rows)[0]
    is_whole, more = _finite(table.taken | reward, ~table.is_final, rows)
    has_next, last = _finite(table.later, ~table.ends, rows)
    if faults := (faults + more + last)[:MOST_NAMED_COLUMNS]:
        listed = f"Missing or infinite values: {'; '.join(faults)}."
        if not options.drop_missing:
            raise OffrlError(
                f"{listed} Repair them, or leave those rows out with --drop-missing.{table.advice}"
            )
        notes.append(f"{listed} Those steps were left out, and episodes are cut there.")
    is_step = is_seen & is_whole & has_next & ~table.is_final
    if not is_step.any():
        raise OffrlError("no row is a whole step, with its observation, action and reward.")
    return is_seen, is_step


def _episodes(table: Rows, options: Options, name: str, notes: list[str]) -> Dataset:
    is_seen, is_step = _usable(table, options, notes)
    steps, before_final = np.flatnonzero(is_step), ~table.ends & np.roll(table.is_final, -1)
    terminals, timeouts = (
        (flag | (before_final & np.roll(flag, -1)))[steps]
        for flag in (table.terminals, table.timeouts)
    )
    is_cut = (~np.roll(is_step, -1) & ~table.ends & ~before_final)[steps]  # by a missing value
    ends, rewards = (table.ends | before_final)[steps] | is_cut, table.rewards[steps]
    seen, numbers = _side_by_side(table.seen, steps), table.numbers[steps]
    if table.later:
        reached, reached_numbers = _side_by_side(table.later, steps), numbers
        unusable = ~np.isfinite(reached).all(axis=1)
    else:
        following = (steps + 1) % len(is_step)
        reached, reached_numbers = _side_by_side(table.seen, following), table.numbers[following]
        unusable = (table.ends | table.skips | ~np.roll(is_seen, -1))[steps]
    reached[unusable] = seen[unusable]

    clues = seen, reached if table.later else None, terminals, ends & ~terminals
    cuts = boundaries.find(*clues, np.zeros_like(ends), lambda x: table_rows(numbers[x]))
    notes += cuts.notes
    unfinished = ~ends  # of the last rows, those where next observations show a break
    ends[cuts.offsets[1:] - 1] = True
    if not options.terminal:
        candidates = np.flatnonzero(ends & ~timeouts & ~is_cut)
        found = boundaries.evident_endings([rewards, *reached.T, *seen.T], ends, candidates)
        if found.size:
            terminals[found] = True
            notes.append(boundaries.endings_note(len(found), "--terminal 0"))

    piece = options.episode_steps
    if not piece and streams.is_endless(
        ends, bool(options.episode or options.terminal or options.timeout)
    ):
        piece = streams.PIECE_STEPS
        notes.append(
            f"The process is endless, so it is cut into episodes of {piece} steps. "
            "--episode-steps sets their length."
        )
    if piece:
        unfinished &= ends
        ends |= streams.piece_ends(ends, piece)
    offsets = boundaries.offsets_of(ends)
    unfinished[at_limit := boundaries.at_time_limit(offsets)] = False
    if not options.timeout and terminals[at_limit].any():
        terminals[at_limit] = False
        notes.append(
            f"{len(at_limit):,} episodes are flagged after exactly {np.diff(offsets).max():,} "
            "steps, the longest. These count as time limits. If they are true endings, give "
            "--timeout 0."
        )
    states, next_rows = link(seen, reached, offsets, unusable | cuts.false_next)
    return Dataset(
        states=states,
        next_rows=next_rows,
        actions=_side_by_side(table.taken, steps),
        rewards=rewards,
        terminals=terminals,
        timeouts=ends & ~terminals & ~unfinished,
        offsets=offsets,
        origin=Origin(
            name,
            endless=bool(piece),
            observation_names=tuple(table.seen),
            action_names=tuple(table.taken),
        ),
        notes=tuple(notes),
        table_rows=np.append(numbers, reached_numbers[next_rows >= len(steps)]),
    )


def _arrangement(columns: Columns, options: Options) -> Arrangement:
    if columns.times[0] is None and options.gap:
        raise OffrlError("--gap needs --time.")
    if "terminal" in columns.flags and columns.flags["terminal"].all():  # so no order matters
        every = np.ones(len(columns.rows), bool)
        return Arrangement(np.flatnonzero(every), every, ~every, list(columns.notes))
    readings = [x if x is None else _with_final_times(x, columns) for x in columns.times]
    if readings[0] is not None and (lost := ~np.isfinite(readings[0])).any():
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
        for times in readings
    )
    for other in others:
        if not (
            np.array_equal(first.order, other.order) and np.array_equal(first.ends, other.ends)
        ):
            raise OffrlError(
                f"The dates in {options.time!r} can be read with the day, month and year in more "
                "than one order, which gives other episodes. Give --date-order dmy, mdy or ymd."
            )
    first.notes[:0] = columns.notes
    is_shown = options.time or options.episode or columns.next_observations
    return first if is_shown else episodes.cut_at_files(first, columns.rows, columns.flags.values())


def _with_final_times(times: np.ndarray, columns: Columns) -> np.ndarray:
    """A row that only shows where an episode ended may have no time, and comes a step later."""
    is_final = np.isnan(times) & has_no_action(columns.actions)
    is_final[0] = False
    if columns.ids is not None:
        is_final &= columns.ids == np.roll(columns.ids, 1)
    if is_final.sum() < (2 if columns.ids is None else 1):  # one alone may be a total
        return times
    steps = np.diff(times)
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else 1
    return np.where(is_final, np.roll(times, 1) + usual, times)


def _once_per_id(
    terminals: np.ndarray, ends: np.ndarray, rows: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Where no id has more than one run of flags, the ids show that a run is one ending."""
    within = terminals & ~ends & np.roll(terminals, -1)
    runs = np.add.reduceat(terminals & ~within, boundaries.offsets_of(ends)[:-1], dtype=int)
    if terminals.all() or not within.any() or runs.max() > 1:
        return terminals
    notes.append(
        f"Runs of terminal flags under one id, in {table_rows(rows[within])}. Each run stays in "
        "its episode, which ends at its last flag."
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
