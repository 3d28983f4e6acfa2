"""Carrying what a script or notebook defines to our own worker processes, tracebacks intact."""

import io
import linecache
import marshal
import pickle
from collections import ChainMap
from types import CodeType
from typing import Any

import cloudpickle

from offrl.runtime.errors import restated

_CANNOT_TRAVEL = (
    "Your method, environment or function holds something that cannot be sent to a worker process, "
    "such as an open file or a lock. Create that inside it"
)


def packed(value: Any) -> bytes:
    sources = {}

    def with_file_name(code: CodeType) -> tuple[Any, ...]:
        """cloudpickle would drop it. A notebook's cell is in no file, so its lines go along."""
        if lines := linecache.getlines(name := code.co_filename):
            sources[name] = sum(map(len, lines)), None, lines, name
        return marshal.loads, (marshal.dumps(code),)

    reducers = ChainMap({CodeType: with_file_name}, cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):
        dispatch_table = reducers

    with restated(_CANNOT_TRAVEL, TypeError, pickle.PicklingError):
        Pickler(content := io.BytesIO()).dump(value)
    return pickle.dumps((content.getvalue(), sources))


def unpacked(message: bytes) -> Any:
    content, sources = pickle.loads(message)
    linecache.cache.update(sources)
    return pickle.loads(content)
