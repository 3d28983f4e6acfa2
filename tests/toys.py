"""A small task with a known best policy, in awkward units, and helpers that tests share."""

import json
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np

import offrl
from offrl.runs.folder import RunFolder

LEVEL, STEPS = 5000.0, 20
SEQUENCE = {"width": 16, "blocks": 1, "context": 3, "batch_size": 32, "action_tokens": True}
VALUE = {"actor_hidden": (32, 32), "critic_hidden": (32, 32), "batch_size": 64}
TINY = {
    "bc": {"hidden": (32, 32)},
    "filtered-bc": {"hidden": (32, 32)},
    "weighted-bc": {"hidden": (32, 32)},
    "trust-ac": VALUE,
    "plant-search": {"actor_hidden": (16,), "rollouts": 4, "rollout_length": 4, "tail_length": 4},
    "model-ac": VALUE | {"model_hidden": (32, 32), "rollouts": 16, "rollout_length": 4},
    **dict.fromkeys(("dt", "dc", "dt-learned-attention", "odt", "odc", "cdt", "bdt"), SEQUENCE),
    **dict.fromkeys(("dt-ae", "dt-cpc", "dt-e2e"), SEQUENCE | {"encoder_hidden": (16,)}),
    "meta-bc": {"hidden": (32, 32), "batch_size": 64, "episodes": 16, "demonstration_steps": 4},
    "focal": {"hidden": (32, 32), "batch_size": 64, "context_steps": 4},
    "dc-hybrid": SEQUENCE | {"blocks": 2},
    "ds4": {"width": 16, "blocks": 1, "batch_size": 160, "context": STEPS, "action_tokens": True},
    "qcs": SEQUENCE | {"critic_hidden": (32, 32), "critic_batch_size": 64},
    "reinformer": SEQUENCE | {"width": 32},
    "rvs": {"hidden": (32, 32)},
    **dict.fromkeys(("cql", "iql", "td3-bc", "rebrac", "awr", "brac"), VALUE),
    **dict.fromkeys(("awac", "edac", "cal-ql", "fql"), VALUE),
    **dict.fromkeys(("bcq", "bear"), VALUE | {"autoencoder_hidden": (32, 32)}),
}


class Tank(gym.Env):
    """Hold a level at 5000 with a valve from 0 to 100, where 50 is balance."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def __init__(self, seeded=True):
        self.seeded = seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random if self.seeded else np.random.default_rng()
        self.level = LEVEL + random.uniform(-100, 100)
        return np.array([self.level, 7.0]), {}

    def step(self, action):
        self.level += float(action[0]) - 50
        return np.array([self.level, 7.0]), -abs(self.level - LEVEL), False, False, {}


class Ledge(gym.Env):
    """Leaning out pays more at each step, but the lean feeds on itself, and past 1 comes a fall."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lean = self.np_random.uniform(-0.2, 0.2, 1)
        return self.lean, {}

    def step(self, action):
        self.lean = 1.25 * self.lean + 0.15 * action + self.np_random.normal(0, 0.01)
        return self.lean, 1 + self.lean[0], abs(self.lean[0]) > 1, False, {}


gym.register("Ledge-v0", Ledge, max_episode_steps=100)
gym.register("Tank-v0", Tank, max_episode_steps=STEPS)
gym.register("UnseededTank-v0", Tank, max_episode_steps=STEPS, kwargs={"seeded": False})


def best_valve(level):
    return np.clip(50 + LEVEL - level, 0, 100)


@cache
def tank_arrays(episodes=150, good_share=0.3, noise=8.0):
    """Logs in which some episodes follow the best policy noisily, and the rest drift upwards."""
    env, random, rows = gym.make("Tank-v0"), np.random.default_rng(0), []
    for episode in range(episodes):
        observation, _ = env.reset(seed=episode)
        is_good = random.random() < good_share
        for _ in range(STEPS):
            aim = best_valve(observation[0] - (0 if is_good else 80))
            action = np.clip(aim + random.normal(0, noise, 1), 0, 100).astype(np.float32)
            following, reward, terminal, timeout, _ = env.step(action)
            rows.append((observation, action, reward, terminal, timeout, following))
            observation = following
    return as_arrays(rows)


@cache
def ledge_arrays(episodes=400):
    """One episode in ten stays upright. The others lean past 0.6, from where none comes back."""
    env, random, rows = gym.make("Ledge-v0"), np.random.default_rng(0), []
    for episode in range(episodes):
        lean, is_over = env.reset(seed=episode)[0], False
        while not is_over:
            aim = 0.5 if episode % 10 else -4 * lean
            action = np.clip(aim + random.normal(0, 0.3, 1), -1, 1).astype(np.float32)
            following, reward, *flags, _ = env.step(action)
            rows.append((lean, action, reward, *flags, following))
            lean, is_over = following, any(flags)
    return as_arrays(rows)


def dosing_arrays(control=None, lasts=False, is_logged=False, episodes=160):
    """Severity costs, and operators dose by it, so high doses look harmful unless it is logged.

    The best dose is 0.3 above the severity, which is new in each step unless it `lasts`.
    """
    random, noise, rows = np.random.default_rng(0), np.random.default_rng(1), []
    for _ in range(episodes):
        pulse, severity = random.normal(size=2)
        for step in range(STEPS):
            seen = [pulse, severity][: 1 + is_logged]
            dose = control(seen) if control else severity + noise.normal(0, 0.5)
            reward = random.normal(-1.5 * severity - abs(dose - severity - 0.3), 0.1)
            pulse = random.normal(0.5 * pulse, 0.3)
            severity = severity if lasts else random.normal()
            reached = [pulse, severity][: 1 + is_logged]
            rows.append((seen, [dose], reward, False, step == STEPS - 1, reached))
    return as_arrays(rows)


def walk(lengths, endings, *, with_next=False):
    """Slowly moving episodes far from each other. Endings: t terminal, o timeout, - no flag."""
    random, steps = np.random.default_rng(0), sum(lengths)
    paths = [
        10.0 * i + np.cumsum(random.uniform(0.005, 0.01, (n + 1, 2)), axis=0)
        for i, n in enumerate(lengths)
    ]
    arrays = {
        "observations": np.concatenate([path[:-1] for path in paths]),
        "actions": random.uniform(-1, 1, (steps, 1)),
        "rewards": random.uniform(0, 1, steps),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.zeros(steps, bool),
    }
    last_rows = np.cumsum(lengths) - 1
    arrays["terminals"][last_rows] = [ending == "t" for ending in endings]
    arrays["timeouts"][last_rows] = [ending == "o" for ending in endings]
    if with_next:
        arrays["next_observations"] = np.concatenate([path[1:] for path in paths])
    return arrays


@cache
def played(env, episodes):
    """Random play, under D4RL's keys."""
    env, rows = gym.make(env), []
    env.action_space.seed(0)
    for number in range(episodes):
        seen, is_over = env.reset(seed=number)[0], False
        while not is_over:
            reached, reward, *flags, _ = env.step(action := env.action_space.sample())
            rows.append((seen, action, reward, *flags, reached))
            seen, is_over = reached, any(flags)
    return as_arrays(rows)


def as_arrays(rows):
    keys = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def without(arrays, *keys):
    return {key: array for key, array in arrays.items() if key not in keys}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file[key] = array
    return path


def command(*arguments):
    return [sys.executable, "-m", "offrl", *map(str, arguments)]


def run_command(*arguments, cwd=None):
    return subprocess.run(command(*arguments), capture_output=True, text=True, cwd=cwd)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def write_study(folder, data, *, seeds=2, steps=50, more=""):
    """A small study of cloning, and the arguments that run it."""
    (folder / "grid.toml").write_text(
        f'algorithms = ["bc"]\ndatasets = ["{data}"]\nseeds = {seeds}\nsteps = {steps}\n'
        f"eval_episodes = 2\nsettings.bc.hidden = [48, 48]\n{more}"
    )
    return "study", folder / "grid.toml", "--out", folder / "out", "--env", "toys:Tank-v0"


def planned(file):
    from offrl.study.definition import read_study  # commands import this module, and need not wait
    from offrl.study.grid import Grid

    return Grid.of(read_study(file), file.parent, None).planned(file.parent / "out")


def examples_in(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.S)


def worked_example():
    return next(x for x in examples_in("adding-an-algorithm.md") if "class AboveAverage" in x)


def statuses(study):
    return [json.loads(x.read_text())["status"] for x in sorted(study.rglob("result.json"))]


def at_defaults(name, arrays, env):
    """How a run with no settings ends, and how its policy plays."""
    with tempfile.TemporaryDirectory() as out:
        policy = offrl.train(name, offrl.Dataset.from_arrays(**arrays), out=out, progress=False)
        return RunFolder(Path(out)).result() | offrl.evaluate(policy, env).to_dict()


def delayed_arrays(steps, delay=4, set_point_steps=True, seed=0):
    """A first-order lag of gain 1 after a dead time, under PI control. A higher level pays.

    The columns are the level, a measured load and the set point.
    """
    random, level, load, aim, error = np.random.default_rng(seed), 0.0, 0.0, 0.0, 0.0
    seen, sent = [], [0.0] * (delay + 1)
    for _ in range(steps):
        aim = random.uniform(-3, 3) if set_point_steps and random.random() < 0.025 else aim
        seen.append([level, load, aim])
        sent.append(sent[-1] + 0.4 * (aim - level - error) + 0.03 * (aim - level))
        error = aim - level
        level += 0.1 * (sent[-1 - delay] + load - level) + random.normal(0, 0.02)
        load += random.normal(0, 0.1) - 0.02 * load
    seen = np.array(seen)
    return {"observations": seen, "actions": np.array(sent[-steps:]), "rewards": seen[:, 0]}
