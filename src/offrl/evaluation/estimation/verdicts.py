"""Whether a gain can be relied on, why not, and what would settle it."""

import math
from typing import Literal, NamedTuple

from offrl.evaluation.estimation.confounding import HiddenCause
from offrl.evaluation.estimation.intervals import NORMAL_MARGIN, Interval, Readings

Verdict = Literal["better", "worse", "unclear"]

MOST_UNFAMILIAR_STATES, MOST_UNUSUAL_ACTIONS, MOST_UNTRIED_ACTIONS = 0.1, 0.25, 0.005
MOST_FORECAST = 100
"""Times the present episodes. A gain that needs more to show is as good as none."""


class Doubt(NamedTuple):
    reason: str
    remedy: str


def judged(
    gain: Interval, readings: Readings, cause: HiddenCause, episodes: int, held_out: bool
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
    if fitted is None:
        reason = "Fitted Q evaluation did not converge, so nothing checks the models."
        doubts.append(Doubt(reason, more))
    elif not gain.low <= 0 <= gain.high:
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
        doubts.append(Doubt(reason, _data_needed(gain, readings, episodes)))
    elif gain.low > 0 and cause.could_erase_gain:
        doubts.append(_confounded(cause))
    return "unclear" if doubts else "better" if gain.low > 0 else "worse", doubts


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


def _data_needed(gain: Interval, readings: Readings, episodes: int) -> str:
    """Errors are taken to shrink with the root of the number of episodes."""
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
    needed = float(f"{2 * episodes * (margin / gain.estimate) ** 2:.2g}")
    return (
        f"If the estimate is right, about {needed:,.0f} episodes that the policy was not trained "
        f"on would show it. There are {episodes:,} now."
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
