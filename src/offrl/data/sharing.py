"""One copy of a dataset for all workers: its arrays lie in a file that each of them maps."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offrl.data.blocks import ALIGNMENT
from offrl.data.dataset import Dataset
from offrl.data.steps import Steps
from offrl.runtime.files import needing_room


@dataclass(frozen=True)
class Shared:
    file: Path
    """Bare numbers. What they mean is in `skeleton`, which never leaves memory."""
    skeleton: bytes
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, data: Dataset, steps: Steps, file: Path) -> "Shared":
        arrays: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps((data, steps), 5, buffer_callback=arrays.append)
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
