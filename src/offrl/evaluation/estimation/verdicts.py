"""Whether a gain can be relied on, why not, and what would settle it."""

import math
from typing import Literal, NamedTuple

from offrl.data.dataset import Dataset
from offrl.data.declaring import column_names
from offrl.data.identification import EXCITATION, LEAST_VARIATION, Findings, too_little_variation
from offrl.data.limits import logged_violations
from offrl.data.streams import is_stream
from offrl.evaluation.estimation.confounding import HiddenCause
from offrl.evaluation.estimation.intervals import NORMAL_MARGIN, Interval, Readings

Verdict = Literal["better", "worse", "unclear"]

MOST_UNFAMILIAR_STATES, MOST_UNUSUAL_ACTIONS, MOST_UNTRIED_ACTIONS = 0.1, 0.25, 0.005
MOST_VIOLATIONS = 0.001
"""A policy may break a limit in this share of its steps, or as often as the logs did."""
MOST_FORECAST = 100
"""Times the present episodes. A gain that needs more to show is as good as none."""


class Doubt(NamedTuple):
    reason: str
    remedy: str


class PlantEvidence(NamedTuple):
    """Its fields are `Estimate`'s."""

    is_process: bool
    violations: dict[str, float]
    logged_violations: dict[str, float]
    variations: dict[str, float]

    @classmethod
    def of(cls, data: Dataset, readings: Readings, found: Findings) -> "PlantEvidence":
        own, names = (
            [each.text for each in data.origin.declared.limits],
            column_names(data, "action"),
        )
        violations = dict(zip(own, readings.violations, strict=True))
        variations = {names[column]: share for column, share in found.variations.items()}
        return cls(found.is_process, violations, logged_violations(data), variations)


def judged(
    gain: Interval,
    readings: Readings,
    cause: HiddenCause,
    plant: PlantEvidence,
    logs: Dataset,
    held_out: bool,
) -> tuple[Verdict, list[Doubt]]:
    doubts, fitted = [], readings.fitted_q
    if not held_out:
        reason = "The policy was trained on these episodes."
        remedy = (
            "Give newer logs. With 15 episodes or more, `improve` keeps some aside, and so does "
            "`train` with --set held_out=0.2."
        )
        doubts.append(Doubt(reason, remedy))
    doubts += _leaving(readings)
    more = "Log more episodes, with some random variation in the actions."
    if fitted is None and not plant.is_process:
        reason = "Fitted Q evaluation did not converge, so nothing checks the models."
        doubts.append(Doubt(reason, more))
    elif fitted and not gain.low <= 0 <= gain.high:
        found = math.copysign(1, gain.estimate) * fitted.gain
        margin, least = NORMAL_MARGIN * fitted.fit_error, min(abs(gain.low), abs(gain.high))
        if found < margin and found + margin < least:  # it shows none, and rules this one out
            reason = (
                f"The estimators disagree: the models give a gain of "
                f"{readings.models[-1].gain:+.4g}, and fitted Q gives {fitted.gain:+.4g}."
            )
            doubts.append(Doubt(reason, more))
    if gain.low <= 0 <= gain.high:
        reason = "The difference from the logged controller is within the uncertainty."
        doubts.append(Doubt(reason, _data_needed(gain, readings, logs)))
    elif gain.low > 0 and cause.could_erase_gain:
        doubts.append(_confounded(cause))
    if gain.high >= 0:
        doubts += _breaking(plant)
    if doubts or plant.is_process or logs.origin.declared:
        doubts = _unexcited(plant) + doubts
    return "unclear" if doubts else "better" if gain.low > 0 else "worse", doubts


def _unexcited(plant: PlantEvidence) -> list[Doubt]:
    shares = {name: share for name, share in plant.variations.items() if share < LEAST_VARIATION}
    return [Doubt(too_little_variation(shares), EXCITATION)] if shares else []


def _breaking(plant: PlantEvidence) -> list[Doubt]:
    return [
        Doubt(
            f"The policy is expected to break the limit {text} in {share:.2%} of its steps, where "
            f"the logs broke it in {plant.logged_violations[text]:.2%}.",
            "Declare a tighter limit than the real one, or log more steps near it.",
        )
        for text, share in plant.violations.items()
        if share > max(plant.logged_violations[text], MOST_VIOLATIONS)
    ]


def _leaving(readings: Readings) -> list[Doubt]:
    states = Doubt(
        f"The policy leaves the data: {readings.unfamiliar_share:.0%} of its steps in the models "
        "are far from any logged state.",
        "Log episodes that visit the states that the policy goes to, if that is safe.",
    )
    actions = Doubt(
        f"The policy leaves the data: at {readings.unusual_share:.0%} of its steps in the models, "
        "its action is unlike any that the controller takes there.",
        "Log episodes whose actions go part of the way from the controller's to the policy's.",
    )
    untried = Doubt(
        f"The policy leaves the data: at {readings.untried_share:.1%} of its steps in the models, "
        "it takes an action that these episodes never tried.",
        "Log episodes that try that action.",
    )
    holds = {
        untried: readings.untried_share > MOST_UNTRIED_ACTIONS,
        states: readings.unfamiliar_share > MOST_UNFAMILIAR_STATES,
        actions: readings.unusual_share > MOST_UNUSUAL_ACTIONS,
    }
    return [doubt for doubt in holds if holds[doubt]]


def _data_needed(gain: Interval, readings: Readings, logs: Dataset) -> str:
    """Errors are taken to shrink with the root of the number of episodes."""
    count, noun = (logs.steps, "steps") if is_stream(logs) else (logs.episodes, "episodes")
    if 0 < gain.estimate <= readings.at_risk:
        return (
            "The gain is smaller than what the policy risks outside the logged states, so log "
            "episodes that go there, if that is safe."
        )
    margin = gain.estimate - gain.low if gain.estimate > 0 else gain.high - gain.estimate
    if margin >= math.sqrt(MOST_FORECAST) * abs(gain.estimate):
        return (
            f"The estimated difference is so small that over {MOST_FORECAST} times as many "
            "episodes would be needed to show it. More logs, with more varied actions, may give a "
            "better policy."
        )
    # Twice as many as make the margin equal to the gain, for a fair chance.
    needed = float(f"{2 * count * (margin / gain.estimate) ** 2:.2g}")
    return (
        f"If the estimate is right, about {needed:,.0f} {noun} that the policy was not trained "
        f"on would show it. There are {count:,} now."
    )


def _confounded(cause: HiddenCause) -> Doubt:
    signs = (
        "The logs show signs of one: an action foretells outcomes after the next observation."
        if cause.has_signs
        else f"With this much noise in the logs, up to {cause.ordinary:.0%} would be ordinary."
    )
    return Doubt(
        f"A hidden cause could erase the gain, if it explained {cause.strength:.0%} of what the "
        f"columns leave unexplained in both the actions and their outcomes. {signs}",
        "Add to the observations whatever else the operators or the controller went by, or log "
        "episodes whose actions vary at random. If they went by nothing else, import the logs "
        "with --no-hidden-causes.",
    )
