"""Whether a log's rows follow each other, and which rows of a vector environment are no steps."""

import re
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

from offrl.data.boundaries import offsets_of
from offrl.data.columns import flatten, thinned
from offrl.data.frames import is_frame

Evidence = Literal["shown", "assumed", "absent"]

FEWEST_PAIRS, MOST_PAIRS, MOST_COLUMNS = 200, 2000, 64
CLEAR = 4.5
"""Standard errors. Chance stays below this, also in the largest of many columns."""
NEARBY, SHORT_EPISODE, MOST_ENVIRONMENTS = 8, 5, 256
NOT_IN_ORDER = (
    "Nothing shows that the rows are in order: a row says no more of the following one than of "
    "other rows. They may be shuffled, sorted, or taken from several machines in turn."
)
ASSUMED_ORDER = (
    "No row seems to depend on the one before. The rows are taken to be in order, since they are "
    "few or their episodes are regular. If they were shuffled, put them in order or give next "
    "observations."
)
_LATER = re.compile(r"next|nxt|new|prime|tp1|t\+1|t1(?![a-z\d])|['′’]")


def way_out(is_table: bool) -> str:
    if not is_table:
        return " Add 'next_observations', or if they are in order, give from_arrays in_order=True."
    return (
        " Give --time with the column that orders them, and --episode if there are several runs; "
        "or --next-observations; or --terminal 1 if each row is a whole episode."
    )


def later_twins(names: Iterable[str], candidates: Iterable[str]) -> dict[str, str]:
    """For each name that has one, the candidate that plainly names its next value.

    Such are next_x, x_next, new_x, x_tp1 and x' for x.
    """

    def bare(text: str) -> str:
        return re.sub(r"[\W_]", "", re.sub(r"[\W_]t(?![a-z\d])", "", text))

    by_rest = {
        bare(text[: mark.start()] + text[mark.end() :]): candidate
        for candidate in candidates
        for text in [candidate.casefold()]
        for mark in _LATER.finditer(text)
    }
    twins = {name: by_rest.get(bare(name.casefold())) for name in names}
    return {name: twin for name, twin in twins.items() if twin and twin != name}


def evidence(parts: list[np.ndarray], ends: np.ndarray, has_ids: bool) -> Evidence:
    """Whether rows without stored next observations can be taken to follow each other.

    `parts` are the observations, actions and rewards. With `has_ids`, the ends come from something
    that shuffling would have broken up.
    """
    inside, offsets = np.flatnonzero(~ends[:-1]), offsets_of(ends)
    if len(inside) < FEWEST_PAIRS / 4:
        return "shown"
    is_grouped = has_ids or _evenly_spaced(offsets)
    verdict = _dependence(parts, inside, offsets, has_ids)
    if verdict == "assumed" and not is_grouped:
        verdict = "absent"
    is_excused = len(inside) < FEWEST_PAIRS or (is_grouped and not has_ids)
    return "assumed" if verdict == "absent" and is_excused else verdict


def _dependence(
    parts: list[np.ndarray], inside: np.ndarray, offsets: np.ndarray, has_ids: bool
) -> Evidence:
    """Assumed if no row depends on any other, and absent if rows do but not in this order."""
    random, observed = np.random.default_rng(0), _some_columns(parts[0]).shape[1]
    rows = np.sort(random.choice(inside, min(len(inside), MOST_PAIRS), replace=False))

    def values(places: np.ndarray) -> np.ndarray:
        return np.hstack([_some_columns(part)[places] for part in parts], dtype=float)

    known = np.sort(sample := values(rows), axis=0)
    steps, moves = np.diff(sample, axis=0), np.abs(values(rows + 1) - sample)
    varies = moves.any(axis=0) if has_ids else known[0] < known[-1]
    is_sorted = varies & ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0))
    # Sorted measurements have gaps of all sizes, and a counter or a smooth trend does not.
    jolts = np.abs(moves - np.abs(sample - values(rows - 1)))
    is_smooth = np.median(jolts, axis=0) < np.median(moves, axis=0) / 2
    tested = np.flatnonzero(varies & ~is_sorted)
    if not tested.size or (is_sorted & is_smooth).any():
        return "shown"
    if (tested[0] >= observed and is_sorted[:observed].any()) or _alternates(parts, rows):
        return "absent"

    def ranks(places: np.ndarray) -> np.ndarray:
        found = values(places)
        ranked = [np.searchsorted(known[:, n], found[:, n]) for n in tested]
        return np.transpose(ranked) / len(known)

    def beats(first: np.ndarray | int, stop: np.ndarray | int) -> bool:
        others = random.integers(first, stop - 1, len(rows))
        return _foretells(ranks(rows), ranks(rows + 1), ranks(others + (others >= rows)))

    if not beats(0, offsets[-1]):
        seen = _some_columns(parts[0])[:, varies[:observed]]
        return "absent" if _episodes_differ(seen, offsets) else "assumed"
    episode = np.searchsorted(offsets, rows, "right")
    first, stop = offsets[episode - 1], offsets[episode]
    if is_sorted.any():  # by a spreadsheet, which makes all nearby rows alike
        first, stop = np.maximum(first, rows - NEARBY), np.minimum(stop, rows + NEARBY)
    is_short = np.median(stop - first) < SHORT_EPISODE
    return "shown" if is_short or beats(first, stop) else "absent"


def _alternates(parts: list[np.ndarray], rows: np.ndarray) -> bool:
    """Whether several processes were logged in turn. In one alone, the last row foretells best."""
    seen, taken = map(_some_columns, parts[:2])
    if (count := _stride(seen, None)) == 1:
        return False
    later = rows[rows >= count]

    def unexplained(lag: int) -> np.ndarray:
        causes = np.column_stack([seen[later - lag], taken[later - lag], np.ones(len(later))])
        return (seen[later] - causes @ np.linalg.lstsq(causes, seen[later])[0]).std(axis=0)

    return bool((unexplained(count) < 0.8 * unexplained(1)).any())


def _some_columns(array: np.ndarray) -> np.ndarray:
    flat = flatten(array)
    return flat[:, :: flat.shape[1] // MOST_COLUMNS + 1]


def _evenly_spaced(offsets: np.ndarray) -> bool:
    """Whether the episodes' lengths are more alike than shuffled flags would make them."""
    lengths = np.diff(offsets)[: -1 if len(offsets) > 3 else None]
    if len(lengths) < 2:
        return False
    by_chance = lengths.mean() * (lengths.mean() - 1)
    return bool(lengths.var() < by_chance / 2 * 0.002 ** (2 / (len(lengths) - 1)))


def _episodes_differ(seen: np.ndarray, offsets: np.ndarray) -> bool:
    """Whether their means lie further apart than those of independent rows would."""
    lengths = np.diff(offsets)
    means = np.add.reduceat(seen, offsets[:-1], dtype=float) / lengths[:, None]
    between = lengths @ np.square(means - seen.mean(axis=0, dtype=float))
    by_chance = len(lengths) + CLEAR * np.sqrt(2 * len(lengths)) + CLEAR**2
    return bool(
        (between > by_chance * seen.var(axis=0, dtype=float))[np.ptp(seen, axis=0) > 0].any()
    )


def _foretells(here: np.ndarray, following: np.ndarray, other: np.ndarray) -> bool:
    """Whether rows say more of the `following` ones than of `other` rows."""

    def is_clear(leads: np.ndarray) -> bool:
        return bool((np.abs(leads.sum(0)) > CLEAR * np.sqrt(np.square(leads).sum(0))).any())

    if is_clear(np.abs(other - here) - np.abs(following - here)):
        return True
    centred, lead = here - here.mean(axis=0), following - other
    spread = np.sqrt(np.square(centred).T @ np.square(lead))
    if (np.abs(centred.T @ lead) > (CLEAR + 0.5) * spread).any():
        return True
    # Whatever the dynamics, alike rows lead to alike rows.
    distances = np.square(here).sum(axis=1)[None] - 2 * here @ here.T
    distances += 1e-9 * np.random.default_rng(0).random(distances.shape)
    np.fill_diagonal(distances, np.inf)
    twin = distances.argmin(axis=1)
    gaps = np.abs(other - other[twin]) - np.abs(following - following[twin])
    return is_clear(gaps[twin[twin] != np.minimum(twin, np.arange(len(twin)))])  # each pair once


def _stride(seen: np.ndarray, reached: np.ndarray | None) -> int:
    """How many rows later a row's own process goes on, where several were logged in turn."""
    lags = np.arange(1, min(MOST_ENVIRONMENTS, len(seen) // 10) + 1)
    if len(lags) < 2:
        return 1
    rows = thinned(np.arange(len(seen) - lags[-1]), 200)
    here = (seen if reached is None else reached)[rows].astype(float)
    gaps = np.array([np.abs(seen[rows + lag] - here) for lag in lags])
    if reached is not None:
        matches = (gaps == 0).all(axis=2).mean(axis=1)
        return int(lags[matches.argmax()]) if matches.max() > 0.8 > 1.6 * matches[0] else 1
    is_measured = np.array([len(np.unique(column)) > 20 for column in here.T])
    if not is_measured.any():
        return 1
    usual = gaps[..., is_measured].mean(axis=1) / here[:, is_measured].std(axis=0)
    # The rows between are all as unrelated, which those of a cycle are not.
    mean = usual.mean(axis=1)
    least, most = (each.accumulate(mean)[:-1] for each in (np.minimum, np.maximum))
    stands_out = (mean[1:] < 0.75 * least) & (most < 1.4 * least)
    stands_out &= (usual[1:] < 1.25 * usual[0]).all(axis=1)
    return int(lags[1:][stands_out][0]) if stands_out.any() else 1


def real_steps(
    seen: np.ndarray,
    reached: np.ndarray | None,
    rewards: np.ndarray,
    ends: np.ndarray,
    place: Callable[[np.ndarray], str],
) -> tuple[np.ndarray | None, list[str]]:
    """If it is a vector environment's log, its steps one environment after another; and notes."""
    has_frames, rows, notes = is_frame(seen.shape[1:], seen.dtype), np.arange(len(seen)), []
    if has_frames and reached is None:
        return None, []
    seen, reached = _some_columns(seen), None if reached is None else _some_columns(reached)
    if reached is not None and not has_frames and (count := _stride(seen, reached)) > 1:
        rows = np.argsort(rows % count, kind="stable")
        seen, reached, rewards, ends = (x[rows] for x in (seen, reached, rewards, ends))
        notes.append(f"The rows come from {count} environments in turn, which were taken apart.")
    if (resets := _reset_rows(seen, reached, rewards, ends)).any():
        notes.append(
            f"Left out: {place(np.sort(rows[resets]))}, where a vector environment only reset "
            "itself. Each holds the final observation of the episode before, and no real action."
        )
    return rows[~resets] if notes else None, notes


def _reset_rows(
    seen: np.ndarray, reached: np.ndarray | None, rewards: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Per row, whether it is a reset that a vector environment of Gymnasium 1 reported as a step.

    Such a row follows every end. It holds that episode's final observation and a reward of 0, its
    action was ignored, and it leads to the next start.
    """
    found, after = np.zeros(len(ends), bool), np.flatnonzero(ends[:-1]) + 1
    rows = after[(rewards[after] == 0) & ~ends[after]]
    if reached is not None:
        rows = rows[(reached[rows - 1] == seen[rows]).all(axis=1)]
    found[rows] = True
    ordinary, inner = thinned(np.flatnonzero(~(ends | found)[:-1])), rows[rows < len(ends) - 1]
    is_enough = len(inner) >= (3 if reached is None else 1) and len(ordinary) >= 20
    if not is_enough or len(rows) < 0.8 * len(after):
        return np.zeros_like(found)
    inner = thinned(inner)

    def moves(rows: np.ndarray) -> np.ndarray:
        return np.abs(seen[rows + 1].astype(float) - seen[rows])

    usual = np.quantile(moves(ordinary), 0.9, axis=0)
    into, out = (np.median(moves(inner + n), axis=0) for n in (-1, 0))
    jumps_in, jumps_out = into > 2 * np.maximum(usual, out), out > 2 * np.maximum(usual, into)
    spreads = [seen[inner + n].std(axis=0) for n in (-1, 0, 1)]
    gathers = (spreads[2] < np.minimum(*spreads[:2]) / 4) & (len(inner) >= 10)
    is_unpaid = np.mean(rewards[ordinary] == 0) ** len(rows) < 1e-3
    # The log's first row is a true start. If it is like these rows, they are starts too.
    jumps_out &= moves(np.array([0]))[0] < out / 2
    gathers &= np.abs(seen[0] - seen[inner + 1].mean(axis=0)) < spreads[1] / 2
    is_reset = jumps_out.any() or gathers.any() or (is_unpaid and rewards[0] != 0)
    return found & bool(is_reset and not jumps_in.any())
