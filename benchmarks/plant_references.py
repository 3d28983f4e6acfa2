"""Tunes each built-in plant's reference controller on its simulator, and prints the constants.

uv run python benchmarks/plant_references.py [PLANT ...]

It is the cross-entropy method, from the present parameters, with the same luck for all candidates.
"""

import sys

import numpy as np

from offrl.data.plant import Declarations
from offrl.envs.plants import PLANTS

CANDIDATES, COPIES, ROUNDS, STEPS = 96, 12, 100, 1500
ALLOWED, PRICE = 0.0002, 30
"""The share of steps beyond the limits that is free, and what a larger one costs."""


class SharedLuck:
    """A generator that gives every candidate's copies the same numbers."""

    def __init__(self, random):
        self.generator = random

    def spawn(self, count):
        return self.generator.spawn(count)

    def __getattr__(self, name):
        def draw(*given, **named):
            numbers = getattr(self.generator, name)(*given, **named)
            return np.tile(numbers[:COPIES], CANDIDATES)

        return draw


def measured(plant, control, steps):
    """Each copy's mean reward, and its share of steps beyond a limit."""
    declared = Declarations.parsed(plant.sensors, plant.actuators, **plant.declared)
    rows = [(x.reward, declared.broken(x.readings.T).any(1)) for x in plant.run(control, steps)]
    return np.mean(rows, 0)


def tuned(kind, random):
    mean = np.array(kind.tuned, float)
    units = np.where(abs(mean) > 25, 3, np.where(mean == 0, 2, 0.25 * abs(mean)))
    covariance = np.eye(len(mean))
    for _ in range(ROUNDS):
        moves = random.multivariate_normal(0 * mean, covariance, CANDIDATES)
        plant = kind(CANDIDATES * COPIES)
        plant.np_random = SharedLuck(random)
        plant.reset()
        control = plant.reference((mean + units * moves).repeat(COPIES, 0).T)
        with np.errstate(all="ignore"):  # some candidates are unstable
            rewards, broken = measured(plant, control, STEPS).reshape(2, -1, COPIES).mean(2)
        best = moves[np.argsort(PRICE * (broken - ALLOWED).clip(0) - rewards)[: CANDIDATES // 4]]
        mean, covariance = (
            mean + units * best.mean(0),
            0.8 * covariance + 0.2 * best.T @ best / len(best),
        )
    return tuple(float(f"{x:.3g}") for x in mean)


if __name__ == "__main__":
    for name in sys.argv[1:] or PLANTS:
        print(name, "tuned", parameters := tuned(PLANTS[name], np.random.default_rng(100)))
        for label in ("conventional", "reference"):
            (plant := PLANTS[name](1000)).reset(seed=101)
            own = np.outer(parameters, np.ones(1000))
            control = plant.reference(own) if label == "reference" else plant.conventional()
            print(name, label, *measured(plant, control, 1000).mean(1).round(5))
