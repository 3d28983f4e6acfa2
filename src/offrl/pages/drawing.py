"""The look of every figure, and the pieces that figures share."""

import base64
import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED = "#1d2330", "#566072"
WIDTH = 10.4
# Okabe and Ito's colours, which stay distinct under colour blindness, then darker ones.
PALETTE = (
    *("#7f8794", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#44aa99", "#000000"),
)
STYLE: Any = {
    "font.size": 9.5,
    "text.parse_math": False,  # a $ in a dataset's name is a dollar sign
    "text.usetex": False,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#c5cad3",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "svg.hashsalt": "offrl",  # the same runs give the same bytes
}


def as_svg(draw: Callable[..., Figure], *arguments: Any) -> bytes:
    content = io.BytesIO()
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(*arguments).savefig(content, format="svg", metadata={"Date": None})
    return re.sub(rb"[\0-\x08\x0b\x0c\x0e-\x1f]", b"?", content.getvalue())  # which XML forbids


def embedded(draw: Callable[..., Figure], *arguments: Any) -> str:
    """The figure that `draw` makes, as a data URL."""
    return "data:image/svg+xml;base64," + base64.b64encode(as_svg(draw, *arguments)).decode()


def panels(
    count: int, most_columns: int, height: float, **shared: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH if columns > 1 else 0.62 * WIDTH, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.set_visible(False)
    return figure, grid[:count]


def draw_interval(
    axes: Axes,
    position: int,
    value: float,
    interval: tuple[float, float] | None,
    colour: str,
    dots: Sequence[float] = (),
) -> None:
    if interval:
        axes.plot(
            interval,
            [position] * 2,
            color=colour,
            lw=11,
            alpha=0.25,
            solid_capstyle="butt",
        )
    axes.plot(value, position, "|", color=colour, ms=16, mew=2.2)
    axes.plot(dots, [position] * len(dots), "o", color=colour, ms=4, mec="white", mew=0.5)


def label_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), [wrapped(label, 30) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def wrapped(text: str, width: int = 20) -> str:
    return textwrap.fill(text, width)
