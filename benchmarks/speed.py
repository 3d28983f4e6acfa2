"""Updates per second at published sizes, beside d3rlpy's and the machine's matrix-product peak.

    uv run python benchmarks/speed.py [--without-d3rlpy]

Run it on a quiet machine. The sides take turns, and each figure is a median over the rounds.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np

import offrl
from offrl.algorithms import configure
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.training.cost import update_cost
from offrl.training.loop import initial_state, updates
from offrl.training.preparation import prepare

TARGETS = {"iql": 0.75, "cql": 0.75, "dt": 0.65, "dc": 0.65}
"""Shares of the peak."""
SECONDS = 2.5


def ant_sized_arrays(steps: int = 200_000) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "observations": random.standard_normal((steps, 27), "f"),
        "actions": random.uniform(-1, 1, (steps, 8)).astype("f"),
        "rewards": random.standard_normal(steps, "f"),
        "terminals": np.zeros(steps, "f"),
        "timeouts": (np.arange(steps) % 1000 == 999).astype("f"),
    }


def our_side(
    name: str, data: offrl.Dataset, preset: str = "paper", settings: dict | None = None
) -> tuple[Callable[[], float], int]:
    """A function that times the real training loop, and the arithmetic that one update needs."""
    algorithm = configure(name, preset, settings)
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme())
    state = initial_state(algorithm, prepared.spec, 0)
    flops = update_cost(algorithm, prepared.spec, prepared.buffer).flops
    loop = updates(algorithm, state, prepared.buffer, 0)
    done = next(loop)[0]  # compiles

    def seconds_per_update() -> float:
        nonlocal done
        first, start = done, time.perf_counter()
        while time.perf_counter() - start < SECONDS:
            done = next(loop)[0]
        return (time.perf_counter() - start) / (done - first)

    return seconds_per_update, flops


@contextmanager
def d3rlpy_side(arrays: dict[str, np.ndarray]) -> Iterator[Callable[[str], float]]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "data.npz"), **arrays)
        script = Path(__file__).resolve().with_name("d3rlpy_updates.py")
        command = ["uv", "run", "--quiet", "--script", script, path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, cwd=folder, **pipes) as process:

            def seconds_per_update(name: str) -> float:
                print(name, SECONDS, file=process.stdin, flush=True)
                return float(next(line for line in process.stdout if line.startswith("= "))[2:])

            yield seconds_per_update


def peak_flops() -> float:
    """The best rate of large single-precision products, by XLA or by NumPy's BLAS."""
    rates = []
    for size in (1024, 2048):
        matrix = np.ones((size, size), "f")
        for multiply, operand in ((np.matmul, matrix), (jax.numpy.matmul, jax.device_put(matrix))):
            for _ in range(4):
                start = time.perf_counter()
                jax.block_until_ready(multiply(operand, operand))
                rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("offrl"), "--help"], capture_output=True, check=True
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without-d3rlpy", action="store_true", help="skips installing PyTorch")
    options = parser.parse_args()

    arrays = ant_sized_arrays()
    data = offrl.Dataset.from_arrays(**arrays)
    sides = {name: our_side(name, data) for name in TARGETS}
    peaks, ours, theirs = [], {name: [] for name in TARGETS}, {name: [] for name in TARGETS}
    with ExitStack() as stack:
        rival = None if options.without_d3rlpy else stack.enter_context(d3rlpy_side(arrays))
        for _ in range(options.rounds):
            peaks.append(peak_flops())
            for name, (measure, _) in sides.items():
                theirs[name].append(rival(name) if rival and name != "dc" else math.nan)
                ours[name].append(measure())

    peak = statistics.median(peaks)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}: peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| Method | offrl ms | d3rlpy ms | Speed-up | GFLOP | Of peak (target) |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, share in TARGETS.items():
        own, other = statistics.median(ours[name]), statistics.median(theirs[name])
        flops = sides[name][1]
        theirs_text = "|" if math.isnan(other) else f"{other * 1e3:.1f} | {other / own:.2f}×"
        print(
            f"| {name} | {own * 1e3:.2f} | {theirs_text} "
            f"| {flops / 1e9:.2f} | {flops / own / peak:.0%} ({share:.0%}) |"
        )
    print(f"\noffrl --help: {statistics.median(help_seconds() for _ in range(7)):.2f} s")


if __name__ == "__main__":
    main()
