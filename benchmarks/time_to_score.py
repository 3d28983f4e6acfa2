"""CPU seconds of training until a policy scores 60 on Ant: `fast` against d3rlpy's defaults.

    uv run python benchmarks/time_to_score.py DATA [--seed 0] [--limit 320]

Each side has one thread and the same transitions. It is scored on the same 10 episodes whenever its
CPU time has grown by √2. Compiling counts; loading data and scoring do not.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ |= {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import numpy as np

import offrl
from offrl.algorithms import configure
from offrl.data.rewards import RewardScheme
from offrl.evaluation.objective import Objective
from offrl.evaluation.rollout import episode_seeds, roll_out
from offrl.experiments.run import Problem, Run
from offrl.policy.episodes import controller_for
from offrl.training.loop import initial_state, updates

GOAL, FIRST_LOOK, EPISODES = 60, 2.5, 10

Looks = Iterator[tuple[float, int, float]]
"""CPU seconds, updates and the score, at each look."""


def ours(name: str, data: offrl.Dataset, problem: Problem, seed: int, times: list[float]) -> Looks:
    method = configure(name, traits=problem.traits)
    run = Run(
        name, method, "fast", RewardScheme(), seed, EPISODES, problem, Objective(problem.task)
    )
    prepared, spent, clock = run.prepared(data, None), 0.0, time.process_time()
    start = initial_state(method, prepared.spec, seed)
    for step, state, _ in updates(method, start, prepared.buffer, seed):
        spent += time.process_time() - clock
        if any(each <= spent for each in times) or step == method.steps:
            times = [each for each in times if each > spent]
            played = roll_out(
                controller_for(run.policy(prepared, state)),
                problem.task,
                episode_seeds(seed, EPISODES),
            )
            yield spent, step, played.score
        clock = time.process_time()


def theirs(
    name: str, data: offrl.Dataset, problem: Problem, seed: int, times: list[float]
) -> Looks:
    ends = np.zeros(data.steps, bool)
    ends[data.last_rows] = True
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            Path(folder, "task.npz"),
            observations=data.observations[:, problem.scaling.columns].astype("f", order="C"),
            actions=data.actions.astype("f"),
            rewards=data.rewards.astype("f"),
            terminals=data.terminals.astype("f"),
            timeouts=(ends & ~data.terminals).astype("f"),
            target=data.returns.max(),
            episode_seeds=episode_seeds(seed, EPISODES),
            times=times,
        )
        script = Path(__file__).resolve().with_name("d3rlpy_learning.py")
        command = ["uv", "run", "--quiet", "--script", script, name, str(seed)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as process:
            try:
                for line in (line for line in process.stdout if line.startswith("= ")):
                    spent, step, mean = map(float, line[2:].split())
                    yield spent, int(step), problem.task.score(mean)
                assert process.wait() == 0, "the d3rlpy side failed"
            finally:
                process.terminate()


def until_goal(label: str, looks: Looks) -> tuple[float, bool]:
    for spent, step, score in looks:
        print(f"{label}: {score:.0f} after {spent:.1f} s and {step:,} updates", flush=True)
        if score >= GOAL:
            break
    looks.close()
    return spent, score >= GOAL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="Ant data, such as ant-medium-replay")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=320, help="CPU seconds for each side")
    parser.add_argument("--methods", nargs="+", choices=("iql", "dt"), default=["iql", "dt"])
    options = parser.parse_args()
    data = offrl.load_dataset(options.data)
    grid = (FIRST_LOOK * 2 ** (n / 2) for n in itertools.count())
    times = list(itertools.takewhile(lambda seconds: seconds <= options.limit, grid))
    task, rows = (data, Problem.of(data, "Ant-v4"), options.seed, times), []
    for name in options.methods:
        own, arrived = until_goal(f"offrl {name}", ours(name, *task))
        other, caught_up = until_goal(f"d3rlpy {name}", theirs(name, *task))
        more = "" if caught_up else "over "
        own_text, ratio = (f"{own:.1f}", f"{more}{other / own:.0f}×") if arrived else ("never", "")
        rows.append(f"| {name} | {own_text} | {more}{other:.0f} | {ratio} |")
    print("\n| Method | offrl s | d3rlpy s | Speed-up (target 10×) |\n|---|---:|---:|---:|")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
