"""What `offrl list` shows.

Working it out imports every method, and so JAX. It therefore ships ready-made, in listing.json,
which `python -m offrl.cli.listing` writes and a test keeps current.
"""

import json
from pathlib import Path
from typing import Any

from offrl.algorithms import NEEDS, algorithm_names, algorithm_type
from offrl.runs.code_hash import SHIPPED_METHODS, source_hash

FILE = Path(__file__).with_name("listing.json")
TRAITS = {
    "discrete": "with discrete actions",
    "frames": "with frames",
    "maze": "in a maze",
    "logs": "on logs that name no environment",
}


def listing(algorithm: str | None) -> list[Any]:
    is_shipped = source_hash() == SHIPPED_METHODS
    ready = json.loads(FILE.read_bytes()) if is_shipped else {"methods": {}}
    names = [algorithm] if algorithm else algorithm_names()
    blocks = [x for name in names for x in ready["methods"].get(name) or _method(name)]
    if algorithm:
        return blocks
    last = "", "Algorithms (`offrl list NAME` shows one)", ", ".join(names)
    return [*blocks, *(ready.get("rest") or _rest()), *last]


def text() -> str:
    methods = {name: _method(name) for name in algorithm_names()}
    return json.dumps({"methods": methods, "rest": _rest()}, ensure_ascii=False, indent=0) + "\n"


def _method(name: str) -> list[Any]:
    kind = algorithm_type(name)
    return _settings(f"{name}: {kind.__doc__}" if kind.__doc__ else name, kind)


def _settings(title: str, settings: Any) -> list[Any]:
    fast, paper = (settings.configured(title, preset, {}) for preset in ("fast", "paper"))
    table = [["setting", "fast", "paper", "meaning"]]
    for key, field in settings.model_fields.items():
        table.append([key, *(_setting(getattr(x, key)) for x in (fast, paper)), field.description])
    refused = NEEDS.keys() - getattr(settings, "takes", ())
    cases: dict[str, str] = {}
    for key, values in settings.cases().items():
        for case in values.keys() - {"", "fast", "paper"}:
            cases[case] = f"{cases.get(case, '')} {key}={_setting(values[case])}"
    changes = (
        f"  {' '.join(TRAITS.get(word, word) for word in case.split('_'))}:{text}"
        for case, text in sorted(cases.items(), key=lambda item: (item[0].count("_"), item[0]))
        if refused.isdisjoint(case.split("_"))
    )
    return [title, table, *changes, ""]


def _rest() -> list[Any]:
    from offrl.algorithms.value.sac import SAC
    from offrl.catalog import builtin, downloads
    from offrl.data.rewards import SCHEMES
    from offrl.experiments.online_sequences import SequencePlan
    from offrl.experiments.online_values import ValuePlan
    from offrl.study.definition import builtin_studies

    agent = [[key, _setting(x.default), x.description] for key, x in SAC.model_fields.items()]
    datasets = {
        "built in": ", ".join(builtin.NAMES) + ". Add a size as in ant-medium:1m.",
        "D4RL": ", ".join(downloads.D4RL_FILES),
        "Minari": "any id, such as mujoco/ant/expert-v0",
    }
    studies = {
        name: path.read_text().splitlines()[0].removeprefix("# ")
        for name, path in builtin_studies().items()
    }
    return [
        *_settings("`offrl finetune`, for a value learner", ValuePlan),
        *_settings("`offrl finetune`, for odt and odc", SequencePlan),
        *("The agent that `offrl collect` trains", [["setting", "default", "meaning"], *agent]),
        *("Rewards", SCHEMES, "", "Datasets", datasets, "", "Studies", studies),
    ]


def _setting(value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, float):
        return f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


if __name__ == "__main__":
    FILE.write_text(text(), "utf-8")
