"""The estimators, fitted to some episodes once, and what they find of each policy."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offrl.data import streams
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.identification import Findings, Identification
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.behaviour import Behaviour
from offrl.evaluation.estimation.doubly_robust import doubly_robust_values
from offrl.evaluation.estimation.dynamics import Ensemble
from offrl.evaluation.estimation.fitted_q import fitted_gains
from offrl.evaluation.estimation.horizons import Horizon
from offrl.evaluation.estimation.intervals import (
    REGRESSION_ERROR,
    SHARED_ERROR,
    Reading,
    Readings,
    paired,
)
from offrl.evaluation.estimation.network_worlds import NetworkWorlds
from offrl.evaluation.estimation.plant_worlds import PlantWorlds
from offrl.evaluation.estimation.playing import Simulator
from offrl.evaluation.estimation.support import Support
from offrl.evaluation.estimation.trajectories import Trajectories
from offrl.evaluation.statistics import standard_error
from offrl.policy.functions import Function
from offrl.policy.trained import Policy
from offrl.runtime.workers import thread_count

FEWEST_STARTS, MOST_STARTS = 12, 2000
"""In each world and at each error level."""
PLAYED_NUMBERS = 2**21
MOST_UPDATES, MOST_CRITIC_UPDATES = 8000, 5000
LOST_IF_FAR, LOST_IF_BEYOND, FAR = 0.05, 0.08, 1.5
"""The chance, for the interval, that a step outside the logs spoils the rest of its episode."""
SPOILED_STEPS = 50
"""A process that goes on is taken to recover from such a step within that many."""
WARM_UP_SHARE = 0.2
EXACT_MODELS, LEAST_VARIETY, SAMPLED_STEPS = 0.02, 0.1, 2048


class Plays(NamedTuple):
    """A policy's episodes in the models."""

    readings: Readings
    played: Trajectories
    """In each world in turn, with none of the models' error."""
    outside: np.ndarray
    """Per step of those, whether it led out of the logs."""
    first: int
    """The logged episode that the first of them starts from."""


@dataclass(frozen=True, eq=False)
class Judge:
    simulator: Simulator
    returns: np.ndarray
    """Of all whole episodes, also those that the estimators were not fitted to."""
    identification: Findings

    @classmethod
    def fit(cls, data: Dataset, episodes: np.ndarray, scaling: Scaling) -> "Judge":
        """To `episodes` alone. The others show only which states were visited, and the lookback."""
        logs, found = logs_among(data, episodes), Identification.of(data, scaling)
        whole = streams.in_windows(data, logs.lengths[0]) if streams.is_stream(data) else data
        horizon, steps = Horizon.of(whole), model_updates(logs.steps)
        worlds: NetworkWorlds | PlantWorlds
        with ThreadPoolExecutor(thread_count()) as threads:
            support = threads.submit(Support.fit, data, scaling, found.is_process)
            if found.is_process:
                worlds = PlantWorlds.fit(logs, scaling, support.result(), found.memory(data))
            else:
                behaviour, closes = (
                    threads.submit(Behaviour.fit, logs, scaling, steps // 3),
                    horizon.closing_rows(logs),
                )
                ensemble = Ensemble.fit(logs, scaling, closes, steps, threads)
                worlds = NetworkWorlds(
                    logs, scaling, support.result(), ensemble, behaviour.result(), closes
                )
        simulator = Simulator(logs, scaling, worlds, support.result(), horizon)
        return cls(simulator, whole.returns[whole.whole], found.findings())

    def plays(self, policy: Policy | Function) -> Plays:
        simulator, logs, horizon = self.simulator, self.simulator.logs, self.simulator.horizon
        whole, mean, worlds = (
            np.flatnonzero(logs.whole),
            float(self.returns.mean()),
            simulator.worlds,
        )
        steps = min(worlds.played_steps, PLAYED_NUMBERS // max(len(simulator.scaling.columns), 1))
        count = max(min(steps // horizon.steps, len(whole), MOST_STARTS), FEWEST_STARTS)
        episodes = np.random.default_rng(0).permutation(whole)[:count]
        repeated = np.tile(episodes, -(-count // len(episodes)))
        starts = simulator.starts(repeated)
        longer, logged = simulator.play(policy, starts), logs.returns[episodes]
        if streams.is_stream(logs):
            rows = (starts.rows + np.arange(len(longer.alive))[:, None]) % logs.steps
            longer = longer._replace(alive=_settled(streams.ages(logs)[rows]))
            logged = (longer.alive * logs.rewards[rows]).sum(0)[: len(episodes)]
        played = longer.first(horizon.steps if horizon.is_open else len(longer.alive))
        by_level = played.returns.reshape(
            len(worlds.error_levels), worlds.count, -1, len(episodes)
        ).mean(2)
        outliving = float((longer.returns - played.returns).mean())
        forgone = 1 - played.alive.sum() / starts.horizons.clip(max=horizon.steps).sum()
        played = Trajectories(*(x[:, : worlds.count * len(repeated)] for x in played))
        distances, beyond = self._outside(played)
        hazards = LOST_IF_FAR * (distances > FAR) + LOST_IF_BEYOND * beyond
        readings = Readings(
            models=[paired(each, logged, mean) for each in by_level],
            behaviour=mean,
            behaviour_error=standard_error(self.returns) if len(self.returns) > 1 else abs(mean),
            unfamiliar_share=float(np.average(distances > 1, weights=played.alive)),
            untried_share=self._untried_share(played),
            at_risk=self._at_risk(played, hazards),
            forgone_share=float(forgone),
            outliving=outliving,
            shared_error=REGRESSION_ERROR if self.identification.is_process else SHARED_ERROR,
            violations=self._violations(played),
        )
        if isinstance(worlds, NetworkWorlds):
            noise = float(worlds.ensemble.noise_shares.mean())
            readings = readings._replace(
                noise_share=noise, unusual_share=_unusual_share(worlds, played)
            )
        return Plays(readings, played, (distances > 1) | beyond, int(episodes[0]))

    def fitted_q(self, actions: np.ndarray) -> Reading | None:
        """The gain over the episodes that it is fitted to. `actions` are at all their `states`."""
        logs, scaling = self.simulator.logs, self.simulator.scaling
        if self.identification.is_process:  # one step's effect is lost in a critic's error
            return None
        steps = min(model_updates(logs.steps), MOST_CRITIC_UPDATES)
        if logs.is_bandit and logs.discrete and logs.steps > 1:
            gains = doubly_robust_values(logs, scaling, actions[: logs.steps], steps) - logs.rewards
            return Reading(float(gains.mean()), standard_error(gains))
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
        spared = np.log1p(-hazards).cumsum(0)
        if streams.is_stream(self.simulator.logs):
            spared[SPOILED_STEPS:] -= spared[:-SPOILED_STEPS].copy()
        spoiled = 1 - np.exp(spared)
        return float(max((played.alive * spoiled * (played.rewards - worst)).sum(0).mean(), 0))

    def _untried_share(self, played: Trajectories) -> float:
        logged = self.simulator.scaling.encode_actions(self.simulator.logs.actions)
        differs = (abs(played.actions - logged[0]) > 1e-3)[..., np.ptp(logged, axis=0) == 0]
        return float(np.average(differs.any(2), weights=played.alive))

    def _violations(self, played: Trajectories) -> tuple[float, ...]:
        """For each limit, the share of the steps that break it."""
        logs, scaling, weights = self.simulator.logs, self.simulator.scaling, played.alive
        if not (limits := logs.origin.declared.limits):
            return ()
        states = np.concatenate(played.states[:-1])
        seen = scaling.decode_observations(states, flatten(logs.states)[np.zeros(len(states), int)])
        return tuple(
            float(np.average(x.is_broken(seen[:, x.column]), weights=weights.ravel()))
            for x in limits
        )


def _settled(ages: np.ndarray) -> np.ndarray:
    """The weights of a stream's steps, by step and window, from those steps' `ages` in the logs.

    A warm-up does not count, lest a policy seem to gain by using up what the plant has stored.
    Nor do the steps after a gap in the logs, where the disturbances jump.
    """
    warm_up = int(WARM_UP_SHARE * len(ages))
    counts = ages >= np.minimum(warm_up, ages[warm_up:].max(0)) // 2
    counts[:warm_up] = False
    return counts / counts.mean(0)


def logs_among(data: Dataset, episodes: np.ndarray) -> Dataset:
    """Those episodes. A stream's are joined into windows, whose returns are rewards per step."""
    logs = data.only(episodes)
    return (
        streams.in_windows(logs, streams.window_steps(logs.steps))
        if streams.is_stream(data)
        else logs
    )


def _unusual_share(worlds: NetworkWorlds, played: Trajectories) -> float:
    """None counts where the logs tried enough for all models to agree on the effect."""
    chances = played.alive.ravel() / played.alive.sum()
    drawn = np.random.default_rng(0).choice(len(chances), SAMPLED_STEPS, p=chances)
    steps = np.unravel_index(drawn, played.alive.shape)
    states, actions = played.states[steps], played.actions[steps]
    is_exact = worlds.ensemble.disagreement(states, actions) < EXACT_MODELS
    if is_exact and worlds.behaviour.variety > LEAST_VARIETY:
        return 0.0
    return worlds.behaviour.unusual_share(states, actions)


def model_updates(steps: int) -> int:
    return int(np.clip(round(0.4 * steps, -3), 1000, MOST_UPDATES))
