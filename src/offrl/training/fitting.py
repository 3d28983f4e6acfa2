"""Running the loop in a run folder, so that it can be killed at any moment and resumed."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from offrl.algorithms.base import Algorithm
from offrl.devices import device_name
from offrl.errors import OffrlError
from offrl.memory import require_memory
from offrl.records import Record
from offrl.runs import RunFolder
from offrl.storage import named_arrays, read_arrays, restore, write_arrays
from offrl.training.arithmetic import update_cost
from offrl.training.loop import (
    DivergedError,
    Member,
    checked_means,
    initial_state,
    opened,
    scan_length,
    updates,
    updates_together,
)
from offrl.training.preparation import Prepared

Assess = Callable[[Any], Record]
"""Scores a state for the learning curve."""

LOGGED_POINTS = 100
CURVE_POINTS = 5
LONGEST_UNSAVED_SECONDS = 60.0

logger = logging.getLogger("offrl")


def checkpoint_interval(trained_seconds: float, runs: int = 1) -> float:
    """Seconds of work that a crash may cost: 2 at first, more for a long run or many at once."""
    return min(runs * max(2.0, trained_seconds / 100), LONGEST_UNSAVED_SECONDS)


@contextmanager
def failing_on_divergence(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:
        # Resuming would only diverge again, so the folder is free for other settings.
        for file in (folder.checkpoint_file, *folder.milestones().values()):
            file.unlink(missing_ok=True)
        folder.fail(str(error))
        raise


class Course:
    """One run's way from its folder's checkpoint to the last step, with its log.

    With `assess=None` and `leaves_milestones`, the curve's states are stored for another process.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        prepared: Prepared,
        seed: int,
        folder: RunFolder,
        *,
        assess: Assess | None = None,
        leaves_milestones: bool = False,
    ) -> None:
        self.algorithm, self.prepared, self.seed, self.folder = algorithm, prepared, seed, folder
        self.assess, self.leaves_milestones = assess, leaves_milestones
        self.state, self.done, self.seconds, self.device = None, 0, 0.0, device_name()
        self.lines: list[Record] = []
        if folder.checkpoint_file.exists():
            self._resume()
        if not self.is_finished:
            cost = update_cost(algorithm, prepared.spec, prepared.buffer)
            advice = "Use a smaller network or batch."
            require_memory("An update", cost.memory, advice, free_on_accelerator())
        if self.state is None:
            self.state = initial_state(algorithm, prepared.spec, seed)
        self.unsaved_seconds = 0.0
        self._take_milestones()

    @property
    def is_finished(self) -> bool:
        return self.done == self.algorithm.steps

    @property
    def member(self) -> Member:
        return Member(self.algorithm, self.state, self.prepared.buffer, self.seed, self.done)

    def note(
        self, state: Callable[[], Any], metrics: dict[str, float], seconds: float, sharers: int = 1
    ) -> None:
        """Take in one more call of the loop. `state` is asked for only when it is needed."""
        steps, before, check = self.algorithm.steps, self.done, self.prepared.check
        self.done, self.seconds = before + scan_length(steps), self.seconds + seconds / sharers
        self.unsaved_seconds += seconds

        def passes(points: int) -> bool:
            return self.done * points // steps > before * points // steps

        if passes(LOGGED_POINTS):
            self.lines.append({"step": self.done, **metrics} | (check(state()) if check else {}))
        if passes(CURVE_POINTS) and not self.is_finished:
            if self.assess:
                self.lines[-1] |= self.assess(state())
            elif self.leaves_milestones:
                file = self.folder.milestone_file(self.done)
                write_arrays(file, named_arrays(state(), "state"), {})
        if self.is_finished or self.unsaved_seconds >= checkpoint_interval(self.seconds, sharers):
            self._save(state())

    def _save(self, state: Any) -> None:
        _require_finite_weights(state, self.done)
        self.folder.write_metrics(self.lines)  # first, so that they are never behind the checkpoint
        progress = {"step": self.done, "train_seconds": self.seconds, "device": device_name()}
        arrays = named_arrays(state, "state")
        write_arrays(self.folder.checkpoint_file, arrays, progress | {"lines": len(self.lines)})
        self.state, self.unsaved_seconds, self.device = state, 0.0, device_name()

    def _restored(self, arrays: dict[str, np.ndarray]) -> Any:
        shapes = initial_state.eval_shape(self.algorithm, self.prepared.spec, 0)
        return restore(shapes, arrays, "state")

    def _resume(self) -> None:
        try:
            arrays, progress = read_arrays(self.folder.checkpoint_file)
            lines = self.folder.metrics()
            if len(lines) < progress.get("lines", 0):
                raise OffrlError(f"{self.folder.metrics_file} is damaged: it is cut short.")
            self.state = self._restored(arrays)
        except OffrlError as error:
            logger.warning("%s Training again from step 0, which gives the same result.", error)
            return
        self.done, self.seconds = progress["step"], progress["train_seconds"]
        self.device = progress.get("device", self.device)
        self.lines = [line for line in lines if line["step"] <= self.done]
        if not self.is_finished:
            logger.info("Resuming %s from step %s.", self.folder.path, f"{self.done:,}")

    def _take_milestones(self) -> None:
        lines = {line["step"]: line for line in self.lines}
        for step, file in self.folder.milestones().items():
            if step in lines and self.leaves_milestones:
                continue
            state = None
            with suppress(OffrlError):  # a damaged one costs only a point of the curve
                state = self._restored(read_arrays(file)[0])
            if step in lines and self.assess and state is not None:
                lines[step] |= self.assess(state)
                self.folder.write_metrics(self.lines)
            file.unlink()


def free_on_accelerator() -> int | None:
    stats = jax.devices()[0].memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def fit(course: Course, on_step: Callable[[int], None]) -> None:
    """Train to the end. The time of checks and checkpoints is not counted."""
    clock = time.perf_counter()
    for step, state, metrics in () if course.is_finished else updates(*course.member):
        course.note(lambda state=state: state, metrics, time.perf_counter() - clock)  # type: ignore[misc]
        on_step(step)
        clock = time.perf_counter()


def fit_together(courses: Sequence[Course], on_share: Callable[[float], None]) -> dict[Course, str]:
    """Train all whose programs agree at once. Returns why any of them diverged."""
    alike, failures = defaultdict(list), {}
    for course in (each for each in courses if not each.is_finished):
        arrays = course.state, course.prepared.buffer
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(arrays))
        form, numbers = opened(course.algorithm, *arrays)
        alike[form, jax.tree.structure((numbers, arrays)), shapes].append(course)

    for group in alike.values():
        running, clock = dict(enumerate(group)), time.perf_counter()
        members, length = [each.member for each in group], scan_length(group[0].algorithm.steps)
        # Those that finish or diverge stay in the program, unheeded, so that it is compiled once.
        for states, series in updates_together(members, length):
            seconds, sharers = time.perf_counter() - clock, len(running)
            for place, course in list(running.items()):
                own = {name: values[place] for name, values in series.items()}
                try:
                    with failing_on_divergence(course.folder):
                        state = cache(partial(_one_of, states, place))
                        course.note(state, checked_means(own, course.done), seconds, sharers)
                except DivergedError as error:
                    failures[course] = str(error)
                if course.is_finished or course in failures:
                    del running[place]
            on_share(float(np.mean([each.done / each.algorithm.steps for each in courses])))
            if not running:
                break
            clock = time.perf_counter()
    return failures


@jax.jit
def _one_of(states: Any, place: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[place], states)


def _require_finite_weights(state: Any, step: int) -> None:
    """A last update can break the weights with no later loss to show it."""
    for name, array in named_arrays(state.actor, "actor").items():
        if not np.isfinite(array).all():
            raise DivergedError(f"Training stopped at step {step}: {name} is not finite.")
