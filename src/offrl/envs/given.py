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
        limit, found = _time_limit(example), _fingerprint(example)
        spec = (env if isinstance(env, gym.Env) else example).unwrapped.spec
        if spec and spec.id in gym.registry and spec.kwargs == gym.spec(spec.id).kwargs:
            with gym.make(spec.id) as standard:  # which may have reference returns
                if found == _fingerprint(standard):
                    return spec.id
        entry = partial(_made, make, found if found == _fingerprint(example) else None)
    kind = re.sub(r"\W", "", type(example.unwrapped).__name__)
    name = f"{kind}-{code_hash([entry, limit])}"
    gym.registry[name] = EnvSpec(name, entry, max_episode_steps=limit, order_enforce=False)
    return name


def _made(make: Callable[..., gym.Env], fingerprint: str | None, **options: Any) -> gym.Env:
    """The fingerprint is here only to be hashed with the environment's code."""
    return make(**options)


def _copier(env: gym.Env) -> Callable[[], gym.Env]:
    """Episodes are played side by side, each in a copy."""
    with restated(f"The environment cannot be copied. {_USE_A_FACTORY}", TypeError):
        kept = copy.deepcopy(env)
    found = _fingerprint(kept)  # which also undoes whatever the user has played in it
    # Such a simulator is copied by calling its constructor again.
    if isinstance(env.unwrapped, EzPickle) and found == _fingerprint(kept) != _fingerprint(env):
        raise OffrlError(
            f"A copy of this environment loses the changes made to it. {_USE_A_FACTORY}."
        )
    return partial(copy.deepcopy, kept)


def _fingerprint(env: gym.Env) -> str | None:
    """Of a few seeded steps, its wrappers, and its fields, in which a library keeps settings."""
    seen = _trial(env)
    fields = {key: x for key, x in vars(env.unwrapped).items() if key != "spec"}
    return short_hash((seen, _wrappers(env), _time_limit(env), code_hash([fields])))


def _wrappers(env: Any) -> list[str]:
    return [type(env).__name__, *_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def _trial(env: gym.Env) -> str | None:
    """Checking the environment later names any fault."""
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
