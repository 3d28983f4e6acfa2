"""Putting a table's rows in order, and finding where its episodes end."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from offrl.data.boundaries import offsets_of
from offrl.data.columns import ROWS_PER_FILE, table_rows
from offrl.runtime.errors import OffrlError

_TWO_CLOCKS = (
    "If these are different runs or machines, give --episode. If the clocks went back, use times "
    "with a zone. If the file is in order, give --time ''."
)
_IDS_PER_FILE = " If each file numbers its own episodes, add the column `file` to --episode."


@dataclass
class Arrangement:
    order: np.ndarray
    """The rows to use, in sequence."""
    ends: np.ndarray
    """For each of those, whether an id or a gap in time ends its episode."""
    skips: np.ndarray
    """Whether rows are missing after it, within its episode."""
    notes: list[str] = field(default_factory=list)


def arranged(
    rows: np.ndarray,
    ids: np.ndarray | None,
    times: np.ndarray | None,
    columns: list[np.ndarray],
    gap: float | None,
) -> Arrangement:
    """`ids` number the episodes in the order of their names. `rows` are for messages."""
    groups = np.zeros(len(rows), np.int64) if ids is None else ids
    files = rows // ROWS_PER_FILE
    by_file = _IDS_PER_FILE * bool(files.any())
    if times is None:
        ends = np.append(np.diff(groups) != 0, True)
        _, first_use = np.unique(groups[ends], return_index=True)
        if len(again := np.delete(offsets_of(ends)[:-1], first_use)):
            raise OffrlError(
                f"An episode's id comes back after another's, in {table_rows(rows[again])}. Give "
                "--time to put the rows in order, or more columns in --episode if ids are reused."
                + by_file
            )
        if ids is not None and (spans := _whole_files(files, ends)).size:
            raise OffrlError(
                f"One id fills several files, from {table_rows(rows[spans])}. If they are one "
                f"episode, give --time.{by_file}"
            )
        return Arrangement(np.arange(len(rows)), ends, np.zeros_like(ends))

    notes = []
    if len(restarts := _restarts(groups, times, columns)):
        notes.append(f"The time starts again in {table_rows(rows[restarts])}, and so do episodes.")
        groups = np.append(0, np.diff(groups) != 0) | np.isin(np.arange(len(rows)), restarts)
        groups = groups.cumsum()
    groups = np.argsort(np.argsort(_first_times(groups, times), kind="stable"))[groups]
    order = np.lexsort((times, groups))
    inside, steps = np.diff(groups[order]) == 0, np.diff(times[order])
    if len(tied := np.flatnonzero(inside & (steps == 0))):
        first, second = order[tied], order[tied + 1]
        if not (same := _alike(columns, first, second)).all():
            pair = rows[[first[same.argmin()], second[same.argmin()]]]
            raise OffrlError(
                f"{table_rows(pair)} differ but have the same time, so their order is unknown. "
                + _TWO_CLOCKS
                + by_file
            )
        notes.append(f"Copies of another row were left out: {table_rows(rows[second])}.")
        order = np.delete(order, tied + 1)
        inside, steps = np.diff(groups[order]) == 0, np.diff(times[order])
    _require_one_clock(rows, groups, times, steps[inside])
    is_gap = inside & (steps > (gap or _longest_step(steps[inside & (steps > 0)])))
    cuts_at_gaps = ids is None or gap is not None
    across = inside & (np.diff(files[order]) != 0)
    if not cuts_at_gaps and (is_gap & across).sum() > across.sum() / 2:
        raise OffrlError(
            f"Ids come back in another file after a gap in time, as after "
            f"{table_rows(rows[order[:-1][is_gap & across]])}. Give --gap.{by_file}"
        )
    if is_gap.any():
        fate = (
            "Episodes end there."
            if cuts_at_gaps
            else "The episodes go on, but those steps are not taken to lead to the following row. "
            "--gap sets the longest step, and ends episodes at longer ones."
        )
        notes.append(f"Gaps in time after {table_rows(rows[order[:-1][is_gap]])}. {fate}")
    ends = np.append(~inside | (is_gap & cuts_at_gaps), True)
    return Arrangement(order, ends, np.append(is_gap, False) & ~ends, notes)


def _whole_files(files: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The first rows of files that hold one id alone, as the next one does, and the same."""
    bounds = offsets_of(np.append(np.diff(files) != 0, True))
    episodes = np.append(0, ends.cumsum())
    return bounds[:-2][episodes[bounds[:-2]] == episodes[bounds[2:] - 1]]


def cut_at_files(plan: Arrangement, rows: np.ndarray, flags: Iterable[np.ndarray]) -> Arrangement:
    """For rows in the files' order, where nothing shows that one file goes on in the next."""
    lasts = np.append(np.diff(rows // ROWS_PER_FILE) != 0, False)
    notes = list(plan.notes)
    if (lasts & ~np.logical_or.reduce([plan.ends, *flags])).any():
        notes.append(
            "An episode ends where each file does. If one goes on in the next file, give --time "
            "or --episode."
        )
    return replace(plan, ends=plan.ends | lasts, notes=notes)


def _require_one_clock(
    rows: np.ndarray, groups: np.ndarray, times: np.ndarray, sorted_steps: np.ndarray
) -> None:
    """Sorting misplaced rows keeps the clock's pace. Sorting two runs into each other does not."""
    as_filed = np.argsort(groups, kind="stable")
    inside, steps = np.diff(groups[as_filed]) == 0, np.diff(times[as_filed])
    back, forward = np.flatnonzero(inside & (steps < 0)), steps[inside & (steps > 0)]
    if 0 < len(back) < len(forward) / 4:
        short = 0.6 * np.median(forward)
        if (sorted_steps < short).sum() > (forward < short).sum() + 3 * len(back):
            raise OffrlError(
                f"The time goes back in {table_rows(rows[as_filed[back + 1]])}, and then covers "
                f"the same stretch again. {_TWO_CLOCKS}"
            )


def _first_times(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    starts = np.full(groups.max() + 1, np.inf)
    np.minimum.at(starts, groups, times)
    return starts


def _alike(columns: list[np.ndarray], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    same = (np.isclose(each[first], each[second], 0, 0, equal_nan=True) for each in columns)
    return np.logical_and.reduce(list(same))


def _restarts(groups: np.ndarray, times: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """Rows at which a counter begins again, in a file that is otherwise in order."""
    inside, firsts = np.diff(groups) == 0, _first_times(groups, times)
    back = np.flatnonzero(inside & (np.diff(times) <= 0)) + 1
    heads = np.append(0, np.flatnonzero(~inside) + 1)
    begins = np.append(heads, back)
    is_orderly = len(heads) == len(firsts) and (times[begins] == firsts[groups[begins]]).all()
    if not is_orderly or (times[back] == times[back - 1]).any():
        return back[:0]
    own_heads = heads[np.searchsorted(heads, back, "right") - 1]
    return back[:0] if _alike(columns, back, own_heads).all() else back  # or else it is a copy


def _longest_step(steps: np.ndarray) -> float:
    """On a steady clock, one lost row is a gap."""
    if len(steps) == 0:
        return np.inf
    usual = float(np.median(steps))
    is_steady = np.mean(np.abs(steps - usual) <= usual / 4) >= 0.9
    return usual * (1.75 if is_steady else 5)
