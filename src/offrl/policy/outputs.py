"""A policy's action as the user logged theirs: with labels for codes, and in the same parts."""

from typing import Any

import numpy as np

from offrl.data.parts import nested, part_columns
from offrl.envs.task import Layout


def as_given(action: np.ndarray, layout: Layout) -> Any:
    schema = layout.schema
    if not (schema.actions or schema.action_parts):
        return action
    cells = action.ravel().tolist()
    for category in schema.actions:
        cells[category.column] = category.by_code[int(cells[category.column])]
    if not schema.action_parts:
        return _shaped(cells, layout.action_shape)
    parts = zip(schema.action_parts, part_columns(schema.action_parts), strict=True)
    return nested({x.path: _shaped([cells[n] for n in own], x.shape) for x, own in parts})


def _shaped(cells: list[Any], shape: tuple[int, ...]) -> Any:
    """Words and Booleans stay themselves beside numbers."""
    kinds = set(map(type, cells))
    is_plain = kinds <= {int, float} or kinds == {bool}
    return np.array(cells, None if is_plain else object).reshape(shape) if shape else cells[0]
