"""Where episodes end in a flat log, and whether each ending is true or a time limit."""

from typing import NamedTuple

import numpy as np

from offrl.data.blocks import blocks, by_blocks, rows_differ
from offrl.data.columns import flatten, list_rows, thinned

SHORTEST_TIME_LIMIT = 50
"""Shorter episodes of equal length are more likely a fixed task than a time limit."""


class Boundaries(NamedTuple):
    offsets: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    false_next: np.ndarray
    """Rows whose stored next observation is really the start of another episode."""
    notes: tuple[str, ...]


def offsets_of(ends: np.ndarray) -> np.ndarray:
    """Episode offsets from end flags. The last row ends an episode, flagged or not."""
    return np.concatenate([[0], np.flatnonzero(ends[:-1]) + 1, [len(ends)]])


def true_endings(terminals: np.ndarray, timeouts: np.ndarray) -> np.ndarray:
    """A column that is set at every time limit means "done", for either reason."""
    return terminals & ~timeouts if terminals[timeouts].all() else terminals


def find(
    observations: np.ndarray,
    next_observations: np.ndarray | None,
    terminals: np.ndarray,
    timeouts: np.ndarray | None,
    known_ends: np.ndarray,
) -> Boundaries:
    """Split on the flags and known ends, correcting only what the observations show is wrong."""
    notes = []
    seen = flatten(observations)
    declares_timeouts = timeouts is not None
    timeouts = np.zeros_like(terminals) if timeouts is None else timeouts
    terminals = true_endings(terminals, timeouts)
    ends = terminals | timeouts | known_ends

    goes_on = _moves_smoothly(seen, ends)
    unflagged, false_next = np.zeros((2, len(seen)), bool)
    if next_observations is not None:
        reached = flatten(next_observations)
        breaks = _breaks(seen, reached, ends)
        rows = np.flatnonzero(ends)
        following = seen[(rows + 1) % len(seen)]
        false_next[rows] = (reached[rows] == following).all(1) & (following != seen[rows]).any(1)
        if goes_on is not None:
            false_next &= ~goes_on
        goes_on = ~breaks & ~(false_next & (goes_on is not None))
        unflagged = breaks & ~ends
        ends = ends | breaks

    within_runs = _within_terminal_runs(terminals, timeouts, goes_on) & ~known_ends
    offsets = offsets_of(ends & ~within_runs)
    if not declares_timeouts and (at_limit := at_time_limit(offsets)).size:
        terminals, timeouts = terminals.copy(), timeouts.copy()
        terminals[at_limit], timeouts[at_limit], unflagged[at_limit] = False, True, False
        notes.append(
            f"There is no 'timeouts' column, and {len(at_limit):,} episodes end after exactly "
            f"{np.diff(offsets).max():,} steps, the longest. These count as time limits. If they "
            "are true endings, add 'timeouts' with all values 0."
        )
    if (rows := np.flatnonzero(unflagged)).size:
        notes.append(
            f"Unflagged reset after {list_rows(rows)}: the stored next observation is not the "
            f"following row (row {rows[0] + 1}). Episodes are cut there and count as unfinished."
        )
    if (rows := np.flatnonzero(within_runs)).size:
        notes.append(
            f"Runs of consecutive terminal flags, at {list_rows(rows)}. Each run stays in one "
            "episode, which ends at its last flag, and does not become one-step episodes."
        )
    if (rows := np.flatnonzero(false_next & ~terminals)).size:
        notes.append(
            f"The next observation stored at {list_rows(rows)} is the start of another episode, "
            "so it is not used."
        )
    rows = np.flatnonzero((terminals & ~within_runs)[:-1])
    if next_observations is None and goes_on is not None and len(rows) > 1 and goes_on[rows].all():
        notes.append(
            f"No reset follows any of the terminal flags, at {list_rows(rows)}: they may mark "
            "goals in one long recording. Each is taken as a true ending."
        )
    return Boundaries(offsets, terminals, timeouts & ~terminals, false_next, tuple(notes))


def _breaks(seen: np.ndarray, reached: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Rows whose stored next observation is not where the following row starts."""
    sample = thinned(seen)
    spread = sample.std(axis=0, dtype=np.float64)
    spread[spread == 0] = 1
    breaks = np.zeros(len(seen), bool)
    differing = np.flatnonzero(rows_differ(reached[:-1], seen[1:]))
    parts = np.array_split(differing, len(blocks(seen)))
    gaps = np.concatenate([(np.abs(reached[x] - seen[x + 1]) / spread).max(axis=1) for x in parts])
    tolerance = 1e-3
    if ((gaps > tolerance) & ~ends[differing]).sum() > (~ends).sum() / 2:
        # Measured twice, or shuffled: only a gap far beyond one step's change is a break.
        tolerance = 3 * np.median((np.abs(thinned(reached) - sample) / spread).max(axis=1))
    breaks[differing] = (gaps > tolerance) | (ends[differing] & (gaps > 1e-3))
    return breaks


def _moves_smoothly(seen: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
    """Per row, whether the next is one ordinary step away; None if no column is slow enough."""
    inside = thinned(np.flatnonzero(~ends[:-1]))
    if len(inside) == 0:
        return None
    usual = np.quantile(np.abs(seen[inside + 1] - seen[inside]), 0.99, axis=0)
    slow = (usual > 0) & (usual < thinned(seen).std(axis=0, dtype=np.float64) / 2)
    if not slow.any():
        return None

    def is_near(here: np.ndarray, there: np.ndarray) -> np.ndarray:
        return (np.abs(there - here) <= 3 * usual)[:, slow].all(axis=1)

    return np.append(by_blocks(is_near, seen[:-1], seen[1:]), False)


def _within_terminal_runs(
    terminals: np.ndarray, timeouts: np.ndarray, goes_on: np.ndarray | None
) -> np.ndarray:
    """Terminal rows that another follows with no reset between, as at a maze's goal."""
    if terminals.all():
        return np.zeros_like(terminals)  # a log of single decisions
    followed = terminals & ~timeouts & np.append(terminals[1:], False)
    if goes_on is not None:
        return followed & goes_on
    # With nothing to go by, a lone one-step episode is believable, and several in a row are not.
    return followed & (np.append(followed[1:], False) | np.append(False, followed[:-1]))


def at_time_limit(offsets: np.ndarray) -> np.ndarray:
    lengths, last_rows = np.diff(offsets), offsets[1:] - 1
    rows = last_rows[lengths == lengths.max()]
    # Among many short episodes a few tie for the longest by chance, as they do just below it.
    by_chance = (lengths == lengths.max() - 1).sum()
    is_limit = lengths.max() >= SHORTEST_TIME_LIMIT and len(rows) >= 2 + 3 * by_chance
    return rows if is_limit else rows[:0]
