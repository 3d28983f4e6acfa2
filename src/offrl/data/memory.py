"""What a policy or a model of a plant remembers, and how its actions become moves.

All is in the networks' units. A row of inputs holds
    the observation, the last action, and for each signal its latest changes and its trends
where a trend is how far the signal is from its own running mean. The network's output for a
continuous action is a move from the last one, as a share of the largest allowed.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from offrl.data import streams
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling, without_glitches

TREND_STEPS = (4, 16, 64)
LARGEST_MOVE = 2.0
"""Times the largest in the logs, where none is declared."""
ABSURD_WIDTHS = 2.0
"""A reading this many widths of the logged range beyond it is a sensor's fault."""
UNBOUNDED = 1e30


@dataclass(frozen=True)
class Memory:
    observation_steps: int
    action_steps: int
    paces: tuple[float, ...]
    """For each input and then each output, its usual change in a step. It is 0 for a label."""
    reach: tuple[float, ...]
    """For each output, its largest move. It is 0 for a choice, which is no move."""
    resting: tuple[float, ...]
    """The action that is taken to come before the first, in the user's units."""
    plausible: tuple[tuple[float, ...], tuple[float, ...]]
    """Each observation column's lowest and highest reading, in the user's units too."""
    set_points: tuple[int, ...] = ()
    """The inputs that move the plant only through the logged controller."""

    @classmethod
    def fit(
        cls,
        data: Dataset,
        scaling: Scaling,
        observation_steps: int,
        action_steps: int,
        set_points: tuple[int, ...] = (),
    ) -> "Memory":
        columns, codes = scaling.outputs
        actions, follows = flatten(data.actions), streams.follows(data)
        signals = np.hstack(
            [scaling.encode_observations(data.observations), scaling.encode_actions(data.actions)]
        )
        changes = _changes(signals, follows)
        paces = np.sqrt(np.square(changes).sum(0, float) / max(follows.sum(), 1)).clip(1e-4)
        paces[: len(scaling.columns)] *= ~scaling.is_label
        half = (scaling.action_high.astype(float) - scaling.action_low)[columns] / 2
        is_move = np.isnan(codes) & (half > 0)
        declared = data.origin.declared.largest_moves(actions.shape[1])[columns] / np.where(
            is_move, half, 1
        )
        logged = LARGEST_MOVE * abs(changes[:, len(scaling.columns) :]).max(0)
        if not data.origin.endless:  # an episode's first action may be anywhere
            logged = np.where(np.isfinite(declared), logged, 2)
        reach = is_move * np.minimum(declared, logged.clip(1e-4, 2))
        low, high = (x.astype(float) for x in without_glitches(flatten(data.observations)))
        is_measured = np.isin(np.arange(len(low)), scaling.columns[~scaling.is_label]) & (
            high > low
        )
        margin = np.where(is_measured, ABSURD_WIDTHS * (high - low), UNBOUNDED)
        resting = np.quantile(actions, 0.5, axis=0, method="lower")
        plausible = _numbers(low - margin), _numbers(high + margin)
        numbers = _numbers(paces), _numbers(reach), _numbers(resting)
        return cls(observation_steps, action_steps, *numbers, plausible, set_points)

    @property
    def steps(self) -> int:
        return max(self.observation_steps, self.action_steps)

    @property
    def inputs(self) -> int:
        """Of the observation, which come first in a row."""
        return len(self.paces) - len(self.reach)

    @property
    def width(self) -> int:
        return len(self.paces) + len(self._terms)

    @cached_property
    def _terms(self) -> list[tuple[int, int]]:
        """A signal with the age of a change, or with minus the steps of a trend."""
        depths = [self.observation_steps] * self.inputs + [self.action_steps] * len(self.reach)
        return [
            (signal, age)
            for signal in np.flatnonzero(self.paces).tolist()
            for age in (*range(depths[signal]), *(-n for n in TREND_STEPS if self.steps))
        ]

    @property
    def signals(self) -> np.ndarray:
        """For each number in a row, the input or the output that it tells of."""
        return np.array([*range(len(self.paces)), *(signal for signal, _ in self._terms)])

    @property
    def ages(self) -> np.ndarray:
        """For each number in a row, how many changes back it reaches. A trend counts as one."""
        return np.array([0] * len(self.paces) + [max(age + 1, 1) for _, age in self._terms])

    @cached_property
    def _recurrence(self) -> np.ndarray:
        """From the terms and each signal's change to the next terms."""
        count = len(self._terms)
        matrix = np.zeros((count + len(self.paces), count), np.float32)
        for place, (signal, age) in enumerate(self._terms):
            if age > 0:
                matrix[place - 1, place] = 1
            else:
                matrix[place, place] = 1 + 1 / age if age else 0
                matrix[count + signal, place] = 1 / (self.paces[signal] * max(-age, 1) ** 0.5)
        return matrix

    def is_replayed(self, view: Dataset) -> np.ndarray:
        """Per input, whether it is a disturbance, a set point or a label."""
        named = np.isin(
            np.arange(self.inputs), (*view.origin.declared.disturbances, *self.set_points)
        )
        return named | np.equal(self.paces[: self.inputs], 0)

    def last(self, rows: Any) -> Any:
        return rows[:, self.inputs : len(self.paces)]

    def advanced(self, rows: Any, seen: Any, taken: Any, xp: Any = np) -> Any:
        """The rows after the action `taken`, which is no move, has led to `seen`."""
        signals, count = xp.concatenate([seen, taken], 1), len(self.paces)
        if not self._terms:
            return signals
        known = xp.concatenate([rows[:, count:], signals - rows[:, :count]], 1)
        return xp.concatenate([signals, known @ self._recurrence], 1)

    def taken(self, rows: Any, outputs: Any, xp: Any = np) -> Any:
        """The actions that a network's outputs stand for, before they are kept within range."""
        reach = np.array([self.reach], np.float32)
        return xp.where(reach > 0, self.last(rows) + reach * outputs, outputs)

    def outputs(self, rows: Any, taken: Any, xp: Any = np) -> Any:
        reach = np.array([self.reach], np.float32)
        return xp.where(reach > 0, (taken - self.last(rows)) / np.where(reach > 0, reach, 1), taken)

    def view(self, data: Dataset, scaling: Scaling) -> tuple[Dataset, Scaling]:
        """The logs with rows of inputs as states and moves as actions, and their scaling."""
        taken, rows = scaling.encode_actions(data.actions), self._logged(data, scaling)
        later = np.flatnonzero(data.next_rows >= data.steps)
        states = np.concatenate([rows, np.zeros((len(data.states) - data.steps, self.width), "f")])
        reached = scaling.encode_observations(data.states[data.next_rows[later]])
        states[data.next_rows[later]] = self.advanced(rows[later], reached, taken[later])
        actions, low, high = data.actions, scaling.action_low.copy(), scaling.action_high.copy()
        if (moving := np.flatnonzero(self.reach)).size:
            actions, columns = flatten(actions).copy(), scaling.outputs[0][moving]
            actions[:, columns], low[columns], high[columns] = (
                self.outputs(rows, taken)[:, moving],
                -1,
                1,
            )
        declared = data.origin.declared.standardised(scaling.columns, scaling.mean, scaling.std)
        origin = replace(data.origin, declared=declared, observation_names=(), observation_keys=())
        schema = replace(data.schema, observations=(), masks=())
        same = np.arange(self.width), np.zeros(self.width), np.ones(self.width)
        return (
            replace(
                data, states=states, actions=actions, origin=origin, schema=schema, memory=self
            ),
            Scaling(*same, low, high, scaling.choices, action_codes=scaling.action_codes),
        )

    def _logged(self, data: Dataset, scaling: Scaling) -> np.ndarray:
        """What `advanced` gives at each row, for all rows at once."""
        ages, last = streams.ages(data), streams.last_actions(data)
        last = np.where(np.isnan(last), self.resting, last).reshape(data.actions.shape)
        signals = np.hstack(
            [scaling.encode_observations(data.observations), scaling.encode_actions(last)]
        )
        changes = _changes(signals, ages > 0).T.copy()
        terms = np.empty((len(self._terms), data.steps), np.float32)
        for place, (signal, age) in enumerate(self._terms):
            if age > 0:
                terms[place] = np.roll(terms[place - 1], 1) * (ages > 0)
                continue
            kept, weight = self._recurrence[[place, len(terms) + signal], place].tolist()
            sums = scipy.signal.lfilter([weight], [1, -kept], changes[signal])
            terms[place] = sums - kept**ages * sums[np.arange(data.steps) - ages]
        return np.hstack([signals, terms.T])


def taken_in(view: Dataset, scaling: Scaling) -> np.ndarray:
    """A view's logged actions in the networks' units, even where they moved too far."""
    assert view.memory is not None
    moves = flatten(view.actions)[:, scaling.outputs[0]]
    outputs = np.where(view.memory.reach, moves, scaling.encode_actions(view.actions))
    return view.memory.taken(view.observations, outputs).astype(np.float32)


def _changes(signals: np.ndarray, follows: np.ndarray) -> np.ndarray:
    return (signals - np.roll(signals, 1, 0)) * follows[:, None]


def _numbers(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.astype(float).tolist())
