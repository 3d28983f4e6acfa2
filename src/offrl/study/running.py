"""A study from start to finish: plan, train what is missing, report."""

import json
import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from offrl.envs.given import Env, env_id
from offrl.evaluation.objective import ESTIMATE, Objective
from offrl.experiments.probing import Probe, checked_probe
from offrl.pages import number
from offrl.runs.code_hash import short_hash
from offrl.runs.folder import RunFolder, runs_under
from offrl.runs.records import Record, differences, identity, provenance
from offrl.runs.tracking import Callback, Tracker
from offrl.runtime.errors import OffrlError, require_count, unknown_name
from offrl.runtime.files import exclusive
from offrl.runtime.workers import worker_count
from offrl.study import slurm
from offrl.study.definition import find_study, read_study, study_from
from offrl.study.grid import Grid, Job
from offrl.study.local import SCRATCH, LocalPlan
from offrl.study.outcome import StudyResults
from offrl.study.report import require_own_outputs, write_report
from offrl.study.results import TUNING_FOLDER
from offrl.study.tuning import searches_of, tuned

EXECUTORS = ("local", "slurm")

logger = logging.getLogger("offrl")


def run_study(
    study: Mapping[str, Any] | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    workers: int | None = None,
    env: Env | None = None,
    executor: str = "local",
    group_size: int | None = None,
    tensorboard: bool = False,
    callback: Callback | None = None,
    probe: Probe | None = None,
    progress: bool = True,
) -> StudyResults:
    """Do the runs of a study that the folder `out` lacks, then write its report.

    `study` is a TOML file, a built-in name, or a dict with the same keys. A dict may also hold
    `Dataset` objects, environments, reward functions and classes of your own.
    `callback` is given each run's metrics, as dicts with its `run` and `step`, in this process.
    `probe` is as for `train`, and runs in the workers.
    """
    path = None if isinstance(study, Mapping) else find_study(study)
    if not (out or path):
        raise OffrlError("Give the study a folder, as in run_study({...}, 'results').")
    folder = Path(out).expanduser() if out else Path("studies", path.stem)  # type: ignore[union-attr]
    _check_options(folder, executor, workers, group_size)
    tracker, probe = Tracker(callback, tensorboard), checked_probe(probe)
    asked = read_study(path) if path else study_from(study)  # type: ignore[arg-type]
    env = None if env is None else env_id(env)
    grid = Grid.of(asked, path.parent if path else Path(), env, probe)
    searches, jobs = searches_of(grid), grid.planned(folder)
    require_own_outputs(folder)
    runner = _Runner(grid, folder, executor, workers, group_size, tracker, progress)
    with exclusive(folder), closing(tracker):
        if searches:
            tuning = partial(runner.carry_out, place=folder / TUNING_FOLDER)
            jobs = tuned(grid, searches, folder, tuning).planned(folder)
        planned = [job.folder for job in runner.carry_out(jobs, folder)]
        if others := set(runs_under(folder / "runs")) - set(planned):
            logger.info("%d other runs there are left out; `offrl report` shows all.", len(others))
        return write_report(folder, planned)


@dataclass(frozen=True)
class _Runner:
    grid: Grid
    folder: Path
    executor: str
    workers: int | None
    group_size: int | None
    tracker: Tracker
    progress: bool

    def watch(self, job: Job) -> None:
        self.tracker.catch_up(job.folder, job.label)

    def carry_out(self, jobs: list[Job], place: Path) -> list[Job]:
        """Does those that `place` lacks, and returns each job with the folder that has its run."""
        folder, held, scratch = self.folder, self.grid.held, self.folder / SCRATCH
        queued = slurm.queued(folder)  # first: a run may finish at any moment
        if not queued:
            shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
        jobs = _placed(jobs, place)
        distinct = list({job.folder: job for job in jobs}.values())
        for job in distinct:
            job.folder.require_free_for(job.run.record, is_promised=job.folder in queued)
        missing = [job for job in _with_twins(distinct) if not job.folder.is_done]
        fresh = [job for job in missing if job.folder not in queued]
        logger.info("%d runs in %s: %d to do.", len(distinct), place, len(missing))

        if missing and self.executor == "slurm":
            _enrol(fresh)
            slurm.submit(fresh, held, folder, self.grid.study.slurm, self.group_size)
            _announce(slurm.await_runs(missing, folder, self.watch))
            if not slurm.queued(folder):
                shutil.rmtree(scratch, ignore_errors=True)  # left by cancelled jobs
        elif fresh != missing:
            raise OffrlError(
                f"Slurm is still at work in {folder}. Add --executor slurm to wait for it, or "
                f"cancel its jobs, such as {min(queued.values())}."
            )
        elif missing:
            local = LocalPlan.of(missing, self.workers, self.group_size, worker_count())
            _enrol(missing)
            with closing(local.carry_out(held, scratch, self.watch, self.progress)) as ending:
                _announce(ending)
        for job in distinct:
            job.folder.note_place_in_study(job.run.in_study)
            self.watch(job)
        return jobs


def _check_options(
    folder: Path, executor: str, workers: int | None, group_size: int | None
) -> None:
    if executor not in EXECUTORS:
        raise unknown_name("executor", executor, EXECUTORS)
    for name, count in (("workers", workers), ("group_size", group_size)):
        if count is not None:
            require_count(name, count, least=1)
    if executor == "slurm":
        if workers:
            raise OffrlError("With Slurm, set at_once and cpus under [slurm], not workers.")
        slurm.require_slurm(folder)


def _enrol(jobs: list[Job]) -> None:
    """Now the report can name each run, even if it never starts."""
    for job in jobs:
        with job.folder.claim(job.run.record):
            if not job.folder.is_done:
                job.folder.forget_failure()


def _placed(jobs: list[Job], folder: Path) -> list[Job]:
    """Each job in a folder whose work would come out the same, wherever that lies.

    Work from other settings, data, code or versions stays as it is, and the job goes beside it.
    """

    def key(record: Record) -> str:
        return json.dumps([record["data"]["name"], identity(record)], sort_keys=True)

    made, asked = dict[RunFolder, Record](), dict[RunFolder, Record]()
    alike, outdated = defaultdict(list), Counter[str]()
    for run in sorted(runs_under(folder / "runs"), key=lambda run: not run.is_done):
        try:
            record = run.record()
        except (OffrlError, OSError):
            made[run] = {"is readable": False}
            continue
        if run.holds_work:
            made[run] = provenance(record)
            asked[run] = identity(record)
            alike[key(record)].append(run)

    def place(job: Job) -> RunFolder:
        wanted, path = provenance(record := job.run.record), job.folder.path
        for run in alike[key(record)]:
            if not differences(made[run], wanted):
                return run
        changes = differences(made.get(job.folder, {}), wanted | {"is readable": True})
        changes = changes or differences(asked.get(job.folder, {}), identity(record))
        if not changes:
            return job.folder
        outdated["; ".join(changes.values())] += 1
        mark = short_hash((wanted, identity(record)))
        return RunFolder(path.parent.with_name(f"{path.parent.name}-{mark}") / path.name)

    placed = [replace(job, folder=place(job)) for job in jobs]
    for reason, count in outdated.items():
        logger.info("%d earlier runs are kept but not used: %s.", count, reason)
    return placed


def _with_twins(jobs: list[Job]) -> Iterator[Job]:
    """Of runs that differ only in a reward that they ignore, one trains and the others copy it."""
    first: dict[Any, Job] = {}
    for job in sorted(jobs, key=lambda job: not job.folder.is_done):
        run = job.run
        twin = first.setdefault((run.problem, run.algorithm, run.seed), job)
        is_copy = not (run.algorithm.needs_rewards or run.algorithm.conditioning or twin is job)
        yield replace(job, twin=twin) if is_copy else job


def _announce(ending: Iterable[tuple[Job, str | None]]) -> None:
    for job, failure in ending:
        if failure:
            logger.warning("%s failed: %s", job.label, failure)
            continue
        result, measure = job.folder.result(), Objective.of(job.folder.record()).measure
        value = measure.of(result)
        outcome = "trained" if value is None else f"{number(value)} ({measure.unit})"
        if measure == ESTIMATE:
            outcome += f", 90% interval {number(result['low'])} to {number(result['high'])},"
        seconds, device = result["train_seconds"], result["device"]
        logger.info("%s: %s in %.0f s on %s", job.label, outcome, seconds, device)
        if fault := result.get("critic_warning"):
            logger.warning("%s: %s", job.label, fault)
