"""Staying within the limits on memory, past which the system would kill the process."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from offrl.runtime.errors import OffrlError

ROOM_FOR_DATA = 1.5
"""Times its own size."""
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

OWN_MAPPINGS, MOST_MAPPINGS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def free_bytes() -> int:
    own = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(x - own for x in _limits())]))


def require_memory(what: str, size: float, advice: str, free: float | None = None) -> None:
    if size > (free := free_bytes() if free is None else free):
        raise OffrlError(
            f"{what} needs about {gigabytes(size)} of memory, and {gigabytes(free)} is free. "
            + advice
        )


def make_room_for_programs() -> None:
    """Forget compiled programs before they use up Linux's memory mappings, which is a crash.

    One method's programs take about a thousand, of some 65,000.
    """
    if MOST_MAPPINGS.exists() and (
        OWN_MAPPINGS.read_bytes().count(b"\n") > int(MOST_MAPPINGS.read_text()) / 2
    ):
        import jax  # not above, since reading data needs none

        jax.clear_caches()


def _limits() -> Iterator[int]:
    """Those of a container or a Slurm job, which the machine's own figures do not show."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        for part in (Path(group), *Path(group).parents):
            file = GROUPS / controllers / part.relative_to("/") / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)
