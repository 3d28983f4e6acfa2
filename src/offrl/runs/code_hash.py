"""A hash of the code that a user's method, function or environment runs, to notice any edit."""

import dis
import functools
import hashlib
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from offrl.runtime.errors import LIBRARIES

SHIPPED_METHODS = "97099301"
"""What `source_hash` gives for this release. A test says how to keep it so."""

_WRAPPED = ("__wrapped__", "__func__", "__self__", "fget", "func")
_MUTATORS = {"append", "extend", "add", "insert", "pop", "clear"}


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:8]


@functools.cache
def source_hash() -> str:
    """Of the built-in methods and their networks, which a researcher may edit in place."""
    root = Path(__file__).parents[1]
    files = [file for part in ("algorithms", "nets") for file in (root / part).rglob("[!.]*.py")]
    return short_hash(sorted(file.read_text("utf-8") for file in files))


def code_hash(value: Any) -> str | None:
    """Of its code and of the functions, classes and values that this uses, but for libraries.

    None if all of it is offrl's, or that of an installed package other than its own.
    """
    walk = _Walk(str(getattr(value, "__module__", "")).partition(".")[0])
    list(walk.through(value))  # which finds the names that the code itself changes
    walk.seen.clear()
    found = list(walk.through(value))
    return short_hash(found) if found else None


def is_library(module: str | None) -> bool:
    """Whether a module is installed, so that its package's version stands for its code."""
    package = str(module).partition(".")[0]
    if package == "offrl" or package in sys.stdlib_module_names:
        return True
    file = str(getattr(sys.modules.get(str(module)), "__file__", ""))
    return package != "__main__" and (file.startswith(LIBRARIES) or "site-packages" in file)


class _Walk:
    def __init__(self, package: str) -> None:
        self.package = None if package in ("offrl", *sys.stdlib_module_names) else package
        self.seen: dict[int, Any] = {}  # the values are kept, so that no id is used again
        self.changed: set[str] = set()

    def is_own(self, module: str | None) -> bool:
        return str(module).partition(".")[0] == self.package or not is_library(module)

    def through(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Enum | PurePath | range | slice | complex | np.dtype):
            yield str(value)
        elif isinstance(value, str | bytes | int | float | None):
            yield value
        elif hasattr(type(value), "__array__"):
            yield _content(value)
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            for part in self.parts(value):
                yield from self.through(part)

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, tuple | list | dict):
            return [*value, *(value.values() if isinstance(value, dict) else ())]
        if isinstance(value, set | frozenset):
            return sorted(repr(list(_Walk("").through(each))) for each in value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            return self.of_function(value)
        if isinstance(value, type):
            own = [part for each in value.__mro__ for part in self.of_class(each)]
            is_root = len(self.seen) == 1
            return own or ([] if is_root else [value.__name__])
        if isinstance(value, ModuleType):
            return []
        kind, wrapped = type(value), [getattr(value, x) for x in _WRAPPED if x in dir(value)]
        slots = {x: getattr(value, x, None) for x in getattr(kind, "__slots__", ())}
        state = slots | dict(getattr(value, "__dict__", {}))
        for name in [x for x in state if _is_cache(kind, x)]:
            del state[name]
        if self.is_own(kind.__module__) or isinstance(value, SimpleNamespace | Namespace):
            return [kind, {k: x for k, x in state.items() if k not in self.changed}]
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            state = {}  # of a logger, a file or a lock
        public = {k: x for k, x in state.items() if not k.startswith("_")}
        return [getattr(value, "__name__", kind.__name__), *wrapped, public]

    def of_function(self, function: FunctionType) -> list[Any]:
        cells = list(_cells(function))
        if not self.is_own(function.__globals__.get("__name__")):
            # What a library made from the user's values, such as an optimiser, holds them.
            held = cells if "<locals>" in function.__qualname__ else []
            return [
                function.__qualname__,
                *held,
                *filter(None, [vars(function).get("__wrapped__")]),
            ]
        code, known = function.__code__, function.__globals__
        names, changed = _names(code)
        self.changed |= changed
        names = [name for name in names if name in code.co_names or name in known]
        used = [known.get(name) for name in names if name not in self.changed]
        modules = [x for x in (*used, *cells) if isinstance(x, ModuleType)]
        modules += [sys.modules[name] for name in _imports(code) if name in sys.modules]
        for module in modules:  # which grows by their submodules
            if self.is_own(module.__name__):
                found = [vars(module)[name] for name in _names(code)[0] if name in vars(module)]
                used += found
                modules += [x for x in found if isinstance(x, ModuleType) and x not in modules]
        return [code, function.__defaults__, function.__kwdefaults__, *cells, *used]

    def of_class(self, kind: type) -> list[Any]:
        members = {k: x for k, x in vars(kind).items() if not k.startswith(("__pydantic", "_abc"))}
        functions = [x for x in members.values() if isinstance(x, FunctionType)]
        if not self.is_own(kind.__module__):  # the user may still have replaced a function
            return [x for x in functions if self.is_own(x.__globals__.get("__name__"))]
        return [base.__name__ for base in kind.__bases__] + [
            (name, member)
            for name, member in sorted(members.items())
            if callable(member) or not (name.startswith("__") or name in self.changed)
        ]


def _is_cache(kind: type, name: str) -> bool:
    """Filled in by mere use, as a Box's `low_repr` is by printing it."""
    is_lazy = isinstance(getattr(kind, name, None), functools.cached_property)
    return is_lazy or name.endswith("_repr")


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _content(array: Any) -> Any:
    try:
        values = np.asarray(array)
    except TypeError:  # a JAX key
        return repr(array)
    content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return content if len(content) < 2**20 else hashlib.sha256(content).digest()


def _nested(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(found for each in inner for found in _nested(each))]


def _names(code: CodeType) -> tuple[list[str], set[str]]:
    """The names that it uses, and those of them that it changes, such as a log or a counter."""
    changed = set()
    for each in _nested(code):
        starts: dict[Any, str] = {}  # the name with which each expression begins
        for before, step in pairwise(dis.get_instructions(each)):
            place = step.positions and (step.positions.lineno, step.positions.col_offset)
            if step.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
                starts[place] = step.argval if step.opname == "LOAD_GLOBAL" else ""
            elif step.opname == "STORE_GLOBAL" or (
                step.opname == "STORE_ATTR" and starts.get(place)
            ):
                changed.add(step.argval)
            elif step.opname == "STORE_SUBSCR":
                changed.add(starts.get(place, ""))
            elif isinstance(step.argval, str) and step.argval in _MUTATORS:
                changed.add(str(before.argval))
    return list(dict.fromkeys(name for each in _nested(code) for name in each.co_names)), changed


def _imports(code: CodeType) -> list[str]:
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]
