"""A behaviour policy at one moment of training. It runs on NumPy, so recorders start quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from offrl.envs.spaces import as_taken
from offrl.runtime.storage import Arrays, read_arrays, write_arrays


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A tanh-Gaussian MLP. `arrays` holds `mean`, `deviation`, `weight.N` and `bias.N`."""

    arrays: Arrays
    about: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "Snapshot":
        return cls(*read_arrays(path))

    def save(self, path: Path) -> None:
        write_arrays(path, self.arrays, self.about)

    def sample(self, observations: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Actions in [-1, 1], with the exploration noise that the agent had."""
        arrays, layers = self.arrays, (len(self.arrays) - 2) // 2
        x = (observations.astype(np.float32) - arrays["mean"]) / arrays["deviation"]
        for layer in range(layers):
            x = np.maximum(x, 0) if layer else x
            x = x @ arrays[f"weight.{layer}"] + arrays[f"bias.{layer}"]
        size = x.shape[-1] // 2
        mean, log_std = x[..., :size], x[..., size:].clip(-20, 2)
        return np.tanh(mean + np.exp(log_std) * random.standard_normal(mean.shape, "f"))


def as_vector(env: gym.Env, observation: Any) -> np.ndarray:
    return np.asarray(gym.spaces.flatten(env.observation_space, observation))


def in_limits(action: np.ndarray, space: gym.spaces.Box) -> np.ndarray:
    """An action in [-1, 1], in the environment's own units."""
    raw = space.low + (action.reshape(space.shape) + 1) / 2 * (space.high - space.low)
    return as_taken(raw, space)
