"""The figures that papers print, at the width of a page and with all methods in each panel."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from offrl.evaluation.objective import ESTIMATE, Objective
from offrl.evaluation.statistics import (
    improvement_interval,
    mean_estimate,
    performance_profile,
    probability_of_improvement,
    standard_error,
)
from offrl.pages.drawing import MUTED, PALETTE, draw_interval, label_rows, panels, wrapped
from offrl.study.figures import colours
from offrl.study.results import Comparison

PAGE_WIDTH = 6.75
"""Inches, as in a paper with two columns."""
MOST_FOR_ALL_PAIRS = 6

BANDS: dict[str, Callable[[Any], tuple[float, float] | None]] = {
    "interval": lambda seeds: mean_estimate(seeds).interval,
    "standard_error": lambda seeds: _around(seeds, standard_error(seeds)) if seeds[1:] else None,
    "range": lambda seeds: (min(seeds), max(seeds)),
    "none": lambda seeds: None,
}

Pair = tuple[str, str]
Rows = dict[str, list[float]]


def mean_curves(comparison: Comparison, reward: str, band: str = "interval") -> Figure:
    """The mean over seeds, with its band. Only finished runs count, as in the table."""
    datasets = [
        dataset
        for dataset in _datasets(comparison, reward)
        if Objective.of(comparison.example(dataset).record).has_curve
    ]
    figure, grid = _panels(len(datasets))
    for axes, dataset in zip(grid, datasets, strict=True):
        for method, colour in colours(comparison).items():
            runs = comparison.cell(dataset, reward, method).runs
            if curves := [np.array(x.curve) for x in runs if x.value is not None and x.curve]:
                # Seeds are scored at the same steps, unless they were fine-tuned.
                steps = max(curves, key=len)[:, 0]
                seeds = np.array([np.interp(steps, *each.T) for each in curves])
                _line(
                    axes,
                    steps,
                    seeds.T.tolist(),
                    map(BANDS[band], seeds.T.tolist()),
                    colour,
                    method,
                )
        _logs(axes, comparison, dataset)
        axes.set(title=wrapped(dataset, 26), xlabel="updates", xlim=(0, None))
        axes.set_ylabel(comparison.measure(dataset).unit)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
    return _with_legend(figure)


def data_amount(comparison: Comparison, reward: str, band: str = "interval") -> Figure:
    parts = defaultdict(list)
    for dataset in _datasets(comparison, reward):
        if (example := comparison.example(dataset)).data_fraction:
            parts[example.whole_dataset].append(example)
    figure, grid = _panels(len(parts))
    for axes, (whole, examples) in zip(grid, parts.items(), strict=True):
        for method, colour in colours(comparison).items():
            cells = [(x, comparison.cell(x.dataset, reward, method)) for x in examples]
            if own := {x.record["data"]["steps"]: cell for x, cell in cells if cell.values}:
                seeds = [cell.values for cell in own.values()]
                bands = (
                    x.interval if band == "interval" else BANDS[band](x.values)
                    for x in own.values()
                )
                _line(axes, list(own), seeds, bands, colour, method)
        axes.set(title=wrapped(whole, 26), xlabel="logged steps", ylabel=examples[0].measure.unit)
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=_two_digits, minor_formatter=NullFormatter())
        axes.set_xticks([x.record["data"]["steps"] for x in examples])
    return _with_legend(figure)


def profiles(comparison: Comparison, reward: str) -> Figure:
    """Scores are pooled over datasets. A dataset in any other unit has a panel of its own."""
    pooled, groups = comparison.across_datasets(reward), {}
    shared = list(next(iter(pooled.values()), ()))
    if pooled:
        groups[f"{len(shared)} datasets" if shared[1:] else shared[0], "normalised score"] = pooled
    for dataset in _independent(comparison, reward):
        if dataset not in shared and (measure := comparison.measure(dataset)) != ESTIMATE:
            scored = comparison.scored(dataset, reward)
            groups[dataset, measure.unit] = {k: {dataset: x} for k, x in scored.items()}
    figure, grid = _panels(len(groups))
    for axes, ((title, unit), scores) in zip(grid, groups.items(), strict=True):
        values = np.unique([x for rows in scores.values() for row in rows.values() for x in row])
        margin = 0.05 * (np.ptp(values) or 1)
        levels = np.array([values[0] - margin, *values, values[-1] + margin])
        for method, rows in scores.items():
            shares, colour = performance_profile(rows, levels), colours(comparison)[method]
            axes.step(levels, shares, where="post", color=colour, lw=1.6, label=wrapped(method, 28))
        axes.set(title=wrapped(title, 26), xlabel=unit, ylabel="runs above it")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def pairs(comparison: Comparison, reward: str) -> dict[Pair, tuple[Rows, Rows]]:
    """Two methods' results on the datasets that both have, signed so that more is better."""
    results: dict[str, Rows] = defaultdict(dict)
    for dataset in _independent(comparison, reward):
        if (measure := comparison.measure(dataset)) != ESTIMATE:
            for method, values in comparison.scored(dataset, reward).items():
                results[method][dataset] = [measure.sign * value for value in values]
    found = {}
    for first, second in itertools.combinations(list(results)[::-1], 2):
        if both := [dataset for dataset in results[first] if dataset in results[second]]:
            own, other = ({d: results[name][d] for d in both} for name in (first, second))
            found[first, second] = own, other
    return found


def improvement(comparison: Comparison, reward: str) -> Figure:
    """Every pair of methods or, among many, the last one against each other."""
    compared = pairs(comparison, reward)
    if len({method for pair in compared for method in pair}) > MOST_FOR_ALL_PAIRS:
        compared = {k: x for k, x in compared.items() if k[0] == next(iter(compared))[0]}
    figure, (axes,) = panels(1, 1, 0.8 + 0.36 * len(compared), width=PAGE_WIDTH)
    for position, rows in enumerate(compared.values()):
        chance, interval = probability_of_improvement(*rows), improvement_interval(*rows)
        draw_interval(axes, position, chance, interval, PALETTE[2])
    label_rows(axes, [f"{first} over {second}" for first, second in compared], 42)
    axes.axvline(0.5, color=MUTED, ls=":", lw=1)
    axes.set(xlabel="probability of improvement", xlim=(-0.02, 1.02))
    return figure


def _datasets(comparison: Comparison, reward: str) -> list[str]:
    return [dataset for dataset in comparison.datasets if comparison.scored(dataset, reward)]


def _independent(comparison: Comparison, reward: str) -> list[str]:
    return [x for x in _datasets(comparison, reward) if x in comparison.independent_datasets]


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    return panels(count, 3 if count != 4 else 2, 2.6, width=PAGE_WIDTH * (0.6 if count == 1 else 1))


def _line(axes: Axes, x: Any, seeds: list[Any], bands: Any, colour: str, label: str) -> None:
    """The view takes in every seed. A band of few seeds can be far wider, and runs off it."""
    axes.plot(x, [*map(np.mean, seeds)], ".-", color=colour, lw=1.6, label=wrapped(label, 28))
    axes.update_datalim([(at, value) for at, own in zip(x, seeds, strict=True) for value in own])
    view = axes.dataLim.frozen()
    low, high = np.array([each or (np.nan, np.nan) for each in bands]).T
    axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
    axes.dataLim.set(view)
    axes.margins(y=0.12)


def _around(seeds: list[float], margin: float) -> tuple[float, float]:
    return float(np.mean(seeds) - margin), float(np.mean(seeds) + margin)


def _two_digits(value: float, position: int) -> str:
    return EngFormatter(sep="").format_eng(float(f"{value:.2g}"))


def _logs(axes: Axes, comparison: Comparison, dataset: str) -> None:
    if (logged := comparison.example(dataset).logged_value) is not None:
        axes.axhline(logged, color=MUTED, ls=":", lw=1, label="the logs")


def _with_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    longest = max((len(part) for label in lines for part in label.splitlines()), default=1)
    columns = max(1, int(figure.get_figwidth() / (0.55 + 0.075 * longest)))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(lines) // columns))
    return figure
