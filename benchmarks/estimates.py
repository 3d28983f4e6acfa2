"""Holds `offrl estimate` against simulators that it is never shown.

uv run python benchmarks/estimates.py OUT [TASK ...] [--neorl FOLDER] [--seed 1]

The estimators are tuned on seeds from 100 on, and reported on seed 1. NeoRL-2's tasks need the
folder with its files. Policies and estimates are kept in OUT, so the same command resumes.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from scipy.stats import sem, spearmanr
from tasks import NEORL, OURS, logs_of

import offrl

# Each task, and the episodes that give a policy's true return.
EPISODES = {
    "DMSD": 300,
    "SafetyHalfCheetah": 30,
    "ant-medium-replay": 30,
    "hopper-medium-replay": 30,
    "pendulum-mixed": 300,
    "cartpole-mixed": 50,
    "oven": 500,
    "shelf": 5000,
}
# From barely trained to well trained. Those that a task cannot take give way to the next.
POLICIES = [
    *[("bc", 25), ("bc", 3000), ("weighted-bc", 8000), ("dc", 2000), ("iql", 500), ("iql", 6000)],
    *[("trust-ac", 16_000), ("td3-bc", 6000), ("model-ac", 16_000), ("cql", 3000), ("dt", 1000)],
]
TRAINED, CONTINUOUS_ONLY = 9, ("td3-bc", "model-ac")
# Copies of the plain clone with this much noise in their weights, of which few beat the logs.
DAMAGES = (0.1, 0.2, 0.3, 0.45, 0.6, 1.0, 1.5, 2.0, 3.0)
MILD = 6
"""Worse damage gives returns that would swamp a task's range, so they are left out of it."""


def damaged(policy, size, seed):
    random = np.random.default_rng([seed, round(100 * size)])
    actor = jax.tree.map(
        lambda x: x + np.float32(size) * x.std() * random.standard_normal(x.shape, "f"),
        policy.actor,
    )
    return replace(policy, actor=actor)


def measured(name, options):
    logs, scoring = logs_of(name, options.neorl, options.seed)
    folder = options.out / f"{name}-{options.seed}"
    usable = [each for each in POLICIES if not (logs.discrete and each[0] in CONTINUOUS_ONLY)]
    for number, (kind, size) in enumerate([*usable[:TRAINED], *(("damaged", x) for x in DAMAGES)]):
        file = folder / f"{kind}-{size}.json"
        if not file.exists():
            algorithm, steps = ("bc", 3000) if kind == "damaged" else (kind, size)
            run = folder / f"{algorithm}-{steps}"
            if name in OURS:  # logs of its own, since all estimates from one log share its luck
                logs, run = logs_of(name, None, [options.seed, number])[0], folder / str(number)
            policy = offrl.train(
                algorithm, logs, steps=steps, seed=options.seed, out=run, progress=False
            )
            policy = damaged(policy, size, options.seed) if kind == "damaged" else policy
            found = offrl.estimate(policy, logs).to_dict()
            returns = offrl.evaluate(policy, episodes=EPISODES[name], **scoring).returns
            file.write_text(json.dumps(found | {"truth": np.mean(returns), "error": sem(returns)}))
        yield json.loads(file.read_text())


def report(name, rows):
    def count(chosen, holds):
        return f"{sum(map(holds, chosen))} of {len(chosen)}"

    def is_better(row):
        return row["verdict"] == "better"

    def is_better_if_declared(row):
        doubts = [reason for reason in row["reasons"] if "hidden cause" not in reason]
        return row["gain_low"] > 0 and not doubts

    # Clearly is by 5% of the task's range of returns, and by two standard errors of the truth.
    clear = [x for x in rows if x["truth"] - x["behaviour"] > max(2 * x["error"], x["range"] / 20)]
    others = [row for row in rows if row["truth"] <= row["behaviour"]]
    figures = {
        "covered": count(rows, lambda x: x["low"] <= x["truth"] <= x["high"]),
        "clearly better, and called so": count(clear, is_better),
        "with no hidden causes declared": count(clear, is_better_if_declared),
        "not better, but called so even then": count(others, is_better_if_declared),
    }
    if name in EPISODES:
        ranking = spearmanr([(row["estimate"], row["truth"]) for row in rows]).statistic
        figures |= {
            "rank correlation": f"{ranking:.2f}",
            "median width": f"{np.median([x['high'] - x['low'] for x in rows]):.4g}",
            "of the trained": f"{np.median([x['high'] - x['low'] for x in rows[:TRAINED]]):.4g}",
            "range of true returns": f"{rows[0]['range']:.4g}",
        }
    print(f"{name}: " + "; ".join(f"{key} {value}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--neorl")
    parser.add_argument("--seed", type=int, default=1)
    options, everything = parser.parse_args(), []
    for task in options.tasks or [x for x in EPISODES if options.neorl or x not in NEORL]:
        rows = list(measured(task, options))
        rows = [
            row | {"range": np.ptp([each["truth"] for each in rows[: TRAINED + MILD]])}
            for row in rows
        ]
        report(task, rows)
        everything += rows
    report("All", everything)
