"""Choosing among candidates. The clone wins unless another is clearly ahead of it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from offrl.evaluation.estimation.intervals import Readings
from offrl.evaluation.statistics import standard_error
from offrl.improving.portfolio import CLONE

ALLOWED_VIOLATIONS = 0.0005


class Merit(NamedTuple):
    """A candidate's gain over the logs, as the choice sees it."""

    gain: float
    error: float
    at_risk: float = 0.0
    credit: float = 1.0
    """See `Candidate`."""
    violations: float = 0.0
    """The share of its steps beyond the limit that it breaks most."""

    @classmethod
    def in_models(cls, readings: Readings, credit: float) -> "Merit":
        gains, fit_errors, start_errors, _ = np.array(readings.models).T
        error = math.hypot(fit_errors.mean(), start_errors.mean())
        gain, violations = (
            float(gains.mean() + readings.outliving),
            max(readings.violations, default=0),
        )
        return cls(gain, error, readings.at_risk, credit, violations)

    @classmethod
    def in_env(cls, returns: list[float], behaviour: float, violations: float) -> "Merit":
        return cls(
            float(np.mean(returns) - behaviour), standard_error(returns), violations=violations
        )

    def lead_over(self, clone: "Merit") -> float:
        """What is left of it after its risk and one standard error."""
        lead = (self.gain - self.at_risk - self.error) - (clone.gain - clone.at_risk)
        return min(lead, self.credit * lead)


def breakers(merits: Mapping[str, Merit]) -> list[str]:
    """Those that break a limit. If all do, those that do so much more often than the best."""
    allowed = max(ALLOWED_VIOLATIONS, 2 * min(each.violations for each in merits.values()))
    return [name for name, each in merits.items() if each.violations > allowed]


def leads(merits: Mapping[str, Merit]) -> dict[str, float]:
    """Over the clone, from the largest down, with the `breakers` last.

    The clone's own is 0, and comes first in a tie.
    """
    others = {name: x.lead_over(merits[CLONE]) for name, x in merits.items() if name != CLONE}
    last = breakers(merits)
    return dict(sorted(({CLONE: 0.0} | others).items(), key=lambda x: (x[0] in last, -x[1])))


def choose(merits: Mapping[str, Merit]) -> tuple[str, str]:
    """Which, and why."""
    leader = next(iter(leads(merits)))
    if ruled_out := breakers(merits):
        return leader, (
            "It leads once each candidate's uncertainty and risk are taken off, and those that "
            f"break a limit too often are ruled out: {', '.join(ruled_out)}."
        )
    if leader != CLONE:
        return leader, (
            "It has the largest lead over the clone of the better episodes, once its uncertainty "
            "and its risk are taken off."
        )
    if len(merits) == 1:
        return CLONE, "No other candidate was trained. If time ran out, give more --minutes."
    return CLONE, "No other candidate is clearly ahead of this clone of the better episodes."
