"""How strong a cause that was not logged would have to be to erase an estimated gain.

It can mislead only through what the columns leave unexplained, in both the action and the outcome.
If it explains a share R of each, the estimate is off at each step by at most
    R / √(1 − R) · σ · χ
where σ is the standard deviation that one step's noise gives the return, and χ is how far the
policy's action is from the logged ones (Cinelli and Hazlett, 2020; Chernozhukov et al., 2022).
"""

import math
from dataclasses import dataclass

import numpy as np

from offrl.data.dataset import Dataset
from offrl.evaluation.estimation.behaviour import Behaviour
from offrl.evaluation.estimation.dynamics import MEMBERS
from offrl.evaluation.estimation.playing import Branch, Simulator, Starts
from offrl.policy.functions import Function
from offrl.policy.trained import Policy

ORDINARY, ORDINARY_IF_SEEN = 0.6, 0.98
BRANCHES, LONGEST_BRANCH = 1024, 20
LASTING, TRACE = 0.2, 0.08
"""The least correlations of an action's unexplained part with the next one's, and with the next
step's noise, that are signs of a hidden cause."""
STILL_SHARE = 0.95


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
    simulator: Simulator,
    behaviour: Behaviour,
    policy: Policy | Function,
    actions: np.ndarray,
    gain: float,
) -> HiddenCause:
    """`actions` are the policy's at the logged steps, in the networks' units."""
    logs = simulator.logs
    steps = logs.lengths[logs.whole].mean()
    bias = steps * _outcome_noise(simulator, policy) * behaviour.divergence(actions)
    has_signs = _shows_lasting_cause(simulator, behaviour)
    ordinary = 0 if logs.origin.no_hidden_causes else ORDINARY_IF_SEEN if has_signs else ORDINARY
    return HiddenCause(strength_to_erase(abs(gain), bias), ordinary, has_signs)


def strength_to_erase(gain: float, bias: float) -> float:
    """The R at which R / √(1 − R) · `bias` is `gain`."""
    return 2 * gain / (gain + math.hypot(gain, 2 * bias)) if gain else 0.0


def _outcome_noise(simulator: Simulator, policy: Policy | Function) -> float:
    """From pairs of episodes that branch off a logged step, and differ only in that step's luck."""
    logs, random = simulator.logs, np.random.default_rng(0)
    usual = np.flatnonzero(~logs.leads_nowhere & ~_moves_set_point(logs))
    rows, later, *first = random.choice(usual if usual.size else logs.steps, (4, BRANCHES))
    left = np.minimum(
        (logs.per_row(simulator.horizon.per_episode(logs)) - logs.timesteps)[rows], LONGEST_BRANCH
    )
    starts = Starts(rows, left, later, np.arange(BRANCHES) % MEMBERS, np.zeros(BRANCHES, "f"))
    one, other = (simulator.play(policy, starts, Branch(x, n)).returns for n, x in enumerate(first))
    return math.sqrt(np.square(one - other).mean() / 2)


def _moves_set_point(logs: Dataset) -> np.ndarray:
    """Per row, whether a measurement that nearly always stands still jumped. That is no outcome."""
    states = logs.states.reshape(len(logs.states), -1)
    moved = (states[logs.next_rows] != states[: logs.steps]) & ~logs.terminals[:, None]
    moved &= ~logs.leads_nowhere[:, None]
    still = {*np.flatnonzero(moved.mean(0) < 1 - STILL_SHARE)} - {
        *logs.schema.categories("observation")
    }
    return moved[:, [n for n in still if len(np.unique(states[:, n])) > 2]].any(1)


def _shows_lasting_cause(simulator: Simulator, behaviour: Behaviour) -> bool:
    """Given a full state and the action, the action before it should say nothing of the outcome."""
    logs, ensemble = simulator.logs, simulator.ensemble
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
