"""How strong a cause that was not logged would have to be to erase an estimated gain.

It can mislead only through what the columns leave unexplained, in both the action and the outcome.
If it explains a share R of each, the estimate is off at each step by at most
    R / √(1 − R) · σ · χ
where σ is the standard deviation that one step's noise gives the return, and χ is how far the
policy's action is from the logged ones (Cinelli and Hazlett, 2020; Chernozhukov et al., 2022).

Only the noise of columns on which the actions show an effect counts. In any other, such as the
weather, a hidden cause would have to cancel a true effect exactly.
"""

import math
from dataclasses import dataclass

import numpy as np

from offrl.data.columns import thinned
from offrl.evaluation.estimation.dynamics import marked
from offrl.evaluation.estimation.judge import Judge
from offrl.evaluation.estimation.network_worlds import NetworkWorlds
from offrl.evaluation.estimation.plant_worlds import PlantWorlds
from offrl.evaluation.estimation.playing import Simulator
from offrl.evaluation.estimation.trajectories import Branch, Starts
from offrl.policy.functions import Function
from offrl.policy.trained import Policy

PLAIN_NOISE = 0.03
"""Of an outcome's variance. An ordinary cause is one that explains all its noise beyond that."""
ORDINARY_RANGE, ORDINARY_IF_SEEN = (0.2, 0.9), 0.98
TESTED_ROWS, LEAST_Z = 16_384, 2.0
BRANCHES = 1024
LASTING, TRACE = 0.2, 0.08
"""The least correlations of an action's unexplained part with the next one's, and with the next
step's noise, that are signs of a hidden cause."""


@dataclass(frozen=True)
class HiddenCause:
    strength: float
    """The share of the unexplained variance, of both actions and outcomes, that erases the gain."""
    ordinary: float
    """The strength that is taken to be plausible. It is 0 if the user ruled hidden causes out."""
    has_signs: bool
    """The logs show a cause that lasts from step to step."""

    @property
    def could_erase_gain(self) -> bool:
        return self.strength < self.ordinary


def hidden_cause(
    judge: Judge, policy: Policy | Function, actions: np.ndarray, gain: float
) -> HiddenCause:
    """`actions` are the policy's at the logged steps, in the networks' units."""
    simulator, logs, worlds = judge.simulator, judge.simulator.logs, judge.simulator.worlds
    if isinstance(worlds, NetworkWorlds):
        affected, unexplained = _affected_columns(worlds)
        divergence, has_signs = worlds.behaviour.divergence(actions), _shows_lasting_cause(worlds)
    else:
        affected, unexplained, has_signs = np.ones(1, bool), worlds.noise_share(), False
        divergence = _plant_divergence(judge, worlds, actions)
    bias = (
        logs.lengths[logs.whole].mean() * _outcome_noise(simulator, policy, affected) * divergence
    )
    ordinary = float(np.clip(1 - PLAIN_NOISE / max(unexplained, PLAIN_NOISE), *ORDINARY_RANGE))
    ordinary = 0.0 if logs.origin.no_hidden_causes else ORDINARY_IF_SEEN if has_signs else ordinary
    return HiddenCause(strength_to_erase(abs(gain), float(bias)), ordinary, has_signs)


def _plant_divergence(judge: Judge, worlds: PlantWorlds, actions: np.ndarray) -> float:
    """As `Behaviour.divergence`, with the actions' independent variation as their noise."""
    columns, variations = judge.simulator.scaling.outputs[0], judge.identification.variations
    moves = worlds.taken - worlds.model.memory.last(worlds.view.observations)
    noise = moves.var(0) * [variations.get(column, 1) for column in columns] + 1e-12
    return math.sqrt(max((np.square(actions - worlds.taken).mean(0) / noise - 1).sum(), 0) + 0.5)


def strength_to_erase(gain: float, bias: float) -> float:
    """The R at which R / √(1 − R) · `bias` is `gain`."""
    return 2 * gain / (gain + math.hypot(gain, 2 * bias)) if gain else 0.0


def _affected_columns(worlds: NetworkWorlds) -> tuple[np.ndarray, float]:
    """The outcomes that another row's action predicts worse, and their largest share of noise."""
    logs, scaling, ensemble, behaviour = (
        worlds.logs,
        worlds.scaling,
        worlds.ensemble,
        worlds.behaviour,
    )
    rows = np.unique(thinned(np.arange(logs.steps), TESTED_ROWS))
    others = np.random.default_rng(0).permutation(rows)
    swapped = behaviour.mean[rows] + behaviour.residuals[others]
    swapped = behaviour.logged[others] if scaling.options else swapped.clip(-1, 1)
    states = scaling.encode_observations(logs.states[rows])
    own, other = (
        ensemble.out_of_fold(rows, states, marked(x, worlds.closes[rows]))
        for x in (behaviour.logged[rows], swapped)
    )
    residuals = ensemble.residuals[rows]
    worsening = (np.square(residuals + own - other) - np.square(residuals)) * (residuals != 0)
    affected = worsening.mean(0) > LEAST_Z * worsening.std(0) / math.sqrt(len(rows))
    affected[:-1] &= ~np.isin(scaling.columns, logs.origin.declared.disturbances)
    shares = ensemble.noise_shares * residuals.var(0) / ((own + residuals).var(0) + 1e-12)
    return affected, float(shares[affected].max(initial=0))


def _outcome_noise(simulator: Simulator, policy: Policy | Function, columns: np.ndarray) -> float:
    """From pairs of episodes that branch off a logged step, and differ only in that step's luck."""
    logs, random = simulator.logs, np.random.default_rng(0)
    rows, later, *first = random.choice(logs.steps, (4, BRANCHES))
    left = (logs.per_row(simulator.horizon.per_episode(logs)) - logs.timesteps)[rows]
    worlds, levels = np.arange(BRANCHES) % simulator.worlds.count, np.zeros(BRANCHES, "f")
    starts = Starts(rows, left, later, worlds, levels)
    branches = (Branch(luck, columns, seed) for seed, luck in enumerate(first))
    one, other = (simulator.play(policy, starts, each).returns for each in branches)
    return math.sqrt(np.square(one - other).mean() / 2)


def _shows_lasting_cause(worlds: NetworkWorlds) -> bool:
    """Given a full state and the action, the action before it should say nothing of the outcome."""
    logs, ensemble, behaviour = worlds.logs, worlds.ensemble, worlds.behaviour
    rows = np.flatnonzero((logs.timesteps > 0) & ~logs.leads_nowhere)
    if len(rows) < 30:
        return False

    def standard(x: np.ndarray) -> np.ndarray:
        return (x - x.mean(0)) / (x.std(0) + 1e-9)

    earlier, present = (standard(behaviour.residuals[x]) for x in (rows - 1, rows))
    lasting = (earlier * present).mean(0)
    news = standard(earlier - lasting * present)[:, lasting > LASTING]
    noise = standard(ensemble.residuals[rows][:, ensemble.noise_shares > 0.5])
    traces = np.abs(news.T @ noise) / len(rows)
    return bool(traces.max(initial=0) > max(TRACE, 4 / math.sqrt(len(rows))))
