"""Building a task's environment, and refusing one that does not fit the data."""

import importlib
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import MultiBinary

from offrl.data.columns import thinned, whole_columns
from offrl.data.dataset import Dataset
from offrl.data.declaring import KINDS, values_of, with_categories
from offrl.envs.families import is_ant, is_atari, simulator_packages
from offrl.envs.observations import from_env, laid_out
from offrl.envs.spaces import COUNTED, action_notes, counted_marks, for_env, is_whole_box, placed
from offrl.envs.task import (
    Layout,
    Task,
    registered_spec,
)
from offrl.runtime.errors import OffrlError, restated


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


def as_reward(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, float) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise OffrlError(f"The reward must be one number, not {reward!r}.") from None


def first_observation(env: gym.Env, name: str) -> tuple[Any, Any]:
    """With its info. This trial has a faulty environment refused before any training."""
    if not all(hasattr(env.unwrapped, f"{kind}_space") for kind in ("observation", "action")):
        raise OffrlError(f"{name} must have an observation_space and an action_space.")
    rule = "reset(self, *, seed=None, options=None) and return (observation, info)"
    with restated(f"{name} must have {rule}", TypeError, ValueError):
        observation, info = env.reset(seed=0)
    if not isinstance(info, Mapping):
        raise OffrlError(f"{name} must have {rule}.")
    return observation, info


def next_observation(env: gym.Env, name: str, action: Any) -> tuple[Any, Any]:
    """With its info, of a trial step."""
    rule = "return (observation, reward, terminated, truncated, info)"
    with restated(f"The step of {name}, which must {rule}, failed", TypeError, ValueError):
        observation, reward, terminated, truncated, info = env.step(action)
    if np.ndim(terminated) or np.ndim(truncated):
        raise OffrlError(f"{name} must give terminated and truncated as single flags.")
    as_reward(reward)
    return observation, info


def checked(task: Task, layout: Layout) -> Task:
    """`task`, with notes on what trying it showed. Raises if it cannot run such a policy."""
    with make_env(task) as env:
        notes, space = _fit(env, task, layout), env.action_space
        first = first_observation(env, task.env)
        action = for_env(_usual_action(from_env(env, *first, layout), layout), space, layout)[0]
        shape = from_env(env, *next_observation(env, task.env, action), layout).shape
    if shape != layout.observation_shape:
        raise OffrlError(
            f"The step of {task.env} gives an observation of shape {shape}, unlike its reset."
        )
    return replace(task, notes=(*task.notes, *notes), whole_actions=is_whole_box(space))


def _usual_action(observation: np.ndarray, layout: Layout) -> np.ndarray:
    action = np.mean([layout.action_low, layout.action_high], axis=0)
    for column in [0] if layout.discrete else layout.discrete_columns:
        action[column] = layout.action_low[column]
    for mask in layout.schema.masks:
        if observation.flat[mask.column] > 0:
            action[mask.action] = mask.code
    return action[None]


def _fit(env: gym.Env, task: Task, layout: Layout) -> list[str]:
    starts = [first_observation(env, task.env) for _ in range(2)]
    first, second = (from_env(env, *start, layout) for start in starts)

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
    if isinstance(starts[0][0], Mapping) and first.dtype == object:
        raise misfit("its observations have named parts, and the data's do not")
    shape, given = first.shape, laid_out(starts[0][0], layout.origin, has_labels=True)
    if layout.has_idle_ant_contacts and not is_ant(registered_spec(task.env)):
        shape = given.shape
    if shape != layout.observation_shape:
        raise misfit(f"its observations have shape {shape}, the data's {layout.observation_shape}")
    if layout.has_frames and first.dtype != np.uint8:
        raise misfit(f"its frames are {first.dtype}, and the data's are bytes")
    if first.dtype.kind not in "biuf":
        raise misfit("its observations have words, where the data's have numbers")
    for each in layout.schema.observations:
        if each.needs_words and not isinstance(given.flat[each.column], str):
            raise misfit(f"it observes numbers, where the data has the words {each.listed()}")
    notes = action_notes(task.env, env.action_space, layout, misfit)
    if not np.array_equal(first, second):
        notes.append(f"{task.env} ignores its seed on reset, so its scores will not repeat.")
    return notes


def declared_by_env(data: Dataset, env: str | None) -> Dataset:
    """With the categories that `env` has, since arrays cannot say that their numbers are such."""
    if not env:
        return data
    samples = [thinned(values_of(data, kind), 100) for kind in KINDS]
    if not any(whole_columns(x).size for x in samples):
        return data
    origin = data.origin
    seen: list[int] = []
    with make_env(Task(env, origin.env_kwargs if env == origin.env else {})) as made:
        first_observation(made, env)
        with suppress(OffrlError):  # `checked` says how it does not fit
            marks = laid_out(counted_marks(made.observation_space), origin).ravel()
            if marks.size + data.schema.mask_size == samples[0].shape[1]:
                seen = np.flatnonzero(marks == 1).tolist()
        parts = (placed(made.action_space, origin.action_names, data.schema) or {}).values()
    taken = [n for leaf, own in parts if isinstance(leaf, COUNTED | MultiBinary) for n in own]
    fits = sum(len(own) for _, own in parts) == samples[1].shape[1]
    masks = {mask.column for mask in data.schema.masks}
    with suppress(OffrlError):
        return with_categories(data, set(seen) - masks, taken if fits else ())
    return data
