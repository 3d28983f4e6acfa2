"""Seconds and peak memory of each command, and of its Python call, on inputs of several shapes.

    uv run python benchmarks/commands.py [INPUT ...]

Each is timed on its second call, which finds the compiled programs in the cache. A Python call is
timed in a process that has made it once before. Run it on a quiet machine. Linux only.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

INPUTS = {
    "tiny": (30, 20, 3),
    "usual": (200, 1000, 17),
    "long": (2000, 1000, 17),
    "wide": (200, 1000, 170),
    "short": (200_000, 10, 17),
}
"""Episodes, their length, and observation columns."""
ROLES = {"observations": "x*", "actions": "u*", "reward": "paid", "episode": "trip"}
UPDATES = 500
FLAGS = " ".join(f"--{key} {value}" for key, value in ROLES.items())
STEPS = {
    "import": (
        f"import logs.csv {FLAGS} --out OUT",
        f"import_table('logs.csv', out=OUT, **{ROLES})",
    ),
    "inspect": ("inspect import-0", "load_dataset('import-0')"),
    "train": (
        f"train iql import-0 --steps {UPDATES} --out OUT",
        f"train('iql', 'import-0', steps={UPDATES}, out=OUT, progress=False)",
    ),
    "export": (
        "export train-0 OUT.onnx",
        "export(load_policy('train-0'), OUT + '.onnx', load_dataset('import-0'))",
    ),
    "estimate": (
        "estimate train-0 import-0",
        "estimate(load_policy('train-0'), load_dataset('import-0'))",
    ),
}
IN_PYTHON = """
import time
from offrl import *
for OUT in ("{name}-2", "{name}-3"):
    start = time.perf_counter()
    {call}
print(time.perf_counter() - start)
"""


def write_logs(episodes: int, length: int, columns: int) -> None:
    random, steps = np.random.default_rng(0), episodes * length
    pushes = random.normal(size=(episodes, length, columns)).astype("f")
    states = random.normal(size=(episodes, 1, columns)) + 0.1 * (pushes.cumsum(1) - pushes)
    seen, taken = states.reshape(steps, -1).round(4), pushes.reshape(steps, -1)[:, :2].round(4)
    table = {f"x{n}": x for n, x in enumerate(seen.T)} | {f"u{n}": u for n, u in enumerate(taken.T)}
    table |= {"paid": -abs(seen[:, 0]), "trip": np.arange(steps) // length}
    pl.DataFrame(table).write_csv("logs.csv")


def measured(*arguments: str) -> tuple[float, float, str]:
    """Seconds, peak gigabytes, and what it printed."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as said, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, *arguments], stdout=said, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        said.seek(0), errors.seek(0)
        assert status == 0, errors.read()
        return time.perf_counter() - start, usage.ru_maxrss / 1e6, said.read()


def row(label: str, name: str, command: str, call: str | None) -> None:
    for number in range(2):
        arguments = command.replace("OUT", f"{name}-{number}").split()
        seconds, peak, _ = measured("-m", "offrl", *arguments)
    inside = call and float(measured("-c", IN_PYTHON.format(name=name, call=call))[2].split()[-1])
    in_python = f"{inside:.1f}" if call else ""
    print(f"| {label} | `{name}` | {seconds:.1f} | {peak:.2f} | {in_python} |", flush=True)


def write_runs() -> None:
    """2,000 copies of a real run, as 10 methods on 10 datasets with 2 rewards and 10 seeds."""
    measured("-m", "offrl", "train", "iql", "hopper-medium:5k", "--steps", "2500", "--out", "run")
    record, result = (json.loads(Path("run", x).read_text()) for x in ("run.json", "result.json"))
    random = np.random.default_rng(0)
    cells = itertools.product(range(10), range(10), ("dense", "sparse"), range(10))
    for number, (method, dataset, reward, seed) in enumerate(cells):
        (folder := Path("runs", str(number))).mkdir(parents=True)
        record |= {"algorithm": f"method-{method}", "seed": seed}
        record["data"]["name"], record["reward"]["name"] = f"data-{dataset}", reward
        result["score"] = random.normal(40 + 5 * method, 6)
        (folder / "run.json").write_text(json.dumps(record))
        (folder / "result.json").write_text(json.dumps(result))
        shutil.copy("run/metrics.jsonl", folder)


print("| Input | Command | Seconds | Peak GB | Seconds in Python |\n|---|---|---:|---:|---:|")
for label in sys.argv[1:] or ["none", *INPUTS, "runs"]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if label == "none":
            row(label, "list", "list", None)
        elif label == "runs":
            write_runs()
            row("2,000 runs", "report", "report runs", "write_report('runs')")
        else:
            # In a process of its own, since a child's peak memory starts from its parent's.
            (
                writer := multiprocessing.get_context("fork").Process(
                    target=write_logs, args=INPUTS[label]
                )
            ).start()
            writer.join()
            for name, (command, call) in STEPS.items():
                row(label, name, command, call)
