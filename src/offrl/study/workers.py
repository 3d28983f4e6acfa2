"""Running jobs in one single-threaded process per core."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from offrl.errors import OffrlError

JobT = TypeVar("JobT")
Work = Callable[[JobT, Callable[[float], None]], None]
"""Does one job, calling its second argument with the share done so far."""


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker(Generic[JobT]):
    def __init__(self, work: Work[JobT]) -> None:
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.job: JobT | None = None
        self.share = 0.0

    def receive(self) -> tuple[str, Any]:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode
            hint = " It was killed, perhaps for lack of memory." if code == -9 else ""
            return "ended", f"Its process ended with exit code {code}.{hint}"

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_jobs(
    work: Work[JobT], jobs: Sequence[JobT], workers: int, on_progress: Callable[[float], None]
) -> Iterator[tuple[JobT, str | None]]:
    """Yield each job as it ends, with the reason if it failed. A failure harms no other job.

    Workers stay alive between jobs, so that each compiles a method only once.
    """
    waiting, ended = deque(jobs), 0
    pool: list[_Worker[JobT]] = []
    try:
        while ended < len(jobs):
            pool = [each for each in pool if each.job is not None or each.process.is_alive()]
            pool += [_Worker(work) for _ in range(min(workers - len(pool), len(waiting)))]
            for worker in pool:
                if worker.job is None and waiting:
                    worker.job = waiting.popleft()
                    with suppress(OSError):  # if it has died, receiving will say so
                        worker.pipe.send(worker.job)
            busy = {worker.pipe: worker for worker in pool if worker.job is not None}
            for pipe in wait(list(busy)):
                worker = busy[pipe]  # type: ignore[index]
                kind, content = worker.receive()
                if kind == "share":
                    worker.share = content
                    on_progress(ended + sum(each.share for each in pool))
                elif (job := worker.job) is not None:
                    worker.job, worker.share, ended = None, 0.0, ended + 1
                    yield job, content
    finally:
        for worker in pool:
            worker.stop()


def _serve(work: Work[JobT], pipe: Connection) -> None:
    # One thread whatever the number of workers, since the thread count can change rounding.
    os.environ["PJRT_NPROC"] = "1"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reported = 0.0

    def report(share: float) -> None:
        nonlocal reported
        if time.monotonic() - reported > 0.5:
            reported = time.monotonic()
            pipe.send(("share", share))

    with suppress(EOFError, OSError):
        while True:
            job, reason = pipe.recv(), None
            try:
                work(job, report)
            except OffrlError as error:
                reason = str(error)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
            pipe.send(("ended", reason))


def _exit_with_parent() -> None:
    """An orphan would keep its run folder locked against the command that resumes it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
