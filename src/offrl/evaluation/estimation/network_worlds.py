"""Steps in the ensemble of networks.

There are four worlds, each halfway from the members' mean to one member, since that is about how
far the mean is from the truth.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.behaviour import Behaviour
from offrl.evaluation.estimation.dynamics import MEMBERS, Ensemble, marked, predicted
from offrl.evaluation.estimation.support import Support
from offrl.evaluation.estimation.trajectories import Branch, Outcome, Starts
from offrl.nets.dynamics import Model

LARGEST_ERROR = 4.0
"""In the model's own standard deviations."""


@jax.jit
def _in_worlds(models: list[Model], worlds: Array, states: Array, actions: Array) -> list[Array]:
    each = zip(*(predicted(model, states, actions) for model in models), strict=True)
    return [(x.mean(0) + x[worlds, jnp.arange(len(worlds))]) / 2 for x in map(jnp.stack, each)]


@jax.jit
def _with_labels_drawn(model: Model, states: Array, mean: Array, seed: int) -> Array:
    return model.with_labels_drawn(states, mean, jax.random.key(seed))


@dataclass(frozen=True, eq=False)
class NetworkWorlds:
    count: ClassVar = MEMBERS
    error_levels: ClassVar = (0.0, 0.5)
    """Without their errors the models are too smooth, and with all of them too rough."""
    played_steps: ClassVar = 12_000
    """In each world and at each error level."""

    logs: Dataset
    scaling: Scaling
    support: Support
    ensemble: Ensemble
    behaviour: Behaviour
    closes: np.ndarray

    @cached_property
    def _rewards(self) -> tuple[float, ...]:
        rewards = self.logs.rewards
        return rewards.mean(), rewards.std(), rewards.min(), rewards.max()

    @cached_property
    def _is_marked(self) -> bool:
        return bool(self.closes.any())

    def start(self, rows: np.ndarray) -> np.ndarray:
        return self.scaling.encode_observations(self.logs.states[rows])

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
        ensemble, shares, (reward_mean, reward_unit, *reward_range) = (
            self.ensemble,
            self.ensemble.noise_shares,
            self._rewards,
        )
        luck, seed = (starts.luck + step) % self.logs.steps, step
        residuals = ensemble.residuals[luck]
        if branch and step == 0:
            residuals = np.where(branch.columns, ensemble.residuals[branch.luck], residuals)
            seed -= (1 + branch.seed) * branch.columns[:-1][self.scaling.is_label].any()
        taken = marked(taken, self._is_marked & (step == starts.horizons - 1))
        mean, std, ending = map(np.asarray, _in_worlds(ensemble.models, starts.worlds, here, taken))
        errors = std * (residuals / ensemble.spreads[luck]).clip(-LARGEST_ERROR, LARGEST_ERROR)
        change = mean + shares * residuals + (1 - shares) * starts.error_levels[:, None] * errors
        rewards = (reward_mean + reward_unit * mean[:, -1]).clip(*reward_range)
        # In full, a reward's residual also takes out the models' bias on the logged steps.
        rewards = rewards + reward_unit * residuals[:, -1] * (shares[-1] if branch else 1)
        there = here + ensemble.change_units * change[:, :-1]
        there = there.clip(self.support.floor, self.support.ceiling).astype(np.float32)
        if ensemble.models[0].label_groups:
            there = np.asarray(_with_labels_drawn(ensemble.models[0], there, mean, seed))
        if outside := self.logs.origin.declared.disturbances:
            there = np.where(np.isin(self.scaling.columns, outside), self.start(logged), there)
        return Outcome(there, rewards, ending)
