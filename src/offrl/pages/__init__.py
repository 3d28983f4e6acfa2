"""Self-contained HTML pages, and the look that their figures share."""

from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from offrl.pages.drawing import embedded

PAGE_MARK = b'<meta name="generator" content="offrl">'


def number(value: float, sign: str = "") -> str:
    """One decimal, or more where small units would round to nothing."""
    return f"{value:{sign}.1f}" if abs(value) >= 1 or value == 0 else f"{value:{sign}.2g}"


def interval_text(interval: tuple[float, float] | None, sign: str = "") -> str:
    return f"[{number(interval[0], sign)}, {number(interval[1], sign)}]" if interval else ""


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(embedded=embedded, **values)


_TEMPLATES = Environment(
    loader=PackageLoader(__name__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": number, "interval": interval_text, "mean": fmean}
