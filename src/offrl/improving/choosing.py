"""Choosing among candidates. The clone wins unless another is clearly ahead of it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.stats import sem

from offrl.evaluation.estimation.intervals import Readings
from offrl.improving.portfolio import CLONE


class Merit(NamedTuple):
    """A candidate's gain over the logs, as the choice sees it."""

    gain: float
    error: float
    at_risk: float = 0.0
    credit: float = 1.0
    """See `Candidate`."""

    @classmethod
    def in_models(cls, readings: Readings, credit: float) -> "Merit":
        gains, fit_errors, start_errors, _ = np.array(readings.models).T
        error = math.hypot(fit_errors.mean(), start_errors.mean())
        return cls(float(gains.mean() + readings.outliving), error, readings.at_risk, credit)

    @classmethod
    def in_env(cls, returns: list[float], behaviour: float) -> "Merit":
        return cls(float(np.mean(returns) - behaviour), float(sem(returns)))

    def lead_over(self, clone: "Merit") -> float:
        """What is left of it after its risk and one standard error."""
        lead = (self.gain - self.at_risk - self.error) - (clone.gain - clone.at_risk)
        return min(lead, self.credit * lead)


def leads(merits: Mapping[str, Merit]) -> dict[str, float]:
    """Over the clone, from the largest down. Its own is 0, and comes first in a tie."""
    others = {name: x.lead_over(merits[CLONE]) for name, x in merits.items() if name != CLONE}
    return dict(sorted(({CLONE: 0.0} | others).items(), key=lambda pair: -pair[1]))


def choose(merits: Mapping[str, Merit]) -> tuple[str, str]:
    """Which, and why."""
    if (leader := next(iter(leads(merits)))) != CLONE:
        return leader, (
            "It has the largest lead over the clone of the better episodes, once its uncertainty "
            "and its risk are taken off."
        )
    if len(merits) == 1:
        return CLONE, "No other candidate was trained."
    return CLONE, "No other candidate is clearly ahead of this clone of the better episodes."
