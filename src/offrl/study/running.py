"""A study from start to finish: plan, train what is missing, report."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from os import PathLike
from pathlib import Path

from offrl.catalog import load_dataset
from offrl.envs.task import import_named_module
from offrl.errors import OffrlError, require_count
from offrl.files import exclusive
from offrl.progress import progress_bar
from offrl.runs import Record, identity, runs_under
from offrl.study.grid import Job, plan, read_study
from offrl.study.report import require_own_outputs, write_report
from offrl.study.results import Comparison
from offrl.study.workers import available_cores, run_jobs

logger = logging.getLogger("offrl")
_load_once = lru_cache(maxsize=1)(load_dataset)


def run_study(
    study: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    workers: int | None = None,
    env: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Do the runs of a study file that `out` lacks, then write its tables and report.

    Workers are spawned processes, so a script must call this under `if __name__ == "__main__"`.
    """
    path = Path(study).expanduser()
    folder = Path(out).expanduser() if out else Path("studies", path.stem)
    workers = available_cores() if workers is None else require_count("workers", workers, least=1)
    jobs = plan(read_study(path), path.parent, folder, env)
    require_own_outputs(folder)
    with exclusive(folder):
        jobs = _reusing_finished(jobs, folder)
        for job in jobs:
            job.folder.require_free_for(job.run.record)
        missing = [job for job in jobs if not job.folder.is_done]
        for job in missing:
            with job.folder.claim(job.run.record):
                pass  # now the report can name the run, even if it never starts
        logger.info("%d runs in %s: %d to do.", len(jobs), folder, len(missing))
        with progress_bar("study", len(missing), shown=progress and bool(missing)) as advance:
            for job, reason in run_jobs(_do, missing, workers, advance):
                _conclude(job, reason)
        planned = [job.folder for job in jobs]
        if others := set(runs_under(folder / "runs")) - set(planned):
            logger.info("%d other runs there are left out; `offrl report` shows all.", len(others))
        return write_report(folder, planned)


def _reusing_finished(jobs: list[Job], folder: Path) -> list[Job]:
    """A finished run counts wherever it lies, as after a setting became an axis."""

    def key(record: Record) -> str:
        return json.dumps([record["data"]["name"], identity(record)], sort_keys=True)

    finished = {key(run.record()): run for run in runs_under(folder / "runs") if run.is_done}
    return [replace(job, folder=finished.get(key(job.run.record), job.folder)) for job in jobs]


def _do(job: Job, report: Callable[[float], None]) -> None:
    data = _load_once(job.source)
    if data.content_hash != job.run.problem.summary["hash"]:
        raise OffrlError(f"{job.source} changed while the study was running.")
    import_named_module(job.env or "")
    job.run.execute(data, job.folder, lambda step: report(step / job.run.algorithm.steps))


def _conclude(job: Job, reason: str | None) -> None:
    if reason is None:
        result = job.folder.result()
        key = "return_mean" if result.get("score") is None else "score"
        outcome = f"{key} {result[key]:.1f}" if key in result else "trained"
        logger.info("%s: %s in %.0f s", job.label, outcome, result["train_seconds"])
        return
    logger.warning("%s failed: %s", job.label, reason)
    with suppress(OffrlError, OSError), job.folder.claim(job.run.record):
        if not job.folder.is_done:
            job.folder.fail(reason)
