"""The run folder: the unit of training, and all that a report reads."""

import json
import logging
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from offrl.runs import records
from offrl.runs.records import Record, differences, identity, provenance, require_shape
from offrl.runtime.errors import OffrlError
from offrl.runtime.files import (
    LOCK_NAME,
    PARTIAL_SUFFIX,
    exclusive,
    read_json,
    require_known_format,
    stamped,
    write_atomically,
    write_json,
)
from offrl.runtime.migrations import with_later_settings

logger = logging.getLogger("offrl")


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

    @property
    def selection_file(self) -> Path:
        """Only in a run of `offrl improve`, whose candidates are runs in a folder of their own."""
        return self.path / "selection.json"

    @property
    def traceback_file(self) -> Path:
        return self.path / "traceback.txt"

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
        require_shape(records.RunShape, record, self.record_file)
        return with_later_settings(record)

    def result(self) -> Record:
        """How it ended; `status` is done, failed or, with no result yet, pending."""
        if not self.result_file.exists():
            return {"status": "pending"}
        result = read_json(self.result_file)
        has_failed = isinstance(result, dict) and result.get("status") == "failed"
        shape = records.FailureShape if has_failed else records.ResultShape
        require_shape(shape, result, self.result_file)
        if result.keys() & records.EstimateShape.model_fields.keys():
            require_shape(records.EstimateShape, result, self.result_file)
        if result.keys() & {"wasserstein", "targets"}:
            require_shape(records.MatchShape, result, self.result_file)
        return result

    @property
    def is_done(self) -> bool:
        """A damaged result is worked out again, from the checkpoint."""
        with suppress(OffrlError):
            return self.result()["status"] == "done" and self.policy_file.exists()
        return False

    @property
    def holds_work(self) -> bool:
        return self.checkpoint_file.exists() or self.policy_file.exists()

    def metrics(self, key: str = "") -> list[Record]:
        """With `key`, only the lines that have it, and the last."""
        if not (file := self.metrics_file).exists():
            return []
        texts, word = file.read_bytes().splitlines(), key.encode()
        try:
            lines = [*map(json.loads, [text for text in texts[:-1] if word in text] + texts[-1:])]
        except (ValueError, RecursionError) as error:
            raise OffrlError(f"{file} is damaged: {error}.") from error
        for line in lines:
            require_shape(records.LineShape, line, file)
        return lines

    def write_metrics(self, lines: list[Record]) -> None:
        write_atomically(self.metrics_file, "".join(json.dumps(line) + "\n" for line in lines))

    def finish(self, result: Record) -> None:
        write_json(self.result_file, result)
        if result["status"] == "done":
            self.traceback_file.unlink(missing_ok=True)

    def fail(self, reason: str) -> None:
        self.finish({"status": "failed", "error": without_paths(reason)})

    def forget_failure(self) -> None:
        """Before the run is tried again."""
        self.result_file.unlink(missing_ok=True)

    def finished_policy(self) -> Path:
        if self.policy_file.exists():
            return self.policy_file
        if not (self.record_file.exists() or self.selection_file.exists()):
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
            if not self.holds_work:
                write_json(self.record_file, stamped(record))
            else:
                self._note_other_versions(record)
            try:
                yield
            except Exception:
                with suppress(OffrlError, OSError):  # as when the disk is full
                    write_atomically(self.traceback_file, without_paths(traceback.format_exc()))
                raise

    def note_place_in_study(self, in_study: Record) -> None:
        """A run is reused by studies that label it otherwise, or came to its settings otherwise."""
        stored = read_json(self.record_file)
        searched = {key: x for key, x in stored.get("study", {}).items() if key == "tuning"}
        in_study = searched | in_study  # writing in the winner does not undo the search
        if stored.get("study", {}) != in_study:
            write_json(self.record_file, stored | {"study": in_study})

    def _note_other_versions(self, record: Record) -> None:
        """An upgrade does not cost a run its work, but then the run is like no other."""
        stored, wanted = self.record(), provenance(record)
        changes = differences(provenance(stored), wanted)
        changes.pop("resumed with", None)
        if changes:
            logger.warning("%s was made otherwise: %s.", self.path, "; ".join(changes.values()))
        if changes and not self.is_done:
            stored["resumed_with"] = {key: wanted[key] for key in changes}
            write_json(self.record_file, stored)

    def require_empty(self, first_file: Path) -> None:
        """Of all but what a process leaves if it is killed before it has written `first_file`."""
        if self.path.exists() and not self.path.is_dir():
            raise OffrlError(f"{self.path} is a file. Choose a folder for the run.")
        ours = (LOCK_NAME, first_file.name + PARTIAL_SUFFIX)
        if others := sorted(p.name for p in self.path.glob("*") if p.name not in ours):
            raise OffrlError(
                f"{self.path} holds other files, such as {others[0]}. Choose an empty folder."
            )

    def require_free_for(self, record: Record, *, is_promised: bool = False) -> None:
        """A folder with no work in it is free, unless it `is_promised` to a queued job."""
        if not self.record_file.exists():
            self.require_empty(self.record_file)
            return
        stored = self.record()
        if (self.holds_work or is_promised) and (changes := _obstacles(stored, record)):
            raise OffrlError(
                f"{self.path} holds another run: {'; '.join(changes)}. Nothing was changed. "
                "Choose another folder, or delete this one."
            )


def runs_under(folder: Path) -> list[RunFolder]:
    """Without the candidates of any run of `offrl improve` in it."""
    runs = (RunFolder(path.parent) for path in sorted(folder.rglob("run.json")))
    owners = {path.parent for path in folder.rglob(RunFolder(folder).selection_file.name)}
    return [run for run in runs if run.path.parent.parent not in owners]


def without_paths(text: str) -> str:
    """Run folders get shared, so of each path only the end is kept."""
    known = {str(Path(each).absolute()) for each in (*sys.path, ".", str(Path.home()))}
    for folder in sorted((each for each in known if len(Path(each).parts) > 1), key=len)[::-1]:
        text = text.replace(folder, "…")
    text = re.sub(r"""(?<=['"])(?:/|\w:\\)[^'"\n]*[/\\]""", "…/", text)
    return re.sub(r"(?<!\S)/\S+/", "…/", text)


def _obstacles(stored: Record, wanted: Record) -> list[str]:
    asked = identity(wanted)
    changes = differences(dict.fromkeys(asked) | identity(stored), asked)
    for key in ("data hash", "algorithm"):  # either explains all else
        if key in changes:
            return [changes[key]]
    made = differences(provenance(stored), provenance(wanted))
    if "code" not in stored:  # a record that names no code cannot show a change
        made.pop("code", None)
    return [*changes.values(), *(made[key] for key in records.BINDING if key in made)]
