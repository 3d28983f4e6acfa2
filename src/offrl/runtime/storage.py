"""Pytrees of arrays in safetensors files, with a JSON description. Opening one runs no code."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from offrl.runtime.errors import OffrlError
from offrl.runtime.files import require_known_format, stamped, write_atomically
from offrl.runtime.migrations import from_format_1

Arrays = dict[str, np.ndarray]


def named_arrays(tree: Any, prefix: str) -> Arrays:
    return {_name(prefix, path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def restore(template: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> Any:
    """`template` with each leaf replaced by the stored array of its name."""

    def stored(path: Any, leaf: Any) -> jax.Array:
        name = _name(prefix, path)
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise OffrlError(f"the array {name!r} is missing or has the wrong shape.")
        return jnp.array(arrays[name], leaf.dtype)

    return jax.tree.map_with_path(stored, template)


def write_arrays(path: Path, arrays: Arrays, description: dict[str, Any]) -> None:
    # safetensors writes memory as it lies, which would scramble a transposed array.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # One metadata key, since safetensors writes several in random order.
    description = stamped(description)
    text = json.dumps(description | {"checksum": _sealed(arrays, description)})
    write_atomically(path, save(arrays, metadata={"offrl": text}))


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            description = json.loads((file.metadata() or {})["offrl"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError) as error:
        raise OffrlError(f"{path} is damaged, or not offrl's ({error}).") from error
    require_known_format(description, path)
    stored, is_first = description.pop("checksum", None), description["format"] == 1
    if stored != (checksum(arrays) if is_first else _sealed(arrays, description)):
        raise OffrlError(f"{path} is damaged: it does not match its checksum.")
    del description["format"]
    return from_format_1(arrays, description) if is_first else (arrays, description)


def _sealed(arrays: Arrays, description: dict[str, Any]) -> int:
    """A checksum of all that a file says."""
    layout = [(name, x.dtype.name, x.shape) for name, x in sorted(arrays.items())]
    return zlib.crc32(json.dumps([layout, description]).encode(), checksum(arrays))


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def checksum(arrays: Arrays) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return total
