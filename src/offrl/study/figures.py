"""The report's figures, each as an SVG image that can be embedded or saved."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from offrl.study.results import Comparison
from offrl.study.statistics import Estimate, interquartile_mean, mean_estimate, performance_profile

WIDTH = 10.4
# Okabe and Ito's colours, which stay distinct under colour blindness, then darker ones.
PALETTE = (
    *("#7f8794", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#44aa99", "#000000"),
)
MARKERS = dict(zip(("dense", "sparse", "sparse-final", "delayed"), "osD^", strict=True))
STYLE: Any = {
    "font.size": 9.5,
    "text.parse_math": False,  # a $ in a dataset's name is a dollar sign
    "text.usetex": False,
    "text.color": "#1d2330",
    "axes.labelcolor": "#566072",
    "axes.edgecolor": "#c5cad3",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": "#566072",
    "ytick.color": "#566072",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "svg.hashsalt": "offrl",  # the same runs give the same bytes
}


def embedded(draw: Callable[..., Figure], *arguments: Any) -> str:
    """The figure that `draw` makes, as a data URL."""
    content = io.BytesIO()
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(*arguments).savefig(content, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def colours(comparison: Comparison) -> dict[str, str]:
    return {method: PALETTE[i % len(PALETTE)] for i, method in enumerate(comparison.methods)}


def seeds_and_intervals(comparison: Comparison, dataset: str) -> Figure:
    rewards, colour = _rewards(comparison, dataset), colours(comparison)
    figure, panels = _panels(len(rewards), 2, 0.9 + 0.34 * len(colour), sharex=True, sharey=True)
    for axes, reward in zip(panels, rewards, strict=True):
        for method, values in comparison.scored(dataset, reward).items():
            position = comparison.methods.index(method)
            _interval(axes, position, mean_estimate(values), colour[method])
            axes.plot(
                values,
                [position] * len(values),
                "o",
                color=colour[method],
                ms=4,
                mec="white",
                mew=0.5,
            )
        axes.axvline(_logged(comparison, dataset), color="#566072", ls=":", lw=1)
        _method_axis(axes, comparison.methods)
        axes.set(title=f"{reward} reward", xlabel=_unit(comparison, dataset))
    return figure


def learning_curves(comparison: Comparison, dataset: str) -> Figure:
    rewards, colour = _rewards(comparison, dataset), colours(comparison)
    columns = math.ceil(len(colour) / math.ceil(len(colour) / 7))
    per_reward = columns * math.ceil(len(colour) / columns)
    figure, panels = _panels(per_reward * len(rewards), columns, 2.0, sharey=True)
    for index, axes in enumerate(panels):
        reward, place = rewards[index // per_reward], index % per_reward
        if place >= len(colour):
            axes.set_visible(False)
            continue
        method = comparison.methods[place]
        for run in comparison.cell(dataset, reward, method).runs:
            if curve := run.curve:
                axes.plot(*zip(*curve, strict=True), ".-", color=colour[method], lw=1.2, alpha=0.8)
        axes.axhline(_logged(comparison, dataset), color="#566072", ls=":", lw=1)
        axes.set(title=_wrapped(method), xlim=(0, None))
        axes.xaxis.set(
            major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(3, integer=True)
        )
        if index % columns == 0:
            axes.set_ylabel(f"{reward}\n{_unit(comparison, dataset)}")
    figure.supxlabel("updates", color=STYLE["axes.labelcolor"], size=STYLE["font.size"])
    return figure


def reward_slopes(comparison: Comparison, datasets: list[str]) -> Figure:
    figure, panels = _panels(len(datasets), 4, 3.0)
    for axes, dataset in zip(panels, datasets, strict=True):
        rewards = _rewards(comparison, dataset)
        for method, colour in colours(comparison).items():
            cells = [comparison.cell(dataset, reward, method).values for reward in rewards]
            means = [float(np.mean(values)) if values else np.nan for values in cells]
            axes.plot(range(len(rewards)), means, "o-", color=colour, lw=2)
        axes.set_xticks(range(len(rewards)), rewards)
        axes.set(title=_wrapped(dataset, 28), ylabel=_unit(comparison, dataset))
        axes.margins(x=0.15)
    _legend(figure, comparison)
    return figure


def score_against_time(comparison: Comparison, datasets: list[str]) -> Figure:
    figure, panels = _panels(len(datasets), 4, 3.0)
    for axes, dataset in zip(panels, datasets, strict=True):
        colour = colours(comparison)
        for run in comparison.runs:
            if run.dataset == dataset and run.value is not None:
                face = colour[run.method] if run.reward == "dense" else "none"
                point = run.result["train_seconds"], run.value
                axes.plot(*point, MARKERS[run.reward], color=colour[run.method], mfc=face, ms=6)
        axes.set(title=_wrapped(dataset, 28), ylabel=_unit(comparison, dataset))
        axes.set(xlabel="training seconds", xlim=(0, None))
    shapes = [
        Line2D(
            [],
            [],
            ls="",
            marker=MARKERS[r],
            color="#1d2330",
            label=r,
            mfc=None if r == "dense" else "none",
        )
        for r in comparison.rewards
    ]
    _legend(figure, comparison, shapes)
    return figure


def aggregates(comparison: Comparison, reward: str) -> Figure:
    scores, colour = comparison.across_datasets(reward), colours(comparison)
    figure, (means, profiles) = _panels(2, 2, max(2.8, 0.9 + 0.34 * len(scores)))
    pooled = [v for by_dataset in scores.values() for seeds in by_dataset.values() for v in seeds]
    thresholds = np.linspace(min(0, *pooled) - 1, max(pooled) + 5, 400)
    for position, (method, by_dataset) in enumerate(scores.items()):
        _interval(means, position, interquartile_mean(by_dataset), colour[method])
        shares = performance_profile(by_dataset, thresholds)
        profiles.step(thresholds, shares, color=colour[method], lw=1.8, where="post")
    _method_axis(means, list(scores))
    means.set(title="Interquartile mean", xlabel="normalised score")
    profiles.set(title="Performance profile", xlabel="normalised score", ylabel="runs above it")
    profiles.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _panels(
    count: int, most_columns: int, height: float, **shared: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH if columns > 1 else 0.62 * WIDTH, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in panels[count:]:
        spare.set_visible(False)
    return figure, panels[:count]


def _interval(axes: Axes, position: int, estimate: Estimate, colour: str) -> None:
    if estimate.interval:
        axes.plot(
            estimate.interval,
            [position] * 2,
            color=colour,
            lw=11,
            alpha=0.25,
            solid_capstyle="butt",
        )
    axes.plot(estimate.value, position, "|", color=colour, ms=16, mew=2.2)


def _method_axis(axes: Axes, methods: list[str]) -> None:
    axes.set_yticks(range(len(methods)), [_wrapped(method, 30) for method in methods])
    axes.set_ylim(len(methods) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _legend(figure: Figure, comparison: Comparison, extra: list[Line2D] | None = None) -> None:
    handles = [Line2D([], [], color=c, lw=3) for c in colours(comparison).values()] + (extra or [])
    labels = [*map(_wrapped, comparison.methods), *(str(each.get_label()) for each in extra or [])]
    figure.legend(handles, labels, loc="outside right upper")


def _rewards(comparison: Comparison, dataset: str) -> list[str]:
    return [reward for name, reward in comparison.rows if name == dataset]


def _unit(comparison: Comparison, dataset: str) -> str:
    return "normalised score" if comparison.is_normalised(dataset) else "raw return"


def _logged(comparison: Comparison, dataset: str) -> float:
    return comparison.example(dataset).logged_value


def _wrapped(text: str, width: int = 20) -> str:
    return textwrap.fill(text, width)
