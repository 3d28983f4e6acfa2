"""`offrl estimate`: two estimators, one interval and a verdict."""

import logging
import math
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import numpy as np
import scipy

from offrl.data.dataset import Dataset
from offrl.data.inspection import require_sane_values
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.behaviour import Behaviour
from offrl.evaluation.estimation.doubly_robust import doubly_robust_values
from offrl.evaluation.estimation.dynamics import Ensemble
from offrl.evaluation.estimation.fitted_q import fitted_values
from offrl.evaluation.estimation.replaying import actions_in_logs
from offrl.policy.trained import Policy
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError

CONFIDENCE = 0.9
NORMAL_MARGIN = float(scipy.stats.norm.ppf((1 + CONFIDENCE) / 2))
FEWEST_EPISODES, MOST_STEPS, LONGEST_EPISODE = 3, 200_000, 10_000
FEWEST_PLAYS, MOST_STARTS, PLAYED_STEPS = 12, 64, 3200
"""Episodes so short that these starts make fewer steps are played from more."""
MOST_INPUTS = 2**26
"""Steps times the networks' inputs, of which a category has one for each label."""
MOST_UNFAMILIAR_STATES, MOST_UNUSUAL_ACTIONS = 0.1, 0.25
SHARED_ERROR = 0.03
"""Of the difference from the logs, for the bias that no spread between estimators shows."""

logger = logging.getLogger("offrl")
_last_fit: dict[tuple[str, str], tuple[Ensemble, Behaviour]] = {}
"""What does not depend on the policy, kept for the next one on the same episodes."""


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate(Interval):
    """Mean returns per episode, in the logged reward's units. The intervals are of 90%."""

    behaviour: float
    verdict: Literal["better", "worse", "unclear"]
    reasons: list[str]
    """Why the verdict is unclear."""
    models: Interval
    fitted_q: Interval | None
    """None if it did not converge."""
    episodes: int
    steps: int
    held_out: bool

    def to_dict(self) -> Record:
        return asdict(self)


class Reading(NamedTuple):
    """One way of estimating, with the standard errors from its fit and from the few starts."""

    value: float
    fit_error: float
    start_error: float

    @property
    def interval(self) -> Interval:
        return _around(self.value, math.hypot(self.fit_error, self.start_error))


def estimate(policy: Policy, data: Dataset) -> Estimate:
    """What `policy` would earn, from the episodes of `data` that it was not trained on."""
    if not isinstance(policy, Policy) or not isinstance(data, Dataset):
        raise OffrlError("estimate takes a policy and a Dataset; see load_policy and load_dataset.")
    data = policy.fitted(data)
    require_estimable(data)
    unseen = ~policy.has_seen(data)
    held_out = bool((unseen & data.whole).sum() >= FEWEST_EPISODES)
    scaling = Scaling.fit(data).widened(policy.scaling)
    most = np.clip(MOST_INPUTS // max(scaling.levels.size, 1), LONGEST_EPISODE, MOST_STEPS)
    used = _at_most(data, unseen if held_out else np.ones_like(unseen), most)
    logs, whole = data.only(used), np.flatnonzero(data.whole[used])
    logger.info("Estimating from %s episodes, %s steps.", f"{logs.episodes:,}", f"{logs.steps:,}")
    horizons = np.where(logs.terminated, data.lengths[data.whole].max(), logs.lengths)
    returns = data.returns[data.whole]
    behaviour, updates = (
        float(returns.mean()),
        int(np.clip(round(0.4 * logs.steps, -3), 1000, 8000)),
    )

    def reading(episodes: np.ndarray, by_start: np.ndarray, fit_error: float) -> Reading:
        value, start_error = _allowing_for_luck(by_start, logs.returns[episodes], behaviour)
        return Reading(value, fit_error, start_error)

    ensemble, controller = _fitted(logs, scaling, updates)
    count = max(MOST_STARTS, PLAYED_STEPS // horizons.max())
    starts = np.sort(np.random.default_rng(0).permutation(whole)[:count])
    plays = np.tile(starts, -(-FEWEST_PLAYS // len(starts)))
    imagined = ensemble.play(policy, logs.states[logs.offsets[plays]], horizons[plays])
    by_level = imagined.returns.swapaxes(0, 1)[: 1 if logs.is_bandit else None]  # no state follows
    models = [
        reading(starts, x.reshape(-1, len(starts)).mean(0), x.mean(1).std(ddof=1)) for x in by_level
    ]
    actions = actions_in_logs(policy, logs)
    fitted = None
    if logs.is_bandit and logs.discrete and logs.steps > 1:
        by_context = doubly_robust_values(logs, scaling, actions[: logs.steps], updates)
        fitted = Reading(float(by_context.mean()), float(scipy.stats.sem(by_context)), 0)
    elif (values := fitted_values(logs, scaling, actions, horizons, updates)) is not None:
        fitted = reading(whole, values[0, whole], values[:, whole].mean(1).std())

    unusual = controller.unusual_share(scaling.encode_actions(actions[: logs.steps]))
    doubts = {
        "The policy was trained on these episodes. Give newer logs, or train with --set "
        "held_out=0.2 on at least 15 episodes.": not held_out,
        f"The policy leaves the data: {imagined.unfamiliar_share:.0%} of its steps in the models "
        "are far from any logged state.": imagined.unfamiliar_share > MOST_UNFAMILIAR_STATES,
        f"The policy leaves the data: at {unusual:.0%} of the logged steps, its action is unlike "
        "any that the controller takes there.": unusual > MOST_UNUSUAL_ACTIONS,
    }
    logged_error = float(scipy.stats.sem(returns)) if len(returns) > 1 else math.inf
    combined, verdict, reasons = judged(
        models, fitted, behaviour, logged_error, [text for text, holds in doubts.items() if holds]
    )
    low, high = min(x.interval.low for x in models), max(x.interval.high for x in models)
    return Estimate(
        **asdict(combined),
        behaviour=behaviour,
        verdict=verdict,
        reasons=reasons,
        models=Interval(_nearest(models, combined.estimate).value, low, high),
        fitted_q=fitted and fitted.interval,
        episodes=logs.episodes,
        steps=logs.steps,
        held_out=held_out,
    )


def judged(
    models: list[Reading],
    fitted: Reading | None,
    behaviour: float,
    behaviour_error: float,
    doubts: list[str],
) -> tuple[Interval, Literal["better", "worse", "unclear"], list[str]]:
    """The median of the readings, with an interval that also grows with their disagreement."""
    values = [each.value for each in (*models, fitted) if each]
    value, reasons = float(np.median(values)), list(doubts)
    model = _nearest(models, value)
    gap = abs(model.value - fitted.value) if fitted else float(np.ptp(values))
    errors = [model.fit_error, model.start_error, fitted.fit_error if fitted else 0]
    errors += [gap / 2, SHARED_ERROR * abs(value - behaviour)]
    interval = _around(value, math.hypot(*errors))
    if fitted is None:
        reasons.append("Fitted Q evaluation did not converge, so nothing checks the models.")
    else:
        beyond_errors = gap > NORMAL_MARGIN * math.hypot(*errors[:3])
        on_both_sides = min(values) < behaviour < max(values)
        if on_both_sides or (beyond_errors and gap > abs(value - behaviour) / 2):
            reasons.append(
                f"The estimators disagree: the models give {models[0].value:.5g} without noise and "
                f"{models[-1].value:.5g} with it, and fitted Q gives {fitted.value:.5g}."
            )
    if abs(value - behaviour) <= NORMAL_MARGIN * math.hypot(*errors, behaviour_error):
        reasons.append("The difference from the logged controller is within the uncertainty.")
    return interval, "unclear" if reasons else "better" if value > behaviour else "worse", reasons


def _around(value: float, error: float) -> Interval:
    return Interval(value, value - NORMAL_MARGIN * error, value + NORMAL_MARGIN * error)


def _nearest(readings: list[Reading], value: float) -> Reading:
    return min(readings, key=lambda each: abs(each.value - value))


def _allowing_for_luck(own: np.ndarray, logged: np.ndarray, mean: float) -> tuple[float, float]:
    """The mean over starts and its error, less the luck that the logs also had from them."""
    count = len(own)
    if count < 2:
        return float(own[0]), abs(float(own[0]))
    slope = np.polyfit(logged - mean, own, 1)[0].clip(0, 1) if count > 5 and np.ptp(logged) else 0
    adjusted = own - slope * (logged - mean)
    widening = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) / NORMAL_MARGIN
    return float(adjusted.mean()), float(widening * adjusted.std(ddof=1) / math.sqrt(count))


def require_estimable(data: Dataset) -> None:
    require_sane_values(data)
    data.require_rewards("An estimate without an environment")
    data.require_episodes("An estimate without an environment")
    if data.has_frames:
        raise OffrlError("estimate models the plant from observation columns, so not from frames.")
    if data.lengths.max() > LONGEST_EPISODE:
        raise OffrlError(
            f"{data.origin.name} has an episode of {data.lengths.max():,} steps; the limit is "
            f"{LONGEST_EPISODE:,}. Import it with --episode-steps."
        )
    if data.leads_nowhere.mean() > 0.9:
        raise OffrlError(f"{data.origin.name} hardly ever shows where a step led.")


def _at_most(data: Dataset, episodes: np.ndarray, steps: int) -> np.ndarray:
    order = np.random.default_rng(0).permutation(np.flatnonzero(episodes))
    order = order[np.argsort(~data.whole[order], kind="stable")]
    return np.isin(np.arange(data.episodes), order[data.lengths[order].cumsum() <= steps])


def _fitted(logs: Dataset, scaling: Scaling, updates: int) -> tuple[Ensemble, Behaviour]:
    key = logs.content_hash, repr([each.tolist() for each in asdict(scaling).values()])
    if key not in _last_fit:
        _last_fit.clear()
        _last_fit[key] = (
            Ensemble.fit(logs, scaling, updates),
            Behaviour.fit(logs, scaling, updates // 2),
        )
    return _last_fit[key]
