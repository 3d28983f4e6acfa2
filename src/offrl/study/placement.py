"""Which runs train as one program, and how many processes fit in memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from offrl.runtime.memory import free_bytes, gigabytes, require_memory
from offrl.study.grid import Job

Group = tuple[Job, ...]

LARGEST_GROUP = 64
USABLE_SHARE = 0.6
"""Of an accelerator's memory. The rest is for what the estimate misses."""
PROCESS_BYTES, BYTES_PER_STEP = 500_000_000, 60
"""What a worker holds beside the shared data and an update."""


def grouped(jobs: Sequence[Job], size: Callable[[Job], int], least: int = 1) -> list[Group]:
    """Runs that differ only in seed, reward or real-valued settings, in groups of even size.

    There are `least` groups or more if there can be, so that no GPU is idle.
    """
    kinds = defaultdict(list)
    for job in jobs:
        fixed = [setting for setting in job.run.algorithm if not isinstance(setting[1], float)]
        kinds[job.source, job.run.name, repr(fixed)].append(job)
    groups = []
    for kind in kinds.values():
        count = max(math.ceil(len(kind) / size(kind[0])), math.ceil(least / len(kinds)))
        groups += [tuple(kind[first::count]) for first in range(min(count, len(kind)))]
    return groups


def room_for(job: Job, update_bytes: int, device_memory: int) -> int:
    """How many such runs fit on an accelerator beside their data."""
    problem = job.run.problem
    each = update_bytes + 12 * problem.summary["steps"]  # its own rewards, returns and rows
    what = f"{job.label} on the device, with its data,"
    advice = "Use a smaller network, batch or dataset."
    require_memory(what, problem.data_bytes + each, advice, device_memory)
    return int(
        min(max((USABLE_SHARE * device_memory - problem.data_bytes) // each, 1), LARGEST_GROUP)
    )


def fitting_workers(update_bytes: Mapping[Job, int], asked: int | None, cores: int) -> int:
    """One per core as far as memory allows. A number that was asked for fits or is refused."""

    def own(job: Job) -> int:
        return PROCESS_BYTES + BYTES_PER_STEP * job.run.problem.summary["steps"] + update_bytes[job]

    largest, free = max(update_bytes, key=own), free_bytes()
    data = max(job.run.problem.data_bytes for job in update_bytes)
    count = min(asked or cores, len(update_bytes))
    if asked is None:
        count = max(1, min(count, (free - data) // own(largest)))
    what = (
        f"With {gigabytes(data)} of data, and {count} × {gigabytes(own(largest))} for workers that "
        f"train {largest.label}, the study"
    )
    advice = "Use fewer --workers." if count > 1 else "Use a smaller network, batch or dataset."
    require_memory(what, data + count * own(largest), advice, free)
    return count
