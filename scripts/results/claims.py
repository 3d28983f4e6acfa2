"""The published claims, each as paired differences that should be positive."""

from collections.abc import Iterator

import numpy as np
from table import by_cell, scores

from offrl.evaluation.statistics import mean_estimate

BARELY = 5.0
"""Points of score."""


def lead(first: dict, second: dict) -> list[float]:
    return [first[key] - second[key] for key in first if key in second]


def judged(claim: str, measure: str, leads: dict[str, list[float]], bar: float = 0) -> list[str]:
    if any(len(each) < 2 for each in leads.values()):
        return [claim, "not yet run", measure]
    estimates = {name: mean_estimate(each) for name, each in leads.items()}
    verdict = "too close to call"
    if all(each.interval[0] > bar for each in estimates.values()):
        verdict = "**held**"
    elif any(each.interval[1] < bar for each in estimates.values()):
        verdict = "**did not hold**"
    figures = (
        f"{name} {each.value:+.1f} ± {each.margin:.1f} ({len(leads[name])})"
        for name, each in estimates.items()
    )
    return [claim, verdict, f"{measure}: {', '.join(figures)}"]


def claims() -> Iterator[list[str]]:
    ant = scores("ant")

    def only(method: str, datasets: tuple[str, ...], reward: str) -> dict:
        return {k: x for k, x in ant[method].items() if k[0] in datasets and k[1] == reward}

    def swing(method: str) -> dict:
        runs = ant[method]
        return {
            (dataset, seed): abs(score - runs[dataset, "dense", seed])
            for (dataset, reward, seed), score in runs.items()
            if reward == "sparse" and (dataset, "dense", seed) in runs
        }

    def spread(method: str) -> dict:
        return {k: np.std(x, ddof=1) for k, x in by_cell(ant[method]).items() if len(x) > 1}

    def against(first: dict, rivals: tuple[str, ...]) -> dict[str, list[float]]:
        return {f"`{rival}`": lead(first, ant[rival]) for rival in rivals}

    for claim, measure, of in (
        ("DT is least sensitive to reward density", "Size of the change, less `dt`'s", swing),
        ("DT varies least over seeds", "A cell's deviation, less `dt`'s", spread),
    ):
        yield judged(claim, measure, {f"`{x}`": lead(of(x), of("dt")) for x in ("cql", "iql")})
    sparse = only("dt", ("ant-medium-expert",), "sparse")
    yield judged("DT leads on sparse medium-expert", "Lead over", against(sparse, ("cql", "iql")))
    good = only("iql", ("ant-medium-expert", "ant-expert"), "dense")
    yield judged("IQL leads on dense, good data", "Lead over", against(good, ("dt", "cql")))
    everywhere = against(ant["cql"], ("dt", "iql"))
    yield judged("CQL is the balanced one", "Lead in all Ant cells over", everywhere)

    walkers = scores("convformer")
    yield judged("DC beats DT", "Lead over", {"`dt`": lead(walkers["dc"], walkers["dt"])})
    zeroed = scores("zeroed-inputs")
    yield judged(
        "DC relies on returns and states more than on actions",
        "On Hopper, the score with actions zeroed, less that with zeroed",
        {name: lead(zeroed["actions"], zeroed[name]) for name in ("returns", "states")},
    )
    delayed = {(d, "dense", seed): x for (d, _, seed), x in scores("delayed-reward")["dt"].items()}
    yield judged(
        "Delayed reward barely hurts DT",
        f"On Hopper, where a loss of {BARELY:.0f} counts as barely",
        {"a change of": lead(delayed, walkers["dt"])},
        -BARELY,
    )
    contexts = scores("context-length")
    yield judged(
        "Longer context helps DT",
        "On Hopper, the lead of 8 steps over",
        {"1 step": lead(contexts["dt context=8"], contexts["dt context=1"])},
    )


def qcs_goals() -> Iterator[list[str]]:
    ant = scores("ant")
    cells = {method: by_cell(ant[method]) for method in ("qcs", "dt", "cql", "iql")}
    own, within = cells.pop("qcs"), []
    for cell, values in own.items():
        rivals = [each[cell] for each in cells.values() if len(each.get(cell, ())) > 1]
        if len(rivals) == len(cells):
            within.append(np.mean(values) >= mean_estimate(max(rivals, key=np.mean)).interval[0])
    yield [
        "In or above the interval of the best of DT, CQL and IQL in every Ant cell",
        "not yet run" if len(within) < 8 else "**held**" if all(within) else "**did not hold**",
        f"{sum(within)} of {len(within)} cells",
    ]
    leads = {f"`{rival}`": lead(ant["qcs"], ant[rival]) for rival in cells}
    yield judged("The highest mean over the Ant cells", "Lead over", leads)
    maze = scores("pointmaze-stitch", "success_rate")
    gains = [100 * each for each in lead(maze["qcs"], maze["dt"])]
    yield judged("It stitches in PointMaze", "Percent at the goal, less that of", {"`dt`": gains})
