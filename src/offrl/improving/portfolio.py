"""Which candidates suit the data and the time allowed.

Plans go by nominal costs and not by the clock, so that one command gives one policy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from offrl.algorithms import algorithm_type
from offrl.data.dataset import Dataset
from offrl.data.holdout import LOGS_SHARE
from offrl.data.identification import Findings
from offrl.evaluation.estimation.judge import MOST_UPDATES, model_updates

CLONE = "weighted-bc"
PLANNED_SHARE = 0.7
"""Of the cores' time. The rest is for waiting on one another, and for a slower machine."""
START_SECONDS, FIT_SECONDS, FINAL_SECONDS = 6.0, 16.0, 12.0
"""To compile and judge one candidate; to fit the estimators; and to conclude, beside that fit."""
FRACTIONS = 40
"""A run's updates are a whole number of these parts of its default, so that phases stay alike."""
FEWEST_CANDIDATES, LEADERS, FEWEST_REFINED, MOST_REFINED, LONGEST = 4, 3, 4, 24, 8
LEAST_REFINING_SECONDS = 300.0


@dataclass(frozen=True)
class Candidate:
    name: str
    algorithm: str
    about: str
    seconds: float
    """Of one core, for its default updates, without those that its donor makes."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    donor: str | None = None
    """The candidate whose clone or models it starts from."""
    credit: float = 1.0
    """The share of its lead over the clone, in learned models, that is believed. One that was
    trained in such models exploits errors that the judge's share, since they had the same logs."""
    length: float = 1.0
    """Its updates, as a multiple of the default."""
    seed_offset: int = 0

    @property
    def cost(self) -> float:
        return START_SECONDS + self.length * self.seconds


# In the order in which time is given to them.
PORTFOLIO = (
    Candidate(CLONE, CLONE, "A clone of the better episodes", 4),
    Candidate("trust-ac", "trust-ac", "The clone, moved where two critics agree", 19, {}, CLONE),
    Candidate(
        "model-ac",
        "model-ac",
        "The clone, improved as far as its models are exact",
        34,
        {},
        CLONE,
        0.55,
    ),
    Candidate("iql", "iql", "Implicit Q-learning", 16),
    Candidate(
        *("model-ac-bold", "model-ac", "Trusts rough models, but avoids record rewards", 12),
        settings={"tolerance": 0.06, "reward_margin": 1.0},
        donor="model-ac",
        credit=0.3,
    ),
    Candidate(
        "trust-ac-bold",
        "trust-ac",
        "As trust-ac, with a step twice as long",
        19,
        {"step_size": 4.0},
        CLONE,
    ),
    Candidate("bc", "bc", "A clone of all episodes", 5),
)
SEARCHES = (
    Candidate("plant-search", "plant-search", "Optimised in models of the plant", 80, credit=0.8),
    Candidate(
        "plant-search-cautious",
        "plant-search",
        "The same, further from the limits, with gentler moves",
        80,
        settings={"reserve": 0.5, "drift": 2.0, "gain_error": 0.35, "move_cost": 0.06},
        credit=0.8,
    ),
)
BY_NAME = {each.name: each for each in (*PORTFOLIO, *SEARCHES)}
BY_BOLDNESS = (
    *("bc", CLONE, "model-ac", "trust-ac", "trust-ac-bold", "iql", "model-ac-bold"),
    *("plant-search-cautious", "plant-search"),
)


def judging_seconds(steps: float) -> float:
    return START_SECONDS + FIT_SECONDS * model_updates(int(steps)) / MOST_UPDATES


def concluding_seconds(data: Dataset) -> float:
    return FINAL_SECONDS + judging_seconds(LOGS_SHARE * data.steps)


def training_seconds(data: Dataset, minutes: float, cores: int) -> float:
    """What is left for candidates, once they can be judged."""
    judging = judging_seconds((1 - LOGS_SHARE) * data.steps) + concluding_seconds(data)
    return PLANNED_SHARE * 60 * minutes * cores - judging


def suited_to(data: Dataset, found: Findings) -> list[Candidate]:
    """In the order in which time is given to them."""
    if found.is_process:  # a network would lose a step's small, late effect in the noise
        names = (
            (CLONE, "bc")
            if found.unexcited
            else (CLONE, *(x.name for x in SEARCHES), "trust-ac", "iql", "bc")
        )
        return [
            replace(BY_NAME[name], settings={**BY_NAME[name].settings, "lookback": "auto"})
            for name in names
        ]
    return [
        each
        for each in (*PORTFOLIO[:3], *SEARCHES[: bool(data.origin.declared.limits)], *PORTFOLIO[3:])
        if not data.discrete or "discrete" in algorithm_type(each.algorithm).takes
        if not (data.is_bandit and each.algorithm == "model-ac")  # it has no dynamics to learn
        if not (data.can_end_early and each.name == "model-ac-bold")  # rough models miss a fall
    ]


def first_round(candidates: Sequence[Candidate], seconds: float) -> list[Candidate]:
    """With little time, fewer candidates, and then shorter ones."""
    suited = [*candidates]
    while len(suited) > FEWEST_CANDIDATES and sum(each.cost for each in suited) > seconds:
        suited.pop()
    spare = (seconds - START_SECONDS * len(suited)) / sum(each.seconds for each in suited)
    length = min(max(math.floor(FRACTIONS * spare), 2), FRACTIONS) / FRACTIONS
    return [replace(each, length=length) for each in suited]


def second_round(ranked: Sequence[Candidate], seconds: float, cores: int) -> list[Candidate]:
    """Any ample time that is left goes to the leaders, with other seeds and more updates."""
    if seconds < LEAST_REFINING_SECONDS:
        return []

    def alone(candidate: Candidate) -> float:
        return candidate.seconds + (alone(BY_NAME[candidate.donor]) if candidate.donor else 0)

    leaders = [replace(each, seconds=alone(each), donor=None) for each in ranked[:LEADERS]]
    usual = sum(each.seconds for each in leaders) / len(leaders)
    # Twice the default updates first, then more seeds, and last still more updates.
    count = int(
        min(max(seconds // (START_SECONDS + 2 * usual), FEWEST_REFINED, cores), MOST_REFINED)
    )
    longest = max(each.seconds for each in leaders)
    fitting = min((seconds / count - START_SECONDS) / usual, seconds / cores / longest, LONGEST)
    length, chosen = max(math.floor(4 * fitting) / 4, 1.0), []
    for n in range(count):
        leader = leaders[n % len(leaders)]
        name, offset = f"{leader.name}-{2 + n // len(leaders)}", 1000 * (1 + n // len(leaders))
        chosen.append(replace(leader, name=name, length=length, seed_offset=offset))
    return chosen


def boldness(candidate: Candidate) -> tuple[int, int]:
    kind = candidate.name.rpartition("-")[0] if candidate.seed_offset else candidate.name
    return BY_BOLDNESS.index(kind), candidate.seed_offset
