"""Steps in the regression models of a process plant, with one world for each member."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.data import streams
from offrl.data.columns import thinned
from offrl.data.dataset import Dataset
from offrl.data.memory import Memory, taken_in
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.support import Support
from offrl.evaluation.estimation.trajectories import Branch, Outcome, Starts
from offrl.nets.plant import MEMBERS, PlantModel, fit_plant

FORECASTS, SHORTEST_FORECAST = 2048, 20


@jax.jit
def _stepped(
    model: PlantModel,
    worlds: Array,
    own: tuple[Array, Array],
    lucky: tuple[Array, Array],
    residuals: Array,
    logged: Array,
    bounds: Array,
) -> tuple[Array, ...]:
    """A member meets its own residuals, so that each of them reproduces the logs."""
    weights = model.weights[worlds]
    change = jnp.einsum("bt,bti->bi", model.terms(*own), weights)
    missed = model.mean_change(*lucky) - jnp.einsum("bt,bti->bi", model.terms(*lucky), weights)
    rewards, endings = model.outcomes(model.described(*own, change))
    return (
        model.advanced(*own, change + missed + residuals, logged, bounds),
        rewards,
        jax.nn.sigmoid(endings),
    )


@dataclass(frozen=True, eq=False)
class PlantWorlds:
    """Its states are a memory's rows of inputs."""

    count: ClassVar = MEMBERS
    error_levels: ClassVar = (0.0,)
    played_steps: ClassVar = 40_000

    view: Dataset
    taken: np.ndarray
    model: PlantModel
    residuals: np.ndarray
    bounds: np.ndarray
    reward_moments: tuple[float, float]

    @classmethod
    def fit(
        cls, logs: Dataset, scaling: Scaling, support: Support, memory: Memory
    ) -> "PlantWorlds":
        view, view_scaling = memory.view(logs, scaling)
        taken, mean, unit = taken_in(view, view_scaling), logs.rewards.mean(), logs.rewards.std()
        fitted = fit_plant(
            view, taken, (logs.rewards - mean) / (unit or 1), np.ones(logs.steps, bool), 1
        )
        return cls(
            view, taken, *fitted[:2], np.stack([support.floor, support.ceiling]), (mean, unit)
        )

    def start(self, rows: np.ndarray) -> np.ndarray:
        return self.view.states[rows]

    def step(
        self,
        here: np.ndarray,
        taken: np.ndarray,
        logged: np.ndarray,
        starts: Starts,
        step: int,
        branch: Branch | None,
    ) -> Outcome:
        """`logged` are the rows whose disturbances come next."""
        luck, (mean, unit) = (starts.luck + step) % self.view.steps, self.reward_moments
        residuals = self.residuals[branch.luck if branch and step == 0 else luck]
        there, rewards, ending = self._step(
            starts.worlds, here, taken, luck, residuals[:, :-1], logged
        )
        return Outcome(there, mean + unit * (rewards + residuals[:, -1]), ending)

    def _step(
        self,
        worlds: np.ndarray,
        here: np.ndarray,
        taken: np.ndarray,
        luck: np.ndarray,
        residuals: np.ndarray,
        logged: np.ndarray,
    ) -> list[np.ndarray]:
        lucky, later = (
            (self.start(luck), self.taken[luck]),
            self.start(logged)[:, : self.model.memory.inputs],
        )
        return [
            *map(
                np.asarray,
                _stepped(self.model, worlds, (here, taken), lucky, residuals, later, self.bounds),
            )
        ]

    def noise_share(self) -> float:
        """Of any column's change over the response time, the most that the models miss."""
        ages, inputs = streams.ages(self.view), self.model.memory.inputs
        steps = min(max(SHORTEST_FORECAST, 2 * self.model.memory.action_steps), ages.max())
        ends = thinned(np.flatnonzero(ages >= steps), FORECASTS)
        first = here = self.start(ends - steps)
        for rows in ends - np.arange(steps, 0, -1)[:, None]:
            given = (
                rows % MEMBERS,
                here,
                self.taken[rows],
                rows,
                0 * self.residuals[rows, :-1],
                rows + 1,
            )
            here = self._step(*given)[0]
        errors, changes = ((self.start(ends) - x)[:, :inputs].var(0) for x in (here, first))
        return float((errors / (changes + 1e-12)).max(initial=0))
