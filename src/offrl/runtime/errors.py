"""The error that a user's mistake raises, and the wording shared by such errors."""

import difflib
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class OffrlError(ValueError):
    """Something the user can put right. The message names the cause and the way out."""


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Say where any `OffrlError` raised inside was found."""
    try:
        yield
    except OffrlError as error:
        raise OffrlError(f"{place}: {error}") from error.__cause__


@contextmanager
def restated(problem: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Blame the user's input for these errors. Wrap only library calls, or our bugs get hidden."""
    try:
        yield
    except (OffrlError, PermissionError):
        raise
    except kinds as error:
        raise OffrlError(f"{problem} ({brief(error)}).") from error


def users_traceback(error: BaseException) -> str:
    """Of the error that `error` restates, if that came from outside installed libraries."""
    cause, ours = error.__cause__, (*LIBRARIES, str(Path(__file__).parents[1]), "<frozen")
    files = (
        frame.filename for frame in traceback.extract_tb(getattr(cause, "__traceback__", None))
    )
    if all(file.startswith(ours) or "site-packages" in file or ".pyx" in file for file in files):
        return ""
    return "".join(traceback.format_exception(cause))


def brief(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def missing_extra(need: str, extra: str) -> OffrlError:
    return OffrlError(
        f"{need} needs offrl's {extra} extra: `uv sync --extra {extra}` or "
        f"`pip install '.[{extra}]'`."
    )


def printable(text: str) -> str:
    """`text` without the control characters by which a file could steer a terminal."""
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)


def did_you_mean(name: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or nothing if none is near."""
    by_lower_case = {each.lower(): each for each in valid}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> OffrlError:
    """The error for a misspelt name, with the nearest valid one."""
    names = list(valid)
    hint = did_you_mean(name, names)
    return OffrlError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def invalid_values(kind: str, error: "ValidationError", valid: Collection[str]) -> OffrlError:
    """Restate pydantic's first complaint. A misspelt key goes first: it explains a missing one."""
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = problem["loc"][0] if problem["loc"] else None
    key = next((part for part in problem["loc"] if part in valid), key)
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        return unknown_name(kind, problem["loc"][-1], valid)
    if problem["type"] == "missing":
        return OffrlError(f"The {kind} {key!r} is missing.")
    if key is None:
        return OffrlError(f"Bad {kind}: {reason}.")
    return OffrlError(f"Bad {kind} {key} = {problem['input']!r}: {reason}.")


def require_count(name: str, value: object, *, least: int, most: int = 2**31 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise OffrlError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)
