"""Writing files so that a crash never leaves half of one."""

import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from offrl.runtime.errors import OffrlError

FORMAT_VERSION = 2
"""Of everything in a run folder."""
PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".lock"
_SEAL = b"\n<!-- checksum "


class DiskFullError(OffrlError, OSError):
    """No further work could be kept."""


@contextmanager
def needing_room(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError(
            f"There is no room to write {path} ({error.strerror}). What was saved before is whole. "
            "Make room, and the same command carries on."
        ) from error


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step: readers see the old content or the new."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with needing_room(path), partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_replaceable(path: Path, mark: bytes) -> None:
    """Refuse to write over a file unless it is empty, or has the `mark` of one that offrl wrote."""
    if path.is_dir() or (path.exists() and path.stat().st_size and mark not in path.read_bytes()):
        raise not_ours(path)


def write_page(path: Path, page: str) -> None:
    """With a checksum at its end, by which an edit of the user's is known and kept."""
    content = page.encode(errors="replace")
    if path.exists():
        body, found, stored = path.read_bytes().rpartition(_SEAL)
        if found and stored != _sealed(body):
            raise not_ours(path)
    write_atomically(path, content + _SEAL + _sealed(content))


def _sealed(content: bytes) -> bytes:
    return f"{zlib.crc32(content):08x} -->\n".encode()


def not_ours(path: Path) -> OffrlError:
    return OffrlError(
        f"{path} was not written by offrl, or has been changed since, and would be replaced. Move "
        "it, or choose another place."
    )


@contextmanager
def built_aside(path: Path) -> Iterator[Path]:
    """Yield where to build a file or folder, which takes the place `path` only once it is whole."""
    aside = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(aside, ignore_errors=True)  # left by a process that was killed
    try:
        with needing_room(path):
            aside.mkdir(parents=True)
            yield aside / path.name
        (aside / path.name).replace(path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OffrlError(f"{path} is damaged: {error}.") from error


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold `folder` against other processes. The system lets go if this one dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_NAME, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise OffrlError(
            f"{folder} is in use by another process. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def stamped(content: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT_VERSION, **content}


def require_known_format(content: Any, path: Path) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise OffrlError(f"{path} was not written by offrl.")
    if version > FORMAT_VERSION:
        raise OffrlError(f"{path} has format {version}, from a newer offrl. Upgrade to open it.")
