"""Ten million Ant-sized steps against one million, and two workers against one. Linux only.

    uv run python benchmarks/scale.py [memory] [workers]

Run it on a quiet machine with 6 GB free, in memory and in the temporary folder.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import h5py
import psutil
from speed import ant_sized_arrays

UPDATES = 10_000
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # or the order of runs would count


def write_data(path: Path, steps: int) -> int:
    with h5py.File(path, "w") as file:
        for key, array in ant_sized_arrays(steps).items():
            file[key] = array > 0 if key in ("terminals", "timeouts") else array
    return path.stat().st_size


def measured(*arguments: object) -> tuple[float, float]:
    """Seconds, and the most memory that all its processes held, shared pages counted once."""
    command, start, peak = [sys.executable, "-m", "offrl", *map(str, arguments)], time.time(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                if workers := process.children():
                    peak = max(peak, sum(x.memory_full_info().pss for x in [process, *workers]))
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, 1024 * int(status.split("VmHWM:")[1].split()[0]))
            time.sleep(0.5)
    assert process.returncode == 0, command
    return time.time() - start, peak


def write_study(path: Path, data: str, method: str, seeds: int, steps: int) -> Path:
    path.write_text(
        f'algorithms = ["{method}"]\ndatasets = ["{data}"]\nseeds = {seeds}\nsteps = {steps}\n'
        'env = "Ant-v4"\neval_episodes = 1\n'
    )
    return path


def memory(folder: Path) -> None:
    print(
        "| Steps | Data GB | Peak GB | Allowed GB | ms per update | Seconds |\n" + "|---:" * 6 + "|"
    )
    for steps in (10**6, 10**7):
        data, run = folder / "data.hdf5", folder / str(steps)
        size = write_data(data, steps) / 1e9
        seconds, peak = measured("train", "iql", data, "--steps", UPDATES, "--out", run)
        update = json.loads((run / "result.json").read_text())["train_seconds"] / UPDATES
        figures = size, peak / 1e9, 1.5 * size + 1, update * 1e3, seconds
        print(f"| {steps:,} | " + " | ".join(f"{x:.2f}" for x in figures) + " |", flush=True)
    study = write_study(folder / "large.toml", "data.hdf5", "iql", 2, 2000)
    _, peak = measured("study", study, "--out", folder / "large", "--workers", 2)
    print(f"\nA study of the larger data with two workers: {peak / 1e9:.2f} GB", flush=True)


def workers(folder: Path) -> None:
    write_data(folder / "small.hdf5", 200_000)
    study = write_study(folder / "small.toml", "small.hdf5", "iql", 2, 30_000)
    one, two = (
        measured("study", study, "--out", folder / str(n), "--workers", n)[0] for n in (1, 2)
    )
    print(f"Two iql runs: {one:.0f} s with one worker, {two:.0f} s with two, {one / two:.2f}×")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for part in sys.argv[1:] or ("memory", "workers"):
            {"memory": memory, "workers": workers}[part](Path(temporary))
