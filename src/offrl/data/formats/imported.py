"""What `offrl import` and `save` write: a Minari dataset, and the same steps as flat arrays.

offrl reads the flat ones. They open at once, however many episodes there are, and they say where
each step led, which Minari takes to be the following row.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.columns import flatten
from offrl.data.dataset import UNKNOWN, Dataset, Origin
from offrl.data.formats import npz
from offrl.data.schema import Schema
from offrl.runtime.errors import OffrlError, prefixed

STEPS_FILE = "steps.npz"
ARRAYS = ("states", "next_rows", "actions", "rewards", "terminals", "timeouts", "offsets")
OPTIONAL = ("table_rows", "lineage")


@dataclass(frozen=True)
class About:
    """A dataset's fields that are no arrays."""

    origin: Origin
    schema: Schema
    discrete: bool
    notes: tuple[str, ...]
    has_breaks: bool


def read(folder: Path, about: About, steps: int) -> Dataset:
    """`steps` is Minari's count, which differs if Minari has added episodes since."""
    damaged = f"{STEPS_FILE} is missing or damaged. Import the log again"
    with prefixed(damaged), npz.opened(folder / STEPS_FILE) as (keys, column):
        arrays: Any = {key: column(key) for key in (*ARRAYS, *set(OPTIONAL).intersection(keys))}
        data = Dataset(**vars(about) | arrays)
        if not _is_sound(data, steps):
            raise OffrlError("its arrays do not fit metadata.json.")
    return data


def _is_sound(data: Dataset, steps: int) -> bool:
    each_step = data.next_rows, data.actions, data.rewards, data.terminals, data.timeouts
    if {x.shape[:1] for x in each_step} != {(steps,)} or data.states.shape[:1] < (steps,):
        return False
    seen, taken, schema = flatten(data.states).shape[1], data.actions[0].size, data.schema
    declared = data.origin.declared
    return bool(
        UNKNOWN <= data.next_rows.min() <= data.next_rows.max() < len(data.states)
        and np.array_equal(data.offsets[[0, -1]], [0, steps])
        and (data.lengths > 0).all()
        and (data.lineage is None or data.lineage.shape == (data.episodes,))
        and all(0 <= number < data.episodes for number in data.origin.targets)
        and len(data.origin.observation_names) in (0, seen)
        and len(data.origin.action_names) in (0, taken)
        and all(0 <= x.column < seen and x.labels for x in schema.observations)
        and all(0 <= x.column < taken and x.labels for x in schema.actions)
        and all(
            0 <= n < seen for n in (*declared.disturbances, *(x.column for x in declared.limits))
        )
        and all(0 <= n < taken and size > 0 for n, size in declared.max_moves)
        and all(0 <= x.column < seen and 0 <= x.action < taken for x in schema.masks)
    )
