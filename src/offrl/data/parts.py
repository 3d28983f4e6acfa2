"""Between arrays as users have them, with words or in Dicts and Tuples, and rows of numbers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offrl.data.columns import as_numbers, flatten
from offrl.data.frames import is_frame
from offrl.data.schema import MOST_LABELS, Category, Label, Part, Path
from offrl.runtime.errors import OffrlError, restated

TUPLE_KEY = "_index_"


class Coder:
    """Gives rows of numbers. It keeps the parts and labels that it meets, so later arrays agree."""

    def __init__(self, labels_booleans: bool = False) -> None:
        self.labels_booleans = labels_booleans
        self.parts: tuple[Part, ...] = ()
        self._codes: dict[int, dict[Label, int]] = {}

    @property
    def categories(self) -> tuple[Category, ...]:
        return tuple(Category(n, tuple(codes)) for n, codes in sorted(self._codes.items()))

    def __call__(self, name: str, given: Any, *, copy: bool = True) -> np.ndarray:
        arrays = dict(leaves(name, given))
        if () in arrays and not self.parts:
            return self._numbers(name, arrays[()], 0, copy)
        self.parts = self.parts or tuple(Part(path, x.shape[1:]) for path, x in arrays.items())
        if not arrays or arrays.keys() != {part.path for part in self.parts}:
            wanted = ", ".join("/".join(part.path) for part in self.parts) or "of a Dict"
            raise OffrlError(f"{name!r} must have the parts {wanted}.")
        blocks: list[np.ndarray] = []
        for part, columns in zip(self.parts, part_columns(self.parts), strict=True):
            own, array = "/".join((name, *part.path)), arrays[part.path]
            if is_frame(array.shape[1:], array.dtype):
                raise OffrlError(f"{own!r} is an image, which must be the whole observation.")
            blocks.append(flatten(self._numbers(own, array, columns.start, False)))
        if len({len(block) for block in blocks}) > 1:
            raise OffrlError(f"The parts of {name!r} have {[len(x) for x in blocks]} rows.")
        return as_numbers(name, np.hstack(blocks), copy=False)

    def _numbers(self, name: str, array: np.ndarray, first: int, copy: bool) -> np.ndarray:
        if array.dtype == bool and self.labels_booleans:
            for column in range(first, first + math.prod(array.shape[1:])):
                self._codes[column] = {False: 0, True: 1}
        elif array.dtype.kind in "OSU" and array.ndim and array.size:
            columns = [self._column(name, x, n) for n, x in enumerate(flatten(array).T, first)]
            array = np.stack(columns, 1).reshape(array.shape)
        return as_numbers(name, array, copy=copy)

    def _column(self, name: str, cells: np.ndarray, column: int) -> np.ndarray:
        if self.labels_booleans and all(isinstance(cell, bool | np.bool_) for cell in cells):
            self._codes[column] = {False: 0, True: 1}
        if not isinstance(cells[0], str | bytes) or _is_number(cells[0]):
            with restated(f"{name!r} must be numbers, or words alone", TypeError, ValueError):
                return cells.astype(float)
        words = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in cells.tolist()]
        labels = set(words) if all(isinstance(x, str) for x in words) else words
        if odd := [x for x in labels if not isinstance(x, str) or not x or _is_number(x)]:
            raise OffrlError(
                f"{name!r} must be numbers, or words alone, but it has {words[0]!r} in row 0 and "
                f"{odd[0]!r} in row {words.index(odd[0])}."
            )
        codes = self._codes.setdefault(column, {})
        for label in sorted(labels):
            codes.setdefault(label, len(codes))
        if len(codes) > MOST_LABELS:
            raise OffrlError(f"{name!r} has {len(codes):,} labels; the limit is {MOST_LABELS:,}.")
        return np.array([codes[word] for word in words], float)


def _is_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def leaves(name: str, given: Any, path: Path = ()) -> Iterator[tuple[Path, np.ndarray]]:
    """Of an array, a Dict of arrays, or a Dict for each step."""
    if not isinstance(given, Mapping):
        with restated(f"{name!r} must be numbers in rows of equal length", TypeError, ValueError):
            if _has_tuples(given):
                given = [{f"{TUPLE_KEY}{n}": x for n, x in enumerate(step)} for step in given]
            array = np.asarray(given)
        if array.dtype.kind == "U" and not isinstance(given, np.ndarray):
            array = np.asarray(given, object)  # in which a Boolean beside a word stays one
        if array.dtype.names:
            given = {key: array[key] for key in array.dtype.names}
        elif array.ndim == 1 and len(array) and isinstance(array[0], Mapping):
            with restated(f"Every step of {name!r} must have the same parts", KeyError, TypeError):
                given = {key: [step[key] for step in array] for key in array[0]}
        else:
            yield path, array
            return
    for key, part in given.items():
        yield from leaves(name, part, (*path, str(key)))


def _has_tuples(given: Any) -> bool:
    """Whether each step is a Tuple with an array in it, and so no row of numbers."""
    first = given[0] if isinstance(given, list | tuple) and given else None
    return isinstance(first, tuple) and len({np.shape(part) for part in first}) > 1


def part_columns(parts: Sequence[Part]) -> list[range]:
    stops = np.cumsum([0, *(math.prod(part.shape) for part in parts)]).tolist()
    return list(map(range, stops, stops[1:]))


def nested(leaves: Mapping[Path, Any]) -> Any:
    """The Dicts and Tuples that have these values at these paths."""
    if () in leaves:
        return leaves[()]
    keys = dict.fromkeys(path[0] for path in leaves)
    inner = {k: nested({p[1:]: x for p, x in leaves.items() if p[0] == k}) for k in keys}
    return tuple(inner.values()) if all(k.startswith(TUPLE_KEY) for k in keys) else inner
