"""Results on standard output."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from offrl.runs.folder import RunFolder
from offrl.runs.records import Record
from offrl.runtime.errors import printable

if TYPE_CHECKING:
    from offrl.study.results import Comparison


def _show(*items: Table | str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a log has no edge to fold numbers at
    for item in items:
        is_text = isinstance(item, str)
        console.print(printable(item) if isinstance(item, str) else item, soft_wrap=is_text)


def _facts(facts: dict[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        if value is not None:
            table.add_row(printable(name), printable(str(value)))
    return table


def _spread(quartiles: list[float]) -> str:
    names = ("min", "25%", "median", "75%", "max")
    return ", ".join(f"{name} {value:.6g}" for name, value in zip(names, quartiles, strict=True))


def print_json(content: Record) -> None:
    print(json.dumps(content))


def print_dataset(summary: Record) -> None:
    endings = ", ".join(f"{summary[k]:,} {k}" for k in ("terminated", "truncated", "unfinished"))
    taken = [each for each in summary["categories"] if each["kind"] == "action"]
    is_discrete = summary["discrete"] or len(taken) == math.prod(summary["action_shape"])
    kind = "discrete" if is_discrete else "continuous and discrete" if taken else "continuous"
    span = "" if taken else ", from {:.4g} to {:.4g}".format(*summary["action_range"])
    is_bandit, earned = summary["is_bandit"], "reward" if summary["is_bandit"] else "return"
    facts = {
        "dataset": summary["name"],
        "environment": summary["env"],
        "steps": f"{summary['steps']:,}",
        "episodes": f"{summary['episodes']:,}"
        + (" of one step each, so this is a bandit log" if is_bandit else f": {endings}"),
    }
    if summary["has_rewards"]:
        facts[f"mean {earned}"] = f"{summary['return_mean']:.6g} ± {summary['return_std']:.4g}"
        if summary["whole_return_mean"] != summary["return_mean"]:
            facts["of whole episodes"] = f"{summary['whole_return_mean']:.6g}"
        facts[f"{earned}s"] = _spread(summary["return_quartiles"])
        for each in summary["by_action"]:
            mean = f"{each['steps']:,} steps, mean reward {each['reward_mean']:.4g}"
            facts[f"action {each['action']!r}"] = mean
    facts |= {
        "lengths": None if is_bandit else _spread(summary["length_quartiles"]),
        "observations": f"shape {summary['observation_shape']}",
        "observation columns": ", ".join(summary["observation_names"]) or None,
        "action columns": ", ".join(summary["action_names"]) or None,
        "actions": f"shape {summary['action_shape']}, {kind}{span}"
        + (", with a mask of those allowed" if summary["has_masks"] else ""),
    }
    for each in summary["categories"][:30]:
        names, column = summary[f"{each['kind']}_names"], each["column"]
        name = repr(names[column]) if names else f"{each['kind']} {column}"
        more = f" and {rest:,} more" if (rest := each["count"] - len(each["labels"])) else ""
        facts[f"labels of {name}"] = ", ".join(map(str, each["labels"])) + more
    facts |= _plant_facts(summary)
    warnings = [f"Warning: {warning}" for warning in summary["warnings"]]
    _show(_facts(facts), "", *(warnings or ["Nothing suspicious."]))


def _plant_facts(summary: Record) -> dict[str, Any]:
    mean, lookback, suggested = (
        summary[k] for k in ("reward_per_step", "lookback", "suggested_disturbances")
    )
    advice = ". If none can, import them as --disturbances."
    shares = [f"{name} {share:.0%}" for name, share in summary["variations"].items()]
    return {
        "reward per step": None if mean is None or not summary["has_rewards"] else f"{mean:.6g}",
        "lookback": lookback and "{} steps of observations, {} of actions".format(*lookback),
        "independent variation": ", ".join(shares[:30]) or None,
        "disturbances": ", ".join(summary["disturbances"]) or None,
        "no action seems to move": ", ".join(suggested) + advice if suggested else None,
        **{
            text: f"broken in {x:.2%} of the steps"
            for text, x in summary["logged_violations"].items()
        },
    }


def print_evaluation(result: Record) -> None:
    score, target, success = result["score"], result["target_return"], result["success_rate"]
    facts = {
        "environment": f"{result['env']} ({result['simulator']})",
        "episodes": len(result["returns"]),
        "score": "none, for lack of reference returns"
        if score is None
        else f"{score:.1f} (references: {result['reference_source']})",
        "success rate": None if success is None else f"{success:.0%}",
        "mean return": f"{result['return_mean']:.6g}",
        "unfamiliar steps": f"{result['unfamiliar_share']:.0%}"
        if "unfamiliar_share" in result
        else None,
        "best return": f"{result['return_max']:.6g}",
        "target return": None if target is None else f"{target:.6g}",
    }
    _show(_facts(facts), *(f"Note: {note}" for note in result["notes"]))


def print_match(result: Record) -> None:
    def listed(values: list[float]) -> str:
        return ", ".join(f"{value:.3g}" for value in values)

    table = Table("episode", "distance", "target mean", "achieved", "steps", box=box.SIMPLE_HEAD)
    for each in result["targets"]:
        means = listed(each["target_mean"]), listed(each["achieved_mean"])
        steps = f"{each['episode_length']:.0f} of {each['target_length']}"
        name = "-" if each["episode"] is None else str(each["episode"])
        table.add_row(name, f"{each['wasserstein']:.3g}", *means, steps)
    facts = {
        "feature": result["feature"],
        "Wasserstein-1": f"{result['wasserstein']:.3g}, lower is better",
        "episode length": f"{result['episode_length']:.0f} of {result['target_length']:.0f}",
        "histograms": result["page"],
    }
    seen = "Training saw these episodes; --set held_out=targets keeps them out."
    notes = [*result["notes"], *([] if result["held_out"] else [seen])]
    _show(table, _facts(facts), *(f"Note: {note}" for note in notes))


def print_estimate(result: Record) -> None:
    def spanning(value: float, low: float, high: float, form: str = ".5g") -> str:
        return f"{value:{form}} (90% interval {low:{form}} to {high:{form}})"

    def of(part: Record) -> str:
        return spanning(part["estimate"], part["low"], part["high"])

    cause, logged = result["hidden_cause"], result["logged_violations"]
    no_fitted_q, is_stream = (
        None if result["is_process"] else "did not converge",
        result["unit"] == "step",
    )
    erasing = f"{cause['strength']:.0%} of the unexplained variance would erase the gain"
    facts = {
        "verdict": result["verdict"],
        "gain": spanning(result["gain"], result["gain_low"], result["gain_high"], "+.4g"),
        "the policy": of(result),
        "the logged controller": f"{result['behaviour']:.5g}",
        **{
            text: f"broken in {share:.2%} of its steps, and in {logged[text]:.2%} of the logs"
            for text, share in result["violations"].items()
        },
        "by learned models": None if result["is_process"] else of(result["models"]),
        "by fitted Q": of(result["fitted_q"]) if result["fitted_q"] else no_fitted_q,
        "a hidden cause of": erasing if cause["ordinary"] and result["gain_low"] > 0 else None,
        "from": f"{result['episodes']:,} episodes, " * (not is_stream)
        + f"{result['steps']:,} steps",
    }
    remarks = *result["reasons"], *result["remedies"], *(f"Note: {x}" for x in result["notes"])
    _show(
        "Mean reward per step" if is_stream else "Mean return per episode", _facts(facts), *remarks
    )


def print_improvement(result: Record) -> None:
    _show(f"Chose {result['chosen']}. {result['why']}", "")
    print_estimate(result)
    if played := result["evaluation"]:
        _show("")
        print_evaluation(played | {"notes": []})  # they were shown before training
    _show("", f"The policy is in {result['run']}, and the report is {result['report']}")


def print_export(about: Record, file: Path) -> None:
    size, target = about["state_size"], about["target_return"]
    limits = zip(about["action_low"], about["action_high"], strict=True)
    facts = {
        "inputs": ", ".join(about["inputs"]) + (f" ({size} zeros at first)" if size else ""),
        "outputs": "action, unfamiliarity" + (", next_state" if size else ""),
        "observation columns": ", ".join(about["observation_names"]) or None,
        "action columns": ", ".join(about["action_names"]) or None,
        "labels": "given and taken as the codes in the file's metadata"
        if about["observation_labels"] or about["action_labels"]
        else None,
        "action limits": ", ".join(f"{low:.6g} to {high:.6g}" for low, high in limits),
        "target return": None if target is None else f"{target:.6g}",
        "largest difference": f"{about['largest_difference']:.1g} of an action's range",
    }
    _show(_facts(facts), f"Wrote {file}")


def print_run(folder: RunFolder) -> None:
    result = folder.result()
    if "returns" in result:
        print_evaluation(result | {"notes": []})  # they were shown before training
    _show(f"Trained in {result['train_seconds']:.0f} s. The policy is in {folder.path}")


def print_finetuning(folder: RunFolder) -> None:
    table = Table("environment steps", "mean return", "score", box=box.SIMPLE_HEAD)
    for line in folder.metrics():
        score = "" if line["score"] is None else f"{line['score']:.1f}"
        table.add_row(f"{line['env_steps']:,}", f"{line['return_mean']:.6g}", score)
    _show(table, "On fresh episodes:")
    print_run(folder)


def print_comparison(comparison: "Comparison") -> None:
    from offrl.study.tables import rows
    from offrl.study.verdicts import verdicts_of

    verdicts = verdicts_of(comparison)
    by_row = rows(comparison, verdicts)
    for dataset in comparison.datasets:
        own = [row for row in by_row if row.dataset == dataset]
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column("method", overflow="fold")
        for row in own:
            table.add_column(row.reward, justify="right", overflow="fold")
        for index, method in enumerate(comparison.methods):
            entries = [row.entries[index] for row in own]
            cells = [
                Text(" ".join(filter(None, [e.summary, e.interval, e.remark])), "bold" * e.is_best)
                for e in entries
            ]
            table.add_row(printable(method), *cells)
        said = [f"{v.reward}: {v.headline}. {v.detail}" for v in verdicts if v.dataset == dataset]
        spread = "[95% interval] over seeds"
        if own[0].logged is not None:
            spread = "over seeds [the span of the estimator's 90% intervals]"
        heading = f"{dataset}: {own[0].unit}, mean ± standard deviation {spread}"
        _show("", heading, table, *said)
    _show(*(f"Warning: {warning}" for warning in comparison.critic_warnings))
    _show("", f"Report: {comparison.folder / 'report.html'}")


def print_listing(blocks: list[Any]) -> None:
    """Each is a line, a dict of facts, or a table's rows with the header first."""

    def shown(block: Any) -> Table | str:
        if not isinstance(block, list):
            return block if isinstance(block, str) else _facts(block)
        table = Table(*block[0], box=box.SIMPLE_HEAD)
        table.columns[0].no_wrap = True
        for row in block[1:]:
            table.add_row(*row)
        return table

    _show(*map(shown, blocks))
