"""Running jobs in one single-threaded process per core.

Workers are fresh interpreters that never import the caller's script, so a script needs no
`__main__` guard. Jobs travel by cloudpickle, which carries what that script defines.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar

import cloudpickle

from offrl.errors import OffrlError, require_count

JobT = TypeVar("JobT")
Work = Callable[[JobT, Callable[[float], None]], Any]
"""Does one job, calling its second argument with the share done so far."""

# One thread whatever the number of workers, since the thread count can change rounding.
_ONE_THREAD = {"PJRT_NPROC": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_SHARE_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclass(frozen=True)
class Outcome(Generic[JobT]):
    job: JobT
    value: Any = None
    failure: str | None = None


def worker_count(asked: int | None = None) -> int:
    if asked is not None:
        return require_count("workers", asked, least=1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self, messages: queue.Queue) -> None:
        import_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_SHARE_THE_GPU | dict(os.environ) | _ONE_THREAD | import_path,
            process_group=0,  # Ctrl-C is the parent's to handle
        )
        self.listener = threading.Thread(target=self._listen, args=(messages,), daemon=True)
        self.listener.start()

    def _listen(self, messages: queue.Queue) -> None:
        assert self.process.stdout is not None
        for message in _received(self.process.stdout):
            messages.put((self, *message))
        code = self.process.wait()
        hint = " It was killed, perhaps for lack of memory." if code == -9 else ""
        messages.put((self, "died", f"Its process ended with exit code {code}.{hint}"))

    def give(self, work: Work, job: Any) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):  # if it has died, the listener says so
            _send(self.process.stdin, cloudpickle.dumps((work, job)))

    def stop(self) -> None:
        self.process.kill()
        self.listener.join()
        with suppress(OSError), self.process:
            pass  # closes its pipes


def run_jobs(
    work: Work[JobT],
    jobs: Sequence[JobT],
    workers: int,
    on_share: Callable[[JobT, float], None] = lambda job, share: None,
) -> Iterator[Outcome[JobT]]:
    """Yield each job's outcome as it ends. A failure harms no other job.

    Workers stay alive between jobs, so that each compiles a method only once.
    """
    waiting, messages = deque(jobs), queue.Queue[tuple[_Worker, str, Any]]()
    started: list[_Worker] = []
    idle: list[_Worker] = []
    busy: dict[_Worker, JobT] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                if not idle:
                    started.append(_Worker(messages))
                    idle.append(started[-1])
                worker = idle.pop()
                busy[worker] = waiting.popleft()
                worker.give(work, busy[worker])
            worker, kind, content = messages.get()
            if worker not in busy:  # it died while idle
                idle.remove(worker)
            elif kind == "share":
                on_share(busy[worker], content)
            else:
                job = busy.pop(worker)
                idle += [] if kind == "died" else [worker]
                on_share(job, 1.0)
                yield Outcome(job, content) if kind == "done" else Outcome(job, failure=content)
    finally:
        for worker in started:
            worker.stop()


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _received(pipe: IO[bytes]) -> Iterator[Any]:
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a job prints must not mix with the replies
    orders: queue.Queue[bytes] = queue.Queue()
    reported = 0.0

    def take_orders() -> None:
        for order in _received(sys.stdin.buffer):
            orders.put(order)
        # The parent is gone. An orphan would keep its run locked against the command that resumes.
        os._exit(1)

    def report(share: float) -> None:
        nonlocal reported
        if time.monotonic() - reported > 0.5:
            reported = time.monotonic()
            _send(replies, ("share", share))

    threading.Thread(target=take_orders, daemon=True).start()
    while True:
        try:
            work, job = pickle.loads(orders.get())
            reply = "done", work(job, report)
        except OffrlError as error:
            reply = "failed", str(error)
        except Exception as error:
            reply = "failed", f"{type(error).__name__}: {error}"
        _send(replies, reply)


if __name__ == "__main__":
    _serve()
