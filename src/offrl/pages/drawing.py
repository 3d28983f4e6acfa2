"""The look of every figure, and the pieces that figures share."""

import base64
import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from offrl.runtime.files import require_replaceable, write_atomically

INK, MUTED = "#1d2330", "#566072"
WIDTH = 10.4
# Okabe and Ito's colours, which stay distinct under colour blindness, then darker ones.
PALETTE = (
    *("#7f8794", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#44aa99", "#000000"),
    *("#aa4499", "#117733", "#cc6677", "#88ccee", "#ddcc77", "#661100", "#6699cc", "#bbbbbb"),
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
    "pdf.fonttype": 42,  # many journals refuse Type 3 fonts
    "svg.hashsalt": "offrl",  # the same runs give the same bytes
}


_kept: ContextVar[dict[str, Figure] | None] = ContextVar("kept", default=None)


class Drawing(Figure):
    """A notebook shows it whether or not pyplot is in use."""

    def _repr_svg_(self) -> str:
        return _saved(self, "svg").decode()


@contextmanager
def keep_figures() -> Iterator[dict[str, Figure]]:
    """Collect the Matplotlib figures of the pages written inside a `with` block, by name.

    It serves `analyze`, `finetune`, `improve` and the reports of studies.
    """
    token = _kept.set(figures := dict[str, Figure]())
    try:
        yield figures
    finally:
        _kept.reset(token)


def is_keeping_figures() -> bool:
    return _kept.get() is not None


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def drawn(draw: Callable[[], Figure]) -> Figure:
    """Laid out already, since ticks take their style only when they are first drawn."""
    with _styled():
        (figure := draw()).draw_without_rendering()
    return figure


def _saved(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    metadata = {"Date": None} if kind == "svg" else {"CreationDate": None, "Creator": "offrl"}
    with _styled():
        figure.savefig(content, format=kind, metadata=metadata)
    return content.getvalue()


def save_pdfs(drawings: Mapping[str, Callable[[], Figure]], folder: Path) -> list[Path]:
    names = {name: re.sub(r"[^\w=+-]+", "_", name).strip("_").lower()[:80] for name in drawings}
    alike = Counter(names.values())
    files = [
        folder / (f"{own}.pdf" if alike[own] == 1 else f"{own}-{number}.pdf")
        for number, own in enumerate(names.values(), 1)
    ]
    for file in files:
        require_replaceable(file, b"/Creator (offrl)")
    folder.mkdir(parents=True, exist_ok=True)
    for file, draw in zip(files, drawings.values(), strict=True):
        with _styled():
            write_atomically(file, _saved(draw(), "pdf"))
    return files


def as_svg(draw: Callable[..., Figure], *arguments: Any) -> bytes:
    with _styled():
        content = _saved(figure := draw(*arguments), "svg")
    if (kept := _kept.get()) is not None:
        subjects = (each for each in arguments if isinstance(each, str))
        kept[" ".join([draw.__name__, *subjects])] = figure
    return re.sub(rb"[\0-\x08\x0b\x0c\x0e-\x1f]", b"?", content)  # which XML forbids


def embedded(draw: Callable[..., Figure], *arguments: Any) -> str:
    """The figure that `draw` makes, as a data URL."""
    return "data:image/svg+xml;base64," + base64.b64encode(as_svg(draw, *arguments)).decode()


def panels(
    count: int, most_columns: int, height: float, width: float | None = None, **shared: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = math.ceil(count / columns)
    width = width or (WIDTH if columns > 1 else 0.62 * WIDTH)
    figure = Drawing((width, height * rows), layout="constrained")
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


def label_rows(axes: Axes, labels: list[str], width: int = 30) -> None:
    axes.set_yticks(range(len(labels)), [wrapped(label, width) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def wrapped(text: str, width: int = 20) -> str:
    return textwrap.fill(text, width)
