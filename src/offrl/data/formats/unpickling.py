"""Reading pickles of arrays without running them.

The few names that NumPy's pickles call are answered by stand-ins that only collect bytes. Even
NumPy's own constructors stay out of reach, since they can be made to treat bytes as pointers.
"""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from offrl.runtime.errors import OffrlError, restated


class _Type:
    def __init__(self, code: str) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = state[1]

    def resolved(self) -> np.dtype:
        if not re.fullmatch(r"[<>=|]([biuf]\d|U\d{1,4})", name := f"{self.byte_order}{self.code}"):
            raise OffrlError(
                f"it holds an array of type {self.code!r}; only numbers and text are read."
            )
        return np.dtype(name)


class _Array:
    """Becomes an array only when NumPy asks, so columns that are never read may hold anything."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: tuple) -> None:
        shape, kind, is_fortran, content = state[-4:]
        self.parts = content, kind, shape, "F" if is_fortran else "C"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        content, kind, shape, order = self.parts
        if not isinstance(kind, _Type):
            raise OffrlError("it holds an array with no type.")
        resolved = kind.resolved()
        content = content.encode("latin-1") if isinstance(content, str) else content
        return np.frombuffer(content, resolved).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        # Made afresh each time, since a pickle can set attributes on what it is handed.
        stand_ins: dict[str, Callable[..., Any]] = {
            "numpy.ndarray": lambda: None,
            "numpy.dtype": lambda code, *_: _Type(code),
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda kind, content: np.asarray(
                _Array(content, kind, (), "C")
            ).item(),
            "numpy.core.numeric._frombuffer": lambda *parts: _Array(*parts[:4]),
            "collections.OrderedDict": lambda: {},
            "collections.defaultdict": lambda _: {},
            "builtins.list": lambda: [],
            "builtins.bytes": lambda: b"",
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
        }
        key = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        if key not in stand_ins:
            raise OffrlError(
                f"it asks to run {module}.{name}. Only lists, dicts, numbers and NumPy arrays "
                "are read from pickles, and nothing in it was run."
            )
        return stand_ins[key]


def load(path: Path) -> Any:
    """The pickle's lists and dicts. Arrays come as objects that `np.asarray` converts."""
    # Damaged pickles raise nearly anything.
    with path.open("rb") as file, restated("not a whole pickle of arrays", Exception):
        return _Unpickler(file, encoding="latin-1").load()
