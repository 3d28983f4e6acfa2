"""What an engineer declares of a plant: its disturbances, and the limits that it must keep."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.runtime.errors import OffrlError, unknown_name

_COMPARISON = re.compile(r"(<=|>=|<|>)")


@dataclass(frozen=True)
class Limit:
    """An observation's column must stay from `low` to `high`. Either may be missing."""

    text: str
    column: int
    low: float | None
    high: float | None

    @property
    def range(self) -> tuple[float, float]:
        low, high = self.low, self.high
        return -math.inf if low is None else low, math.inf if high is None else high

    def is_broken(self, values: np.ndarray) -> np.ndarray:
        """`values` are its column's."""
        return (values < self.range[0]) | (values > self.range[1])


@dataclass(frozen=True)
class Declarations:
    disturbances: tuple[int, ...] = ()
    """The observation columns that no action moves."""
    limits: tuple[Limit, ...] = ()
    max_moves: tuple[tuple[int, float], ...] = ()
    """Action columns, each with the most that it may change in one step."""

    def __bool__(self) -> bool:
        return bool(self.disturbances or self.limits or self.max_moves)

    @property
    def meaning(self) -> str:
        """The same however the limits were worded."""
        return repr(
            (self.disturbances, sorted((x.column, x.range) for x in self.limits), self.max_moves)
        )

    @classmethod
    def parsed(
        cls,
        seen: Sequence[str],
        taken: Sequence[str],
        disturbances: Any,
        limit: Any,
        max_move: Any,
        choices: Sequence[int] = (),
    ) -> "Declarations":
        """From the user's words. `seen` and `taken` name the observation and action columns."""
        moved = {_column(name, seen, "disturbance") for name in _items(disturbances, ",")}
        limits = {x.text: x for x in (_limit(text, seen, taken) for text in _items(limit, "\n"))}
        for each in limits.values():
            alike = [x for x in limits.values() if x.column == each.column]
            if max(x.range[0] for x in alike) >= min(x.range[1] for x in alike):
                raise OffrlError(f"No value keeps {' and '.join(repr(x.text) for x in alike)}.")
            if each.column in moved:
                raise OffrlError(
                    f"No policy can keep {each.text!r}, since that column is a disturbance."
                )
        return cls(
            tuple(sorted(moved)), tuple(limits.values()), _max_moves(max_move, taken, choices)
        )

    def broken(self, observations: np.ndarray) -> np.ndarray:
        """By flat row and limit."""
        each = [limit.is_broken(observations[:, limit.column]) for limit in self.limits]
        return np.array(each, bool).reshape(len(each), len(observations)).T

    def standardised(
        self, columns: np.ndarray, mean: np.ndarray, std: np.ndarray
    ) -> "Declarations":
        """For the networks' inputs. A constant column has none, and no policy can move it."""
        limits = tuple(
            Limit(
                x.text,
                n,
                *(
                    None if end is None else float((end - mean[n]) / std[n])
                    for end in (x.low, x.high)
                ),
            )
            for x in self.limits
            for n in np.flatnonzero(columns == x.column).tolist()
        )
        moved = np.flatnonzero(np.isin(columns, self.disturbances))
        return Declarations(tuple(moved.tolist()), limits, self.max_moves)

    def largest_moves(self, actions: int) -> np.ndarray:
        return np.array([dict(self.max_moves).get(n, np.inf) for n in range(actions)])


def _items(given: Any, separator: str) -> list[str]:
    """Of a list, or of one text."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    parts = map(str, given) if is_list else [] if given is None else str(given).split(separator)
    return [part.strip() for part in parts if part.strip()]


def _column(name: str, names: Sequence[str], role: str) -> int:
    name = name.strip().strip("`'\"")
    alike = [n for n, each in enumerate(names) if each.casefold() == name.casefold()]
    if name not in names and len(alike) != 1:
        raise unknown_name(f"column for a {role}", name, names)
    return names.index(name) if name in names else alike[0]


def _number(text: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(str(text).replace("−", "-"))) else None
    except ValueError:
        return None


def _limit(text: str, seen: Sequence[str], taken: Sequence[str]) -> Limit:
    parts = _COMPARISON.split(text.replace("≤", "<=").replace("≥", ">="))
    terms, signs = [part.strip() for part in parts[::2]], {sign[0] for sign in parts[1::2]}
    terms = terms[::-1] if signs == {">"} else terms
    numbers = [None if term in seen else _number(term) for term in terms]
    place = numbers.index(None) if numbers.count(None) == 1 else None
    if place is None or len(signs) != 1 or place > 1 or len(terms) > place + 2:
        raise OffrlError(
            f"A limit is one observation against a number, as in 'temp <= 85' or "
            f"'20 <= level <= 90', not {text!r}."
        )
    if terms[place] in taken:
        raise OffrlError(f"{terms[place]!r} is an action. Limit it with --action-limits.")
    low, high = (None, *numbers, None)[place : place + 3 : 2]
    return Limit(text, _column(terms[place], seen, "limit"), low, high)


def _max_moves(
    given: Any, taken: Sequence[str], choices: Sequence[int]
) -> tuple[tuple[int, float], ...]:
    """A number with no name holds for every action that is not among the `choices`."""
    is_named = isinstance(given, Mapping)
    pairs = (
        given.items()
        if is_named
        else (x.rpartition("=")[::2] for text in _items(given, ",") for x in _items(text, ","))
    )
    found: dict[int, float] = {}
    for name, text in pairs:
        if (size := _number(text)) is None or size <= 0:
            raise OffrlError(f"A largest move is above 0, as in --max-move valve=5, not {text!r}.")
        movable = [n for n in range(len(taken)) if n not in choices]
        for column in [_column(str(name), taken, "largest move")] if name != "" else movable or [0]:
            if column in choices:
                raise OffrlError(f"{taken[column]!r} is a choice, so it can have no largest move.")
            if found.setdefault(column, size) != size:
                raise OffrlError(f"The largest move of {taken[column]!r} is given twice.")
    return tuple(sorted(found.items()))
