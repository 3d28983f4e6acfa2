"""Adds finished runs to results/, and writes docs/results.md from all that is there.

uv run python scripts/results [--add STUDY FOLDER] [--zero FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np
import page
import table

import offrl
from offrl.evaluation.analysis.measuring import Analysis, with_inputs_zeroed
from offrl.evaluation.rollout import episode_seeds
from offrl.runs.folder import runs_under


def zeroed_rows(folder: Path) -> list[table.Row]:
    rows = []
    for run in (run for run in runs_under(folder) if run.is_done):
        policy, record = offrl.load_policy(run.path), run.record()
        analysis = Analysis(policy, policy.about.task, reads_data=False)
        with_inputs_zeroed(analysis, policy.about.task, episode_seeds(record["seed"], 10))
        about = {"dataset": record["data"]["name"], "reward": record["reward"]["name"]}
        about |= {"seed": str(record["seed"]), "data_hash": record["data"]["hash"]}
        rows += [about | {"variant": x.name, "score": np.mean(x.values)} for x in analysis.removals]
    return rows


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--add", nargs=2, metavar=("STUDY", "FOLDER"), help="a part of a study")
parser.add_argument(
    "--zero", type=Path, metavar="FOLDER", help="play these runs with inputs zeroed"
)
options = parser.parse_args()
if options.add:
    study, folder = options.add
    offrl.write_report(folder)
    table.add(study, table.read(Path(folder, "results.csv")))
if options.zero:
    table.add("zeroed-inputs", zeroed_rows(options.zero))
page.PAGE.write_text(page.text())
