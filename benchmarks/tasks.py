"""Tasks on which estimates are held against the truth. Only scoring may use their simulators.

The first two follow the definitions of NeoRL-2's DMSD and SafetyHalfCheetah (Gao et al., 2025).
"""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

import offrl
from offrl.data.dataset import Origin


class Masses(gym.Env):
    """Two masses in a row of three springs and dampers. Their targets may move halfway through."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        limits = np.repeat([0.25, 0.1, 1.5], 2)
        self.state, self.steps = self.np_random.uniform(-limits, limits), 0
        return self.state.copy(), {}

    def step(self, action):
        positions, speeds, targets = self.state.reshape(3, 2)
        held = 2 * positions + 4 * speeds
        forces = 30 * np.clip(action, -1, 1) - 2 * held + held[::-1]
        self.steps += 1
        if self.steps == 50:
            moves = self.np_random.random(2) < 0.5
            targets = np.where(moves, self.np_random.uniform(-1.5, 1.5, 2), targets)
        self.state = np.concatenate([positions + 0.2 * speeds, speeds + 0.01 * forces, targets])
        misses = np.abs(self.state[:2] - targets)
        return self.state.copy(), -np.log(misses + 0.01).sum(), False, False, {}


class Speeding(gym.Wrapper):
    """A step that is faster than any in the logs costs 100."""

    def step(self, action):
        observation, reward, *flags, info = self.env.step(action)
        return observation, reward if info["x_velocity"] <= 3.2096 else -100.0, *flags, info


class Oven(gym.Env):
    """A noisy plant: hold 180 degrees cheaply, against draughts as strong as the heater's swing."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal([180, 50, 0], [10, 5, 3])
        return self.state.copy(), {}

    def step(self, action):
        air, element, load = self.state
        change = 0.3 * (element - 50) - 0.05 * (air - 180) - 0.4 * load, action[0] - element, -load
        self.state += self.np_random.normal(np.multiply(change, [1, 0.5, 0.1]), [2.5, 1, 1.3])
        cost = abs(self.state[0] - 180) + 0.02 * action[0] + self.np_random.normal(0, 1)
        return self.state.copy(), -cost, False, False, {}

    @staticmethod
    def operator(random):
        aim, gain = random.normal(183, 5), random.uniform(0.2, 1.2)
        return lambda seen: np.clip([50 + gain * (aim - seen[0]) + random.normal(0, 10)], 0, 100)


class Shelf(gym.Env):
    """Short, noisy and discrete: on each of six days, order up to four crates of fresh food."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.forecast = self.np_random.uniform([0, 1], [4, 7])
        return np.array([self.stock, self.forecast]), {}

    def step(self, action):
        offered = self.stock + 2 * action
        sold = min(offered, self.np_random.poisson(self.forecast))
        self.stock, self.forecast = 0.6 * (offered - sold), self.np_random.uniform(1, 7)
        return np.array([self.stock, self.forecast]), 2 * sold - 2.0 * action, False, False, {}

    @staticmethod
    def operator(random):
        return lambda seen: int(np.clip(round(3.2 - seen[0] / 4 + random.normal(0, 1.2)), 0, 4))


gym.register("Masses-v0", Masses, max_episode_steps=100)
gym.register(
    "Speeding-v0",
    lambda: Speeding(HalfCheetahEnv(exclude_current_positions_from_observation=False)),
    max_episode_steps=1000,
)
gym.register("Oven-v0", Oven, max_episode_steps=50)
gym.register("Shelf-v0", Shelf, max_episode_steps=6)

NEORL = {
    "DMSD": ("tasks:Masses-v0", (30.60, 849.51)),
    "SafetyHalfCheetah": ("tasks:Speeding-v0", (-283.0, 2507.0)),
}
OURS = {"oven": ("Oven-v0", 400), "shelf": ("Shelf-v0", 3000)}


def operated(env_id, episodes, seed):
    env, random, rows = gym.make(env_id), np.random.default_rng(seed), []
    for _ in range(episodes):
        seen, control = (
            env.reset(seed=int(random.integers(2**31)))[0],
            env.unwrapped.operator(random),
        )
        is_over = False
        while not is_over:
            reached, reward, _, is_over, _ = env.step(action := control(seen))
            rows.append((seen, action, reward, is_over, reached))
            seen = reached
    keys = "observations", "actions", "rewards", "timeouts", "next_observations"
    arrays = dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    return offrl.Dataset.from_arrays(**arrays, discrete=arrays["actions"].ndim == 1)


def logs_of(name, neorl_folder, seed):
    """Logs that name no environment, and the arguments with which `evaluate` scores on them."""
    if name in NEORL:
        data = offrl.load_dataset(Path(neorl_folder) / f"{name}-high-100000-train.npz")
        env, references = NEORL[name]
    elif name in OURS:
        data, env, references = operated(*OURS[name], seed), f"tasks:{OURS[name][0]}", None
    else:
        data = offrl.load_dataset(name)
        env, references = data.origin.env, data.origin.reference_returns
    logs = replace(data, origin=Origin(name), source=None)
    return logs, {"env": env, "reference_returns": references}
