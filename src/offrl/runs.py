"""The run folder: the unit of training, and all that a report reads."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.errors import OffrlError
from offrl.files import (
    LOCK_NAME,
    PARTIAL_SUFFIX,
    exclusive,
    read_json,
    require_known_format,
    stamped,
    write_atomically,
    write_json,
)

Record = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def policy_file(self) -> Path:
        return self.path / "policy.safetensors"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    def milestone_file(self, step: int) -> Path:
        return self.path / f"milestone-{step}.safetensors"

    def milestones(self) -> dict[int, Path]:
        """By step, the states that wait to be scored for the learning curve."""
        files = self.path.glob("milestone-*[0-9].safetensors")
        return {int(file.stem.removeprefix("milestone-")): file for file in files}

    def record(self) -> Record:
        """What the run is: method, settings, data, task and versions."""
        record = read_json(self.record_file)
        require_known_format(record, self.record_file)
        return record

    def result(self) -> Record:
        """How it ended; `status` is done, failed or, with no result yet, pending."""
        return read_json(self.result_file) if self.result_file.exists() else {"status": "pending"}

    @property
    def is_done(self) -> bool:
        return self.result()["status"] == "done" and self.policy_file.exists()

    def metrics(self) -> list[Record]:
        if not self.metrics_file.exists():
            return []
        try:
            return [json.loads(line) for line in self.metrics_file.read_bytes().splitlines()]
        except ValueError as error:
            raise OffrlError(f"{self.metrics_file} is damaged: {error}.") from error

    def write_metrics(self, lines: list[Record]) -> None:
        write_atomically(self.metrics_file, "".join(json.dumps(line) + "\n" for line in lines))

    def finish(self, result: Record) -> None:
        write_json(self.result_file, result)

    def fail(self, reason: str) -> None:
        self.finish({"status": "failed", "error": reason})

    def forget_failure(self) -> None:
        """Before the run is tried again."""
        self.result_file.unlink(missing_ok=True)

    def finished_policy(self) -> Path:
        if self.policy_file.exists():
            return self.policy_file
        if not self.record_file.exists():
            found = "is not a run folder" if self.path.exists() else "does not exist"
            raise OffrlError(f"{self.path} {found}. Give the --out folder of `offrl train`.")
        reason = self.result().get("error", "It has not finished; the same command resumes it.")
        raise OffrlError(f"{self.path} has no policy. {reason}")

    @contextmanager
    def claim(self, record: Record) -> Iterator[None]:
        """Hold the folder for the run that `record` describes, never for another's work."""
        self.require_free_for(record)
        with exclusive(self.path):
            self.require_free_for(record)
            if not self._holds_work:
                write_json(self.record_file, stamped(record))
            yield

    def require_free_for(self, record: Record, *, is_promised: bool = False) -> None:
        """A folder with no work in it is free, unless it `is_promised` to a queued job."""
        if self.path.exists() and not self.path.is_dir():
            raise OffrlError(f"{self.path} is a file. Choose a folder for the run.")
        if not self.record_file.exists():
            ours = (LOCK_NAME, self.record_file.name + PARTIAL_SUFFIX)
            if others := sorted(p.name for p in self.path.glob("*") if p.name not in ours):
                raise OffrlError(
                    f"{self.path} holds other files, such as {others[0]}. Choose an empty folder."
                )
            return
        stored = self.record()
        is_taken = self._holds_work or is_promised
        if is_taken and (changes := _changes(identity(stored), identity(record))):
            raise OffrlError(
                f"{self.path} holds another run: {'; '.join(changes)}. Nothing was changed. "
                "Choose another folder, or delete this one."
            )

    @property
    def _holds_work(self) -> bool:
        return self.checkpoint_file.exists() or self.policy_file.exists()


def runs_under(folder: Path) -> list[RunFolder]:
    return [RunFolder(path.parent) for path in sorted(folder.rglob("run.json"))]


def identity(record: Record) -> Record:
    """All that decides a run's result. Names, paths and versions do not."""
    task = record["task"] or {}
    flat = {
        **{key: record[key] for key in ("algorithm", "seed", "eval_episodes")},
        "reward": record["reward"]["name"],
        "data hash": record["data"]["hash"],
        "estimated": record["estimated"],
        "matched feature": record["matched"],
        "fine-tuned from": record.get("finetuned_from"),
        "env": task.get("env"),
        "env settings": task.get("kwargs"),
        "time limit": task.get("max_episode_steps"),
        "reference returns": task.get("reference_returns"),
        **record["settings"],
    }
    return json.loads(json.dumps(flat))  # as stored: tuples become lists


def _changes(stored: Record, wanted: Record) -> list[str]:
    changed = [key for key in wanted if stored.get(key) != wanted[key]]
    if "data hash" in changed:
        return ["it was trained on other data"]
    shown = ["algorithm"] if "algorithm" in changed else changed
    return [f"{key} is {stored.get(key)!r} there, {wanted[key]!r} here" for key in shown]
