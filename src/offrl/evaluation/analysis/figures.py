"""The figures of the analysis page."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from offrl.evaluation.analysis.measuring import Analysis
from offrl.evaluation.statistics import mean_estimate
from offrl.pages.drawing import MUTED, PALETTE, draw_interval, label_rows, panels

BLUE = PALETTE[2]
KIND_COLOURS = {"return": PALETTE[3], "state": BLUE, "action": PALETTE[1], "step": BLUE}
SYMBOLS = {"return": "R", "state": "s", "action": "a"}
MOST_TICKS = 12


def removals(analysis: Analysis) -> Figure:
    figure, (axes,) = panels(1, 1, 0.8 + 0.4 * len(analysis.removals))
    for position, removal in enumerate(analysis.removals):
        mean = mean_estimate(removal.values)
        draw_interval(axes, position, mean.value, mean.interval, BLUE, removal.values)
    label_rows(axes, [f"{each.name} zeroed" for each in analysis.removals])
    axes.set_xlabel(f"{analysis.unit} of each episode")
    return figure


def steering(analysis: Analysis) -> Figure:
    assert analysis.steering is not None
    figure, (axes,) = panels(1, 1, 3.8)
    asked, achieved = analysis.steering
    axes.axvspan(*analysis.policy.about.return_range, color=PALETTE[1], alpha=0.1, lw=0)
    axes.plot(asked[:, 0], asked[:, 0], "--", color=MUTED, lw=1)
    axes.plot(asked.ravel(), achieved.ravel(), "o", color=BLUE, alpha=0.4, ms=4)
    axes.plot(asked[:, 0], achieved.mean(axis=1), color=BLUE, lw=2)
    axes.set(xlabel="requested return", ylabel="achieved return")
    return figure


def attention_maps(analysis: Analysis) -> Figure:
    maps = [
        (f"block {block + 1}" + (f", head {head + 1}" if len(heads) > 1 else ""), weights)
        for block, heads in analysis.attention.items()
        for head, weights in enumerate(heads)
    ]
    figure, grid = panels(len(maps), 4, 3.8 if len(maps) < 3 else 2.8)
    kinds, count = analysis.kinds, len(maps[0][1])
    ticks = (
        range(count)
        if count <= MOST_TICKS
        else range(count - len(kinds) + 1, -1, -len(kinds) * (count // len(kinds) // 5 + 1))
    )
    labels = [
        f"{SYMBOLS[kinds[t % len(kinds)]]}{t // len(kinds) + 1 - count // len(kinds)}"
        for t in ticks
    ]
    for axes, (title, weights) in zip(grid, maps, strict=True):
        # The first tokens have little to look at, and their weights near 1 would wash out the rest.
        image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=weights[count // 2 :].max())
        figure.colorbar(image, ax=axes, shrink=0.7, extend="max")
        axes.set_xticks(ticks, labels, fontsize=8)
        axes.set_yticks(ticks, labels, fontsize=8)
        axes.set_title(title)
        axes.grid(visible=False)
    return figure


def attention_by_lag(analysis: Analysis) -> Figure:
    figure, grid = panels(len(analysis.attention), 4, 2.7, sharey=True)
    kinds = analysis.kinds
    for axes, (block, heads) in zip(grid, analysis.attention.items(), strict=True):
        newest_state = heads.mean(0)[1 - len(kinds)].reshape(-1, len(kinds))[::-1]
        below = np.zeros(len(newest_state))
        for kind, mass in zip(kinds, newest_state.T, strict=True):
            axes.bar(range(len(mass)), mass, bottom=below, color=KIND_COLOURS[kind], label=kind)
            below = below + mass
        axes.set(title=f"block {block + 1}: what the newest action draws on", xlabel="steps back")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def filters_by_lag(analysis: Analysis) -> Figure:
    figure, grid = panels(len(analysis.filters), 4, 2.8, sharey=True)
    for axes, (block, weights) in zip(grid, analysis.filters.items(), strict=True):
        for kind, by_lag in zip(analysis.kinds, weights.T, strict=True):
            axes.plot(
                by_lag, ".-" if len(by_lag) < 30 else "-", color=KIND_COLOURS[kind], label=kind
            )
        axes.set(title=f"block {block + 1}", xlabel="tokens back")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if analysis.kinds == ("step",):
        grid[0].set_yscale("log")
    else:
        grid[0].set_ylim(bottom=0)
        grid[0].legend(title="output token")
    grid[0].set_ylabel("mean |weight|")
    return figure


def predictions(analysis: Analysis) -> Figure:
    assert analysis.predictions is not None
    figure, (axes,) = panels(1, 1, 3.8)
    true, predicted = np.random.default_rng(0).permutation(analysis.predictions.T)[:1500].T
    axes.plot(true, predicted, "o", color=BLUE, alpha=0.25, ms=3, mew=0)
    axes.plot(*[[true.min(), true.max()]] * 2, "--", color=MUTED, lw=1)
    axes.set(xlabel="true return-to-go", ylabel="predicted return-to-go")
    return figure
