"""Building a task's environment, and refusing one that does not fit the data."""

import importlib
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from offrl.data.frames import ATARI_SHAPE, is_atari_screen, shrunk
from offrl.envs.families import is_ant, is_atari, simulator_packages
from offrl.envs.task import ANT_COLUMNS, ANT_COLUMNS_WITH_CONTACTS, Layout, Task, registered_spec
from offrl.runtime.errors import OffrlError, printable, restated

Misfit = Callable[[str], OffrlError]


def make_env(task: Task, render_mode: str | None = None) -> gym.Env:
    spec = registered_spec(task.env)
    kwargs = {key: value for key, value in task.kwargs.items() if key != "render_mode"}
    for key, value in kwargs.items():
        if not _is_plain(value) and value != spec.kwargs.get(key):
            raise OffrlError(
                f"The file sets {key} = {value!r} for {task.env}. Only numbers and plain words "
                "are taken from files. If you trust it, register such an environment under "
                "another id and pass that with --env."
            )
    if render_mode:
        kwargs["render_mode"] = render_mode
    if "mujoco" in simulator_packages(spec):
        import mujoco

        # By default MuJoCo writes its warnings to a file in the working folder.
        mujoco.set_mju_user_warning(_mujoco_warning)
    if "gymnasium-robotics" in simulator_packages(spec):
        _mend_joint_types()
    try:
        if is_atari(spec):
            return _atari(spec, task.max_episode_steps, kwargs)
        env = gym.make(spec, task.max_episode_steps, disable_env_checker=True, **kwargs)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise OffrlError(f"Cannot make {task.env}: {error}") from error
    if model_file := getattr(env.unwrapped, "tmp_xml_file_path", None):  # each maze leaves one
        Path(model_file).unlink(missing_ok=True)
    return env


def _atari(spec: EnvSpec, limit: int | None, kwargs: dict[str, Any]) -> gym.Env:
    """With DQN's preprocessing, unless the data came from a game that skipped frames itself."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if kwargs.get("frameskip", 1) != 1 or kwargs.get("obs_type") == "ram":
        return gym.make(spec, limit, disable_env_checker=True, **kwargs)
    kwargs = kwargs | {"frameskip": 1, "obs_type": "grayscale"}
    game = gym.make(spec, disable_env_checker=True, **kwargs)
    env = gym.wrappers.AtariPreprocessing(game)
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def _mend_joint_types() -> None:
    """Gymnasium-Robotics 1.4 compares MuJoCo's enums with NumPy's integers, which now never match.

    Without this, its Kitchen cannot be made.
    """
    import mujoco

    helpers = importlib.import_module("gymnasium_robotics.utils.mujoco_utils")
    kinds = SimpleNamespace(**{name: int(x) for name, x in mujoco.mjtJoint.__members__.items()})
    vars(helpers)["mujoco"] = SimpleNamespace(**vars(mujoco) | {"mjtJoint": kinds})


def _mujoco_warning(message: str) -> None:
    if "deprecated" not in message:
        warnings.warn(f"MuJoCo: {message}", RuntimeWarning, stacklevel=1)


def _is_plain(value: Any) -> bool:
    """Whether a value cannot name a path or a module's attribute."""
    if isinstance(value, list | tuple):
        return all(_is_plain(each) for each in value)
    if isinstance(value, str):
        return re.fullmatch(r"[\w -]*", value) is not None
    return value is None or isinstance(value, int | float)


def join_parts(observation: Any, keys: tuple[tuple[str, ...], ...]) -> np.ndarray:
    """A Dict or Tuple observation as one vector, in the data's order; an array as it is."""
    if isinstance(observation, np.ndarray):
        return np.atleast_1d(observation)
    if not keys or not isinstance(observation, Mapping | tuple):
        with restated("The observation is not an array of numbers", ValueError):
            return np.atleast_1d(observation)
    parts = []
    for path in keys:
        part: Any = observation
        try:
            for key in path:
                part = part[key if isinstance(part, Mapping) else int(key.removeprefix("_index_"))]
        except (KeyError, IndexError, ValueError):
            raise OffrlError(f"The observation has no part {'/'.join(path)!r}.") from None
        parts.append(np.ravel(part))
    return np.concatenate(parts)


def _named(columns: Mapping[str, Any], name: str) -> float:
    """A column of an imported table. One such as s[0] may be given as the vector s."""
    folded = {str(key).casefold(): value for key, value in columns.items()} | dict(columns)
    vector = re.fullmatch(r"(.*)\[(\d+)\]", name)
    try:
        if vector and not {name, name.casefold()} & folded.keys():
            return float(folded[vector[1].casefold()][int(vector[2])])
        return float(np.asarray(folded[name if name in folded else name.casefold()]).item())
    except (LookupError, TypeError, ValueError):
        given = printable(", ".join(map(str, columns)))[:200]
        raise OffrlError(
            f"The observation has no number for the column {name!r}. It has: {given}."
        ) from None


def labelled(row: Any, layout: Layout) -> Mapping[str, Any] | None:
    """A dict, named tuple, record, pandas row or table, if the data's parts have names too."""
    if isinstance(row, Mapping):
        return row
    names = layout.origin.observation_names or [path[0] for path in layout.origin.observation_keys]
    if not names or names[0].startswith("_index_"):
        return None
    if hasattr(row, "_asdict"):
        return row._asdict()
    if hasattr(row, "keys"):
        return {label: row[label] for label in row.keys() if isinstance(label, str)} or None  # noqa: SIM118
    fields = getattr(getattr(row, "dtype", None), "names", None)
    labels = getattr(row, "column_names", getattr(row, "columns", fields))
    return {label: row[label] for label in labels or ()} or None


def as_reward(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, float) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise OffrlError(f"The reward must be one number, not {reward!r}.") from None


def as_taken(actions: Any, space: gym.Space) -> np.ndarray:
    """Within a Box's limits and of its type."""
    if not isinstance(space, gym.spaces.Box):
        return actions
    actions = actions.round() if _is_whole(space) else actions
    return actions.clip(space.low, space.high).astype(space.dtype)


def _is_whole(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and np.dtype(space.dtype).kind != "f"


def first_observation(env: gym.Env, name: str) -> Any:
    """Of a trial reset, so that a home-made environment is refused before any training."""
    if not all(hasattr(env.unwrapped, f"{kind}_space") for kind in ("observation", "action")):
        raise OffrlError(f"{name} must have an observation_space and an action_space.")
    rule = "reset(self, *, seed=None, options=None) and return (observation, info)"
    with restated(f"{name} must have {rule}", TypeError, ValueError):
        observation, info = env.reset(seed=0)
    if not isinstance(info, Mapping):
        raise OffrlError(f"{name} must have {rule}.")
    return observation


def next_observation(env: gym.Env, name: str, action: Any) -> Any:
    """Of a trial step."""
    rule = "return (observation, reward, terminated, truncated, info)"
    with restated(f"The step of {name}, which must {rule}, failed", TypeError, ValueError):
        observation, reward, terminated, truncated, _ = env.step(action)
    if np.ndim(terminated) or np.ndim(truncated):
        raise OffrlError(f"{name} must give terminated and truncated as single flags.")
    as_reward(reward)
    return observation


def as_logged(observation: Any, layout: Layout) -> np.ndarray:
    """An environment's observation, laid out as the data's are."""
    row = labelled(observation, layout)
    if layout.origin.observation_names and row is not None:
        return np.array([_named(row, name) for name in layout.origin.observation_names])
    joined = join_parts(observation if row is None else row, layout.origin.observation_keys)
    if layout.has_idle_ant_contacts and joined.shape == (ANT_COLUMNS,):
        return np.concatenate([joined, np.zeros(ANT_COLUMNS_WITH_CONTACTS - ANT_COLUMNS)])
    if layout.observation_shape == ATARI_SHAPE and is_atari_screen(joined.shape):
        return shrunk(joined) if joined.dtype == np.uint8 else joined
    return joined


def checked(task: Task, layout: Layout) -> Task:
    """`task`, with notes on what trying it showed. Raises if it cannot run such a policy."""
    with make_env(task) as env:
        notes = _fit(env, task, layout)
        logged = np.array([layout.action_low, layout.action_high])
        space: Any = env.action_space
        usual = int(logged[0, 0]) if layout.discrete else logged.mean(0).reshape(space.shape)
        shape = as_logged(next_observation(env, task.env, as_taken(usual, space)), layout).shape
    if shape != layout.observation_shape:
        raise OffrlError(
            f"The step of {task.env} gives an observation of shape {shape}, unlike its reset."
        )
    return replace(task, notes=(*task.notes, *notes), whole_actions=_is_whole(space))


def _fit(env: gym.Env, task: Task, layout: Layout) -> list[str]:
    starts, space = [first_observation(env, task.env) for _ in range(2)], env.action_space
    first, second = (as_logged(start, layout) for start in starts)

    def misfit(reason: str) -> OffrlError:
        return OffrlError(
            f"{task.env} does not fit {layout.origin.name}: {reason}. Choose the environment "
            "that the data came from."
        )

    if first.dtype == object and layout.origin.is_maze:
        raise OffrlError(
            f"{task.env} cannot score {layout.origin.name}. {layout.origin.env_notes[0]} For a "
            "score, train on Minari's recording, such as D4RL/antmaze/umaze-v1."
        )
    if first.dtype == object:
        raise misfit("its observations have named parts, and the data's do not")
    shape = first.shape
    if layout.has_idle_ant_contacts and not is_ant(registered_spec(task.env)):
        shape = join_parts(starts[0], layout.origin.observation_keys).shape
    if shape != layout.observation_shape:
        raise misfit(f"its observations have shape {shape}, the data's {layout.observation_shape}")
    if layout.has_frames and first.dtype != np.uint8:
        raise misfit(f"its frames are {first.dtype}, and the data's are bytes")
    notes = (
        _discrete_fit(space, layout, misfit)
        if layout.discrete
        else _continuous_fit(task.env, space, layout, misfit)
    )
    if not np.array_equal(first, second):
        notes.append(f"{task.env} ignores its seed on reset, so its scores will not repeat.")
    return notes


def _discrete_fit(space: gym.Space, layout: Layout, misfit: Misfit) -> list[str]:
    if not isinstance(space, gym.spaces.Discrete):
        raise misfit(f"its actions are {space}, and the data's are discrete")
    (low,), (high,) = layout.action_low, layout.action_high
    if low < space.start or high >= space.start + space.n:
        raise misfit(f"actions from {low:g} to {high:g} are logged, and it takes {space}")
    return []


def _continuous_fit(env: str, space: gym.Space, layout: Layout, misfit: Misfit) -> list[str]:
    if not isinstance(space, gym.spaces.Box):
        raise misfit(f"its actions are {space}, and the data's are not declared discrete")
    if (space.shape or (1,)) != layout.action_shape:
        raise misfit(f"its actions have shape {space.shape}, the data's {layout.action_shape}")
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    logged_low, logged_high = np.array(layout.action_low), np.array(layout.action_high)
    ranges = (
        f"actions from {logged_low.min():g} to {logged_high.max():g} are logged, "
        f"and it takes {low.min():g} to {high.max():g}"
    )
    beyond = np.maximum(low - logged_low, logged_high - high) / np.maximum(high - low, 1e-12)
    # Unclipped exploration noise overshoots a little; other units overshoot by far.
    if (beyond > 4).any() or (logged_low > high).any() or (logged_high < low).any():
        raise misfit(ranges)
    return [f"Actions are clipped for {env}: {ranges}."] if (beyond > 0.01).any() else []
