"""Running jobs in one single-threaded process per core.

Workers are fresh interpreters that never import the caller's script, so a script needs no
`__main__` guard. Jobs travel by cloudpickle, which carries what that script defines.
"""

import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar

from offrl.runtime.devices import (
    Environment,
    collect_garbage_seldom,
    keeping_compiled,
    mend_compiled_on_warning,
)
from offrl.runtime.errors import OffrlError, require_count, users_traceback
from offrl.runtime.files import DiskFullError
from offrl.runtime.packing import packed, unpacked

JobT = TypeVar("JobT")
Work = Callable[[JobT, Callable[[float], None]], Any]
"""Does one job, calling its second argument with the share done so far."""

# One thread whatever the number of workers, since the thread count can change rounding.
_ONE_THREAD = {"PJRT_NPROC": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_SHARE_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_ENDINGS = {-9: " It was killed, perhaps for lack of memory.", -15: " It was told to stop."}

logger = logging.getLogger("offrl")


@dataclass(frozen=True)
class Outcome(Generic[JobT]):
    job: JobT
    value: Any = None
    failure: str | None = None


def worker_count(asked: int | None = None) -> int:
    if asked is not None:
        return require_count("workers", asked, least=1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """For work that is split within one process. A worker's other cores are other workers'."""
    return 1 if os.environ.get("PJRT_NPROC") == "1" else worker_count()


class _Worker:
    def __init__(self, place: Environment, messages: queue.Queue) -> None:
        import_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        defaults = _SHARE_THE_GPU | keeping_compiled()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=defaults | dict(os.environ) | _ONE_THREAD | import_path | place,
            process_group=0,  # Ctrl-C is the parent's to handle
        )
        self.listener = threading.Thread(target=self._listen, args=(messages,), daemon=True)
        self.listener.start()

    def _listen(self, messages: queue.Queue) -> None:
        assert self.process.stdout is not None
        for message in _received(self.process.stdout):
            messages.put((self, *message))
        code = self.process.wait()
        hint = _ENDINGS.get(code, "")
        messages.put((self, "died", f"Its process ended with exit code {code}.{hint}"))

    def give(self, work: Work, job: Any) -> None:
        assert self.process.stdin is not None
        order = packed((work, job))
        with suppress(OSError):  # if it has died, the listener says so
            _send(self.process.stdin, order)

    def stop(self) -> None:
        self.process.kill()
        self.listener.join()
        with suppress(OSError), self.process:
            pass  # closes its pipes


class Pool:
    """Lanes of workers, each lane with its own queue. A failure harms no other job.

    A lane lists the environment of each of its workers. They start when they are needed, and stay
    alive between jobs, so that each compiles a method only once.
    """

    def __init__(self, lanes: Mapping[str, Sequence[Environment]]) -> None:
        self.lanes, self.messages = lanes, queue.Queue[tuple[_Worker, str, Any]]()
        self.waiting: dict[str, deque[tuple[Work, Any]]] = {lane: deque() for lane in lanes}
        self.workers: dict[tuple[str, int], _Worker] = {}
        self.busy: dict[_Worker, Any] = {}

    def add(self, lane: str, work: Work, job: Any) -> None:
        """Also while `outcomes` is being read."""
        self.waiting[lane].append((work, job))

    def outcomes(self, on_share: Callable[[Any, float], None]) -> Iterator[Outcome]:
        while self._hand_out():
            worker, kind, content = self.messages.get()
            if kind == "disk full":  # every other job would fail alike
                raise DiskFullError(content)
            if kind == "log":
                logger.log(content[0], "%s", content[1])
                continue
            if kind == "died":
                worker.stop()
                self.workers = {k: each for k, each in self.workers.items() if each is not worker}
            if kind == "share":
                on_share(self.busy[worker], content)
            elif worker in self.busy:
                job = self.busy.pop(worker)
                yield Outcome(job, content) if kind == "done" else Outcome(job, failure=content)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.stop()

    def _hand_out(self) -> bool:
        for lane, places in self.lanes.items():
            for seat, place in enumerate(places):
                if self.waiting[lane] and self.workers.get((lane, seat)) not in self.busy:
                    if (lane, seat) not in self.workers:
                        self.workers[lane, seat] = _Worker(place, self.messages)
                    work, job = self.waiting[lane].popleft()
                    self.busy[self.workers[lane, seat]] = job
                    self.workers[lane, seat].give(work, job)
        return bool(self.busy)


def run_jobs(work: Work[JobT], jobs: Sequence[JobT], workers: int) -> Iterator[Outcome[JobT]]:
    """Yield each job's outcome as it ends."""
    with closing(Pool({"all": [{}] * min(workers, len(jobs))})) as pool:
        for job in jobs:
            pool.add("all", work, job)
        yield from pool.outcomes(lambda job, share: None)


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
    # On Windows, importing NumPy hangs while another thread waits on standard input itself.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    orders: queue.Queue[bytes] = queue.Queue()
    reported = 0.0

    def take_orders() -> None:
        for order in _received(requests):
            orders.put(order)
        # The parent is gone. An orphan would keep its run locked against the command that resumes.
        os._exit(1)

    def report(share: float) -> None:
        nonlocal reported
        if time.monotonic() - reported > 0.5:
            reported = time.monotonic()
            _send(replies, ("share", share))

    class Forwarding(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            _send(replies, ("log", (record.levelno, self.format(record))))

    logger.handlers, logger.propagate = [Forwarding()], False
    logger.setLevel(logging.INFO)
    mend_compiled_on_warning()
    collect_garbage_seldom()
    threading.Thread(target=take_orders, daemon=True).start()
    while True:
        try:
            work, job = unpacked(orders.get())
            reply = "done", work(job, report)
        except DiskFullError as error:
            reply = "disk full", str(error)
        except OffrlError as error:
            if own := users_traceback(error):
                logger.error("%s", own)
            reply = "failed", str(error)
        except Exception as error:
            # A lack of memory is no bug: a group of runs meets it in finding its size.
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                logger.exception("A job met an unexpected error.")
            reply = "failed", f"{type(error).__name__}: {error}"
        _send(replies, reply)


if __name__ == "__main__":
    _serve()
