"""A study's datasets: read once and checked, then handed to each worker that needs one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

from offrl.catalog import load_from
from offrl.data.buffer import on_device
from offrl.data.dataset import Dataset
from offrl.data.declaring import as_summarised
from offrl.data.editing import fraction_of
from offrl.data.sharing import Shared
from offrl.data.steps import Steps
from offrl.experiments.run import Problem
from offrl.runtime.errors import OffrlError


@dataclass(frozen=True)
class Source:
    name: str
    content_hash: str
    read: Callable[[], Dataset] | None = field(compare=False)
    """None for a dataset that only the caller's memory has."""


Held = dict[Source, Dataset]
"""What planning read, and kept so that it need not be read again."""


def reader(
    base: Path, entry: str | Dataset, fraction: float | None
) -> Callable[[], Dataset] | None:
    return partial(_read, base.absolute(), entry, fraction) if isinstance(entry, str) else None


def _read(base: Path, entry: str, fraction: float | None) -> Dataset:
    return fraction_of(load_from(base, entry), fraction)


def read_inputs(source: Source, problem: Problem, held: Held) -> tuple[Dataset, Steps]:
    data = held.get(source)
    if data is None:
        assert source.read is not None
        data = as_summarised(source.read(), problem.summary)
    if data.content_hash != source.content_hash:
        raise OffrlError(f"{source.name} changed while the study was running.")
    return data, Steps.for_training(data, problem.scaling)


def inputs_of(source: Source, problem: Problem, shared: Shared | None) -> tuple[Dataset, Steps]:
    """With the steps on the device. A worker keeps them for its next job."""
    kept = _kept(source)
    if not kept:
        data, steps = shared.mapped() if shared else read_inputs(source, problem, {})
        kept.append((data, on_device(steps)))
    return kept[0]


@lru_cache(maxsize=1)
def _kept(source: Source) -> list[tuple[Dataset, Steps]]:
    """Empty at first, so that one dataset is let go before the next is read."""
    return []
