"""The user's cache of datasets. An entry is whole or absent."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from offrl.runtime.files import built_aside


def cache_folder() -> Path:
    return Path(os.environ.get("OFFRL_CACHE") or user_cache_path("offrl")).expanduser()


def cached(path: Path, make: Callable[[Path], None]) -> Path:
    """`path`, which `make` first creates if it is missing. Other processes wait for that."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with built_aside(path) as staging:
                    make(staging)
    return path
