"""Which device JAX computes on, and the environments that put a process on one."""

import os
import shutil

from platformdirs import user_cache_path

Environment = dict[str, str]

CPU_ONLY: Environment = {"JAX_PLATFORMS": "cpu"}
MOST_COMPILED_BYTES = 2**29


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
