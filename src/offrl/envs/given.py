"""From an environment as the user gives it to a registered id: an id, an object, or a factory."""

import copy
import hashlib
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from offrl.envs.task import STANDARD_IDS, import_typed_module
from offrl.runs.code_hash import code_hash, is_library, short_hash
from offrl.runtime.errors import OffrlError, restated

Env = str | gym.Env | Callable[[], gym.Env]

TRIAL_STEPS = 20
_USE_A_FACTORY = "Give a function that makes a new one each time, in place of the object"


def env_id(env: Env) -> str:
    """A `module:Id` imports its module. Anything but an id is registered, under its hash."""
    if isinstance(env, str):
        module, _, plain = env.rpartition(":")
        if module:
            import_typed_module(module)
        return plain
    make = _copier(env) if isinstance(env, gym.Env) else env
    if not callable(make) or not isinstance(first := make(), gym.Env):
        raise OffrlError(
            "env is a registered id such as 'Pendulum-v1', a gymnasium.Env, or a function that "
            f"makes one, not {env!r}."
        )
    if (second := make()).unwrapped is first.unwrapped:  # as from `lambda: env`
        return env_id(first)
    with first, second:
        found, limit = _fingerprint(first), _time_limit(first)
        if found != _fingerprint(second):  # it has chance or a clock of its own
            if isinstance(env, gym.Env):
                raise OffrlError(f"No two copies of this environment are alike. {_USE_A_FACTORY}.")
            found = short_hash(code_hash([make, limit]))
    name = re.sub(r"\W", "", type(first.unwrapped).__name__) + f"-{found}"
    entry = partial(_Maker(make), found)
    gym.registry[name] = EnvSpec(name, entry, max_episode_steps=limit, order_enforce=False)
    spec = (env if isinstance(env, gym.Env) else first).unwrapped.spec
    if spec and spec.id in gym.registry and spec.kwargs == gym.spec(spec.id).kwargs:
        with gym.make(spec.id) as standard:
            if found == _fingerprint(standard):
                STANDARD_IDS[name] = spec.id
    return name


class _Maker:
    """It keeps the factory from a run's hash, which takes in the fingerprint in its place."""

    def __init__(self, make: Callable[..., gym.Env]) -> None:
        self._make = make

    def __call__(self, fingerprint: str, **options: Any) -> gym.Env:
        return self._make(**options)


def _copier(env: gym.Env) -> Callable[[], gym.Env]:
    """Episodes are played side by side, each in a copy."""
    with restated(f"The environment cannot be copied. {_USE_A_FACTORY}", TypeError):
        kept = copy.deepcopy(env)
    with copy.deepcopy(kept) as tried:
        found = _fingerprint(tried)
        if _trial(tried) != _trial(tried):
            raise OffrlError(
                "This environment ignores the seed of its reset, so its copies could all play the "
                f"same episode. Draw its chance from self.np_random. Or: {_USE_A_FACTORY}."
            )
    # Such a simulator is copied by calling its constructor again.
    if isinstance(env.unwrapped, EzPickle) and found != _fingerprint(env):
        raise OffrlError(
            f"A copy of this environment loses the changes made to it. {_USE_A_FACTORY}."
        )
    return partial(copy.deepcopy, kept)


def _fingerprint(env: Any) -> str:
    """Of a few seeded steps, then of the code and fields of the environment and its wrappers."""
    seen, limit, layers = _trial(env), _time_limit(env), []
    while isinstance(env, gym.Wrapper):  # a library's may also keep statistics and clocks
        fields = (
            getattr(env, "_saved_kwargs", {}) if is_library(type(env).__module__) else vars(env)
        )
        layers.append([type(env), {key: x for key, x in fields.items() if key != "env"}])
        env = env.env
    fields = {key: _content(x) for key, x in vars(env).items() if key != "spec"}
    return short_hash((seen, limit, code_hash([*layers, type(env), fields])))


def _content(field: Any) -> Any:
    is_model = type(field).__name__ == "MjModel"
    return hashlib.sha256(pickle.dumps(field)).digest() if is_model else field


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
