"""`offrl estimate`: a policy's gain over the logs, with an interval and a verdict."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from offrl.data import streams
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.inspection import require_sane_values
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.confounding import HiddenCause, hidden_cause
from offrl.evaluation.estimation.horizons import LONGEST_EPISODE
from offrl.evaluation.estimation.intervals import NORMAL_MARGIN, Interval, Reading, combined
from offrl.evaluation.estimation.judge import Judge, Plays, logs_among
from offrl.evaluation.estimation.replaying import actions_in_logs, within_moves
from offrl.evaluation.estimation.verdicts import PlantEvidence, Verdict, judged
from offrl.policy.functions import Function
from offrl.policy.trained import Policy
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError

FEWEST_EPISODES, MOST_STEPS = 3, 200_000
MOST_INPUTS = 2**26
"""Steps times the networks' inputs, of which a category has one for each label."""

logger = logging.getLogger("offrl")
_last_fit: dict[tuple[str, ...], Judge] = {}
"""What does not depend on the policy, kept for the next one on the same episodes."""


@dataclass(frozen=True)
class Estimate(Interval):
    """Means in the logged reward's units. The intervals are of 90%."""

    unit: Literal["episode", "step"]
    """What they are per: a step, if the process never stops."""
    behaviour: float
    gain: float
    """The policy's return minus the logs', paired by start and by luck."""
    gain_low: float
    gain_high: float
    verdict: Verdict
    reasons: list[str]
    """Why the verdict is unclear."""
    remedies: list[str]
    """What data would settle it."""
    hidden_cause: HiddenCause
    unfamiliar_share: float
    at_risk: float
    """The part of the return that the policy's steps outside the logs put in doubt."""
    models: Interval
    fitted_q: Interval | None
    """None if it did not converge, or for a process plant."""
    is_process: bool
    """The models are regressions on the plant's past."""
    violations: dict[str, float]
    """For each declared limit, the share of the policy's steps that are expected to break it."""
    logged_violations: dict[str, float]
    variations: dict[str, float]
    """For each action, the share of its logged moves' variance that is independent."""
    notes: list[str]
    episodes: int
    steps: int
    held_out: bool

    def to_dict(self) -> Record:
        return asdict(self)


class Assessment(NamedTuple):
    """An estimate, with the evidence that a report draws."""

    estimate: Estimate
    judge: Judge
    plays: Plays
    actions: np.ndarray
    """The policy's at the judge's logged steps, in the user's units."""


def estimate(policy: Policy | Function, data: Dataset) -> Estimate:
    """What `policy` would earn, from the episodes of `data` that it was not trained on.

    It may be a function of your own from an observation to an action. One with a memory is a class,
    of which each episode calls a new instance.
    """
    return assess(policy, data).estimate


def assess(policy: Policy | Function, data: Dataset) -> Assessment:
    if not (isinstance(policy, Policy) or callable(policy)) or not isinstance(data, Dataset):
        raise OffrlError(
            "estimate takes a policy or a function, and a Dataset; see load_policy and "
            "load_dataset."
        )
    data = policy.fitted(data) if isinstance(policy, Policy) else data
    given, data = data, streams.as_stream(data)
    require_estimable(data)
    unseen = np.ones(data.episodes, bool)
    if isinstance(policy, Policy):
        unseen = ~given.per_row(policy.has_seen(given))[data.last_rows]
    distinct = ~data.is_copy  # a copy is no further evidence
    held_out = bool((unseen & distinct & data.whole).sum() >= FEWEST_EPISODES or unseen.all())
    scaling = Scaling.fit(data)
    used = at_most(data, unseen & distinct if held_out else distinct, scaling, MOST_STEPS)
    logs = logs_among(data, used)
    logger.info("Estimating from %s episodes, %s steps.", f"{logs.episodes:,}", f"{logs.steps:,}")
    at_states = actions_in_logs(policy, logs)
    wanted = at_states[: logs.steps].copy()
    actions = at_states[: logs.steps] = within_moves(wanted, streams.last_actions(logs), logs)
    if isinstance(policy, Policy):
        own = policy.scaling
    else:
        own = Scaling.fit(replace(logs, actions=np.concatenate([logs.actions, actions])))
    judge = _fitted(data, used, scaling := scaling.widened(own))

    with ThreadPoolExecutor(1) as thread:
        fitting = thread.submit(judge.fitted_q, at_states)
        plays = judge.plays(policy)
    readings = plays.readings
    behaviour, models = readings.behaviour, readings.models
    if fitted := fitting.result():  # its gain is over these episodes, lucky or not
        luck = (1 - models[0].slope) * (logs.returns[logs.whole].mean() - behaviour)
        readings = readings._replace(fitted_q=fitted._replace(gain=float(fitted.gain + luck)))
    gain, value = combined(readings)
    taken = scaling.encode_actions(actions)
    cause = hidden_cause(judge, policy, taken, gain.estimate)
    plant = PlantEvidence.of(data, readings, judge.identification)
    verdict, doubts = judged(gain, readings, cause, plant, logs, held_out)
    spans = [_as_return(each, behaviour) for each in models]
    nearest = min((x.estimate for x in spans), key=lambda x: abs(x - value.estimate))
    found = Estimate(
        **asdict(value),
        unit="step" if streams.is_stream(data) else "episode",
        behaviour=behaviour,
        gain=gain.estimate,
        gain_low=gain.low,
        gain_high=gain.high,
        verdict=verdict,
        reasons=[each.reason for each in doubts],
        remedies=list(dict.fromkeys(each.remedy for each in doubts)),
        hidden_cause=cause,
        unfamiliar_share=readings.unfamiliar_share,
        at_risk=readings.at_risk,
        models=Interval(nearest, min(x.low for x in spans), max(x.high for x in spans)),
        fitted_q=readings.fitted_q and _as_return(readings.fitted_q, behaviour),
        **plant._asdict(),
        notes=_horizon_notes(judge, readings.outliving, gain) + _move_notes(wanted, actions),
        episodes=logs.episodes,
        steps=logs.steps,
        held_out=held_out,
    )
    return Assessment(found, judge, plays, actions)


def _horizon_notes(judge: Judge, outliving: float, gain: Interval) -> list[str]:
    note = (
        "No logged episode met a time limit, so the estimate is for the longest one's "
        f"{judge.simulator.horizon.steps:,} steps. The policy may last longer, and the intervals "
        "allow for twice as long."
    )
    return [note] if abs(outliving) > (gain.high - gain.low) / 20 else []


def _move_notes(wanted: np.ndarray, actions: np.ndarray) -> list[str]:
    share = flatten(wanted != actions).any(1).mean()
    note = (
        f"At {share:.1%} of the logged steps it asks for a larger move than is declared. The "
        "estimate cuts such moves, so whatever runs it must cut them too."
    )
    return [note] if share else []


def _as_return(reading: Reading, behaviour: float) -> Interval:
    value = behaviour + reading.gain
    margin = NORMAL_MARGIN * math.hypot(reading.fit_error, reading.start_error)
    return Interval(value, value - margin, value + margin)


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


def at_most(data: Dataset, episodes: np.ndarray, scaling: Scaling, steps: int) -> np.ndarray:
    """A random part of `episodes`, the whole ones first."""
    steps = np.clip(MOST_INPUTS // max(scaling.levels.size, 1), LONGEST_EPISODE, steps)
    order = np.random.default_rng(0).permutation(np.flatnonzero(episodes))
    order = order[np.argsort(~data.whole[order], kind="stable")]
    return np.isin(np.arange(data.episodes), order[data.lengths[order].cumsum() <= steps])


def _fitted(data: Dataset, episodes: np.ndarray, scaling: Scaling) -> Judge:
    units = repr([each.tolist() for each in asdict(scaling).values()])
    if (
        key := (data.content_hash, repr(data.origin), episodes.tobytes().hex(), units)
    ) not in _last_fit:
        _last_fit.clear()
        _last_fit[key] = Judge.fit(data, episodes, scaling)
    return _last_fit[key]
