"""Passing on what run folders log, to a callback and to TensorBoard.

It reads the folders, so it works in the caller's process wherever the runs are trained.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from offrl.runs.folder import RunFolder
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError, missing_extra

Callback = Callable[[Record], object]
"""Is given `step`, that step's new metrics and, in a study, the `run` that they belong to."""


@dataclass
class _Feed:
    writer: Any
    changed: object = None
    passed_on: set[tuple[int, str]] = field(default_factory=set)


class Tracker:
    """Passes on each run's whole log once, so that a tracker started late misses nothing."""

    def __init__(self, callback: Callback | None, tensorboard: bool) -> None:
        if callback is not None and not callable(callback):
            raise OffrlError("callback must be a function, which is given a dict of metrics.")
        self.callback, self.writer_type = callback, _tensorboard_writer() if tensorboard else None
        self.feeds: dict[RunFolder, _Feed] = {}
        self.ended: set[RunFolder] = set()

    def catch_up(self, folder: RunFolder, label: str | None = None) -> None:
        is_wanted = (self.callback or self.writer_type) and folder not in self.ended
        # Without a checkpoint, any log there is that of an earlier attempt with other settings.
        if not is_wanted or not (folder.checkpoint_file.exists() or folder.is_done):
            return
        if folder not in self.feeds:
            self.feeds[folder] = _Feed(self._writer(folder))
        feed, is_done, lines = self.feeds[folder], folder.is_done, []
        with suppress(OffrlError, FileNotFoundError):  # training replaces a damaged log
            changed = folder.metrics_file.stat().st_mtime_ns, is_done
            if changed != feed.changed:
                feed.changed, lines = changed, folder.metrics()
        if is_done:
            result = {key: x for key, x in folder.result().items() if isinstance(x, float)}
            lines[-1:] = [last | result for last in lines[-1:]]
        for line in lines:
            self._pass_on(feed, line, {"run": label} if label else {})
        if is_done:
            self.ended.add(folder)
            del self.feeds[folder]
        if feed.writer and (lines or is_done):
            feed.writer.close() if is_done else feed.writer.flush()

    def close(self) -> None:
        for feed in self.feeds.values():
            if feed.writer:
                feed.writer.close()

    def _pass_on(self, feed: _Feed, line: Record, about: Record) -> None:
        step = line.pop("step")
        new = {k: x for k, x in line.items() if x is not None and (step, k) not in feed.passed_on}
        feed.passed_on.update((step, key) for key in new)
        for key, value in new.items() if feed.writer else ():
            feed.writer.add_scalar(key, value, step)
        if new and self.callback:
            self.callback(about | {"step": step} | new)

    def _writer(self, folder: RunFolder) -> Any:
        if self.writer_type is None:
            return None
        events = folder.path.absolute() / "tensorboard"
        for earlier in events.glob("events.out.tfevents.*"):
            earlier.unlink()
        return self.writer_type(str(events))


def _tensorboard_writer() -> Any:
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise missing_extra("Logging to TensorBoard", "tensorboard") from None
    return Writer
