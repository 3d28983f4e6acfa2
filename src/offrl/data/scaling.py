"""Between the user's units and the networks'. Done in doubles, so that any offset or unit works."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from offrl.data.blocks import blocks, by_blocks
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.data.schema import LARGEST_CODE, MOST_LABELS
from offrl.runtime.errors import OffrlError

if TYPE_CHECKING:
    from offrl.data.choices import Choices

EXTREME = 100
"""A value is extreme this many times the width of the central 98% away from that range."""
LARGEST_INPUT = 100.0
"""Standardised observations are clipped to this, so that one glitch cannot swamp a batch."""
MOST_CHOICES = 1000
SAMPLED_FRAMES = 1000
INDICATOR = 2.0
"""The input for a label that is present, so that two labels lie as far apart as a switch's ends."""


def plausible_range(values: np.ndarray, widths: float) -> tuple[np.ndarray, np.ndarray]:
    """Per column, the central 98% widened by `widths` each way; unbounded if it has no width."""
    sample = thinned(values)
    low = np.quantile(sample, 0.01, axis=0, method="higher").astype(np.float64)
    high = np.quantile(sample, 0.99, axis=0, method="lower").astype(np.float64)
    margin = np.where(high > low, widths * (high - low), np.inf)
    return low - margin, high + margin


def range_without_glitches(values: np.ndarray, widths: float) -> tuple[np.ndarray, np.ndarray]:
    """As `plausible_range`, but allowing whatever recurs, such as a rare hard brake.

    Only the few most extreme rows, 3 or one in 2,000, can fall outside it.
    """
    low, high = plausible_range(values, widths)
    few = min(max(3, len(values) // 2000), len(values) // 20)
    for column in np.flatnonzero((values.min(axis=0) < low) | (values.max(axis=0) > high)):
        least, most = np.sort(values[:, column])[[few, -1 - few]].astype(np.float64)
        low[column], high[column] = least - widths * (most - least), most + widths * (most - least)
    return low, high


@dataclass(frozen=True, eq=False)
class Scaling:
    """Standardises observations, and maps the logged actions to [-1, 1] or to one-hot rows."""

    columns: np.ndarray
    """For each of the networks' inputs, its observation column. Constant ones have none."""
    mean: np.ndarray
    std: np.ndarray
    action_low: np.ndarray
    action_high: np.ndarray
    choices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The discrete actions that were logged. No other is ever taken."""
    levels: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """For each input, the code of the label that it indicates, or NaN. Empty if none does."""
    action_codes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """Among several actions, each discrete column with each of its logged values."""
    masks: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """The fields of each `Mask`."""
    one_hot: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """Where the action columns start and stop of which exactly one is 1 in every step."""

    @classmethod
    def fit(cls, data: Dataset) -> "Scaling":
        seen = _frame_moments(data.observations) if data.has_frames else _moments(data.observations)
        taken = flatten(data.actions)
        low, high = (taken.min(0), taken.max(0)) if data.discrete else without_glitches(taken)
        masks = np.array([*map(astuple, data.schema.masks)], np.int64).reshape(-1, 3)
        scaling = cls(*seen, low, high, masks=masks, one_hot=_one_hot(data))._with_labels(data)
        codes = {n: np.unique(taken[:, n]) for n in discrete_columns(data)}
        for column, own in codes.items():
            if len(own) > MOST_CHOICES:
                raise OffrlError(
                    f"{data.origin.name} has {len(own):,} different discrete actions in "
                    f"{data.columns_text('action', column)}; the limit is {MOST_CHOICES:,}. Are "
                    "they continuous?"
                )
        return scaling._with_choices(codes, data.discrete)

    def _with_labels(self, data: Dataset) -> "Scaling":
        """With an indicator for each logged label of a category, in place of its code."""
        seen = flatten(data.observations)
        levels = {n: np.unique(seen[:, n]) for n in data.schema.categories("observation")}
        levels |= {mask.column: np.arange(2.0) for mask in data.schema.masks}
        if not levels:
            return self
        if len(levels[widest := max(levels, key=lambda n: len(levels[n]))]) > MOST_LABELS:
            raise OffrlError(
                f"{data.origin.name} has {len(levels[widest]):,} labels in observation "
                f"{data.columns_text('observation', widest)}; the limit is {MOST_LABELS:,}. "
                "Describe those states by a few columns instead."
            )
        measured = zip(self.columns, self.mean, self.std, strict=True)
        inputs = [(n, mean, std, np.nan) for n, mean, std in measured if n not in levels]
        inputs += [(n, 0, 1 / INDICATOR, level) for n, own in levels.items() for level in own]
        columns, mean, std, level = np.array(sorted(inputs)).T
        return replace(self, columns=columns.astype(np.int64), mean=mean, std=std, levels=level)

    def _with_choices(self, codes: dict[int, np.ndarray], is_sole: bool) -> "Scaling":
        low, high = self.action_low.copy(), self.action_high.copy()
        for column, own in codes.items():
            low[column], high[column] = own[0], own[-1]
        scaling = replace(self, action_low=low, action_high=high)
        if is_sole:
            return replace(scaling, choices=codes[0])
        pairs = [(n, code) for n, own in sorted(codes.items()) if len(own) > 1 for code in own]
        return replace(scaling, action_codes=np.array(pairs, np.int64).reshape(-1, 2))

    def widened(self, other: "Scaling") -> "Scaling":
        """With room for the actions of `other` too. What either takes as continuous is so."""
        low, high = np.minimum(self.action_low, other.action_low), self.action_high
        wide = replace(self, action_low=low, action_high=np.maximum(high, other.action_high))
        shared = self.options.keys() & other.options.keys()
        codes = {n: np.union1d(self.options[n], other.options[n]) for n in shared}
        wide = replace(wide, one_hot=self.one_hot[:0])  # only acting needs them
        return wide._with_choices(codes, self.discrete)

    @cached_property
    def options(self) -> dict[int, np.ndarray]:
        """For each discrete action column, the values that it may take."""
        columns, codes = self.action_codes.T
        several = {column: codes[columns == column] for column in np.unique(columns).tolist()}
        return {0: self.choices} if self.discrete else several

    @cached_property
    def outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of the networks' actions, its column, and the value that it indicates or NaN."""
        pairs: list[tuple[int, float]] = []
        for column in range(len(self.action_low)):
            own = self.options.get(column, np.array([np.nan]))
            pairs += [
                (column, x) for x in (own[1:] if len(own) == 2 and not self.discrete else own)
            ]
        columns, codes = np.array(pairs).T
        return columns.astype(np.int64), codes

    def action_choices(self, *, by_input: bool) -> "Choices":
        """Its masks are columns of the user's observations, or else of the networks' inputs."""
        from offrl.data.choices import ALWAYS, Choice, Choices  # `inspect` need not wait for JAX

        places = {(action, code): column for column, action, code in self.masks.tolist()}
        if by_input:
            places = {k: int(np.flatnonzero(self.columns == n)[1]) for k, n in places.items()}
        parts, spans = list[Choice](), dict(self.one_hot.tolist())
        for column, codes in self.options.items():
            stop, values = column + 1, [(column, code) for code in codes.tolist()]
            if column in spans:
                stop, values = spans[column], [(n, 1) for n in range(column, spans[column])]
            start, end = np.searchsorted(self.outputs[0], [column, stop]).tolist()
            if not parts or start >= parts[-1].stop:
                parts.append(Choice(start, end, tuple(places.get(x, ALWAYS) for x in values)))
        return Choices(tuple(parts), self.discrete)

    @property
    def is_label(self) -> np.ndarray:
        """Per input, whether it indicates a label."""
        return ~np.isnan(self.levels) if self.levels.size else np.zeros(len(self.columns), bool)

    @property
    def discrete(self) -> bool:
        return len(self.choices) > 0

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """Empty unless observations are frames."""
        return self.mean.shape if self.mean.ndim > 1 else ()

    def encode_observations(self, observations: np.ndarray) -> np.ndarray:
        if self.frame_shape:
            return (observations.astype(np.float32) - self.mean) / self.std
        kept = flatten(observations)[:, self.columns]
        if self.levels.size:
            kept = np.where(np.isnan(self.levels), kept, kept == self.levels)
        standard = (kept - self.mean) / self.std
        return standard.clip(-LARGEST_INPUT, LARGEST_INPUT).astype(np.float32)

    def decode_observations(self, inputs: np.ndarray, constants: np.ndarray) -> np.ndarray:
        """Flat rows in the user's units. Columns that have no input come from `constants`."""
        rows, indicators = constants.astype(float), np.flatnonzero(self.is_label)
        rows[:, self.columns] = self.mean + self.std * inputs
        places, present = np.nonzero(inputs[:, indicators])
        rows[places, self.columns[indicators[present]]] = self.levels[indicators[present]]
        return rows

    def encode_actions(self, actions: np.ndarray, limit: float = 1.0) -> np.ndarray:
        if self.discrete:
            return (actions[:, None] == self.choices).astype(np.float32)
        low, high = self.action_low.astype(np.float64), self.action_high.astype(np.float64)
        centred = (flatten(actions) - low) - (high - flatten(actions))
        scaled = (centred / np.where(high > low, high - low, np.inf)).clip(-limit, limit)
        if self.options:
            columns, codes = self.outputs
            indicated = 2 * (flatten(actions)[:, columns] == codes) - 1
            scaled = np.where(np.isnan(codes), scaled[:, columns], indicated)
        return scaled.astype(np.float32)

    def unseen_columns(self, observation: np.ndarray) -> np.ndarray:
        """The categories in which one observation has a label that the logs lack."""
        known = self.columns[observation.ravel()[self.columns] == self.levels]
        return np.setdiff1d(self.columns[self.is_label], known)


def discrete_columns(data: Dataset) -> list[int]:
    """The action columns that are categories, or switches."""
    return [0] if data.discrete else sorted({*data.schema.categories("action"), *switches(data)})


def switches(data: Dataset) -> list[int]:
    """The action columns that only ever hold 0 and one other whole number."""
    taken = flatten(data.actions)
    low, high = taken.min(axis=0), taken.max(axis=0)
    is_pair = ((low == 0) != (high == 0)) & ((high - low) % 1 == 0) & (high - low < LARGEST_CODE)
    for rows in blocks(taken) if is_pair.any() else ():
        is_pair &= ((taken[rows] == low) | (taken[rows] == high)).all(axis=0)
    return np.flatnonzero(is_pair).tolist()


def without_glitches(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's lowest and highest value."""
    least, most = range_without_glitches(values, EXTREME)
    usual = by_blocks(lambda x: (least <= x) & (x <= most), values)
    low = values.min(axis=0, where=usual, initial=np.inf)
    return low, values.max(axis=0, where=usual, initial=-np.inf)


def _moments(observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    flat = flatten(observations)
    columns = np.flatnonzero(flat.min(axis=0) < flat.max(axis=0))
    low, high = (limit[columns] for limit in range_without_glitches(flat, EXTREME))

    def total(term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        parts = (flat[rows][:, columns] for rows in blocks(flat))
        sums = [term(x).sum(0, np.float64, where=(low <= x) & (x <= high)) for x in parts]
        return np.sum(sums, axis=0)

    count = total(np.ones_like)
    mean = total(lambda x: x) / count
    return columns, mean, np.sqrt(total(lambda x: np.square(x - mean)) / count)


def _frame_moments(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean frame, so that what moves stands out, and one deviation for all pixels."""
    sample = thinned(frames, SAMPLED_FRAMES).astype(np.float32)
    mean = sample.mean(axis=0)
    return np.arange(0), mean, np.array([max((sample - mean).std(), 1.0)], np.float32)


def _one_hot(data: Dataset) -> np.ndarray:
    taken, spans = flatten(data.actions), [(0, 0)]
    flags = [n for n in switches(data) if (taken[:, n].min(), taken[:, n].max()) == (0, 1)]
    for start in flags:
        total, stop = taken[:, start].copy(), start + 1
        while start >= spans[-1][1] and stop in flags and total.max() == 1:
            total, stop = total + taken[:, stop], stop + 1
            if (total == 1).all():
                spans.append((start, stop))
    return np.array(spans)[1:]
