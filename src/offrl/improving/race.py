"""Training candidates and judging them, on all cores, until the time is up."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from offrl.data.buffer import on_device
from offrl.data.sharing import Shared
from offrl.evaluation.estimation.estimating import at_most
from offrl.evaluation.estimation.judge import Judge
from offrl.experiments.run import Run
from offrl.improving.choosing import Merit
from offrl.improving.portfolio import CLONE, START_SECONDS, Candidate
from offrl.policy.trained import load_policy
from offrl.runs.folder import RunFolder
from offrl.runtime.errors import OffrlError
from offrl.runtime.workers import Outcome, Pool

JUDGED_STEPS = 100_000

logger = logging.getLogger("offrl")
Report = Callable[[float], None]


class Entry(NamedTuple):
    candidate: Candidate
    run: Run
    folder: RunFolder


class Task(NamedTuple):
    """To train a candidate, to judge it, or with no name to fit the judge."""

    kind: str
    name: str = ""


@dataclass(eq=False)
class Race:
    pool: Pool
    workers: int
    shared: Shared
    deadline: float
    """By `time.monotonic`. No candidate starts that is not expected to end before it."""
    judge_seconds: float
    """The nominal cost of fitting the judge; 0 if candidates are judged elsewhere."""
    merits: dict[str, Merit]
    """It may hold some from before a stop."""
    on_merit: Callable[[], None]
    on_work: Callable[[float], None]
    """Is given the nominal seconds of work that have been done."""

    entries: dict[str, Entry] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each candidate that has no policy or no merit lacks it."""
    judge: Judge | None = None
    started: dict[Task, float] = field(default_factory=dict)
    shares: dict[Task, float] = field(default_factory=dict)
    spent: list[tuple[float, float]] = field(default_factory=lambda: [(10.0, 10.0)])
    """Real and nominal seconds."""

    def run(self, entries: Sequence[Entry]) -> None:
        self.entries |= {each.candidate.name: each for each in entries}
        for name, entry in self.entries.items():
            if not entry.folder.is_done:
                self.merits.pop(name, None)
        self._hand_out()
        for outcome in self.pool.outcomes(self._on_share):
            self._take(outcome)
            self._hand_out()

    def _on_share(self, task: Task, share: float) -> None:
        self.shares[task] = share
        self.on_work(sum(self._cost(each) * x for each, x in self.shares.items()))

    def _cost(self, task: Task) -> float:
        if task.kind == "train":
            return self.entries[task.name].candidate.cost - START_SECONDS / 2
        return START_SECONDS / 2 if task.name else self.judge_seconds

    def _take(self, outcome: Outcome[Task]) -> None:
        task = outcome.job
        self.spent.append((time.monotonic() - self.started.pop(task), self._cost(task)))
        self._on_share(task, 1.0)
        if outcome.failure and task.name in ("", CLONE):
            raise OffrlError(f"{task.name or 'The models of the plant'} failed: {outcome.failure}")
        if outcome.failure:
            logger.warning("%s is left out: %s", task.name, outcome.failure)
            self.dropped[task.name] = outcome.failure
        elif task.kind == "fit":
            self.judge = outcome.value
        elif task.kind == "judge":
            self.merits[task.name] = outcome.value
            self.on_merit()

    def _hand_out(self) -> None:
        """One task for each idle worker, so that the order can heed what has just ended."""
        while len(self.started) < self.workers and (found := self._next()):
            task, work = found
            self.started[task] = time.monotonic()
            self.pool.add("all", work, task)

    def _next(self) -> tuple[Task, Any] | None:
        unsettled = [x for x in self.entries if x not in self.merits and x not in self.dropped]
        if self.judge_seconds and unsettled and not (self.judge or Task("fit") in self.started):
            return Task("fit"), partial(_fit_judge, self.shared, self.entries[CLONE].run)
        idle = [name for name in unsettled if Task("train", name) not in self.started]
        trained = [name for name in idle if self.entries[name].folder.is_done]
        untrained = [name for name in unsettled if name not in trained]
        for name in (each for each in idle if each in untrained):
            candidate = self.entries[name].candidate
            if candidate.donor in untrained:
                continue
            if name != CLONE and not self._has_time_for(candidate, len(trained)):
                self.dropped[name] = "There was no time left for it."
                return self._next()
            donor = self.entries.get(candidate.donor or "")
            donor = donor if donor and donor.folder.is_done else None
            return Task("train", name), partial(_train, self.shared, self.entries[name], donor)
        for name in trained:
            if self.judge and Task("judge", name) not in self.started:
                return Task("judge", name), partial(_judge, self.judge, self.entries[name])
        return None

    def _has_time_for(self, candidate: Candidate, unjudged: int) -> bool:
        real, nominal = np.sum(self.spent, 0)
        needed = candidate.cost + unjudged * START_SECONDS / 2 / self.workers
        return bool(time.monotonic() + needed * real / nominal < self.deadline)


def _train(shared: Shared, entry: Entry, donor: Entry | None, _: Task, report: Report) -> None:
    (data, steps), run = shared.mapped(), entry.run

    def on_step(step: int) -> None:
        report(step / run.algorithm.steps)

    run.execute(data, entry.folder, on_step, on_device(steps), donor and (donor.run, donor.folder))


def _fit_judge(shared: Shared, run: Run, *_: Any) -> Judge:
    """Its models are new ones, and never see the episodes that give the reported interval."""
    data, scaling = shared.mapped()[0], run.problem.scaling
    trained_on = ~run.algorithm.held_out_rows(data)[data.last_rows]
    return Judge.fit(data, at_most(data, trained_on, scaling, JUDGED_STEPS), scaling)


def _judge(judge: Judge, entry: Entry, *_: Any) -> Merit:
    readings = judge.plays(load_policy(entry.folder.path)).readings
    return Merit.in_models(readings, entry.candidate.credit)
