"""Training in a run folder, offline or online, so that it can be killed and resumed."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from offrl.algorithms.base import Algorithm, SharesPhases, Spec
from offrl.algorithms.learner import with_fresh_schedules
from offrl.data.buffer import Buffer
from offrl.runs.folder import RunFolder
from offrl.runs.records import RESERVED_METRICS, Record
from offrl.runtime.devices import device_name
from offrl.runtime.errors import OffrlError
from offrl.runtime.storage import Arrays, named_arrays, read_arrays, restore, write_arrays
from offrl.training import loop
from offrl.training.loop import DivergedError, Member

Probe = Callable[[Any], Record]
"""Measures a state, for the log."""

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


@dataclass(eq=False)
class Trainer:
    """One run's state, progress and log, from its folder's checkpoint until `clock` is `total`."""

    algorithm: Algorithm
    spec: Spec
    seed: int
    folder: RunFolder
    total: int
    clock: str = "step"
    logged_points: int = 100
    check: Probe | None = None
    """For each line of the log."""
    assess: Probe | None = None
    """For the learning curve."""
    leaves_milestones: bool = False
    """The curve's states are stored, for another process to assess."""

    state: Any = None
    progress: Record = field(default_factory=lambda: {"step": 0, "train_seconds": 0.0})
    extras: Arrays = field(default_factory=dict)
    """What a checkpoint holds beside the state."""
    lines: list[Record] = field(default_factory=list)
    unsaved_seconds: float = 0.0

    @property
    def done(self) -> int:
        return self.progress.get(self.clock, 0)

    @property
    def is_finished(self) -> bool:
        return self.done >= self.total

    def member(self, buffer: Buffer) -> Member:
        if self.state is None:
            self.state = loop.initial_state(self.algorithm, self.spec, self.seed)
        return Member(self.algorithm, self.state, buffer, self.seed, self.done)

    def fit(self, calls: Iterable[tuple[int, Any, Record]], on_step: Callable[[int], None]) -> None:
        """Take in the clock, state and metrics of each call. Probes and saving are not timed."""
        start = time.perf_counter()
        for done, self.state, metrics in calls:
            self.note(done, lambda: self.state, metrics, time.perf_counter() - start)
            on_step(done)
            start = time.perf_counter()

    def note(
        self, done: int, state: Callable[[], Any], metrics: Record, seconds: float, sharers: int = 1
    ) -> None:
        """`state` is asked for only when it is needed."""
        before, trained = self.done, self.progress["train_seconds"] + seconds / sharers
        self.progress |= {self.clock: done, "train_seconds": trained}
        self.unsaved_seconds += seconds

        def passes(points: int) -> bool:
            return done * points // self.total > before * points // self.total

        if passes(self.logged_points):
            self.log(state, metrics)
        if passes(CURVE_POINTS) and not self.is_finished:
            if self.assess:
                self.lines[-1] |= self.assess(state())
            elif self.leaves_milestones:
                write_arrays(self.folder.milestone_file(done), named_arrays(state(), "state"), {})
        if self.is_finished or self.unsaved_seconds >= checkpoint_interval(trained, sharers):
            self._save(state())

    def log(self, state: Callable[[], Any], metrics: Record) -> None:
        if taken := metrics.keys() & RESERVED_METRICS:
            raise OffrlError(f"offrl logs {min(taken)!r} itself, so give your metric another name.")
        line = {"step": self.progress["step"], self.clock: self.done, **metrics}
        self.lines.append(line | (self.check(state()) if self.check else {}))

    def _save(self, state: Any) -> None:
        # A last update can break the weights with no later loss to show it.
        for name, array in named_arrays(state.actor, "actor").items():
            if not np.isfinite(array).all():
                step = self.progress["step"]
                raise DivergedError(f"Training stopped at step {step}: {name} is not finite.")
        self.folder.write_metrics(self.lines)  # first, so that they are never behind the checkpoint
        self.progress |= {"device": device_name(), "lines": len(self.lines)}
        arrays = named_arrays(state, "state") | self.extras
        write_arrays(self.folder.checkpoint_file, arrays, self.progress)
        self.unsaved_seconds = 0.0

    def load(self, arrays: Arrays) -> None:
        self.state = self._restored(arrays)
        self.extras = {name: x for name, x in arrays.items() if not name.startswith("state.")}

    def start_from(self, arrays: Arrays) -> None:
        """Another run's checkpoint, whose learning rates have run their course."""
        self.load(arrays)
        self.state = with_fresh_schedules(self.state)

    def _restored(self, arrays: Arrays) -> Any:
        return restore(loop.initial_state.eval_shape(self.algorithm, self.spec, 0), arrays, "state")

    def resume(self) -> None:
        if self.folder.checkpoint_file.exists():
            try:
                arrays, progress = read_arrays(self.folder.checkpoint_file)
                lines = self.folder.metrics()
                if len(lines) < progress.get("lines", 0):
                    raise OffrlError(f"{self.folder.metrics_file} is damaged: it is cut short.")
                self.load(arrays)
            except OffrlError as error:
                logger.warning("%s Training again from step 0, which gives the same result.", error)
            else:
                self.progress |= progress
                self.lines = [line for line in lines if line[self.clock] <= self.done]
        if self.done and not self.is_finished:
            place = (
                f"step {self.done:,}"
                if self.clock == "step"
                else f"{self.done:,} environment steps"
            )
            logger.info("Resuming %s from %s.", self.folder.path, place)
        self._take_milestones()

    def take_over(self, other: "Trainer") -> None:
        """Skip the phases that `other` has done alike. It may have lost its checkpoint."""
        if other.is_finished and (other.algorithm, other.seed) == (self.algorithm, self.seed):
            self.state, self.progress, self.lines = other.state, other.progress, other.lines
            self._save(self.state)
        elif other.is_finished and isinstance(self.algorithm, SharesPhases):
            start = loop.initial_state(self.algorithm, self.spec, self.seed)
            state, phases = self.algorithm.resumed_from(start, other.state)
            self.state = jax.device_put(jax.tree.map(np.array, state))  # no two leaves share memory
            self.progress["step"] = loop.phase_ends(self.algorithm)[phases - 1]
            self.lines = [line for line in other.lines if line["step"] <= self.done]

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


def fit_together(
    buffers: Mapping[Trainer, Buffer], on_share: Callable[[float], None]
) -> dict[Trainer, str]:
    """Train at once all whose programs and steps agree. Returns why any of them diverged."""
    alike: dict[Any, dict[Trainer, Member]] = defaultdict(dict)
    for trainer in (each for each in buffers if not each.is_finished):
        member = algorithm, state, buffer, _, done = trainer.member(buffers[trainer])
        form, numbers = loop.partition(algorithm, state, buffer)
        leaves, structure = jax.tree.flatten((numbers, state, buffer))
        program = form, structure, tuple(map(np.shape, leaves))
        alike[program, loop.phase_ends(algorithm), done][trainer] = member

    failures: dict[Trainer, str] = {}
    for group in alike.values():
        running, clock = dict(enumerate(group)), time.perf_counter()
        # Those that diverge stay in the program, unheeded, so that it is compiled once.
        for start, count, states, series in loop.updates_together(list(group.values())):
            seconds, sharers = time.perf_counter() - clock, len(running)
            for place, trainer in list(running.items()):
                own = {name: values[place] for name, values in series.items()}
                try:
                    with failing_on_divergence(trainer.folder):
                        state = cache(partial(_one_of, states, place))
                        means = loop.checked_means(own, start, count)
                        trainer.note(start + count, state, means, seconds, sharers)
                except DivergedError as error:
                    failures[running.pop(place)] = str(error)
            on_share(float(np.mean([each.done / each.total for each in buffers])))
            if not running:
                break
            clock = time.perf_counter()
    return failures


@jax.jit
def _one_of(states: Any, place: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[place], states)
