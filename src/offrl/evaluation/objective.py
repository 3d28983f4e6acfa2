"""What a run is judged by: its play, its estimated return, or its distance to examples."""

from dataclasses import dataclass
from typing import NamedTuple

from offrl.envs.task import Task
from offrl.runs.records import Record

CURVE_KEYS = ("return_mean", "score", "success_rate", "rollout_q", "rollout_return")


class Measure(NamedTuple):
    """What a run's result is given in."""

    key: str
    unit: str
    factor: float = 1
    sign: int = 1
    """−1 where lower is better."""

    def of(self, record: Record) -> float | None:
        value = record.get(self.key)
        return None if value is None else self.factor * value


SCORE = Measure("score", "score")
RETURN = Measure("return_mean", "raw return")
SUCCESS = Measure("success_rate", "% of episodes at the goal", 100)
ESTIMATE = Measure("estimate", "estimated return")
DISTANCE = Measure("wasserstein", "distance, lower is better", sign=-1)


@dataclass(frozen=True)
class Objective:
    task: Task | None
    matched: str | None = None
    """The feature whose distance to held-out targets is the result, if that is not a return."""
    estimated: bool = False
    """The result is the return as estimated from held-out episodes."""

    @classmethod
    def of(cls, record: Record) -> "Objective":
        return cls(
            record["task"] and Task(**record["task"]), record["matched"], record["estimated"]
        )

    @property
    def measure(self) -> Measure:
        if self.matched or self.estimated:
            return DISTANCE if self.matched else ESTIMATE
        if self.task and self.task.has_goal:
            return SUCCESS
        return SCORE if self.task and self.task.reference_returns else RETURN

    @property
    def has_curve(self) -> bool:
        return self.task is not None and not self.matched
