"""A study from start to finish: plan, train what is missing, report."""

import json
import logging
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path

from offrl.evaluation.objective import ESTIMATE, Objective
from offrl.pages import number
from offrl.runs.code_hash import short_hash
from offrl.runs.folder import RunFolder, runs_under
from offrl.runs.records import Record, differences, identity, provenance
from offrl.runs.tracking import Callback, Tracker
from offrl.runtime.errors import OffrlError, require_count, unknown_name
from offrl.runtime.files import exclusive
from offrl.runtime.workers import worker_count
from offrl.study import slurm
from offrl.study.grid import Job, find_study, plan, read_study
from offrl.study.local import SCRATCH, LocalPlan
from offrl.study.report import require_own_outputs, write_report
from offrl.study.results import Comparison

EXECUTORS = ("local", "slurm")

logger = logging.getLogger("offrl")


def run_study(
    study: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    workers: int | None = None,
    env: str | None = None,
    executor: str = "local",
    group_size: int | None = None,
    tensorboard: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> Comparison:
    """Do the runs of a study, a file or a built-in name, that `out` lacks; then report.

    `callback` is given each run's metrics, as dicts with its `run` and `step`, in this process.
    """
    path = find_study(study)
    folder = Path(out).expanduser() if out else Path("studies", path.stem)
    _check_options(folder, executor, workers, group_size)
    tracker, grid = Tracker(callback, tensorboard), read_study(path)
    jobs = plan(grid, path.parent, folder, env)
    require_own_outputs(folder)

    def watch(job: Job) -> None:
        tracker.catch_up(job.folder, job.label)

    with exclusive(folder), closing(tracker):
        queued = slurm.queued(folder)  # first: a run may finish at any moment
        if not queued:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)  # left by a process that was killed
        jobs = _placed(jobs, folder)
        for job in jobs:
            job.folder.require_free_for(job.run.record, is_promised=job.folder in queued)
        missing = [job for job in jobs if not job.folder.is_done]
        fresh = [job for job in missing if job.folder not in queued]
        logger.info("%d runs in %s: %d to do.", len(jobs), folder, len(missing))

        if missing and executor == "slurm":
            _enrol(fresh)
            slurm.submit(fresh, folder, grid.slurm, group_size)
            _announce(slurm.await_runs(missing, folder, watch))
            if not slurm.queued(folder):
                shutil.rmtree(folder / SCRATCH, ignore_errors=True)  # left by cancelled jobs
        elif fresh != missing:
            raise OffrlError(
                f"Slurm is still at work in {folder}. Add --executor slurm to wait for it, or "
                f"cancel its jobs, such as {min(queued.values())}."
            )
        elif missing:
            local = LocalPlan.of(missing, workers, group_size, worker_count())
            _enrol(missing)
            with closing(local.carry_out(folder / SCRATCH, watch, progress)) as ending:
                _announce(ending)
        for job in jobs:
            watch(job)

        planned = [job.folder for job in jobs]
        if others := set(runs_under(folder / "runs")) - set(planned):
            logger.info("%d other runs there are left out; `offrl report` shows all.", len(others))
        return write_report(folder, planned)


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

    Work from other code or versions stays as it is, and the job goes beside it.
    """

    def key(record: Record) -> str:
        return json.dumps([record["data"]["name"], identity(record)], sort_keys=True)

    made: dict[RunFolder, Record] = {}
    alike, outdated = defaultdict(list), Counter[str]()
    for run in sorted(runs_under(folder / "runs"), key=lambda run: not run.is_done):
        try:
            record = run.record()
        except (OffrlError, OSError):
            made[run] = {"is readable": False}
            continue
        if run.holds_work:
            made[run] = provenance(record)
            alike[key(record)].append(run)

    def place(job: Job) -> RunFolder:
        wanted, path = provenance(record := job.run.record), job.folder.path
        for run in alike[key(record)]:
            if not differences(made[run], wanted):
                return run
        if not (changes := differences(made.get(job.folder, {}), wanted | {"is readable": True})):
            return job.folder
        outdated["; ".join(changes.values())] += 1
        return RunFolder(
            path.parent.with_name(f"{path.parent.name}-{short_hash(wanted)}") / path.name
        )

    placed = [replace(job, folder=place(job)) for job in jobs]
    for reason, count in outdated.items():
        logger.info("%d earlier runs are kept but not used: %s.", count, reason)
    return placed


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
