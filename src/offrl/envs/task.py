"""Which environment a policy is scored in, and against which references."""

import importlib
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offrl.data.dataset import Origin
from offrl.data.frames import ATARI_SHAPE
from offrl.data.schema import Schema
from offrl.envs import families
from offrl.runtime.errors import OffrlError, did_you_mean

ANT_COLUMNS, ANT_COLUMNS_WITH_CONTACTS = 27, 111
STANDARD_IDS: dict[str, str] = {}
"""For each environment object that is just what gym.make gives for an id, that id."""


@dataclass(frozen=True)
class Layout:
    """How the data presents observations and actions. An environment has to match it."""

    observation_shape: tuple[int, ...]
    action_shape: tuple[int, ...]
    columns_needed: int
    """Observation columns from this one on are constant in the data, and never read."""
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    horizon: int
    origin: Origin
    discrete: bool = False
    has_frames: bool = False
    schema: Schema = field(default_factory=Schema)
    discrete_columns: tuple[int, ...] = ()
    """Among several actions, the categories and switches."""

    @property
    def has_idle_ant_contacts(self) -> bool:
        """Ant's 111 columns as D4RL has them, of which today's environment gives the first 27."""
        is_wide = self.observation_shape == (ANT_COLUMNS_WITH_CONTACTS,)
        is_ant = is_wide and self.action_shape == (8,) and not self.origin.observation_names
        return is_ant and self.columns_needed <= ANT_COLUMNS


@dataclass(frozen=True)
class Task:
    env: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    reference_returns: tuple[float, float] | None = None
    reference_source: str | None = None
    notes: tuple[str, ...] = ()
    """How this differs from where the data came from."""
    whole_actions: bool = False
    """Its actions are a Box of integers, so a policy's are rounded."""

    @property
    def has_goal(self) -> bool:
        """An episode with any reward is a success."""
        return families.pays_only_for_success(self.env) and "dense" not in self.kwargs.values()

    def score(self, episode_return: float) -> float | None:
        references = self.reference_returns
        return None if references is None else normalised(episode_return, references)


def normalised(episode_return: float, references: tuple[float, float]) -> float:
    """0 at the low reference return and 100 at the high one."""
    low, high = references
    return 100 * (episode_return - low) / (high - low)


def import_typed_module(name: str) -> ModuleType:
    """Import a module that the user named, which may lie in the working folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise OffrlError(f"Cannot import {name!r}: {error}.") from error


def registered_spec(env: str) -> EnvSpec:
    """Only the registry decides what is run: a file's entry point or module is never imported."""
    if env not in gym.registry:
        families.import_provider(env)
    if env not in gym.registry:
        raise OffrlError(
            f"Unknown environment {env!r}.{did_you_mean(env, gym.registry)} If a package provides "
            "it, name that package yourself: --env package:Id. If it was given as an object or a "
            "function, give that again as `env`."
        )
    return gym.registry[env]


def register_in_worker(spec: EnvSpec) -> None:
    """The user may have registered it in the parent process only."""
    families.import_provider(spec.id)
    gym.registry.setdefault(spec.id, spec)


def plainest_id(env: str, origin: Origin | None = None) -> str:
    """A standard id has reference returns, but it would also take on its data's own settings."""
    if (standard := STANDARD_IDS.get(env)) and origin and origin.env == standard:
        spec = registered_spec(standard)
        is_same_limit = origin.max_episode_steps in (None, spec.max_episode_steps)
        if not is_same_limit or spec.kwargs | origin.env_kwargs != spec.kwargs:
            return env
    return standard or env


def standard_task(env: str) -> Task:
    spec = registered_spec(env := plainest_id(env))
    return Task(env, {}, families.time_limit(spec), *families.standard_references(spec))


def choose_task(env: str, layout: Layout, references: tuple[float, float] | None = None) -> Task:
    """The task for the registered id `env`, set up as the data's origin says if that names it."""
    spec, origin = registered_spec(env := plainest_id(env, layout.origin)), layout.origin
    is_own = env == origin.env
    kwargs = dict(origin.env_kwargs) if is_own else {}
    limit = origin.max_episode_steps if is_own else None
    notes = list(origin.env_notes)
    if origin.env and not is_own:
        notes.append(f"The data belongs to {origin.env}, but is evaluated in {env}.")
    if origin.is_relabelled:
        notes.append(f"The data's rewards were relabelled. Scores count those that {env} pays.")
    if families.is_ant(spec) and not (is_own and origin.describes_env):
        kwargs, ant_notes = _ant_settings(env, layout)
        notes += ant_notes
    if families.is_atari(spec):
        limit = limit or families.time_limit(spec)
        if layout.observation_shape != ATARI_SHAPE:  # so the game is not to be preprocessed
            kwargs.setdefault("frameskip", spec.kwargs["frameskip"])
    if limit is None and spec.max_episode_steps is None:
        limit = layout.horizon
        notes.append(f"{env} has no time limit; episodes stop at the data's longest, {limit:,}.")
    elif layout.horizon > (steps := limit or spec.max_episode_steps or 0):
        notes.append(f"Logged episodes last up to {layout.horizon:,} steps, {env}'s {steps:,}.")

    source: str | None
    if references is not None:
        low, high = references
        if not (math.isfinite(low) and math.isfinite(high) and low < high):
            raise OffrlError(f"Reference returns must be a low and a higher one: {references}.")
        references, source = (float(low), float(high)), "the user"
    elif origin.describes_env and not (families.is_atari(spec) and not origin.reference_returns):
        references, source = (origin.reference_returns if is_own else None), origin.reference_source
    else:
        references, source = families.standard_references(spec)
    return Task(env, kwargs, limit, references, source if references else None, tuple(notes))


def own_task(layout: Layout, references: tuple[float, float] | None = None) -> Task:
    """The task that the data itself names."""
    env, wrappers = layout.origin.env, layout.origin.wrappers
    if env is None:
        raise OffrlError("The data names no environment. Give one, such as --env Pendulum-v1.")
    if wrappers:
        raise OffrlError(
            f"The data came from {env} inside {', '.join(wrappers)}, which a file may not apply. "
            "Register the wrapped environment and pass it as --env package:Id."
        )
    return choose_task(env, layout, references)


def require_own_rewards(uses_rewards: bool, layout: Layout, task: Task) -> None:
    """A target in one reward cannot be counted down by another, nor a critic of it learn on."""
    if uses_rewards and layout.origin.is_relabelled:
        raise OffrlError(
            f"This needs the relabelled rewards while it plays, and {task.env} does not pay those. "
            "Train on the original data with your function as the `reward`. If the environment "
            "does pay them, relabel with paid_by_env=True."
        )


def _ant_settings(env: str, layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """Ant's contact forces are 84 columns in old files and Ant-v4, and 78 in Ant-v5."""
    if layout.observation_shape not in ((ANT_COLUMNS,), (ANT_COLUMNS_WITH_CONTACTS,)):
        return {}, []
    if (
        layout.observation_shape == (ANT_COLUMNS_WITH_CONTACTS,)
        and not layout.has_idle_ant_contacts
    ):
        return ({"use_contact_forces": True} if env == "Ant-v4" else {}), []
    notes = []
    if layout.has_idle_ant_contacts:
        notes.append("The data's 84 contact columns are constant, so they are not simulated.")
    if env != "Ant-v5":
        return {}, notes
    # Only data from the older Ant is known to have paid nothing for contacts.
    is_older = layout.has_idle_ant_contacts or layout.origin.env == "Ant-v4"
    costs = {"contact_cost_weight": 0.0} if is_older else {}
    return {"include_cfrc_ext_in_observation": False} | costs, notes
