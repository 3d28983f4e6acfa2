"""The figure that a fine-tuning run leaves in its folder."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from offrl.pages.drawing import MUTED, PALETTE, panels
from offrl.runs.records import Record


def curve(lines: list[Record]) -> Figure:
    key, unit = ("return_mean", "mean return") if lines[0]["score"] is None else ("score", "score")
    figure, (axes,) = panels(1, 1, 3.6)
    steps, values = ([line[name] for line in lines] for name in ("env_steps", key))
    axes.plot(steps, values, "o-", color=PALETTE[2], label="fine-tuned")
    axes.axhline(values[0], color=MUTED, ls=":", label="before fine-tuning")
    axes.set(xlabel="environment steps", ylabel=unit)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend()
    return figure
