"""docs/results.md, from the files in results/."""

from collections.abc import Iterable
from pathlib import Path
from string import Template

import numpy as np
from claims import claims, qcs_goals
from table import FOLDER, by_cell, read, scores

from offrl.study.definition import find_study, read_study

PAGE = FOLDER.parent / "docs" / "results.md"


def markdown(header: list[str], rows: Iterable[list[str]], words: int) -> str:
    rule = ["---"] * words + ["---:"] * (len(header) - words)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def study_table(name: str) -> str:
    study, found = read_study(find_study(name)), scores(name)
    if not found:
        return "Not yet run."
    cells = {method: by_cell(found[method]) for method in study.algorithms if found[method]}
    published = {
        (row["algorithm"], row["dataset"], row["reward"]): float(row["score"])
        for row in read(FOLDER / "published.csv")
    }
    places = [(dataset, reward) for reward in study.rewards for dataset in study.datasets]

    def entry(method: str, among: list[tuple[str, str]]) -> str:
        seeds = [cells[method].get(place) for place in among]
        if not all(seeds):
            return ""
        text = f"{np.mean([np.mean(each) for each in seeds]):z.0f}"
        if len(among) == 1 and len(seeds[0]) > 1:
            text += f" ± {np.std(seeds[0], ddof=1):.0f}"
        theirs = [published.get((method, *place)) for place in among]
        return text + (f" ({np.mean(theirs):.0f})" if all(theirs) else "")

    def counts(method: str) -> str:
        return " to ".join(
            map(str, sorted({f(map(len, cells[method].values())) for f in (min, max)}))
        )

    updates = {row["variant"]: int(row["steps"]) for row in read(FOLDER / f"{name}.csv")}
    rows = [[*place, *(entry(method, [place]) for method in cells)] for place in places]
    rows += [
        ["mean", "", *(entry(method, places) for method in cells)],
        ["seeds", "", *map(counts, cells)],
        ["updates", "", *(f"{updates[method]:,}" for method in cells)],
    ]
    planned = len(places) * len(cells) * study.seeds
    done, absent = sum(map(len, found.values())), [x for x in study.algorithms if x not in cells]
    status = f"**{done} of these {planned} runs are done.**\n\n" if done < planned else ""
    if absent:
        status += f"Not run: the study's {', '.join(f'`{x}`' for x in absent)}.\n\n"
    return status + markdown(["Dataset", "Reward", *(f"`{x}`" for x in cells)], rows, 2)


def text() -> str:
    return Template(Path(__file__).with_name("page.md").read_text()).substitute(
        claims=markdown(["Claim", "Here", "Evidence"], claims(), 3),
        goals=markdown(["Goal", "Here", "Evidence"], qcs_goals(), 3),
        ant=study_table("ant"),
        convformer=study_table("convformer"),
    )
