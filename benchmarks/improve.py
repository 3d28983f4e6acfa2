"""Holds `offrl improve` against simulators that it is never shown.

uv run python benchmarks/improve.py OUT [TASK ...] [--neorl FOLDER] [--seeds 0 1 2] [--minutes 5]
    [--workers N]

It gives the chosen policy's true score beside the best candidate's. NeoRL-2's tasks need the folder
with its files. Finished runs and scores are kept in OUT, so the same command resumes.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from tasks import NEORL, logs_of

import offrl
from offrl.improving.improve import summary
from offrl.runs.folder import RunFolder

LOCOMOTION = [
    f"{family}-{quality}"
    for family in ("hopper", "walker2d", "halfcheetah")
    for quality in ("medium", "medium-replay", "medium-expert")
]
EPISODES = {"DMSD": 200, "SafetyHalfCheetah": 30, "oven": 500, "shelf": 2000}


def measured(name, seed, options):
    file = options.out / f"{name}-{seed}-{options.minutes:g}.json"
    if not file.exists():
        (logs, scoring), run = logs_of(name, options.neorl, seed), file.with_suffix("")
        start = time.perf_counter()
        budget = {"minutes": options.minutes, "workers": options.workers}
        offrl.improve(logs, out=run, seed=seed, progress=False, **budget)
        found = summary(RunFolder(run)) | {"seconds": time.perf_counter() - start, "scores": {}}
        for policy in run.glob("candidates/*/policy.safetensors"):
            episodes = EPISODES.get(name, 10)
            played = offrl.evaluate(offrl.load_policy(policy), episodes=episodes, **scoring)
            found["scores"][policy.parent.name] = played.score or played.return_mean
            if policy.parent.name == found["chosen"]:
                found["truth"] = played.return_mean
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def report(name, rows):
    def mean(value):
        return f"{np.mean([value(row) for row in rows]):.1f}"

    figures = {
        "chosen": mean(lambda row: row["scores"][row["chosen"]]),
        "best candidate": mean(lambda row: max(row["scores"].values())),
        "clone": mean(lambda row: row["scores"]["weighted-bc"]),
        "trust-ac": mean(lambda row: row["scores"]["trust-ac"]),
        "seconds": mean(lambda row: row["seconds"]),
        "covered": f"{sum(x['low'] <= x['truth'] <= x['high'] for x in rows)} of {len(rows)}",
        "called better": sum(row["verdict"] == "better" for row in rows),
        "choices": ", ".join(dict.fromkeys(row["chosen"] for row in rows)),
    }
    print(f"{name}: " + "; ".join(f"{key} {value}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--neorl")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for task in options.tasks or [*LOCOMOTION, *(NEORL if options.neorl else ())]:
        results[task] = [measured(task, seed, options) for seed in options.seeds]
        report(task, results[task])
    if results.keys() >= set(LOCOMOTION):
        report("The nine locomotion sets", [row for task in LOCOMOTION for row in results[task]])
