"""The estimators, fitted to some episodes once, and what they find of each policy."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import sem

from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.behaviour import Behaviour
from offrl.evaluation.estimation.doubly_robust import doubly_robust_values
from offrl.evaluation.estimation.dynamics import MEMBERS, Ensemble
from offrl.evaluation.estimation.fitted_q import fitted_gains
from offrl.evaluation.estimation.horizons import Horizon
from offrl.evaluation.estimation.intervals import Reading, Readings, paired
from offrl.evaluation.estimation.playing import Simulator, Trajectories
from offrl.evaluation.estimation.support import Support
from offrl.policy.functions import Function
from offrl.policy.trained import Policy
from offrl.runtime.workers import thread_count

ERROR_LEVELS = [0.0, 0.5]
"""Without their errors the models are too smooth, and with all of them too rough."""
FEWEST_STARTS, MOST_STARTS, PLAYED_STEPS = 12, 2000, 12_000
"""In each world and at each error level."""
PLAYED_NUMBERS = 2**21
MOST_UPDATES, MOST_CRITIC_UPDATES = 8000, 5000
LOST_IF_FAR, LOST_IF_BEYOND, FAR = 0.05, 0.08, 1.5
"""The chance, for the interval, that a step outside the logs spoils the rest of its episode."""
EXACT_MODELS, LEAST_VARIETY, SAMPLED_STEPS = 0.02, 0.1, 2048


class Plays(NamedTuple):
    """A policy's episodes in the models."""

    readings: Readings
    played: Trajectories
    """In each world in turn, with none of the models' error."""
    outside: np.ndarray
    """Per step of those, whether it led out of the logs."""


@dataclass(frozen=True, eq=False)
class Judge:
    simulator: Simulator
    behaviour: Behaviour
    returns: np.ndarray
    """Of all whole episodes, also those that the estimators were not fitted to."""

    @classmethod
    def fit(cls, data: Dataset, episodes: np.ndarray, scaling: Scaling) -> "Judge":
        """To `episodes` alone. The others show only which states were visited."""
        logs, horizon = data.only(episodes), Horizon.of(data)
        steps = model_updates(logs.steps)
        with ThreadPoolExecutor(thread_count()) as threads:
            behaviour = threads.submit(Behaviour.fit, logs, scaling, steps // 3)
            support = threads.submit(Support.fit, data, scaling)
            ensemble = Ensemble.fit(logs, scaling, horizon.closing_rows(logs), steps, threads)
        simulator = Simulator(logs, scaling, ensemble, support.result(), horizon)
        return cls(simulator, behaviour.result(), data.returns[data.whole])

    def plays(self, policy: Policy | Function) -> Plays:
        simulator, logs, horizon = self.simulator, self.simulator.logs, self.simulator.horizon
        whole, mean = np.flatnonzero(logs.whole), float(self.returns.mean())
        steps = min(PLAYED_STEPS, PLAYED_NUMBERS // max(len(simulator.scaling.columns), 1))
        count = max(min(steps // horizon.steps, len(whole), MOST_STARTS), FEWEST_STARTS)
        episodes = np.random.default_rng(0).permutation(whole)[:count]
        repeated = np.tile(episodes, -(-count // len(episodes)))
        starts = simulator.starts(repeated, ERROR_LEVELS)
        longer = simulator.play(policy, starts)
        played = longer.first(horizon.steps if horizon.is_open else len(longer.alive))
        by_level = played.returns.reshape(len(ERROR_LEVELS), MEMBERS, -1, len(episodes)).mean(2)
        outliving = float((longer.returns - played.returns).mean())
        forgone = 1 - played.alive.sum() / starts.horizons.clip(max=horizon.steps).sum()
        played = Trajectories(*(x[:, : MEMBERS * len(repeated)] for x in played))
        distances, beyond = self._outside(played)
        hazards = LOST_IF_FAR * (distances > FAR) + LOST_IF_BEYOND * beyond
        readings = Readings(
            models=[paired(each, logs.returns[episodes], mean) for each in by_level],
            behaviour=mean,
            behaviour_error=float(sem(self.returns)) if len(self.returns) > 1 else abs(mean),
            noise_share=float(simulator.ensemble.noise_shares.mean()),
            unfamiliar_share=float(np.average(distances > 1, weights=played.alive)),
            unusual_share=self._unusual_share(played),
            untried_share=self._untried_share(played),
            at_risk=self._at_risk(played, hazards),
            forgone_share=float(forgone),
            outliving=outliving,
        )
        return Plays(readings, played, (distances > 1) | beyond)

    def fitted_q(self, actions: np.ndarray) -> Reading | None:
        """The gain over the episodes that it is fitted to. `actions` are at all their `states`."""
        logs, scaling = self.simulator.logs, self.simulator.scaling
        steps = min(model_updates(logs.steps), MOST_CRITIC_UPDATES)
        if logs.is_bandit and logs.discrete and logs.steps > 1:
            gains = doubly_robust_values(logs, scaling, actions[: logs.steps], steps) - logs.rewards
            return Reading(float(gains.mean()), float(sem(gains)))
        found = fitted_gains(logs, scaling, actions, self.simulator.horizon, steps)
        return None if found is None else Reading(float(found[0]), float(found.std()))

    def _outside(self, played: Trajectories) -> tuple[np.ndarray, np.ndarray]:
        """Per step, how far from the logged states it led, and whether beyond a column's range."""
        support, reached = self.simulator.support, played.states[1:]
        goes_on = np.vstack([played.alive[1:], 0 * played.alive[:1]]) > played.alive / 2
        distances = np.array([support.familiarity.distance(states) for states in reached])
        return distances * goes_on, support.beyond(reached).any(2) & goes_on

    def _at_risk(self, played: Trajectories, hazards: np.ndarray) -> float:
        """What the mean return loses if, by these chances, all later steps are among the worst."""
        worst = float(np.quantile(self.simulator.logs.rewards, 0.01))
        worst = min(worst, 0.0) if self.simulator.can_end else worst
        spoiled = 1 - np.cumprod(1 - hazards, 0)
        return float(max((played.alive * spoiled * (played.rewards - worst)).sum(0).mean(), 0))

    def _untried_share(self, played: Trajectories) -> float:
        logged = self.behaviour.logged
        differs = (abs(played.actions - logged[0]) > 1e-3)[..., np.ptp(logged, axis=0) == 0]
        return float(np.average(differs.any(2), weights=played.alive))

    def _unusual_share(self, played: Trajectories) -> float:
        """None counts where the logs tried enough for all models to agree on the effect."""
        chances = played.alive.ravel() / played.alive.sum()
        drawn = np.random.default_rng(0).choice(len(chances), SAMPLED_STEPS, p=chances)
        steps = np.unravel_index(drawn, played.alive.shape)
        states, actions = played.states[steps], played.actions[steps]
        is_exact = self.simulator.ensemble.disagreement(states, actions) < EXACT_MODELS
        if is_exact and self.behaviour.variety > LEAST_VARIETY:
            return 0.0
        return self.behaviour.unusual_share(states, actions)


def model_updates(steps: int) -> int:
    return int(np.clip(round(0.4 * steps, -3), 1000, MOST_UPDATES))
