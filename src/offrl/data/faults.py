"""Faults of real logs that no single value shows: resets, stuck sensors and too tidy actions."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy

from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset

SETTLING_STEPS = 4
"""A start from rest is a jolt of its own, so jumps are looked for after this many steps."""
JUMP = 12
"""A surprise this many times a column's 95th percentile looks like a reset."""
LEAP = 4
"""Times the largest of the steps just before."""
MOST_COLUMNS = 64
"""Wider observations are not regressed on."""
CODE_DISTANCE = 5
"""In widths of the range of all other values."""
SHORTEST_STUCK_RUN = 20
FEWEST_ROWS = 200
LEAST_VARIETY = 0.05
"""Of an action's deviation, the share that must be left once the observation is known."""


def unflagged_resets(data: Dataset) -> Iterator[str]:
    """Reading finds those that stored next observations show, but not ones copied from the rows."""
    is_followed = data.next_rows == np.arange(1, data.steps + 1)
    inside = np.flatnonzero(is_followed & (data.timesteps >= SETTLING_STEPS))
    if len(inside) < 20:
        return
    states = flatten(data.states)
    spreads = thinned(states).std(axis=0, dtype=float)
    spreads[list(data.origin.declared.disturbances)] = 0  # a tariff or a clock may well jump
    jumps = _jumps(_surprises(data, inside), inside, spreads)
    rows = np.unique(np.concatenate(jumps))
    # The step after a reset surprises too. So does the return from a glitch, which is no reset.
    there, back = (states[np.minimum(rows + n, len(states) - 1)] - states[rows] for n in (1, 2))
    is_glitch = np.abs(back).max(axis=1) < np.abs(there).max(axis=1) / 10
    rows = rows[(np.diff(rows, prepend=-9) > 2) & ~is_glitch]
    if rows.size:
        rows = rows[~_is_commanded(data, rows, inside) & _is_no_impact(data, rows, inside)]
    if rows.size:
        columns = np.flatnonzero([np.isin(own, rows).any() for own in jumps])
        yield (
            f"Possible unflagged reset after {data.rows_text(rows)}: "
            f"{data.columns_text('observation', columns)} jumped far from where the steps before "
            "were leading. If an episode ends there, flag it as a timeout."
        )


def _is_commanded(data: Dataset, rows: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Per row, whether an action that is usually held, such as a set point, has just moved."""
    actions = flatten(data.actions).astype(float, copy=False)
    sample, spread = thinned(inside), thinned(actions).std(axis=0)
    usual = np.quantile(np.abs(actions[sample] - actions[sample - 1]), 0.8, axis=0)
    recent = rows[:, None] - np.arange(SETTLING_STEPS)
    moves = np.abs(actions[recent] - actions[recent - 1]).max(axis=1)
    return ((moves > 5 * usual) & (usual < spread / 4)).any(axis=1)


def _is_no_impact(data: Dataset, rows: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Per row, whether it lands near a start, or slow columns leap. An impact moves only speeds."""
    states, sample = flatten(data.states), thinned(inside)
    spread = thinned(states).std(axis=0, dtype=float)
    spread[spread == 0] = np.nan
    pace = np.quantile(np.abs(states[sample + 1] - states[sample]), 0.95, axis=0) / spread
    is_slow = pace <= np.nanmedian(pace)
    before = rows[:, None] - np.arange(1, SETTLING_STEPS)
    lately = np.abs(states[before + 1] - states[before]).max(axis=1)
    leaps = np.abs(states[rows + 1] - states[rows]) > np.maximum(LEAP * lately, spread / 2)
    starts = states[thinned(data.offsets[:-1], 100)]
    was, lands = (
        np.min([np.nansum(np.abs(states[x] - start) / spread, axis=1) for start in starts], axis=0)
        for x in (rows, rows + 1)
    )
    return (lands < was / 2) | (leaps[:, is_slow].mean(axis=1) > 0.2) | (states.shape[1] <= 2)


def _surprises(data: Dataset, rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """How far steps land from a linear forecast, which makes fast systems look slow."""
    states, actions = flatten(data.states), flatten(data.actions)
    span = np.ptp(states, axis=0)
    turn = sum(np.isclose(span, each, rtol=0.02) * each for each in (2 * np.pi, 360))

    def moves(rows: np.ndarray) -> np.ndarray:
        """A column that spans one turn is an angle, which wraps."""
        change = states[rows + 1] - states[rows]
        if not np.any(turn):
            return change
        return change - turn * np.round(change / np.where(turn > 0, turn, np.inf))

    if len(rows) < FEWEST_ROWS or states.shape[1] > MOST_COLUMNS:
        return lambda part: np.abs(moves(part))
    origin = np.median(thinned(states), axis=0)

    def causes(rows: np.ndarray) -> np.ndarray:
        parts = states[rows] - origin, moves(rows - 1), actions[rows], np.ones(len(rows))
        return np.column_stack(parts)

    sample = thinned(rows, 20_000)
    inputs, changes = causes(sample), moves(sample)
    sizes = np.abs(np.hstack([inputs, changes]))
    usual = (sizes <= 3 * np.quantile(sizes, 0.95, axis=0)).all(axis=1)
    usual = usual if usual.mean() > 0.5 else np.ones_like(usual)
    weights = np.linalg.lstsq(inputs[usual], changes[usual])[0]
    return lambda part: np.abs(moves(part) - causes(part) @ weights).astype(np.float32)


def _jumps(
    surprises: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, spreads: np.ndarray
) -> list[np.ndarray]:
    """For each column, the rows whose surprise stands apart."""
    limits = JUMP * np.quantile(surprises(thinned(rows)), 0.95, axis=0)
    least = np.where((limits > 0) & (spreads > 0), limits / 3, np.inf)
    tails = []
    for part in np.array_split(rows, 1 + len(rows) // 100_000):
        sizes = surprises(part)
        places, columns = np.nonzero(sizes > least)
        tails.append((part[places], columns, sizes[places, columns]))
    (found, columns, all_sizes), jumps = map(np.concatenate, zip(*tails, strict=True)), []
    for column, (far, spread) in enumerate(zip(limits, spreads, strict=True)):
        sizes = all_sizes[columns == column]
        # Impacts give a tail that thins out steadily, while resets stand apart from all else.
        while 0 < (sizes > far).sum() < ((sizes > far / 3) & (sizes <= far)).sum():
            far *= 3
        jumps.append(found[columns == column][(sizes > far) & (sizes > spread / 2)])
    return jumps


def error_codes(data: Dataset) -> Iterator[str]:
    """Values such as −999, which lie far from all others however often they come."""
    for kind, logged in (("observation", data.observations), ("action", data.actions)):
        found = {}
        for column, values in enumerate(map(np.ascontiguousarray, flatten(logged).T)):
            for end in (values.min(), values.max()):
                rest = values[values != end]
                if len(np.unique(thinned(rest, 2000))) < 20 or len(rest) < len(values) / 2:
                    continue
                if max(rest.min() - end, end - rest.max()) > CODE_DISTANCE * np.ptp(rest):
                    found[column] = (
                        f"is {end:g} at {data.rows_text(np.flatnonzero(values == end))}, and "
                        f"otherwise from {rest.min():g} to {rest.max():g}"
                    )
        if found:
            line = _in_one_line(data, kind, found)
            yield f"Error code? {line} If it means a missing value, empty it."


def stuck_sensors(data: Dataset) -> Iterator[str]:
    """Columns that repeat a value for far longer than their other runs would ever suggest."""
    is_first, found = data.timesteps == 0, {}
    for column, values in enumerate(map(np.ascontiguousarray, flatten(data.observations).T)):
        if (changes := values[1:] != values[:-1]).sum() > len(values) - SHORTEST_STUCK_RUN:
            continue
        starts = np.flatnonzero(np.append(True, changes))
        lengths = np.diff(starts, append=len(values))
        if len(starts) < 50 or len(np.unique(thinned(values[starts], 2000))) < 20:
            continue  # a switch or a set point
        if is_first[starts].mean() > 0.5:
            continue  # something that is fixed for each episode
        usual = np.quantile(lengths, 0.9)
        if (runs := np.flatnonzero(lengths >= SHORTEST_STUCK_RUN * usual)).size:
            longest = runs[lengths[runs].argmax()]
            found[column] = (
                f"stops changing at {data.rows_text(starts[runs])}, at worst on "
                f"{values[starts[longest]]:g} for {lengths[longest]:,} steps"
            )
    if found:
        yield (
            f"Stuck sensor? {_in_one_line(data, 'observation', found)} Remove such stretches "
            "unless it was really at rest."
        )


def _in_one_line(data: Dataset, kind: str, findings: dict[int, str]) -> str:
    """The first column's finding in full, and the names of the other columns that have one."""
    first, *others = findings
    alike = f" Likewise {data.columns_text(kind, others)}." if others else ""
    return f"{data.columns_text(kind, first)} {findings[first]}.{alike}"


def uniform_actions(data: Dataset) -> Iterator[str]:
    if data.steps < FEWEST_ROWS:
        return
    sample = thinned(flatten(data.actions)).astype(np.float64)
    nearly_constant = (sample == np.median(sample, axis=0)).mean(axis=0) > 0.99
    is_fixed = np.zeros_like(nearly_constant)
    if not data.has_frames:
        is_fixed = _unexplained(data) < LEAST_VARIETY * sample.std(axis=0)
    for columns, reason in (
        (nearly_constant, "has one value in over 99% of steps"),
        (is_fixed & ~nearly_constant, "is all but fixed by the observation"),
    ):
        if columns.any():
            named = data.columns_text("action", np.flatnonzero(columns))
            yield (
                f"Too little variety in the actions: {named} "
                f"{reason}. The logs cannot show what another action would do, so a policy can "
                "at best copy them. Log some steps with noise added to the actions."
            )


def _unexplained(data: Dataset) -> np.ndarray:
    """Per column, the 90th percentile of the error in guessing it from the observation.

    The guess is the better of a clipped linear rule and the nearest step in the log's other half.
    """
    rows = thinned(np.arange(data.steps), 20_000)
    seen = flatten(data.observations)[rows].astype(np.float64)
    varies, taken = np.ptp(seen, axis=0) > 0, flatten(data.actions)[rows].astype(np.float64)
    if not 0 < varies.sum() <= min(MOST_COLUMNS, len(rows) / 20):
        return np.full(taken.shape[1], np.inf)
    seen = (seen[:, varies] - seen.mean(axis=0)[varies]) / seen.std(axis=0)[varies]
    half = len(rows) // 2
    asked = thinned(np.arange(half, len(rows)), 500)
    nearest = scipy.spatial.KDTree(seen[:half]).query(seen[asked], eps=0.5)[1]
    errors = np.quantile(np.abs(taken[asked] - taken[nearest]), 0.9, axis=0)
    inputs = np.column_stack([seen, np.ones(len(seen))])
    for column, values in enumerate(taken.T):
        free = (values.min() < values) & (values < values.max())
        guess = (inputs @ np.linalg.lstsq(inputs[free], values[free])[0]).clip(
            values.min(), values.max()
        )
        if free.mean() > 0.2:
            errors[column] = min(errors[column], np.quantile(np.abs(guess - values), 0.9))
    return errors
