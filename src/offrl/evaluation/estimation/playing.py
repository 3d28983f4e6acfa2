"""A policy's episodes in the learned models, under the luck that logged episodes had.

Each starts where a logged one did and meets that episode's residuals, so the two differ only by
what the policy did. It is played in four worlds, each halfway from the members' mean to one member,
since that is about how far the mean is from the truth.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.dynamics import MEMBERS, Ensemble, marked, predicted
from offrl.evaluation.estimation.horizons import Horizon
from offrl.evaluation.estimation.replaying import episodes_of
from offrl.evaluation.estimation.support import Support
from offrl.nets.dynamics import Model
from offrl.policy.functions import Function
from offrl.policy.trained import Policy

LONGEST_BRANCH = 20
LARGEST_ERROR = 4.0
"""In the model's own standard deviations."""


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
    """The chance that the step is reached."""

    @property
    def returns(self) -> np.ndarray:
        return (self.alive * self.rewards).sum(0)

    def first(self, steps: int) -> "Trajectories":
        return Trajectories(self.states[: steps + 1], *(x[:steps] for x in self[1:]))


@jax.jit
def _in_worlds(models: list[Model], worlds: Array, states: Array, actions: Array) -> list[Array]:
    each = zip(*(predicted(model, states, actions) for model in models), strict=True)
    return [(x.mean(0) + x[worlds, jnp.arange(len(worlds))]) / 2 for x in map(jnp.stack, each)]


@jax.jit
def _with_labels_drawn(model: Model, states: Array, mean: Array, seed: int) -> Array:
    return model.with_labels_drawn(states, mean, jax.random.key(seed))


@dataclass(frozen=True, eq=False)
class Simulator:
    logs: Dataset
    scaling: Scaling
    ensemble: Ensemble
    support: Support
    horizon: Horizon

    @cached_property
    def closes(self) -> np.ndarray:
        return self.horizon.closing_rows(self.logs)

    @cached_property
    def _whole_columns(self) -> np.ndarray:
        return np.flatnonzero((flatten(self.logs.states) % 1 == 0).all(0))

    @property
    def can_end(self) -> bool:
        return bool((self.logs.terminals & ~self.closes).any())

    def starts(self, episodes: np.ndarray, levels: list[float]) -> Starts:
        """By error level, world and episode. An episode that recurs gets other luck.

        Where the logs show no time limit, it goes on for twice as long as the longest.
        """
        horizons = self.horizon.per_episode(self.logs)
        horizons *= 1 + (self.horizon.is_open & (horizons == self.horizon.steps))
        level, worlds, places = np.indices((len(levels), MEMBERS, len(episodes))).reshape(3, -1)
        rows, again = self.logs.offsets[episodes[places]], places // len(set(episodes))
        luck = rows + again * (self.logs.steps // (again.max() + 1) + 37)
        return Starts(rows, horizons[episodes[places]], luck, worlds, np.array(levels, "f")[level])

    def play(
        self, policy: Policy | Function, starts: Starts, branch: Branch | None = None
    ) -> Trajectories:
        logs, scaling, ensemble = self.logs, self.scaling, self.ensemble
        actors, raw = episodes_of(policy, logs, len(starts.rows)), logs.states[starts.rows]
        raw, shares = flatten(raw).astype(float), ensemble.noise_shares
        states, steps = [scaling.encode_observations(raw)], []
        reward_range, can_end = (logs.rewards.min(), logs.rewards.max()), self.can_end
        reward_mean, reward_unit = logs.rewards.mean(), logs.rewards.std()
        alive, rewards, is_marked = np.ones(len(raw)), np.zeros(len(raw)), self.closes.any()
        for step in range(min(starts.horizons.max(), LONGEST_BRANCH if branch else 2**31)):
            seen = scaling.decode_observations(states[-1], raw) if step else raw
            if not isinstance(policy, Policy):  # it may test a flag or a count for equality
                seen[:, self._whole_columns] = seen[:, self._whole_columns].round()
            actions = actors.act(seen, rewards)
            luck, seed = (starts.luck + step) % logs.steps, step
            residuals = ensemble.residuals[luck]
            if branch and step == 0:
                actions = logs.actions[starts.rows]
                residuals = np.where(branch.columns, ensemble.residuals[branch.luck], residuals)
                seed -= (1 + branch.seed) * branch.columns[:-1][scaling.is_label].any()
            is_last = is_marked & (step == starts.horizons - 1)
            inputs = states[-1], marked(scaling.encode_actions(actions), is_last)
            given = ensemble.models, starts.worlds, *inputs
            mean, std, ending = map(np.asarray, _in_worlds(*given))
            errors = std * (residuals / ensemble.spreads[luck]).clip(-LARGEST_ERROR, LARGEST_ERROR)
            change = (
                mean + shares * residuals + (1 - shares) * starts.error_levels[:, None] * errors
            )
            rewards = (reward_mean + reward_unit * mean[:, -1]).clip(*reward_range)
            # In full, a reward's residual also takes out the models' bias on the logged steps.
            rewards = rewards + reward_unit * residuals[:, -1] * (shares[-1] if branch else 1)
            there = states[-1] + ensemble.change_units * change[:, :-1]
            there = there.clip(self.support.floor, self.support.ceiling).astype(np.float32)
            if ensemble.models[0].label_groups:
                there = np.asarray(_with_labels_drawn(ensemble.models[0], there, mean, seed))
            alive = alive * (step < starts.horizons)
            states.append(there)
            steps.append((inputs[1][:, :-1], rewards, alive))
            if branch and step == 0:
                ending = np.random.default_rng(branch.seed).random(len(raw)) < ending
            alive = alive * (1 - can_end * ending)
            if alive.max() < 1e-3:
                break
        return Trajectories(np.array(states), *map(np.array, zip(*steps, strict=True)))
