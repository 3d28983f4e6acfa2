"""What a run's JSON files must hold, and what in them says whether two runs are alike."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from offrl.runtime.errors import OffrlError

Record = dict[str, Any]
FiniteFloat = Annotated[float, Field(gt=-1e100, lt=1e100)]
Pair = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]

RESERVED_METRICS = ("step", "env_steps", "score", "return_mean", "success_rate")
BINDING = ("code", "environment code", "reward code", "adjustments")
"""The facts of `provenance` in which a run that is to be continued may not differ."""


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Reward(_Shape):
    name: str
    threshold: FiniteFloat | None
    code: str | None = None


class _Data(_Shape):
    name: str
    hash: str
    steps: int
    episodes: int
    terminated: int
    truncated: int
    unfinished: int
    return_mean: FiniteFloat
    whole_return_mean: FiniteFloat = 0
    rewarded_share: FiniteFloat
    warnings: list[str]


class _Task(_Shape):
    model_config = ConfigDict(extra="forbid")

    env: str
    kwargs: Record
    max_episode_steps: int | None
    reference_returns: Pair | None
    reference_source: str | None
    notes: list[str]
    whole_actions: bool = False


class _Tuning(_Shape):
    search: str
    space: dict[str, str]
    chosen: Record
    trials: int
    seeds: list[int]
    runs: int
    updates: int
    seconds: FiniteFloat
    result: FiniteFloat
    datasets: list[str]


class _InStudy(_Shape):
    variant: str | None = None
    dataset_settings: list[str] = []
    whole_dataset: str = ""
    data_fraction: FiniteFloat = 1
    tuning: _Tuning | None = None


class RunShape(_Shape):
    algorithm: str
    preset: str
    traits: list[str]
    settings: Record
    reward: _Reward
    matched: str | None
    estimated: bool
    seed: int
    eval_episodes: int
    data: _Data
    source: str | None
    task: _Task | None
    versions: dict[str, str]
    adjustments: dict[str, int] = {}
    finetuned_from: int = 0
    continued_from: int = 0
    base: str = ""
    study: _InStudy = Field(default_factory=_InStudy)


class _Scores(_Shape):
    score: FiniteFloat | None = None
    return_mean: FiniteFloat | None = None
    success_rate: FiniteFloat | None = None


class LineShape(_Scores):
    step: int


class FailureShape(_Shape):
    status: Literal["failed"]
    error: str


class ResultShape(_Scores):
    status: Literal["done"]
    train_seconds: FiniteFloat
    device: str = ""
    simulator: str = ""
    notes: list[str] = []
    return_max: float = 0
    target_return: float | None = None
    critic_warning: str = ""
    td_error: float = 0
    held_out_q: float = 0
    held_out_return: float = 0
    rollout_q: float = 0
    rollout_return: float = 0


class _Interval(_Shape):
    estimate: FiniteFloat
    low: FiniteFloat
    high: FiniteFloat


class EstimateShape(_Interval):
    behaviour: FiniteFloat
    verdict: str
    reasons: list[str]
    models: _Interval
    fitted_q: _Interval | None


class _Target(_Shape):
    episode: int | None
    wasserstein: float
    target_mean: list[float]
    target_histogram: list[list[float]]
    achieved_histogram: list[list[float]]


class MatchShape(_Shape):
    wasserstein: FiniteFloat
    episode_length: float
    target_length: float
    feature: str
    feature_range: Annotated[list[list[float]], Field(min_length=2, max_length=2)]
    targets: Annotated[list[_Target], Field(min_length=1)]


def require_shape(shape: type[_Shape], content: Any, file: object) -> None:
    try:
        shape.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its content"
        fault = "missing" if problem["type"] == "missing" else "not what offrl writes"
        raise OffrlError(f"{file} is damaged, or not offrl's: {place} is {fault}.") from None


def identity(record: Record) -> Record:
    """What was asked for. Names and paths are no part of it."""
    task = record["task"] or {}
    flat = {
        **{key: record[key] for key in ("algorithm", "seed", "eval_episodes")},
        "reward": record["reward"]["name"],
        "data hash": record["data"]["hash"],
        "estimated": record["estimated"],
        "matched feature": record["matched"],
        "fine-tuned from": record.get("finetuned_from"),
        "continued from": record.get("continued_from"),
        "variant": record.get("study", {}).get("variant"),
        "env": task.get("env"),
        "env settings": task.get("kwargs"),
        "time limit": task.get("max_episode_steps"),
        "reference returns": task.get("reference_returns"),
        **record["settings"],
    }
    return json.loads(json.dumps(flat))  # as stored: tuples become lists


def provenance(record: Record) -> Record:
    """What else decides the result. A fact that the record does not state is left out."""
    stated = {"environment code": record["env_code"]} if "env_code" in record else {}
    return {
        "code": record.get("code"),
        **stated,
        "reward code": record["reward"].get("code"),
        "revision": record.get("revision", 1),
        "target": record.get("default_target"),
        "adjustments": record.get("adjustments") or None,
        "resumed with": record.get("resumed_with"),
        **{name: version for name, version in record["versions"].items() if name != "python"},
    }


def differences(stored: Record, wanted: Record) -> dict[str, str]:
    """For each fact in which they disagree, a phrase that says so."""
    changed = [key for key in wanted if key in stored and stored[key] != wanted[key]]
    return {key: _phrase(key, stored[key], wanted[key]) for key in changed}


def _phrase(key: str, stored: Any, wanted: Any) -> str:
    return {
        "data hash": "it was trained on other data",
        "code": "the method's code has changed",
        "environment code": "the environment's code has changed",
        "reward code": "the reward function has changed",
        "continued from": "it did not start from the same run",
        "adjustments": "an earlier offrl took other rewards or endings from this data",
        "is readable": "its run.json is damaged",
        "resumed with": "it was resumed with other versions",
    }.get(key, f"{key} is {stored!r} there, {wanted!r} here")
