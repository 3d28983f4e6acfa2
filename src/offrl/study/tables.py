"""The results as text: CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from offrl.evaluation.objective import ESTIMATE
from offrl.pages import interval_text, number
from offrl.study.results import Cell, Comparison
from offrl.study.verdicts import Verdict

MEASURED = (
    *("score", "return_mean", "return_max", "train_seconds", "success_rate"),
    *("wasserstein", "episode_length", "estimate", "low", "high", "behaviour", "verdict"),
    *("td_error", "held_out_q", "held_out_return", "rollout_q", "rollout_return"),
)
INTERVALS = ", and a 95% t interval for the mean"
CAPTION = (
    f"Final checkpoint: mean ± standard deviation over seeds{INTERVALS}. Bold marks the best mean."
)
ESTIMATES_CAPTION = (
    " For estimated returns, the interval spans the estimator's 90% intervals of all seeds, and "
    "bold marks only a method that is shown to be better than the logs."
)
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "},
    **{"≤": r"$\leq$", "≥": r"$\geq$", "×": r"$\times$", "−": "$-$", '"': "{'}{'}"},
}
_LATIN = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßœłčšžćńśźż"
_LATIN += _LATIN.upper()
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
"""Those that LaTeX has a command for."""


@dataclass(frozen=True)
class Entry:
    """One cell, ready to print."""

    summary: str
    interval: str
    remark: str
    is_best: bool
    is_contender: bool


@dataclass(frozen=True)
class Row:
    dataset: str
    reward: str
    unit: str
    entries: list[Entry]
    logged: float | None
    """What the logs earned, beside estimates."""

    @property
    def long_unit(self) -> str:
        logs = "" if self.logged is None else f"; the logs earned {number(self.logged)}"
        return self.unit + logs


def rows(comparison: Comparison, verdicts: list[Verdict]) -> list[Row]:
    return [
        Row(
            each.dataset,
            each.reward,
            comparison.measure(each.dataset).unit,
            [
                _entry(comparison.cell(each.dataset, each.reward, method), method, each)
                for method in comparison.methods
            ],
            comparison.example(each.dataset).logged_value
            if comparison.measure(each.dataset) == ESTIMATE
            else None,
        )
        for each in verdicts
    ]


def _caption(comparison: Comparison, table: list[Row], escaped: Callable[[str], str]) -> str:
    caption = CAPTION + ESTIMATES_CAPTION * any(row.logged is not None for row in table)
    budgets = [
        f"{escaped(method)} {sum(x['trials'] for x in own)} trials in "
        f"{sum(x['runs'] for x in own)} runs"
        for method, own in comparison.budgets.items()
        if own
    ]
    rest = "; the others none" * (len(budgets) < len(comparison.methods))
    return caption + (f" Tuning, on other seeds: {', '.join(budgets)}{rest}." if budgets else "")


def _entry(cell: Cell, method: str, verdict: Verdict) -> Entry:
    values = cell.values
    remarks = [f"{cell.count(s)} {s}" for s in ("failed", "pending") if cell.count(s)]
    summary, interval = "trained" if cell.count("done") else "-", ""
    if values:
        summary, interval = number(float(np.mean(values))), interval_text(cell.interval)
        if len(values) > 1:
            summary += f" ± {number(float(np.std(values, ddof=1)))}"
        else:
            remarks.insert(0, "1 seed")
    is_best = verdict.contenders[:1] == (method,)
    return Entry(summary, interval, ", ".join(remarks), is_best, method in verdict.contenders)


def as_csv(comparison: Comparison) -> str:
    """A row per run that has ended."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    provenance = ("variant", "preset", "steps", "env", "simulator", "data_hash", "notes", "error")
    writer.writerow(["algorithm", "dataset", "reward", "seed", "status", *MEASURED, *provenance])
    for run in comparison.runs:
        record, result = run.record, run.result
        if run.status != "pending":
            notes = filter(None, [*result.get("notes", ()), result.get("critic_warning")])
            fields = [run.name, run.dataset, run.reward, run.seed, run.status]
            fields += [result.get(key) for key in MEASURED]
            fields += [run.method, record["preset"], record["settings"].get("steps")]
            fields += [(record["task"] or {}).get("env"), result.get("simulator")]
            fields += [record["data"]["hash"], " ".join(notes)]
            fields += [result.get("error")]
            writer.writerow([_not_a_formula(field) for field in fields])
    return text.getvalue()


def _not_a_formula(field: object) -> object:
    is_risky = isinstance(field, str) and re.match(r"\s*[=+\-@]|[\t\r]", field)
    return f"'{field}" if is_risky else field


def as_markdown(comparison: Comparison, table: list[Row]) -> str:
    methods = comparison.methods

    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))

    def shown(entry: Entry) -> str:
        summary = f"**{entry.summary}**" if entry.is_best else entry.summary
        return " ".join(
            filter(None, [summary, entry.interval, entry.remark and f"({entry.remark})"])
        )

    lines = [["Dataset", "Reward", "Unit", *map(escaped, methods)]]
    lines.append(["---"] * 3 + ["---:"] * len(methods))
    for row in table:
        names = escaped(row.dataset), escaped(row.reward), row.long_unit
        lines.append([*names, *map(shown, row.entries)])
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{body}\n{_caption(comparison, table, escaped)}\n"


def _in_latex(character: str) -> str:
    """pdfLaTeX stops at any letter that its fonts lack, and XeLaTeX and LuaLaTeX do not."""
    if character in _LATEX or character.isascii() or character in _LATIN:
        return _LATEX.get(character, character)
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return rf"$\{name.lower() if character.islower() else name.title()}$"
    return rf"\ifdefined\Umathcode {character}\else{{[}}U+{ord(character):04X}{{]}}\fi{{}}"


def as_latex(comparison: Comparison, table: list[Row], compact: bool = False) -> str:
    methods = comparison.methods

    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(map(_in_latex, unicodedata.normalize("NFC", text))))

    def shown(entry: Entry) -> str:
        summary = escaped(entry.summary)
        summary = rf"\textbf{{{summary}}}" if entry.is_best else summary
        return f"{summary} ({entry.remark})" if compact and entry.remark else summary

    def line(dataset: str, reward: str, cells: Iterable[str]) -> str:
        return " & ".join([escaped(dataset), *[escaped(reward)] * has_rewards, *cells]) + r" \\"

    compact = compact and all(row.logged is None for row in table)  # an estimate needs its interval
    has_rewards, body = not compact or len(comparison.rewards) > 1, []
    for row in table:
        name = row.dataset if row.unit == "score" else f"{row.dataset} ({row.long_unit})"
        body.append(line(name, row.reward, map(shown, row.entries)))
        small = [escaped(f"{each.interval} {each.remark}".strip()) for each in row.entries]
        body += [] if compact else [line("", "", (rf"{{\scriptsize {text}}}" for text in small))]
    means = [line(*row) for row in _mean_rows(comparison)] if compact else []
    caption = _caption(comparison, table, escaped).replace(INTERVALS * compact, "")
    lines = [
        rf"% Needs \usepackage{{booktabs}}. {caption}",
        rf"\begin{{tabular}}{{l{'l' * has_rewards}{'r' * len(methods)}}}",
        r"\toprule",
        line("Dataset", "Reward", map(escaped, methods)),
        r"\midrule",
        *body,
        *[r"\midrule"] * bool(means),
        *means,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _mean_rows(comparison: Comparison) -> Iterator[tuple[str, str, list[str]]]:
    """Over the datasets that have scores, for the methods that have all of those."""
    for reward in comparison.rewards:
        pooled = comparison.across_datasets(reward)
        means = {k: number(fmean(map(fmean, rows.values()))) for k, rows in pooled.items()}
        if (count := max(map(len, pooled.values()), default=0)) > 1:
            yield f"Mean of {count}", reward, [means.get(x, "-") for x in comparison.methods]
