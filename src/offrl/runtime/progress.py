"""Progress on standard error: a bar in a terminal, and a line per tenth in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress_bar(label: str, total: float, *, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields a function to call with the work done so far."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[left]}"),
        console=console,
        disable=not (shown and console.is_terminal),
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total, left="")
    first: tuple[float, float] | None = None  # the pace is measured after compiling or resuming
    tenths, logged_at = 0, time.monotonic()

    def advance(done: float) -> None:
        nonlocal first, tenths, logged_at
        now = time.monotonic()
        first = first or (now, done)
        left = ""
        if first[1] < done < total:
            left = f"{duration((now - first[0]) * (total - done) / (done - first[1]))} left"
        bar.update(task, completed=done, left=left)
        is_news = left and 10 * done // total > tenths and now - logged_at > 3
        if shown and not console.is_terminal and is_news:
            tenths, logged_at = int(10 * done // total), now
            console.print(f"{label}: {done / total:.0%}, {left}")

    with bar if not bar.disable else nullcontext():
        yield advance
