"""The report's figures."""

import itertools
import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from offrl.evaluation.statistics import interquartile_mean, performance_profile
from offrl.pages import histograms
from offrl.pages.drawing import (
    INK,
    MUTED,
    PALETTE,
    STYLE,
    draw_interval,
    label_rows,
    panels,
    wrapped,
)
from offrl.study.results import Comparison

MARKERS = "osD^vP*X<>"


def colours(comparison: Comparison) -> dict[str, str]:
    return {method: PALETTE[i % len(PALETTE)] for i, method in enumerate(comparison.methods)}


def seeds_and_intervals(comparison: Comparison, dataset: str) -> Figure:
    rewards, colour = _rewards(comparison, dataset), colours(comparison)
    figure, grid = panels(len(rewards), 2, 0.9 + 0.34 * len(colour), sharex=True, sharey=True)
    for axes, reward in zip(grid, rewards, strict=True):
        for method, values in comparison.scored(dataset, reward).items():
            position = comparison.methods.index(method)
            interval = comparison.cell(dataset, reward, method).interval
            draw_interval(axes, position, float(np.mean(values)), interval, colour[method], values)
        if (logged := _logged(comparison, dataset)) is not None:
            axes.axvline(logged, color=MUTED, ls=":", lw=1)
            place = axes.get_xaxis_transform()
            axes.text(logged, 0.01, " the logs", transform=place, color=MUTED, size="small")
        label_rows(axes, comparison.methods)
        axes.set(title=f"{reward} reward", xlabel=_unit(comparison, dataset))
    return figure


def learning_curves(comparison: Comparison, dataset: str) -> Figure:
    rewards, colour = _rewards(comparison, dataset), colours(comparison)
    columns = math.ceil(len(colour) / math.ceil(len(colour) / 7))
    per_reward = columns * math.ceil(len(colour) / columns)
    figure, grid = panels(per_reward * len(rewards), columns, 2.0, sharey=True)
    for index, axes in enumerate(grid):
        reward, place = rewards[index // per_reward], index % per_reward
        if place >= len(colour):
            axes.set_visible(False)
            continue
        method = comparison.methods[place]
        for run in comparison.cell(dataset, reward, method).runs:
            if curve := run.curve:
                axes.plot(*zip(*curve, strict=True), ".-", color=colour[method], lw=1.2, alpha=0.8)
        axes.axhline(_logged(comparison, dataset) or 0, color=MUTED, ls=":", lw=1)
        axes.set(title=wrapped(method), xlim=(0, None))
        axes.xaxis.set(
            major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(3, integer=True)
        )
        if index % columns == 0:
            axes.set_ylabel(f"{reward}\n{_unit(comparison, dataset)}")
    figure.supxlabel("updates", color=STYLE["axes.labelcolor"], size=STYLE["font.size"])
    return figure


def matched_histograms(comparison: Comparison, dataset: str) -> Figure:
    """Each method's first seed, against a few targets from the first to the last."""
    runs = [
        run for run in comparison.runs[::-1] if run.dataset == dataset and "targets" in run.result
    ]
    by_method = {run.method: run.result for run in runs}
    example = runs[0].result
    count = 3 if len(example["feature_range"][0]) == 1 else 2
    shown = np.unique(np.linspace(0, len(example["targets"]) - 1, count).astype(int))
    titled = [
        (f"{method}, {histograms.target_name(target)}", target)
        for method in comparison.methods
        if method in by_method
        for target in (by_method[method]["targets"][place] for place in shown)
    ]
    return histograms.overlaid(example, titled, len(shown))


def reward_slopes(comparison: Comparison, datasets: list[str]) -> Figure:
    figure, grid = panels(len(datasets), 4, 3.0)
    for axes, dataset in zip(grid, datasets, strict=True):
        rewards = _rewards(comparison, dataset)
        for place, (method, colour) in enumerate(colours(comparison).items()):
            cells = [comparison.cell(dataset, reward, method) for reward in rewards]
            means = [float(np.mean(cell.values)) if cell.values else np.nan for cell in cells]
            spans = [cell.estimated_interval for cell in cells]
            aside = 0.2 * ((place + 0.5) / len(comparison.methods) - 0.5) * any(spans)
            axes.plot(np.arange(len(rewards)) + aside, means, "o-", color=colour, lw=2)
            for position, span in enumerate(spans):
                if span:
                    axes.vlines(position + aside, *span, color=colour, lw=3, alpha=0.3)
        axes.set_xticks(range(len(rewards)), rewards)
        axes.set(title=wrapped(dataset, 28), ylabel=_unit(comparison, dataset))
        axes.margins(x=0.15)
    _legend(figure, comparison)
    return figure


def score_against_time(comparison: Comparison, datasets: list[str]) -> Figure:
    figure, grid = panels(len(datasets), 4, 3.0)
    markers = dict(zip(comparison.rewards, itertools.cycle(MARKERS)))
    for axes, dataset in zip(grid, datasets, strict=True):
        colour = colours(comparison)
        for reward, method in itertools.product(comparison.rewards, comparison.methods):
            cell, own = comparison.cell(dataset, reward, method), colour[method]
            seconds = [run.result["train_seconds"] for run in cell.runs if run.value is not None]
            face = own if reward == "dense" else "none"
            axes.plot(seconds, cell.values, markers[reward], color=own, mfc=face, ms=6)
            if cell.estimated_interval:
                axes.vlines(seconds, cell.field("low"), cell.field("high"), own, lw=3, alpha=0.3)
        axes.set(title=wrapped(dataset, 28), ylabel=_unit(comparison, dataset))
        axes.set(xlabel="training seconds", xlim=(0, None))
    shapes = [
        Line2D(
            [],
            [],
            ls="",
            marker=markers[r],
            color=INK,
            label=r,
            mfc=None if r == "dense" else "none",
        )
        for r in comparison.rewards
    ]
    _legend(figure, comparison, shapes)
    return figure


def aggregates(comparison: Comparison, reward: str) -> Figure:
    scores, colour = comparison.across_datasets(reward), colours(comparison)
    figure, (means, profiles) = panels(2, 2, max(2.8, 0.9 + 0.34 * len(scores)))
    pooled = [v for by_dataset in scores.values() for seeds in by_dataset.values() for v in seeds]
    thresholds = np.linspace(min(0, *pooled) - 1, max(pooled) + 5, 400)
    for position, (method, by_dataset) in enumerate(scores.items()):
        estimate = interquartile_mean(by_dataset)
        draw_interval(means, position, estimate.value, estimate.interval, colour[method])
        shares = performance_profile(by_dataset, thresholds)
        profiles.step(thresholds, shares, color=colour[method], lw=1.8, where="post")
    label_rows(means, list(scores))
    means.set(title="Interquartile mean", xlabel="normalised score")
    profiles.set(title="Performance profile", xlabel="normalised score", ylabel="runs above it")
    profiles.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _legend(figure: Figure, comparison: Comparison, extra: list[Line2D] | None = None) -> None:
    handles = [Line2D([], [], color=c, lw=3) for c in colours(comparison).values()] + (extra or [])
    labels = [*map(wrapped, comparison.methods), *(str(each.get_label()) for each in extra or [])]
    figure.legend(handles, labels, loc="outside right upper")


def _rewards(comparison: Comparison, dataset: str) -> list[str]:
    return [reward for name, reward in comparison.rows if name == dataset]


def _unit(comparison: Comparison, dataset: str) -> str:
    return comparison.measure(dataset).unit


def _logged(comparison: Comparison, dataset: str) -> float | None:
    return comparison.example(dataset).logged_value
