"""One copy of a dataset for all workers: its arrays lie in a file that each of them maps."""

import pickle
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from offrl.catalog import load_from
from offrl.data.blocks import ALIGNMENT
from offrl.data.buffer import on_device
from offrl.data.dataset import Dataset
from offrl.data.declaring import as_summarised
from offrl.data.steps import Steps
from offrl.runtime.errors import OffrlError
from offrl.runtime.files import needing_room
from offrl.study.grid import Job


@dataclass(frozen=True)
class Shared:
    file: Path
    """Bare numbers. What they mean is in `skeleton`, which never leaves memory."""
    skeleton: bytes
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, job: Job, file: Path) -> "Shared":
        arrays: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps(_read(job), 5, buffer_callback=arrays.append)
        # By address, since the steps of large data are views of the dataset's own arrays.
        places = [(np.frombuffer(each.raw(), "B").ctypes.data, len(each.raw())) for each in arrays]
        spans = {}
        with needing_room(file), file.open("wb") as stream:
            for place, array in dict(zip(places, arrays, strict=True)).items():
                stream.write(bytes(-stream.tell() % ALIGNMENT))
                spans[place] = stream.tell(), stream.write(array.raw())
        return cls(file, skeleton, tuple(spans[place] for place in places))

    def mapped(self) -> tuple[Dataset, Steps]:
        whole = np.memmap(self.file, np.uint8, "r").data
        return pickle.loads(self.skeleton, buffers=(whole[a : a + n] for a, n in self.spans))


def inputs_of(job: Job, shared: Shared | None) -> tuple[Dataset, Steps]:
    """With the steps on the device. A worker keeps them for its next job."""
    kept = _kept(job.source)
    if not kept:
        data, steps = shared.mapped() if shared else _read(job)
        kept.append((data, on_device(steps)))
    return kept[0]


@lru_cache(maxsize=1)
def _kept(source: tuple[Path, str]) -> list[tuple[Dataset, Steps]]:
    """Empty at first, so that one dataset is let go before the next is read."""
    return []


def _read(job: Job) -> tuple[Dataset, Steps]:
    problem = job.run.problem
    data = as_summarised(load_from(*job.source), problem.summary)
    if data.content_hash != problem.summary["hash"]:
        raise OffrlError(f"{job.source[1]} changed while the study was running.")
    return data, Steps.for_training(data, problem.scaling)
