"""Where episodes end in a flat log, and whether each ending is true or a time limit."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from offrl.data.blocks import blocks, by_blocks, rows_differ
from offrl.data.columns import flatten, thinned

SHORTEST_TIME_LIMIT = 50
"""Shorter episodes of equal length are more likely a fixed task than a time limit."""
FEWEST_ENDINGS = 3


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
    list_rows: Callable[[np.ndarray], str],
    joins_terminal_runs: bool = False,
) -> Boundaries:
    """Split on the flags and known ends, correcting only what the observations show is wrong.

    `joins_terminal_runs` is for D4RL's mazes, which flag every step at the goal.
    """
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

    runs = terminals & ~timeouts & ~known_ends & np.append(terminals[1:], False)
    runs &= joins_terminal_runs if goes_on is None else goes_on
    within_runs = runs & joins_terminal_runs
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
            "following row. Episodes are cut there and count as unfinished."
        )
    if (rows := np.flatnonzero(within_runs)).size:
        notes.append(
            f"Runs of consecutive terminal flags, at {list_rows(rows)}. As in all of D4RL's mazes, "
            "each run stays in one episode, which ends at its last flag."
        )
    elif (rows := np.flatnonzero(runs)).size > terminals[:-1][terminals[1:]].sum() / 2:
        notes.append(
            f"Runs of consecutive terminal flags with no reset between, at {list_rows(rows)}. Each "
            "flag ends an episode. If a run marks only one ending, remove the rows after its first."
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

    def gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (np.abs(first - second) / spread).max(axis=1, initial=0)

    breaks = np.zeros(len(seen), bool)
    differing = np.flatnonzero(rows_differ(reached[:-1], seen[1:]))
    parts = np.array_split(differing, len(blocks(seen)))
    gaps = np.concatenate([gap(reached[x], seen[x + 1]) for x in parts])
    tolerance = 1e-3
    if ((gaps > tolerance) & ~ends[differing]).sum() > (~ends).sum() / 2:
        unrelated = np.median(gap(sample, np.random.default_rng(0).permutation(sample)))
        if np.median(gaps) < unrelated / 3:  # not shuffled, but measured twice
            tolerance = 3 * np.median(gap(thinned(reached), sample))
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


def evident_endings(
    features: Iterable[np.ndarray], ends: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """The `candidates`, which are last rows, if they reach what no episode ever went on from.

    That is a goal or a failure, and no accident of logging. Each feature has a value per step.
    """
    candidates = np.setdiff1d(candidates, at_time_limit(offsets_of(ends)))
    lengths = np.diff(offsets_of(ends))
    if len(candidates) < FEWEST_ENDINGS or np.ptp(lengths) == 0 or np.median(lengths) < 5:
        return candidates[:0]
    for column in features:
        centred = column - np.median(thinned(column))
        for values in (centred, -centred, np.abs(centred)):
            if (values[~ends] >= np.median(values[candidates])).sum() < len(candidates):
                return candidates
    return candidates[:0]


def endings_note(count: int, option: str) -> str:
    return (
        f"{count:,} episodes stop at a reward or in a state that others hardly ever go on from, so "
        f"they count as true endings. If they are not, give {option}."
    )


def at_time_limit(offsets: np.ndarray) -> np.ndarray:
    lengths, last_rows = np.diff(offsets), offsets[1:] - 1
    rows = last_rows[lengths == lengths.max()]
    # Among many short episodes a few tie for the longest by chance, as they do just below it.
    by_chance = (lengths == lengths.max() - 1).sum()
    is_limit = lengths.max() >= SHORTEST_TIME_LIMIT and len(rows) >= 2 + 3 * by_chance
    return rows if is_limit else rows[:0]
