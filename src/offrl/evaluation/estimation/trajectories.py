"""Where episodes in the learned models start, and what they leave behind."""

from typing import NamedTuple

import numpy as np


class Starts(NamedTuple):
    """One value for each episode to be played."""

    rows: np.ndarray
    horizons: np.ndarray
    luck: np.ndarray
    """The logged row whose residual the first step meets. Later steps meet the following rows'."""
    worlds: np.ndarray
    error_levels: np.ndarray
    """How much of the models' own error is added, beside the plant's noise."""


class Branch(NamedTuple):
    """The first step takes the logged action, with a luck of its own in some `columns`."""

    luck: np.ndarray
    columns: np.ndarray
    seed: int


class Trajectories(NamedTuple):
    """By step and episode."""

    states: np.ndarray
    """In the networks' units, before each step and after the last."""
    actions: np.ndarray
    """In the networks' units too."""
    rewards: np.ndarray
    alive: np.ndarray
    """The chance that the step is reached or, in a stream, its weight."""

    @property
    def returns(self) -> np.ndarray:
        return (self.alive * self.rewards).sum(0)

    def first(self, steps: int) -> "Trajectories":
        return Trajectories(self.states[: steps + 1], *(x[:steps] for x in self[1:]))


class Outcome(NamedTuple):
    """Of one step in the models, for each episode."""

    states: np.ndarray
    rewards: np.ndarray
    ending: np.ndarray
    """Its chance."""
