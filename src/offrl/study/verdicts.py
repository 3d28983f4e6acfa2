"""What the numbers allow one to say, in plain words."""

import math
from dataclasses import dataclass

import numpy as np

from offrl.evaluation.objective import ESTIMATE
from offrl.evaluation.statistics import Estimate, clearly_above, mean_estimate
from offrl.pages import interval_text, number
from offrl.study.results import Cell, Comparison


@dataclass(frozen=True)
class Verdict:
    dataset: str
    reward: str
    headline: str
    detail: str
    contenders: tuple[str, ...] = ()
    """The methods that the seeds cannot separate from the best, best first."""

    @property
    def is_decided(self) -> bool:
        return len(self.contenders) == 1


@dataclass(frozen=True)
class Change:
    """One method's result under `reward` minus its result under dense rewards."""

    dataset: str
    reward: str
    method: str
    estimate: Estimate
    sign: int

    @property
    def reading(self) -> str:
        if self.estimate.interval is None:
            return "one seed"
        low, high = sorted(self.sign * end for end in self.estimate.interval)
        if low == high == 0:
            return "identical"
        return "better" if low > 0 else "worse" if high < 0 else "too close to call"


def verdicts_of(comparison: Comparison) -> list[Verdict]:
    return [_verdict(comparison, dataset, reward) for dataset, reward in comparison.rows]


def _verdict(comparison: Comparison, dataset: str, reward: str) -> Verdict:
    scored = comparison.scored(dataset, reward)
    sign = comparison.measure(dataset).sign
    merit = {method: sign * np.array(values) for method, values in scored.items()}
    ranked = sorted(merit, key=lambda method: -merit[method].mean())
    cells = {method: comparison.cell(dataset, reward, method) for method in comparison.methods}
    gaps = [m for m, cell in cells.items() if cell.count("done") < len(cell.runs)]
    caveat = f" Some runs of {_listed(gaps)} did not finish and are not counted." if gaps else ""
    if not ranked:
        trained = any(cell.count("done") for cell in cells.values())
        reason = "There is no environment to score in." if trained else "No run has finished."
        return Verdict(dataset, reward, "No scores", reason)

    def with_means(methods: list[str]) -> str:
        return _listed([f"{m} ({number(float(np.mean(scored[m])))})" for m in methods])

    if comparison.measure(dataset) == ESTIMATE:
        headline, detail, chosen = _recommendation(comparison, dataset, reward, ranked)
        spans = [_spanned(m, cells[m]) for m in ranked]
        ranking = f" By estimate, the order is {_listed(spans)}.{caveat}"
        return Verdict(dataset, reward, headline, detail + ranking, chosen)
    best, others = ranked[0], ranked[1:]
    if not others:
        detail = f"Only {with_means([best])} has scores.{caveat}"
        return Verdict(dataset, reward, "Nothing to compare", detail)
    behind = [m for m in others if clearly_above(merit[best], merit[m], len(ranked))]
    close = [m for m in others if m not in behind]
    if not close:
        detail = f"{with_means([best])} is clearly ahead of {with_means(behind)}.{caveat}"
        return Verdict(dataset, reward, f"{best} is best", detail, (best,))
    why = "one seed cannot" if len(scored[best]) < 2 else "these seeds cannot"
    detail = (
        f"{with_means([best])} has the best mean, but {why} separate it from {with_means(close)}."
    )
    if behind:
        detail += f" It is clearly ahead of {with_means(behind)}."
    return Verdict(dataset, reward, "Too close to call", detail + caveat, (best, *close))


def _recommendation(
    comparison: Comparison, dataset: str, reward: str, ranked: list[str]
) -> tuple[str, str, tuple[str, ...]]:
    """Of the methods that most seeds show to be better, the one whose interval starts highest.

    Seeds share the estimators' errors, so their spread is no test of a difference here.
    """
    cells = {method: comparison.cell(dataset, reward, method) for method in ranked}

    logged = comparison.example(dataset).logged_return

    def is_better(method: str) -> bool:
        return bool(np.mean([each == "better" for each in cells[method].field("verdict")]) > 0.5)

    above = [method for method in ranked if np.mean(cells[method].values) > logged]
    better, logs = list(filter(is_better, above)), f"The logs earned {number(logged)}."
    if not above:
        return "Keep the logged controller", f"No method is estimated above the logs. {logs}", ()
    best = max(better or above, key=lambda method: min(cells[method].field("low")))
    if better:
        return f"Use {best}", logs, (best,)
    detail = f"No method is clearly better than the logs. Try {best} first. {logs}"
    return "Keep the logged controller for now", detail, ()


def _spanned(method: str, cell: Cell) -> str:
    return f"{method} {number(float(np.mean(cell.values)))} {interval_text(cell.interval)}"


def changes_from_dense(comparison: Comparison) -> list[Change]:
    """Paired by seed, since a seed fixes the initial weights and the evaluation's start states."""
    changes = []
    for dataset, reward in comparison.rows:
        for method in comparison.methods if reward != "dense" else ():
            cells = [comparison.cell(dataset, each, method) for each in ("dense", reward)]
            before, after = (cell.by_seed for cell in cells)
            if differences := [after[seed] - before[seed] for seed in after if seed in before]:
                estimate, sign = mean_estimate(differences), comparison.measure(dataset).sign
                if spans := [cell.estimated_interval for cell in cells if cell.estimated_interval]:
                    margin = math.hypot(*((high - low) / 2 for low, high in spans))
                    estimate = estimate._replace(margin=margin)
                changes.append(Change(dataset, reward, method, estimate, sign))
    return changes


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
