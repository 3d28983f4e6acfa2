"""The committed results: a CSV file per study, to which parts are added as they finish."""

import csv
from collections import defaultdict
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "results"
KEY = ("dataset", "reward", "variant", "seed")

Row = dict[str, str]
Scores = dict[str, dict[tuple[str, str, str], float]]
"""By method, then by dataset, reward and seed."""


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def add(study: str, new: list[Row]) -> None:
    path = FOLDER / f"{study}.csv"
    rows = [*(read(path) if path.exists() else ()), *new]
    hashes = {row["dataset"]: row["data_hash"] for row in rows}
    if other := [row["dataset"] for row in rows if hashes[row["dataset"]] != row["data_hash"]]:
        raise SystemExit(f"{other[0]} is other data than in {path}, so the runs cannot be pooled.")
    latest = {tuple(row[key] for key in KEY): row for row in rows}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[-1].keys(), lineterminator="\n")
        writer.writeheader()
        writer.writerows(latest[key] for key in sorted(latest))


def scores(study: str, column: str = "score") -> Scores:
    found: Scores = defaultdict(dict)
    path = FOLDER / f"{study}.csv"
    for row in read(path) if path.exists() else ():
        if row[column]:
            found[row["variant"]][row["dataset"], row["reward"], row["seed"]] = float(row[column])
    return found


def by_cell(runs: dict[tuple[str, str, str], float]) -> dict[tuple[str, str], list[float]]:
    cells = defaultdict(list)
    for (dataset, reward, _), score in runs.items():
        cells[dataset, reward].append(score)
    return dict(cells)
