"""The figures of `offrl improve`'s report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from offrl.data.columns import thinned
from offrl.evaluation.estimation.estimating import Estimate
from offrl.improving.contrasts import Contrast
from offrl.pages.drawing import (
    INK,
    PALETTE,
    WIDTH,
    Drawing,
    draw_interval,
    label_rows,
    panels,
    wrapped,
)

LOGS, POLICY, OUTSIDE = PALETTE[0], PALETTE[2], PALETTE[3]
TIME_BINS, DOTS = 25, 1500


def gain(found: Estimate) -> Figure:
    figure = Drawing((WIDTH, 1.0 if found.is_process else 1.7), layout="constrained")
    axes, rows = figure.subplots(), {"The estimate": (found.gain, found.gain_low, found.gain_high)}
    for name, part in (("Learned models alone", found.models), ("Fitted Q alone", found.fitted_q)):
        if part and not found.is_process:
            rows[name] = tuple(np.subtract([part.estimate, part.low, part.high], found.behaviour))
    for position, (value, low, high) in enumerate(rows.values()):
        draw_interval(axes, position, value, (low, high), LOGS if position else POLICY)
    axes.axvline(0, color=INK, lw=1, ls=":")
    label_rows(axes, list(rows))
    axes.set_xlabel(f"Gain per {found.unit}. The logged controller is at 0.")
    return figure


def responses(contrast: Contrast) -> Figure:
    figure, grid = panels(len(contrast.responses), 3, 2.9)
    for axes, (action, column, places, groups) in zip(grid, contrast.responses, strict=True):
        if is_labelled := isinstance(places[0], str):
            labels = [wrapped(str(each), 14) for each in places]
            axes.set_xticks(range(len(places)), labels, rotation=60 * (len(places) > 4))
        at = np.arange(len(places)) if is_labelled else np.array(places)
        for values, colour, name in _sides(action.logged, action.own):
            _band(axes, at, groups, values, colour, name, action.is_share or is_labelled)
        axes.set_xlabel(wrapped(column, 40))
        axes.set_ylabel(wrapped(action.name + ", % of steps" * action.is_share, 32))
    grid[0].legend()
    return figure


def outcomes(contrast: Contrast) -> Figure:
    figure, grid = panels(len(contrast.outcomes), 3, 2.7)
    width = max(contrast.times.max(), contrast.own_times.max()) // TIME_BINS + 1
    for axes, series in zip(grid, contrast.outcomes, strict=True):
        sides = zip(
            _sides(series.logged, series.own), (contrast.times, contrast.own_times), strict=True
        )
        for (values, colour, name), times in sides:
            bins, groups = np.unique(times // width, return_inverse=True)
            _band(axes, bins * width + (width - 1) / 2, groups, values, colour, name, False)
        axes.set_xlabel("step of the episode")
        axes.set_ylabel(wrapped(series.name, 32))
    grid[0].legend()
    return figure


def stretch(contrast: Contrast) -> Figure:
    """One logged stretch, and the policy under the same disturbances."""
    series = contrast.stretch
    figure, grid = panels(len(series), 1, 1.7)
    for axes, each in zip(grid, series, strict=True):
        for values, colour, name in _sides(each.logged, each.own):
            axes.plot(values, color=colour, lw=1.2, label=name)
        for number, limit in enumerate(each.limits):
            axes.axhline(limit, color=OUTSIDE, lw=1, ls="--", label=None if number else "limit")
        axes.set_ylabel(wrapped(each.name, 20))
    grid[-1].set_xlabel("step")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def ground(contrast: Contrast) -> Figure:
    """Over the two columns that the policy takes furthest, or one and the time."""
    figure, (axes,) = panels(1, 1, 3.8)
    shown = contrast.reaches[:2]

    def points(seen: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.column_stack([times, *(seen[:, each.column] for each in shown)])[:, -2:]

    own = points(contrast.own_seen, contrast.own_times)
    for dots, colour, name in (
        (points(contrast.seen, contrast.times), LOGS, "the logs"),
        (own[~contrast.is_outside], POLICY, "the policy"),
        (own[contrast.is_outside], OUTSIDE, "the policy, outside the logs"),
    ):
        share = len(dots) / len(own) if colour == OUTSIDE else 1
        few = thinned(dots, max(round(share * DOTS), 100))
        axes.plot(*few.T, ".", color=colour, ms=3.5, alpha=0.45, mew=0, label=name)
    across, up = ["step of the episode", *(each.name for each in shown)][-2:]
    axes.set_xlabel(wrapped(across, 60))
    axes.set_ylabel(wrapped(up, 45))
    figure.legend(loc="outside upper center", ncols=3, markerscale=3)
    return figure


def _sides(logged: np.ndarray, own: np.ndarray) -> tuple[tuple[np.ndarray, str, str], ...]:
    return (logged, LOGS, "the logs"), (own, POLICY, "the policy")


def _band(
    axes: Axes, at: Any, groups: Any, values: Any, colour: str, name: str, is_dotted: bool
) -> None:
    """Each group's mean and, unless it is drawn as a dot, its central 80%."""
    means = np.bincount(groups, values) / np.bincount(groups)
    axes.plot(at, means, "o-" if is_dotted else "-", color=colour, lw=1.8, ms=4, label=name)
    if not is_dotted:
        low, high = np.transpose(
            [np.quantile(values[groups == n], [0.1, 0.9]) for n in range(len(at))]
        )
        axes.fill_between(at, low, high, color=colour, alpha=0.17, lw=0)
