"""Which device JAX computes on, and the environments that put a process on one."""

import gc
import os
import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

Environment = dict[str, str]

CPU_ONLY: Environment = {"JAX_PLATFORMS": "cpu"}
MOST_COMPILED_BYTES = 2**29
_DAMAGED = re.compile(
    r"Error (reading persistent compilation cache entry for '(?P<program>[\w.-]+)'"
    r"|writing persistent compilation cache entry .* FileNotFoundError: .*-atime)"
)


def device_name() -> str:
    import jax  # not above, so that `offrl --help` does not wait for it

    return jax.devices()[0].device_kind


def with_advice(device: str) -> str:
    """A device's name for the user, who may believe that a GPU is at work."""
    is_idle = shutil.which("nvidia-smi") and "JAX_PLATFORMS" not in os.environ
    return "cpu (a GPU needs offrl's cuda extra)" if device == "cpu" and is_idle else device


def each_gpu(count: int) -> list[Environment]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else map(str, range(count))
    return [{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names]


def keeping_compiled() -> Environment:
    """Keeps compiled programs between processes, unless the user has said where or whether.

    They are code, so they stay in the user's own cache, wherever datasets are shared.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return {}
    return {
        "JAX_COMPILATION_CACHE_DIR": str(user_cache_path("offrl") / "compiled"),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(MOST_COMPILED_BYTES),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    }


def collect_garbage_seldom() -> None:
    """For our own processes. Importing and tracing make many objects, and free few."""
    gc.set_threshold(100_000)


def mend_compiled_on_warning() -> None:
    """Has this process repair the compiled programs wherever JAX warns that they are damaged.

    JAX writes them in place and never replaces one, so a write that was cut short would stay.
    """
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *where: Any, **more: Any) -> None:
        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", "")
        if (damage := _DAMAGED.match(str(message))) and Path(folder).is_dir():
            with suppress(OSError):
                return _mend(Path(folder), damage["program"])
        show(message, *where, **more)

    warnings.filterwarnings("always", _DAMAGED.pattern)
    warnings.showwarning = mend_or_show


def _mend(folder: Path, unreadable: str | None) -> None:
    from filelock import FileLock  # not above, so that `offrl --help` does not wait for it

    with FileLock(folder / ".lockfile", timeout=10):  # JAX's own
        if unreadable:  # the warning does not say which of the programs of this name it is
            for file in folder.glob(f"{unreadable}-*"):
                file.unlink(missing_ok=True)
        else:  # JAX stores nothing while a program lacks its time of use; empty means long ago
            for file in folder.glob("*-cache"):
                file.with_name(file.name.removesuffix("cache") + "atime").touch()
