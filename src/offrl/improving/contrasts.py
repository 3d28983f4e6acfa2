"""What a policy does otherwise than the logs, and where that takes it, in the user's units."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from offrl.data.columns import flatten, thinned
from offrl.data.limits import logged_excesses
from offrl.evaluation.estimation.estimating import Assessment

MOST_ACTIONS, MOST_COLUMNS, MOST_LABELS, BINS = 6, 6, 12, 12
DRAWN_ROWS, STRETCH_STEPS = 20_000, 500


class Series(NamedTuple):
    """An action or an observation. A category is one for each label, in percent of the steps."""

    name: str
    logged: np.ndarray
    own: np.ndarray
    is_share: bool = False
    limits: tuple[float, ...] = ()


class Response(NamedTuple):
    """An action, against the column that best tells where the policy and the logs differ in it."""

    action: Series
    column: str
    places: list[float] | list[str]
    groups: np.ndarray
    """Per row, which of `places` it belongs to."""


class Reach(NamedTuple):
    """How far a measured column goes."""

    name: str
    column: int
    logged: tuple[float, float]
    own: tuple[float, float]
    beyond_share: float


class Contrast:
    def __init__(self, assessment: Assessment) -> None:
        simulator, self.plays = assessment.judge.simulator, assessment.plays
        self.logs, self.scaling, self.support = simulator.logs, simulator.scaling, simulator.support
        rows = thinned(np.arange(self.logs.steps), DRAWN_ROWS)
        self.seen, self.times = flatten(self.logs.observations)[rows], self.logs.timesteps[rows]
        self.actions = flatten(self.logs.actions)[rows], flatten(assessment.actions)[rows]
        self.rewards, played = self.logs.rewards[rows], self.plays.played
        steps, episodes = thinned(np.argwhere(played.alive > 0.5), DRAWN_ROWS).T
        self.own_times, self.own_rewards = steps, played.rewards[steps, episodes]
        self.is_stream = assessment.estimate.unit == "step"
        if self.is_stream:  # the rewards of a window are divided by its length
            self.rewards, self.own_rewards = (
                x * self.logs.lengths[0] for x in (self.rewards, self.own_rewards)
            )
        self.inputs = played.states[steps, episodes]
        self.own_seen = self.scaling.decode_observations(self.inputs, self.seen[0 * steps])
        self.is_outside = (steps > 0) & self.plays.outside[steps - 1, episodes]
        self.labelled = self.logs.schema.categories("observation")
        self.measured = self.scaling.columns[~self.scaling.is_label].tolist()
        self.columns = np.unique(self.scaling.columns).tolist()

    def name(self, kind: str, column: int) -> str:
        names = self.logs.origin.action_names if kind == "action" else self.logs.observation_names
        return names[column] if column < len(names) else f"{kind} {column}"

    @cached_property
    def responses(self) -> list[Response]:
        """For the actions that differ most."""
        series = [x for n in range(self.actions[0].shape[1]) for x in self._action_series(n)]
        series.sort(key=lambda x: -np.square(x.own - x.logged).mean() / (x.logged.var() or np.inf))
        groupings = {self.name("observation", n): self._grouped(n) for n in self.columns}
        groupings = groupings or {"": (["all steps"], np.zeros(len(self.seen), int))}

        def explained(series: Series, groups: np.ndarray) -> float:
            sums = np.bincount(groups, series.own - series.logged)
            return float((sums**2 / np.bincount(groups)).sum())

        responses = []
        for each in series[:MOST_ACTIONS]:
            scores = {name: explained(each, groups) for name, (_, groups) in groupings.items()}
            column = max(scores, key=scores.__getitem__)
            responses.append(Response(each, column, *groupings[column]))
        return responses

    @cached_property
    def outcomes(self) -> list[Series]:
        """The reward, and the measured columns that the policy changes most."""
        series = [
            Series(self.name("observation", n), self.seen[:, n], self.own_seen[:, n])
            for n in self.measured
        ]

        def shift(x: Series) -> float:
            levels = np.linspace(0.1, 0.9, 9)
            gap = np.abs(np.quantile(x.own, levels) - np.quantile(x.logged, levels)).mean()
            return float(gap / (x.logged.std() or np.inf))

        reward = Series("reward", self.rewards, self.own_rewards)
        return [reward, *sorted(series, key=shift, reverse=True)[: MOST_COLUMNS - 1]]

    @cached_property
    def moves(self) -> dict[str, float]:
        """For each declared largest move, the share of the logged steps that exceed it."""
        return logged_excesses(self.logs)

    @cached_property
    def stretch(self) -> list[Series]:
        """Of the first episode played: columns that the actions move, and then the actions."""
        played, logs, scaling, declared = (
            self.plays.played,
            self.logs,
            self.scaling,
            self.logs.origin.declared,
        )
        steps = min(
            int((played.alive[:, 0] > 0.5).sum()), logs.lengths[self.plays.first], STRETCH_STEPS
        )
        logged = logs.episode(self.plays.first)
        seen, taken = (
            flatten(x)[:steps] for x in (logged.part("observations"), logged.part("actions"))
        )
        own = scaling.decode_observations(played.states[:steps, 0], seen)
        ends = {
            n: [
                end
                for x in declared.limits
                if x.column == n
                for end in (x.low, x.high)
                if end is not None
            ]
            for n in self.measured
        }
        moved = sorted(set(self.measured) - set(declared.disturbances), key=lambda n: not ends[n])
        series = [
            Series(self.name("observation", n), seen[:, n], own[:, n], limits=tuple(ends[n]))
            for n in moved[:3]
        ]
        low, high = scaling.action_low, scaling.action_high
        for output, (n, code) in enumerate(zip(*scaling.outputs, strict=True)):
            if np.isnan(code):
                values = low[n] + (high[n] - low[n]) * (played.actions[:steps, 0, output] + 1) / 2
                series.append(Series(self.name("action", n), taken[:, n], values))
        return series[:MOST_COLUMNS]

    @cached_property
    def reaches(self) -> list[Reach]:
        """The measured columns that it takes furthest out."""
        scaling, support, found = self.scaling, self.support, []
        beyond = support.beyond(self.inputs).mean(0)
        for place, column in enumerate(scaling.columns.tolist()):
            if column in self.measured:
                low, high = scaling.mean[place] + scaling.std[place] * support.ranges[:, place]
                own = self.own_seen[:, column]
                name, span = self.name("observation", column), (own.min(), own.max())
                digits = 6 - int(np.log10(scaling.std[place]))  # single precision blurs a zero
                ends = np.round([(low, high), span], digits) + 0.0
                found.append(Reach(name, column, tuple(ends[0]), tuple(ends[1]), beyond[place]))
        outside = np.abs(self.inputs[self.is_outside]).sum(0)
        oddness = dict(zip(scaling.columns.tolist(), outside, strict=True))
        return sorted(found, key=lambda x: (-x.beyond_share, -oddness[x.column]))[:MOST_COLUMNS]

    def _action_series(self, column: int) -> Iterator[Series]:
        name, (logged, own) = self.name("action", column), (x[:, column] for x in self.actions)
        if column not in self.scaling.options:
            yield Series(name, logged.astype(float), own)
            return
        category, codes = (
            self.logs.schema.categories("action").get(column),
            self.scaling.options[column],
        )
        for code in codes[1:] if len(codes) == 2 else codes:
            label = category.by_code.get(code, code) if category else code
            yield Series(f"{name} = {label}", 100.0 * (logged == code), 100.0 * (own == code), True)

    def _grouped(self, column: int) -> tuple[list[float] | list[str], np.ndarray]:
        values = self.seen[:, column].astype(float)
        if category := self.labelled.get(column):
            codes, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
            common = np.argsort(-counts, kind="stable")
            labels = [str(category.by_code[int(codes[n])]) for n in common[:MOST_LABELS]]
            others = ["(others)"] * (len(codes) > MOST_LABELS)
            return labels + others, np.argsort(common)[groups].clip(max=MOST_LABELS)
        edges = np.quantile(values, np.linspace(0, 1, BINS + 1)[1:-1])
        groups = np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
        return (np.bincount(groups, values) / np.bincount(groups)).tolist(), groups
