"""The published Ant study's 96 runs on one device, projected from timed groups.

    uv run --extra cuda python benchmarks/gpu.py [--precision default highest]

A group is what `offrl study` makes of one method on one dataset: 2 rewards × 4 seeds, at published
sizes. The projection is four such groups of 100,000 updates, compiled once. It leaves out scoring,
which CPU workers do meanwhile; `offrl study ant-paper` measures the whole.
"""

import argparse
import time

import jax
from speed import ant_sized_arrays

import offrl
from offrl.algorithms import configure
from offrl.data.buffer import on_device
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.data.steps import Steps
from offrl.runtime.devices import device_name
from offrl.training.loop import Member, initial_state, updates_together
from offrl.training.preparation import prepare

METHODS, DATASETS, UPDATES, SECONDS = ("dt", "cql", "iql"), 4, 100_000, 5.0


def group(name: str, data: offrl.Dataset) -> list[Member]:
    method, scaling = configure(name, "paper", steps=UPDATES), Scaling.fit(data)
    steps, members = on_device(Steps.for_training(data, scaling)), []
    for reward in ("dense", "sparse"):
        prepared = prepare(method, data, scaling, RewardScheme.fit(reward, data), steps)
        states = (initial_state(method, prepared.spec, seed) for seed in range(4))
        members += [Member(method, x, prepared.buffer, seed) for seed, x in enumerate(states)]
    return members


def timed(members: list[Member]) -> tuple[float, float]:
    """Seconds to compile, and for each update of the whole group."""
    loop, start = updates_together(members), time.perf_counter()
    next(loop)
    compiled, done = time.perf_counter(), 0
    while time.perf_counter() - compiled < SECONDS:
        done += next(loop)[1]
    return compiled - start, (time.perf_counter() - compiled) / done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", nargs="+", default=["default"], help="of matrix products")
    options = parser.parse_args()
    data = offrl.Dataset.from_arrays(**ant_sized_arrays(1_000_000))
    groups = [group(name, data) for name in METHODS]
    print(f"{device_name()}, jax {jax.__version__}\n")
    print("| Precision | " + " ms | ".join(METHODS) + " ms | Minutes (goal 15) |")
    print("|---" + "|---:" * 4 + "|")
    for precision in options.precision:
        with jax.default_matmul_precision(precision):
            times = [timed(members) for members in groups]
        total = sum(start + DATASETS * UPDATES * update for start, update in times)
        cells = " | ".join(f"{update * 1e3:.2f}" for _, update in times)
        print(f"| {precision} | {cells} | {total / 60:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
