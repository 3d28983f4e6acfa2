"""What value learners gain online, beside the same number of further updates on their logs alone.

uv run python benchmarks/finetuning.py FOLDER
"""

import sys
from pathlib import Path

import polars as pl

import offrl
from offrl.experiments.online_values import ValuePlan
from offrl.runtime.workers import run_jobs, worker_count

STUDY = {
    "algorithms": ["iql", "awac", "cal-ql"],
    "datasets": ["hopper-medium", "walker2d-medium-replay"],
    "seeds": 3,
}


def go_on(run, report):
    place = run["out"] / f"{run['algorithm']}-{run['dataset']}-{run['seed']}"
    offrl.finetune(run["folder"], place / "online", progress=False)
    updates = round(ValuePlan.fast["steps"] * ValuePlan.fast["updates_per_step"])
    given = {"from_run": run["folder"], "steps": updates, "seed": run["seed"], "progress": False}
    offrl.train(run["algorithm"], run["dataset"], out=place / "offline", **given)


folder = Path(sys.argv[1])
before = offrl.run_study(STUDY, folder / "first").runs
jobs = [run | {"out": folder / "later"} for run in before.to_dicts()]
for outcome in run_jobs(go_on, jobs, worker_count()):
    assert outcome.failure is None, outcome.failure
runs = pl.concat([before, offrl.write_report(folder / "later").runs], how="diagonal_relaxed")
scores = pl.mean("score").round(), pl.std("score").round().alias("std"), pl.mean("train_seconds")
with pl.Config(tbl_rows=-1):
    print(runs.group_by("dataset", "variant").agg(*scores).sort("dataset", "variant"))
