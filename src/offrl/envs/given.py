"""From an environment as the user gives it to a registered id: an id, an object, or a factory."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from offrl.envs.task import import_typed_module
from offrl.runs.code_hash import code_hash, short_hash
from offrl.runtime.errors import OffrlError, restated

Env = str | gym.Env | Callable[[], gym.Env]

TRIAL_STEPS = 20
_USE_A_FACTORY = "Give a function that makes it, in place of the object"


def env_id(env: Env) -> str:
    """A `module:Id` imports its module. Anything but an id is registered, under its hash."""
    if isinstance(env, str):
        module, _, plain = env.rpartition(":")
        if module:
            import_typed_module(module)
        return plain
    make = _copier(env) if isinstance(env, gym.Env) else env
    if not callable(make) or not isinstance(example := make(), gym.Env):
        raise OffrlError(
            "env is a registered id such as 'Pendulum-v1', a gymnasium.Env, or a function that "
            f"makes one, not {env!r}."
        )
    with example:
        if standard := _standard_id(example):
            return standard
        # Libraries keep their settings in private fields, which only a trial shows.
        limit, trial = _time_limit(example), _trial(example)
        entry = partial(_made, make, trial if trial == _trial(example) else None)
    kind = re.sub(r"\W", "", type(example.unwrapped).__name__)
    name = f"{kind}-{code_hash([entry, limit])}"
    gym.registry[name] = EnvSpec(name, entry, max_episode_steps=limit, order_enforce=False)
    return name


def _made(make: Callable[..., gym.Env], trial: str | None, **options: Any) -> gym.Env:
    return make(**options)


def _copier(env: gym.Env) -> Callable[[], gym.Env]:
    """Episodes are played side by side, each in a copy."""
    with restated(f"The environment cannot be copied. {_USE_A_FACTORY}", TypeError):
        kept = copy.deepcopy(env)
    trial = _trial(kept)  # which also undoes whatever the user has played in it
    # Such a simulator is copied by calling its constructor again.
    if isinstance(env.unwrapped, EzPickle) and trial == _trial(kept) != _trial(env):
        raise OffrlError(
            f"A copy of this environment loses the changes made to it. {_USE_A_FACTORY}."
        )
    return partial(copy.deepcopy, kept)


def _trial(env: gym.Env) -> str | None:
    """A hash of what a few seeded steps give. Checking the environment later names any fault."""
    try:
        space, seen = copy.deepcopy(env.action_space), [env.reset(seed=0)[0]]
        space.seed(0)
        for _ in range(TRIAL_STEPS):
            seen.append(copy.deepcopy(outcome := env.step(space.sample())[:4]))
            if any(outcome[2:]):
                break
    except (TypeError, ValueError, AttributeError):
        return None
    return short_hash(seen)


def _time_limit(env: gym.Env) -> int | None:
    has_limit = env.has_wrapper_attr("_max_episode_steps")
    return env.get_wrapper_attr("_max_episode_steps") if has_limit else None


def _standard_id(env: gym.Env) -> str | None:
    """If it is just what gym.make gives for an id, which may have reference returns."""
    spec = env.unwrapped.spec
    if spec is None or spec.id not in gym.registry or spec.kwargs != gym.spec(spec.id).kwargs:
        return None
    with gym.make(spec.id) as standard:
        facts = [
            (str(x), _time_limit(x), _trial(x), code_hash([x.unwrapped])) for x in (env, standard)
        ]
    return spec.id if facts[0] == facts[1] else None
