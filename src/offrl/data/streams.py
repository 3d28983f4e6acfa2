"""Logs of a process that never stops, whose episodes are only pieces of it."""

from dataclasses import replace

import numpy as np

from offrl.data.boundaries import offsets_of
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.rows import link

PIECE_STEPS = 200
LONGEST_UNCUT, LONGEST_DECLARED = 1000, 10_000
FEWEST_STRETCHES, SHORTEST_STRETCH = 8, 100
SHORTEST_WINDOW, LONGEST_WINDOW, WINDOWS = 200, 1000, 10


def is_endless(ends: np.ndarray, are_declared: bool) -> bool:
    """Too few and too long stretches to compare, or to hold some out."""
    return np.diff(offsets_of(ends)).max() > max(
        LONGEST_DECLARED if are_declared else LONGEST_UNCUT, len(ends) / 10
    )


def piece_ends(ends: np.ndarray, steps: int) -> np.ndarray:
    offsets = offsets_of(ends)
    into = np.arange(len(ends)) - np.repeat(offsets[:-1], np.diff(offsets))
    return into % steps == steps - 1


def is_stream(data: Dataset) -> bool:
    return data.origin.endless and not data.terminals.any()


def as_stream(data: Dataset) -> Dataset:
    """In pieces, if it is a few long stretches, or ones that each go on where the last stopped."""
    origin, ends = data.origin, np.append(data.timesteps[1:] == 0, True)
    if origin.endless or origin.env or origin.targets or data.terminals.any() or data.has_frames:
        return data
    if not (is_endless(ends, data.episodes > 1) or _resumes(data)):
        return data
    return _cut(data, ends | piece_ends(ends, PIECE_STEPS))


def _resumes(data: Dataset) -> bool:
    """Whether no slow column jumps between episodes, as after a historian's short dropouts."""
    if data.episodes < FEWEST_STRETCHES or data.steps < SHORTEST_STRETCH * data.episodes:
        return False
    seen, lasts, firsts = flatten(data.observations), data.last_rows[:-1], data.offsets[1:-1]
    rows = thinned(np.flatnonzero(data.timesteps), 2000)
    others = np.random.default_rng(0).choice(firsts, len(rows))
    pairs = (rows - 1, rows), (lasts, firsts), (np.resize(lasts, len(rows)), others)
    pace, jump, chance = (np.median(abs(seen[a] - seen[b]), 0) for a, b in pairs)
    is_slow = pace < chance / 5
    is_slow[list(data.origin.declared.disturbances)] = False
    return bool(is_slow.any() and (jump < chance / 2)[is_slow].all())


def in_windows(data: Dataset, steps: int) -> Dataset:
    """In episodes of one length, across any gaps. Their returns are rewards per step."""
    windows = _cut(data, piece_ends(np.arange(data.steps) == data.steps - 1, steps))
    timeouts = windows.timeouts & windows.per_row(windows.lengths == steps)
    return replace(windows, rewards=data.rewards / steps, timeouts=timeouts)


def window_steps(steps: int) -> int:
    """As long as can be, so that where a policy started counts for little."""
    return min(int(np.clip(steps // WINDOWS, SHORTEST_WINDOW, LONGEST_WINDOW)), steps)


def _cut(data: Dataset, ends: np.ndarray) -> Dataset:
    offsets, is_unknown = offsets_of(ends), data.next_rows == UNKNOWN
    states, next_rows = link(data.observations, data.states[data.next_rows], offsets, is_unknown)
    extra = np.append(np.arange(data.steps), data.next_rows[next_rows >= data.steps])
    return replace(
        data,
        states=states,
        next_rows=next_rows,
        timeouts=ends & ~data.terminals,
        offsets=offsets,
        lineage=None if data.lineage is None else _lineage_of_pieces(data, offsets[:-1]),
        origin=replace(data.origin, endless=True, targets=()),
        table_rows=None if data.table_rows is None else data.table_rows[extra],
    )


def _lineage_of_pieces(data: Dataset, firsts: np.ndarray) -> np.ndarray:
    """Pieces from one place in two copies are copies too. The product may wrap around."""
    return data.per_row(data.lineage)[firsts] + data.timesteps[firsts] * (2**40 + 1)  # type: ignore[arg-type]


def follows(data: Dataset) -> np.ndarray:
    """Per row, whether the row before led to it, be that in another piece."""
    leads_on = (data.next_rows != UNKNOWN) & ~data.terminals
    if data.origin.endless:
        apart = np.flatnonzero((data.next_rows >= data.steps)[:-1])
        reached = flatten(data.states[data.next_rows[apart]])
        leads_on[apart] &= (reached == flatten(data.states[apart + 1])).all(1)
    else:
        leads_on[data.last_rows] = False
    return np.append(False, leads_on[:-1])


def ages(data: Dataset) -> np.ndarray:
    """Per row, how many steps of its past the log shows."""
    rows = np.arange(data.steps)
    return rows - np.maximum.accumulate(np.where(follows(data), 0, rows))


def last_actions(data: Dataset) -> np.ndarray:
    """Per row, the flat action before it, or NaN where an episode starts afresh.

    Where the action cannot have jumped, the row's own stands for an unknown one.
    """
    actions = flatten(data.actions).astype(float)
    is_steady = data.origin.endless | np.isfinite(
        data.origin.declared.largest_moves(actions.shape[1])
    )
    return np.where(
        follows(data)[:, None], np.roll(actions, 1, 0), np.where(is_steady, actions, np.nan)
    )


def held_stretches(data: Dataset, share: float) -> np.ndarray:
    """Per piece, whether it is among a `share` that is spread over time in long stretches."""
    pieces = max(window_steps(round(share * data.steps)) // int(data.lengths.max()), 1)
    stretches = np.arange(data.episodes) // pieces
    count = min(max(round(share * (stretches[-1] + 1)), share > 0), stretches[-1])
    return np.isin(
        stretches, ((np.arange(count) + 0.5) * (stretches[-1] + 1) / max(count, 1)).astype(int)
    )
