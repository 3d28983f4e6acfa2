"""The data of a worker's job, which it maps or reads once."""

from functools import lru_cache
from pathlib import Path

from offrl.catalog import load_from
from offrl.data.buffer import on_device
from offrl.data.dataset import Dataset
from offrl.data.declaring import as_summarised
from offrl.data.sharing import Shared
from offrl.data.steps import Steps
from offrl.runtime.errors import OffrlError
from offrl.study.grid import Job


def inputs_of(job: Job, shared: Shared | None) -> tuple[Dataset, Steps]:
    """With the steps on the device. A worker keeps them for its next job."""
    kept = _kept(job.source)
    if not kept:
        data, steps = shared.mapped() if shared else read_inputs(job)
        kept.append((data, on_device(steps)))
    return kept[0]


@lru_cache(maxsize=1)
def _kept(source: tuple[Path, str]) -> list[tuple[Dataset, Steps]]:
    """Empty at first, so that one dataset is let go before the next is read."""
    return []


def read_inputs(job: Job) -> tuple[Dataset, Steps]:
    problem = job.run.problem
    data = as_summarised(load_from(*job.source), problem.summary)
    if data.content_hash != problem.summary["hash"]:
        raise OffrlError(f"{job.source[1]} changed while the study was running.")
    return data, Steps.for_training(data, problem.scaling)
