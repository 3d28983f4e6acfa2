"""Doing a study's runs on this machine.

On a CPU, each worker takes a run from start to finish. On accelerators, each device trains a group
of runs as one program and leaves their checkpoints, which the CPU workers then score.
"""

import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from offrl.data.sharing import Shared
from offrl.envs.task import register_in_worker
from offrl.runtime.devices import CPU_ONLY, each_gpu, with_advice
from offrl.runtime.errors import OffrlError
from offrl.runtime.progress import duration, progress_bar
from offrl.runtime.workers import Outcome, Pool
from offrl.study.forecast import forecast
from offrl.study.grid import Job
from offrl.study.placement import LARGEST_GROUP, Group, fitting_workers, grouped, room_for
from offrl.study.sources import Held, Source, inputs_of, read_inputs
from offrl.training.trainer import fit_together

SCRATCH = ".shared-data"
"""In a study's folder."""

Report = Callable[[float], None]
Sharing = dict[Source, Shared]

logger = logging.getLogger("offrl")


@dataclass(frozen=True)
class LocalPlan:
    seconds: dict[Job, float]
    groups: list[Group]
    """Empty where each run trains alone."""
    gpus: int
    workers: int

    @classmethod
    def of(
        cls, jobs: Sequence[Job], workers: int | None, group_size: int | None, cores: int
    ) -> "LocalPlan":
        """Refuses what cannot fit in memory, and says what to expect."""
        expected = forecast([job.run for job in jobs])
        needs, room = dict(zip(jobs, expected.needs, strict=True)), expected.device_memory

        is_accelerated = expected.device != "cpu"

        def size(job: Job) -> int:
            # Where a device does not tell its memory, halving finds the size.
            fitting = room_for(job, needs[job].memory, room) if room else LARGEST_GROUP
            return group_size or fitting

        devices = max(expected.gpus, 1)
        trained = [job for job in jobs if not job.twin]
        groups = grouped(trained, size, devices) if is_accelerated or (group_size or 1) > 1 else []
        on_host = 0 if is_accelerated else max(map(len, groups), default=1)
        workers = fitting_workers(
            {job: on_host * needs[job].memory for job in jobs}, workers, cores
        )
        seconds = {
            job: x.training_seconds * (not job.twin) + x.other_seconds for job, x in needs.items()
        }
        device, cores = with_advice(expected.device), min(workers, cores)
        if groups:
            text = "Training in groups of up to %d on %d × %s. CPU workers for scoring: %d."
            logger.info(text, max(map(len, groups)), devices, device, workers)
        else:
            total = duration(max(sum(seconds.values()) / cores, *seconds.values()))
            logger.info("Expect about %s on %s, %d at a time.", total, device, workers)
        return cls(seconds, groups, expected.gpus, workers)

    def carry_out(
        self, held: Held, scratch: Path, watch: Callable[[Job], None], progress: bool
    ) -> Generator[tuple[Job, str | None]]:
        """Yield each run as it ends, with the reason if it failed. `watch` follows the others."""
        lanes = {"devices": each_gpu(self.gpus) or [{}], "cores": [CPU_ONLY] * self.workers}
        done, is_shared = dict.fromkeys(self.seconds, 0.0), bool(self.groups) or self.workers > 1
        with (
            _sharing([x for x in done if is_shared or x.source in held], held, scratch) as sharing,
            closing(Pool(lanes)) as pool,
            progress_bar("study", sum(self.seconds.values()), shown=progress) as advance,
        ):

            def on_share(task: Job | Group, share: float) -> None:
                for job in task if isinstance(task, tuple) else [task]:
                    done[job] = share * self.seconds[job]
                    watch(job)
                advance(sum(done.values()))

            alone, together = partial(_do, sharing), partial(_train_together, sharing)
            for group in self.groups:
                pool.add("devices", together, group)
            waiting = defaultdict(list)
            for job in done:
                if job.twin in done:
                    waiting[job.twin].append(job)
                elif job.twin or not self.groups:
                    pool.add("cores", alone, job)
            for outcome in pool.outcomes(on_share):
                ended, trained, smaller = _sorted_out(outcome)
                for job in [*trained, *(copy for each in ended for copy in waiting.pop(each, ()))]:
                    pool.add("cores", alone, job)
                for group in smaller:
                    pool.add("devices", together, group)
                for job, reason in ended.items():
                    record_failure(job, reason)
                    on_share(job, 1.0)
                    yield job, reason


def _sorted_out(outcome: Outcome) -> tuple[dict[Job, str | None], list[Job], list[Group]]:
    """The runs that have ended, those to be scored, and groups to try again."""
    task, failure = outcome.job, outcome.failure
    if isinstance(task, Job):
        return {task: failure}, [], []
    if failure is None:
        diverged = {job: why for job, why in zip(task, outcome.value, strict=True) if why}
        return diverged, [job for job in task if job not in diverged], []
    if len(task) == 1:
        return {task[0]: failure}, [], []
    # Halving cures a lack of memory, and in the end singles out a run that is at fault.
    logger.warning("A group of %d runs goes on in halves: %s", len(task), failure)
    return {}, [], [task[: len(task) // 2], task[len(task) // 2 :]]


def record_failure(job: Job, failure: str | None) -> None:
    if failure:
        with suppress(OffrlError, OSError), job.folder.claim(job.run.record):
            if not job.folder.is_done:
                job.folder.fail(failure)


def shared_files(jobs: Sequence[Job], held: Held, scratch: Path) -> Sharing:
    sharing, problems = {}, {job.source: job.run.problem for job in jobs}
    for number, (source, problem) in enumerate(problems.items()):
        scratch.mkdir(parents=True, exist_ok=True)
        file = scratch.absolute() / str(number)
        sharing[source] = Shared.of(*read_inputs(source, problem, held), file)
    return sharing


@contextmanager
def _sharing(jobs: list[Job], held: Held, scratch: Path) -> Iterator[Sharing]:
    try:
        yield shared_files(jobs, held, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _do(sharing: Sharing, job: Job, report: Report) -> None:
    job.run.require_same_code()
    data, steps = inputs_of(job.source, job.run.problem, sharing.get(job.source))
    if job.env_spec:
        register_in_worker(job.env_spec)
    donor = (job.twin.run, job.twin.folder) if job.twin and job.twin.folder.is_done else None
    total = job.run.algorithm.steps
    job.run.execute(data, job.folder, lambda step: report(step / total), steps, donor)


def _train_together(sharing: Sharing, group: Group, report: Report) -> list[str | None]:
    """For each run, why it diverged, if it did."""
    group[0].run.require_same_code()
    data, steps = inputs_of(group[0].source, group[0].run.problem, sharing[group[0].source])
    with ExitStack() as stack:
        buffers = {}
        for job in group:
            run, folder = job.run, job.folder
            stack.enter_context(folder.claim(run.record))
            prepared = run.prepared(data, steps)
            trainer = run.trainer(prepared, folder, leaves_milestones=run.objective.has_curve)
            buffers[trainer] = prepared.buffer
        failures = fit_together(buffers, report)
    return [failures.get(trainer) for trainer in buffers]
