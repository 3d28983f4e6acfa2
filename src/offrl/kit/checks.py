"""The tests that every method should pass, on a small task whose best policy is known."""

import tempfile
from collections.abc import Mapping
from functools import cache
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from offrl.algorithms import algorithm_name, configure
from offrl.algorithms.base import Algorithm
from offrl.algorithms.presets import PRESETS
from offrl.data.dataset import Dataset, Episode
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.evaluation.rollout import evaluate
from offrl.experiments.training import train
from offrl.policy.trained import load_policy
from offrl.runtime.storage import named_arrays, restore
from offrl.training.loop import Member, initial_state, update, updates, updates_together
from offrl.training.preparation import Prepared, prepare

STEPS, EPISODES, GOOD_SHARE = 20, 150, 0.3
SHORT_RUN, ODD_SIZE = 50, 61
LEAST_PROGRESS = 0.75
"""Of the way from the logs' mean return to that of their good episodes."""


class Point(gym.Env):
    """Push a point to the origin. Each step costs its distance from there."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        return self.place, {}

    def step(self, action: Any) -> Any:
        self.place = self.place + 0.5 * action
        return self.place, -float(np.linalg.norm(self.place)), False, False, {}


gym.register("offrl/Point-v0", f"{__name__}:Point", max_episode_steps=STEPS)


@cache
def point_logs(good_share: float) -> Dataset:
    """The good episodes steer to the origin with some noise, and the others to (1, 1)."""
    env, random, episodes = Point(), np.random.default_rng(0), []
    for number in range(EPISODES):
        seen, taken, paid = [env.reset(seed=number)[0]], [], []
        aim = float(number >= good_share * EPISODES)
        for _ in range(STEPS):
            taken.append((2 * (aim - seen[-1]) + random.normal(0, 0.2, 2)).clip(-1, 1))
            reached, reward, *_ = env.step(taken[-1])
            seen.append(reached)
            paid.append(reward)
        episodes.append(Episode(np.array(seen), np.array(taken), np.array(paid), False, True))
    return Dataset.from_episodes(episodes)


def check_algorithm(
    algorithm: str | type[Algorithm],
    settings: Mapping[str, Any] | None = None,
    *,
    learns: bool = True,
    allows_pairs: bool = False,
) -> dict[str, float]:
    """Test a method that has continuous actions, and raise an AssertionError at its first fault.

    It checks that both presets give an update of sound shapes, with no array of shape (batch,
    batch) unless `allows_pairs`. It checks that the actor is trained, that a resumed run ends with
    the same bits, that runs can train side by side as on a GPU, and that a saved policy acts as
    before. With `learns`, it also trains in full, with `settings` on top of the fast preset, on
    logs that are 70% poor. The policy must get three quarters of the way from their mean return to
    that of the good episodes. It then gives those three returns.
    """
    name, data, given = algorithm_name(algorithm), point_logs(GOOD_SHARE), dict(settings or {})
    for preset in PRESETS:
        _check_shapes(configure(name, preset, given), data, allows_pairs)
    short = given | {"steps": SHORT_RUN}
    _check_training(configure(name, "fast", short), data)
    with tempfile.TemporaryDirectory() as out:
        policy = train(name, data, out=out, settings=given if learns else short, progress=False)
        functions = {key: value for key, value in given.items() if callable(value)}
        own, loaded = (
            evaluate(each, "offrl/Point-v0", episodes=20)
            for each in (policy, load_policy(out, functions))
        )
    _require(own.returns == loaded.returns, "The saved policy acts otherwise than the trained one.")
    if not learns:
        return {}
    logs, good = float(data.returns.mean()), float(point_logs(1.0).returns.mean())
    _require(
        own.return_mean > logs + LEAST_PROGRESS * (good - logs),
        f"It does not learn: its return is {own.return_mean:.1f}, where the logs average "
        f"{logs:.1f} and their good episodes {good:.1f}.",
    )
    return {"policy": own.return_mean, "logs": logs, "good_episodes": good}


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _prepared(method: Algorithm, data: Dataset) -> Prepared:
    return prepare(method, data, Scaling.fit(data), RewardScheme())


def _check_shapes(method: Algorithm, data: Dataset, allows_pairs: bool) -> None:
    prepared = _prepared(method, data)
    state = initial_state.eval_shape(method, prepared.spec, 0)
    _require(hasattr(state, "actor"), "The state that `init` gives has no `actor`.")
    for phase in range(len(method.phases)):
        traced = update.trace(method, phase, {}, state, prepared.buffer, 0, 0)
        updated, metrics = traced.out_info
        forms = [jax.tree.map(lambda x: (x.shape, x.dtype), each) for each in (state, updated)]
        _require(
            jax.tree.flatten(forms[0]) == jax.tree.flatten(forms[1]),
            "`update` gives a state of another form than `init` does.",
        )
        _require(all(x.shape == () for x in metrics.values()), "Each metric must be one number.")
    # Broadcasting gives a wrong loss and no error. No layer has this size, so its square shows it.
    odd = method.model_copy(update={"batch_size": ODD_SIZE})
    for phase in range(len(method.phases)):
        program = str(update.trace(odd, phase, {}, state, prepared.buffer, 0, 0).jaxpr)
        _require(
            allows_pairs or f"f32[{ODD_SIZE},{ODD_SIZE}]" not in program,
            "The update has an array of shape (batch, batch), as when (batch,) is broadcast "
            "against (batch, 1). If it is meant to compare all pairs, pass allows_pairs=True.",
        )


def _check_training(method: Algorithm, data: Dataset) -> None:
    prepared = _prepared(method, data)
    buffer, spec = prepared.buffer, prepared.spec

    def stored(state: Any) -> dict[str, np.ndarray]:
        return {name: x.copy() for name, x in named_arrays(state, "state").items()}

    first = stored((start := initial_state(method, spec, 0)).actor)
    saved = [(done, stored(x), stored(x.actor)) for done, x, _ in updates(method, start, buffer, 0)]
    (done, early, _), (_, final, actor) = saved[0], saved[-1]
    is_trained = any((actor[name] != first[name]).any() for name in first)
    _require(is_trained, "No update changes the actor. Do its loss's weights all round to 0?")
    resumed = restore(initial_state.eval_shape(method, spec, 0), early, "state")
    *_, (_, state, _) = updates(method, resumed, buffer, 0, done)
    is_same = all(np.array_equal(x, final[name]) for name, x in stored(state).items())
    _require(is_same, "A resumed run ends elsewhere than an unbroken one.")
    members = [Member(method, initial_state(method, spec, seed), buffer, seed) for seed in (0, 1)]
    *_, metrics = next(updates_together(members))
    is_finite = all(np.isfinite(x).all() for x in metrics.values())
    _require(is_finite, "A metric is not finite when runs train side by side.")
