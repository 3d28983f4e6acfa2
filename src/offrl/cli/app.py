"""The application: arguments that commands share, messages and errors."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated

from cyclopts import App, Parameter

from offrl.runtime.devices import collect_garbage_seldom, keeping_compiled, mend_compiled_on_warning
from offrl.runtime.errors import OffrlError, printable, users_traceback

Settings = Annotated[list[str] | None, Parameter(name="--set", consume_multiple=True)]
Values = Annotated[list[str] | None, Parameter(consume_multiple=True)]
References = Annotated[tuple[float, float] | None, Parameter(allow_leading_hyphen=True)]

app = App(
    name="offrl",
    help="Offline reinforcement learning: compare methods on logged episodes.",
    default_parameter=Parameter(negative=()),
    help_format="plaintext",  # a Markdown parser would take a third of the start-up time
    suppress_keyboard_interrupt=False,
)


def as_rows(values: list[str]) -> list[list[float]]:
    try:
        rows = [[float(part) for part in value.split(",")] for value in values]
    except ValueError as error:
        raise OffrlError(f"--values takes numbers, as in 1 3 or 2,0 0,2: {error}.") from None
    if len({len(row) for row in rows}) > 1:
        raise OffrlError("--values: each must have as many numbers as the feature has columns.")
    return rows


def as_pairs(settings: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for setting in settings:
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise OffrlError(f"--set takes key=value, not {setting!r}.")
        if pairs.setdefault(key, value) != value:
            raise OffrlError(f"--set gives {key} twice.")
    return pairs


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from offrl.runtime.progress import console

        is_warning = record.levelno >= logging.WARNING
        text = printable(record.getMessage())
        console.print(
            f"Warning: {text}" if is_warning else text, style="yellow" if is_warning else None
        )


def main(arguments: Sequence[str] | None = None) -> None:
    logger = logging.getLogger("offrl")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    os.environ.update(keeping_compiled())
    mend_compiled_on_warning()
    collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):  # labels may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments)
    except (OffrlError, OSError, MemoryError) as error:
        sys.exit(printable(f"{users_traceback(error)}Error: {error}"))
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(130)
