"""Doing a study's runs as Slurm job arrays, through submitit.

Before an array is submitted, a file named as its jobs are lists the runs of each. Slurm's queue
then tells which runs are under way, whenever the process that submitted them was stopped.
"""

import logging
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.sharing import Shared
from offrl.runs.folder import RunFolder
from offrl.runtime.errors import OffrlError, missing_extra
from offrl.runtime.files import read_json, write_json
from offrl.runtime.packing import packed, unpacked
from offrl.study.definition import Resources
from offrl.study.grid import Job
from offrl.study.local import SCRATCH, LocalPlan, record_failure, shared_files
from offrl.study.placement import LARGEST_GROUP, grouped
from offrl.study.sources import Held

LONGEST_ARRAY = 1000
"""Slurm's default limit."""
MOST_TIMEOUTS = 100
LONGEST_WAIT_SECONDS = 30.0

logger = logging.getLogger("offrl")


@dataclass(frozen=True)
class Task:
    """What one Slurm job does. Each run resumes from its own checkpoint."""

    group: bytes
    """Its jobs, packed."""
    scratch: Path
    cpus: int
    group_size: int | None

    def __call__(self) -> None:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.INFO)
        if missing := [job for job in unpacked(self.group) if not job.folder.is_done]:
            try:
                plan = LocalPlan.of(missing, None, self.group_size, self.cpus)
            except OffrlError as error:  # where the command that waits will see it
                for job in missing:
                    record_failure(job, f"{error} Or ask for more under [slurm].")
                raise
            for job, failure in plan.carry_out({}, self.scratch, lambda job: None, progress=True):
                logger.info("%s: %s", job.label, failure or "done")

    def checkpoint(self) -> Any:
        """Has submitit queue the job again when it is pre-empted or out of time."""
        return _submitit().helpers.DelayedSubmission(self)


def require_slurm(study: Path) -> None:
    _submitit()
    if lacking := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
        raise OffrlError(
            f"There is no {lacking[0]} here. Run this on a node that submits to Slurm."
        )
    if set(str(study.absolute())) & set("%\\\n"):
        raise OffrlError(f"Slurm would misread the % or \\ in {study}. Choose another folder.")


def queued(study: Path) -> dict[RunFolder, str]:
    """The runs that Slurm has yet to finish with, and the ids of their jobs."""
    arrays = {file.stem: file for file in (study / "slurm").glob("offrl-*.json")}
    if not arrays or not shutil.which("squeue"):
        return {}
    command = ["squeue", "--all", "--array", "--noheader", "--format=%j %K %i"]
    answer = subprocess.run([*command, "--name", ",".join(arrays)], capture_output=True, text=True)
    if answer.returncode:
        raise OffrlError(
            f"Slurm does not say what is running: {answer.stderr.strip()}. Nothing was cancelled, "
            "and the same command carries on."
        )
    listed = {name: read_json(file) for name, file in arrays.items()}
    runs: dict[RunFolder, str] = {}
    for name, index, job_id in map(str.split, answer.stdout.splitlines()):
        paths = listed[name][int(index) if index.isdigit() else 0]  # one job is no array
        runs |= {RunFolder(study / path): job_id for path in paths}
    return runs


def submit(
    jobs: Sequence[Job], held: Held, study: Path, asked: Resources, group_size: int | None
) -> None:
    submitit, folder = _submitit(), study.absolute() / "slurm"
    jobs = _with_readable_data(jobs, held, study / SCRATCH / uuid.uuid4().hex[:12])
    groups = grouped(jobs, lambda job: group_size or (LARGEST_GROUP if asked.gpus else 1))
    executor = submitit.SlurmExecutor(folder / "logs", max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(
        **asked.model_dump(include={"partition", "account", "qos", "constraint"}),
        time=asked.minutes,
        ntasks_per_node=1,
        cpus_per_task=asked.cpus,
        srun_args=[f"--cpus-per-task={asked.cpus}"],  # Slurm 22.05 to 23.11 do not pass it on
        mem=f"{asked.memory_gb}G",
        gpus_per_node=asked.gpus or None,
        array_parallelism=asked.at_once,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters={"requeue": True},
    )
    folder.mkdir(exist_ok=True)
    for first in range(0, len(groups), LONGEST_ARRAY):
        name, array = f"offrl-{uuid.uuid4().hex[:12]}", groups[first : first + LONGEST_ARRAY]
        paths = [[job.folder.path.relative_to(study).as_posix() for job in each] for each in array]
        write_json(folder / f"{name}.json", paths)
        tasks = [
            Task(
                packed(tuple(map(_anchored, group))),
                folder.parent / SCRATCH / f"{name}-{index}",
                asked.cpus,
                group_size,
            )
            for index, group in enumerate(array)
        ]
        executor.update_parameters(job_name=name)
        try:
            executor.submit_array(tasks)
        except submitit.core.utils.FailedJobError as error:
            raise OffrlError(
                f"Slurm refused the jobs: {str(error).strip()} See the study file's [slurm] table."
            ) from error
        logger.info(
            "Submitted an array of %d, which `scancel --name %s` cancels.", len(array), name
        )


def await_runs(
    jobs: Sequence[Job], study: Path, watch: Callable[[Job], None]
) -> Generator[tuple[Job, str | None]]:
    """Yield each run as it ends, with the reason if it has no result."""
    logger.info("Waiting for %d runs. They go on if you stop this command.", len(jobs))
    waiting, start = list(jobs), time.monotonic()
    while waiting:
        time.sleep(min(1 + (time.monotonic() - start) / 30, LONGEST_WAIT_SECONDS))
        running = queued(study)
        for job in list(waiting):
            watch(job)
            if job.folder not in running:
                waiting.remove(job)
                yield job, None if job.folder.is_done else _why_not_done(job, study)


def _why_not_done(job: Job, study: Path) -> str:
    reason = job.folder.result().get("error", "Its job ended early, or was cancelled.")
    return f"{reason} The logs are in {study / 'slurm' / 'logs'}; the same command resumes."


def _with_readable_data(jobs: Sequence[Job], held: Held, scratch: Path) -> list[Job]:
    """A dataset that is only in this process's memory goes into a file, until the jobs are done."""
    files = shared_files([job for job in jobs if job.source.read is None], held, scratch)
    sources = {x: replace(x, read=partial(_mapped, file)) for x, file in files.items()}
    return [replace(job, source=sources.get(job.source, job.source)) for job in jobs]


def _mapped(file: Shared) -> Dataset:
    return file.mapped()[0]


def _anchored(job: Job) -> Job:
    twin = job.twin and _anchored(job.twin)
    return replace(job, folder=RunFolder(job.folder.path.absolute()), twin=twin)


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise missing_extra("Submitting to Slurm", "slurm") from None
    return submitit
