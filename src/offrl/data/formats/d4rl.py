"""What the names that D4RL gives its files say of them."""

import re
from dataclasses import replace

import numpy as np

from offrl.data.dataset import Dataset, Origin
from offrl.data.formats.keys import Declared, Source, from_steps

# The closest Gymnasium environments: -v5 changes rewards, and Walker2d's friction.
LOCOMOTION = {
    "ant": "Ant-v4",
    "halfcheetah": "HalfCheetah-v4",
    "hopper": "Hopper-v4",
    "walker2d": "Walker2d-v4",
}
QUALITIES = ("random", "medium", "medium-replay", "medium-expert", "expert", "full-replay")
_ANTMAZE, _MAZE2D = re.compile(r"ant-?maze"), re.compile(r"maze2d-")
ANTMAZE_NOTE = (
    "D4RL's AntMaze has its own ant, time step and coordinates, which no Gymnasium environment "
    "has. A score from another simulator is not comparable with published ones."
)
_NAME = re.compile(rf"({'|'.join(LOCOMOTION)})-({'|'.join(QUALITIES)})-v\d(?!\d)")


def read(source: Source, declared: Declared, name: str) -> Dataset:
    """Flat arrays, in which D4RL's mazes flag every step at the goal."""
    is_maze = False
    if _ANTMAZE.match(_plain(name)) or _MAZE2D.match(_plain(name)):
        kept = {key: source.read(key) for key in ("observations", "actions") if key in source.keys}
        sizes = tuple(np.shape(array)[1:] for array in kept.values())
        is_maze = _is_antmaze(name, sizes) or (
            bool(_MAZE2D.match(_plain(name))) and sizes == ((4,), (2,))
        )
    return from_steps(source, declared, joins_terminal_runs=is_maze)


def origin_of(name: str, data: Dataset) -> Origin:
    """A file named as D4RL names it says which environment it belongs to."""
    if _is_antmaze(name, (data.observations.shape[1:], data.actions.shape[1:])):
        return replace(data.origin, name=name, env_notes=(ANTMAZE_NOTE,), is_maze=True)
    if match := _NAME.match(_plain(name)):
        return replace(data.origin, name=name, env=LOCOMOTION[match[1]])
    return replace(data.origin, name=name)


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _is_antmaze(name: str, sizes: tuple[tuple[int, ...], ...]) -> bool:
    return bool(_ANTMAZE.match(_plain(name))) and sizes == ((29,), (8,))
