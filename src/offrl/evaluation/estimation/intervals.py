"""From the estimators' readings to one gain over the logs, with its interval."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from offrl.evaluation.statistics import standard_error, student_t

CONFIDENCE = 0.9
NORMAL_MARGIN = float(scipy.special.ndtri((1 + CONFIDENCE) / 2))
SHARED_ERROR, UNUSUAL_ERROR = 0.07, 0.5
"""Of the gain: for the bias that all estimators share, and more if every action is unusual."""
REGRESSION_ERROR = 0.15
"""In place of that shared bias, for regressions on a plant's past, which nothing else checks."""
ENDING_ERROR = 0.2
"""Of the return, if all episodes end at once. When one ends is the hardest thing to predict."""
GAP_SHARE, RESAMPLING_FACTOR = 0.25, 1.5


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


class Reading(NamedTuple):
    """One estimator's gain, with the standard errors from its fit and from the few starts."""

    gain: float
    fit_error: float
    start_error: float = 0.0
    slope: float = 1.0
    """The share of a logged episode's luck that the policy has too."""


class Readings(NamedTuple):
    models: list[Reading]
    """Without the models' own errors, and with some."""
    behaviour: float
    behaviour_error: float
    fitted_q: Reading | None = None
    noise_share: float = 1.0
    """Of what the models cannot predict, the part that is the plant's own noise."""
    unfamiliar_share: float = 0.0
    """Of the policy's steps in the models, those far from any logged state."""
    unusual_share: float = 0.0
    """Of the same steps, those where its action is unlike the logged ones."""
    untried_share: float = 0.0
    """And those where it makes a choice that the logs never made."""
    at_risk: float = 0.0
    """The part of the return that steps outside the logs put in doubt."""
    forgone_share: float = 0.0
    """Of the horizon, what its episodes forgo by ending."""
    outliving: float = 0.0
    """Where the logs show no time limit, what it earns in twice their longest episode, beyond."""
    shared_error: float = SHARED_ERROR
    violations: tuple[float, ...] = ()
    """For each declared limit, the share of its steps that break it."""


def paired(own: np.ndarray, logged: np.ndarray, behaviour: float) -> Reading:
    """From returns by world and start, less the luck that the `logged` episodes had from there."""
    by_start, count, fit_error = own.mean(0), len(logged), float(own.mean(1).std(ddof=1))
    if count < 2:
        return Reading(float(by_start[0] - behaviour), fit_error, abs(float(by_start[0])))
    is_fitted = count > 5 and np.ptp(logged)
    slope = float(np.polyfit(logged - behaviour, by_start, 1)[0].clip(0, 1)) if is_fitted else 0.0
    gains = by_start - behaviour - slope * (logged - behaviour)
    widening = student_t(count, CONFIDENCE) / NORMAL_MARGIN
    return Reading(float(gains.mean()), fit_error, widening * standard_error(gains), slope)


def combined(readings: Readings) -> tuple[Interval, Interval]:
    """The gain, and the return. The median reading is given every error that is known of it."""
    models, fitted = readings.models, readings.fitted_q
    gain = float(np.median([each.gain for each in (*models, fitted) if each]))
    model = min(models, key=lambda each: abs(each.gain - gain))
    errors = [model.fit_error, model.start_error, (models[0].gain - models[-1].gain) / 2]
    errors += [
        readings.shared_error * gain,
        UNUSUAL_ERROR * max(readings.unusual_share, readings.untried_share) * gain,
    ]
    errors += [ENDING_ERROR * readings.forgone_share * (readings.behaviour + gain)]
    if fitted:
        # Only fitted Q resamples the episodes. Without noise, its spread is its own instability.
        errors += [RESAMPLING_FACTOR * readings.noise_share * fitted.fit_error]
        errors += [GAP_SHARE * (model.gain - fitted.gain)]

    def around(value: float, behaviour_share: float) -> Interval:
        margin = NORMAL_MARGIN * math.hypot(*errors, behaviour_share * readings.behaviour_error)
        low = value - margin - readings.at_risk + min(readings.outliving, 0)
        return Interval(value, low, value + margin + max(readings.outliving, 0))

    return around(gain, 1 - model.slope), around(readings.behaviour + gain, model.slope)
