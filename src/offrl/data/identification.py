"""What linear regressions on a plant's logs show: how long it remembers, and what moves what."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from offrl.data import streams
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.data.memory import TREND_STEPS, Memory
from offrl.data.scaling import Scaling

DEPTHS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MOST_TERMS, MOST_SIGNALS, MOST_STEPS, ROWS_PER_TERM = 480, 64, 60_000, 10
SHORTEST_EPISODE = 30
WORTHWHILE = 0.001
"""Of a column's unexplained variance. A longer past that explains less is left out."""
LEAST_VARIATION = 0.02
"""Of the variance of an action's moves."""
HELD_SHARE, TRACKED_SHARE = 0.8, 0.8
CHANCE = 0.001
EXCITATION = (
    "Log a test signal: add a random offset to each such action, about as large as its usual "
    "moves or larger, and hold each offset for about the plant's dead time. Steps of the set "
    "point, up and down at random times, serve too."
)


class Findings(NamedTuple):
    is_process: bool
    variations: dict[int, float]
    """By action column, the share of its moves' variance that is independent of all else."""

    @property
    def unexcited(self) -> dict[int, float]:
        return {n: share for n, share in self.variations.items() if share < LEAST_VARIATION}


@dataclass(frozen=True, eq=False)
class Identification:
    """Each step's change is regressed on its action, and on as long a past as the logs allow."""

    data: Dataset
    scaling: Scaling

    @classmethod
    def of(cls, data: Dataset, scaling: Scaling) -> "Identification":
        """From the first steps, if there are many."""
        kept = data.offsets[:-1] < MOST_STEPS
        return cls(data if kept.all() else data.only(kept), scaling)

    @cached_property
    def depth(self) -> int:
        """The longest past that can be regressed on. It is 0 where the logs show none."""
        data, signals = self.data, len(self.scaling.columns) + len(self.scaling.outputs[0])
        if data.has_frames or signals > MOST_SIGNALS or not len(self.scaling.columns):
            return 0
        ages = streams.ages(data)
        terms = min(MOST_TERMS, data.steps / ROWS_PER_TERM) / signals - len(TREND_STEPS) - 1
        most = min(terms, np.median(ages)) * (ages.max() + 1 >= SHORTEST_EPISODE)
        return max((depth for depth in DEPTHS if depth <= most), default=0)

    @cached_property
    def _memory(self) -> Memory:
        return self.memory(self.data, self.depth)

    @cached_property
    def _view(self) -> Dataset:
        return self._memory.view(self.data, self.scaling)[0]

    @cached_property
    def _signals(self) -> np.ndarray:
        """Per regressor: those of a row of inputs, and then each move's."""
        memory = self._memory
        return np.append(memory.signals, np.arange(memory.inputs, len(memory.paces)))

    @cached_property
    def _table(self) -> np.ndarray:
        """For steps with a known past: the row of inputs, the move, and each input's change."""
        memory, view = self._memory, self._view
        rows = np.flatnonzero(
            (streams.ages(view) >= self.depth) & ~view.leads_nowhere & ~view.terminals
        )
        rows = np.unique(thinned(rows, MOST_STEPS))
        here = view.states[rows]
        changes = (
            view.states[view.next_rows[rows], : len(memory.paces)] - here[:, : len(memory.paces)]
        )
        return np.hstack([here, memory.last(changes), changes[:, : memory.inputs]], dtype=float)

    @cached_property
    def _covariance(self) -> np.ndarray:
        return np.cov(self._table.T)

    @cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Per regressor, whether it is an action's, its age, and whether it is a set point's."""
        memory, signals = self._memory, self._signals
        ages = np.append(memory.ages, [-1] * len(memory.reach))
        return signals >= memory.inputs, ages, np.isin(signals, memory.set_points)

    def _left(self, used: np.ndarray) -> np.ndarray:
        """The log of each changing input's variance, once the `used` regressors are known."""
        places, first = np.flatnonzero(used & ~self._terms[2]), len(used)
        return np.log(_unexplained(self._covariance, places, first + self._modelled))

    @cached_property
    def _modelled(self) -> np.ndarray:
        return np.flatnonzero(~self._memory.is_replayed(self._view))

    @cached_property
    def has_delay(self) -> bool:
        """Earlier actions tell of a step's outcome, and at least half as much as its own action."""
        if not self.depth:
            return False
        is_action, ages, _ = self._terms
        whole, own = self._left(ages < np.inf), is_action & (ages <= 0)
        earlier = (self._left(~is_action | own) - whole).sum()
        terms = len(whole) * (is_action & ~own).sum()
        chance = _by_chance(terms) / (len(self._table) - len(ages))
        return bool(earlier > chance + (self._left(ages >= 0) - whole).sum() / 2)

    @property
    def is_process(self) -> bool:
        """It is modelled as a process plant is, from its past."""
        return self.has_delay or (self.data.origin.endless and self.depth > 0)

    @cached_property
    def lookback(self) -> tuple[int, int]:
        """The steps of observations and of actions that Akaike's criterion asks for."""
        if not self.is_process:
            return 0, 0
        (is_action, ages, _), depths = self._terms, [x for x in DEPTHS if x <= self.depth]

        def enough(searched: np.ndarray, other: int) -> int:
            tried = [ages <= np.where(searched, depth, other) for depth in depths]
            costs = np.array([self._left(x) + 2 * x.sum() / len(self._table) for x in tried])
            return depths[(costs <= costs.min(0) + WORTHWHILE).argmax(0).max(initial=0)]

        seen = enough(~is_action, self.depth)
        return seen, enough(is_action, seen)

    @cached_property
    def _variations(self) -> np.ndarray:
        """Per output, the share of its moves' variance that nothing else in the logs explains.

        A set point's changes count as variation.
        """
        memory, found = self._memory, []
        moves, known = memory.width + np.arange(len(memory.reach)), np.flatnonzero(~self._terms[2])
        for move, reach in zip(moves, memory.reach, strict=True):
            # The indicators of one choice would explain each other.
            others = np.setdiff1d(known, move if reach else moves[np.equal(memory.reach, 0)])
            left = _unexplained(self._covariance, others, np.array([move]))[0]
            found.append(min(left / (self._covariance[move, move] or np.inf), 1))
        return np.array(found)

    def findings(self) -> Findings:
        columns, varies = (
            self.scaling.outputs[0],
            self.scaling.action_high > self.scaling.action_low,
        )
        shares = enumerate(self._variations if self.depth else ())
        return Findings(
            self.is_process, {int(columns[n]): float(x) for n, x in shares if varies[columns[n]]}
        )

    def memory(self, data: Dataset, steps: int | None = None) -> Memory:
        """Of `steps`, or as long as the logs ask for. `data` is all of them."""
        depths = self.lookback if steps is None else (steps, steps)
        return Memory.fit(
            data, self.scaling, *depths, tuple(set_points(data, self.scaling).tolist())
        )

    def unmoved(self) -> list[int]:
        """The undeclared columns on which neither the actions nor what they move show an effect."""
        if not self.depth or self.findings().unexcited:
            return []
        memory, inputs, signals = self._memory, self._modelled, self._signals
        whole, moved = self._left(signals >= 0), np.zeros(len(inputs), bool)
        for _ in inputs:
            causes = (signals >= memory.inputs) | np.isin(signals, inputs[moved])
            evidence = (len(self._table) - len(signals)) * (self._left(~causes) - whole)
            if not (found := ~moved & (evidence > _by_chance(causes.sum()))).any():
                break
            moved |= found
        unmoved = [*inputs[~moved], *memory.set_points] if moved.any() else []
        return sorted(
            {*self.scaling.columns[unmoved].tolist()} - {*self.data.origin.declared.disturbances}
        )


def too_little_variation(shares: Mapping[str, float]) -> str:
    listed = ", ".join(f"{name!r} has {share:.1%}" for name, share in shares.items())
    return (
        f"Too little independent variation in the actions: {listed}, and {LEAST_VARIATION:.0%} is "
        "needed. The rest follows from the readings, as under a feedback controller, so a model "
        "can fit these logs well and still have the action's effect wrong."
    )


def _by_chance(terms: int) -> float:
    """The most that so many useless terms lower the log variance, times the number of rows."""
    return 1.2 * scipy.special.chdtri(terms, CHANCE)


def _unexplained(covariance: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    among, cross = covariance[np.ix_(known, known)], covariance[np.ix_(known, wanted)]
    ridge, variances = np.diag(1e-9 * among.diagonal() + 1e-14), covariance[wanted, wanted]
    left = variances - (cross * np.linalg.solve(among + ridge, cross)).sum(0)
    return np.maximum(left, 1e-6 * variances + 1e-20)


def set_points(data: Dataset, scaling: Scaling) -> np.ndarray:
    """The inputs that are mostly held, and that another column tracks.

    They move the plant only through the logged controller, so no model may go by them.
    """
    rows = thinned(np.flatnonzero(streams.follows(data)), 20_000)
    if not rows.size:
        return rows
    seen = flatten(data.observations)
    here, before = (seen[x][:, scaling.columns] for x in (rows, rows - 1))
    kept = (here == before).mean(0)
    is_held, is_free = (
        kept >= HELD_SHARE,
        ~np.isin(scaling.columns, data.origin.declared.disturbances),
    )

    def is_tracked(place: np.integer) -> bool:
        others = scaling.columns[is_free & ~scaling.is_label & (kept < kept[place])]
        later = [
            seen[np.minimum(rows + lag, data.steps - 1)][:, others] for lag in (0, *TREND_STEPS)
        ]
        misses = np.square(np.subtract(later, here[:, [place]])).mean(1)
        return bool(
            (misses < TRACKED_SHARE * np.maximum(later[0].var(0), here[:, place].var())).any()
        )

    return np.array([n for n in np.flatnonzero(is_held & ~scaling.is_label) if is_tracked(n)], int)
