"""What an environment or a user gives as an observation, laid out as the data's are."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from offrl.data.dataset import Origin
from offrl.data.declaring import MASK_KEY
from offrl.data.frames import ATARI_SHAPE, is_atari_screen, shrunk
from offrl.data.parts import TUPLE_KEY
from offrl.data.schema import TRUTHS, UNSEEN, Path, folded
from offrl.envs.task import ANT_COLUMNS, ANT_COLUMNS_WITH_CONTACTS, Layout
from offrl.runtime.errors import OffrlError, printable, restated


def as_logged(observation: Any, layout: Layout, allowed: Any = None) -> np.ndarray:
    """With each label as its code, and then the mask `allowed` if that was logged apart."""
    origin = layout.origin
    if allowed is not None:
        origin = replace(
            origin, observation_names=origin.observation_names[: -layout.schema.mask_size]
        )
    values = laid_out(observation, origin, bool(layout.schema.observations))
    if layout.schema.observations:
        values = _coded(values, layout)
    if allowed is not None:
        with restated("The mask must be a 0 or a 1 for each action", TypeError, ValueError):
            mask = np.asarray(allowed, float).ravel()
        return np.append(values, mask)
    if layout.has_idle_ant_contacts and values.shape == (ANT_COLUMNS,):
        return np.concatenate([values, np.zeros(ANT_COLUMNS_WITH_CONTACTS - ANT_COLUMNS)])
    if layout.observation_shape == ATARI_SHAPE and is_atari_screen(values.shape):
        return shrunk(values) if values.dtype == np.uint8 else values
    return values


def from_env(env: gym.Env, observation: Any, info: Mapping[str, Any], layout: Layout) -> np.ndarray:
    """As `as_logged`, with the mask from where Gymnasium or SB3 has an environment give it."""
    if not layout.schema.mask_size:
        return as_logged(observation, layout)
    if MASK_KEY in info:
        return as_logged(observation, layout, info[MASK_KEY])
    if env.has_wrapper_attr("action_masks"):
        return as_logged(observation, layout, env.get_wrapper_attr("action_masks")())
    if (values := as_logged(observation, layout)).shape == layout.observation_shape:
        return values
    raise OffrlError(
        f"The logs say which actions were allowed, so the environment must too: as "
        f"info[{MASK_KEY!r}], or with a method action_masks()."
    )


def laid_out(observation: Any, origin: Origin, has_labels: bool = False) -> np.ndarray:
    """One array in the data's order. With `has_labels`, each value keeps its own type."""
    row, kind = labelled(observation, origin), object if has_labels else None
    if origin.observation_names and row is not None:
        values = [_named(row, name) for name in origin.observation_names]
        return np.array(values, object) if has_labels else _numbers(values, origin)
    return _joined(observation if row is None else row, origin.observation_keys, kind)


def _joined(observation: Any, keys: tuple[Path, ...], kind: Any) -> np.ndarray:
    """A Dict or Tuple observation as one vector; an array as it is."""
    if isinstance(observation, np.ndarray):
        return np.atleast_1d(observation)
    if not keys or not isinstance(observation, Mapping | tuple):
        with restated("The observation is not an array of numbers", ValueError):
            return np.atleast_1d(np.asarray(observation, kind))
    parts = []
    for path in keys:
        part: Any = observation
        try:
            for key in path:
                part = part[key if isinstance(part, Mapping) else int(key.removeprefix(TUPLE_KEY))]
        except (KeyError, IndexError, ValueError):
            raise OffrlError(f"The observation has no part {'/'.join(path)!r}.") from None
        parts.append(np.asarray(part, kind).ravel())
    return np.concatenate(parts)


def _coded(values: np.ndarray, layout: Layout) -> np.ndarray:
    """An array of numbers holds codes already, as the dataset's own rows do."""
    size = math.prod(layout.observation_shape)
    are_codes = values.dtype.kind in "biuf"
    coded = [x for x in layout.schema.observations if x.has_numerals or not are_codes]
    if not coded or values.size not in (size, size - layout.schema.mask_size):
        return values
    cells = values.ravel().tolist()
    for category in coded:
        cell = cells[category.column]
        code, is_code = category.code_of(cell), are_codes and cell in category.by_code
        if is_code and code not in (cell, UNSEEN):
            raise OffrlError(
                f"In an array, {cell:g} may be a label of the column "
                f"{column_name(layout.origin, category.column)} or the code of another. Give the "
                "observation as a list or a dict, which hold labels."
            )
        cells[category.column] = cell if is_code or cell != cell else code
    return _numbers(cells, layout.origin).reshape(values.shape)


def _numbers(cells: list[Any], origin: Origin) -> np.ndarray:
    numbers = np.zeros(len(cells))
    for column, cell in enumerate(cells):
        try:
            numbers[column] = float(
                TRUTHS.get(folded(cell), cell) if isinstance(cell, str) else cell
            )
        except (TypeError, ValueError):
            raise OffrlError(
                f"The observation has no number for the column {column_name(origin, column)}, but "
                f"{printable(repr(cell))[:60]}."
            ) from None
    return numbers


def column_name(origin: Origin, column: int) -> str:
    return repr(origin.observation_names[column]) if origin.observation_names else str(column)


def _named(columns: Mapping[str, Any], name: str) -> Any:
    """A column of an imported table. One such as s[0] may be given as the vector s."""
    known = {str(key).casefold(): value for key, value in columns.items()} | dict(columns)
    vector = re.fullmatch(r"(.*)\[(\d+)\]", name)
    try:
        if vector and not {name, name.casefold()} & known.keys():
            return np.asarray(known[vector[1].casefold()][int(vector[2])]).item()
        return np.asarray(known[name if name in known else name.casefold()]).item()
    except (LookupError, TypeError, ValueError):
        given = printable(", ".join(map(str, columns)))[:200]
        raise OffrlError(
            f"The observation has no value for the column {name!r}. It has: {given}."
        ) from None


def labelled(row: Any, origin: Origin) -> Mapping[str, Any] | None:
    """A dict, named tuple, record, pandas row or table, if the data's parts have names too."""
    if isinstance(row, Mapping):
        return row
    names = origin.observation_names or [path[0] for path in origin.observation_keys]
    if not names or names[0].startswith(TUPLE_KEY):
        return None
    if hasattr(row, "_asdict"):
        return row._asdict()
    if hasattr(row, "keys"):
        return {label: row[label] for label in row.keys() if isinstance(label, str)} or None  # noqa: SIM118
    fields = getattr(getattr(row, "dtype", None), "names", None)
    labels = getattr(row, "column_names", getattr(row, "columns", fields))
    return {label: row[label] for label in labels or ()} or None
