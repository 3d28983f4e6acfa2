"""What a study asks for, from a TOML file or from a dict that may hold Python objects."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    StrictInt,
    ValidationError,
)

from offrl.algorithms import algorithm_name, algorithm_names
from offrl.data.dataset import Dataset
from offrl.data.hindsight import checked_feature
from offrl.data.rewards import SCHEMES, function_name
from offrl.envs.given import env_id
from offrl.runtime.errors import OffrlError, did_you_mean, invalid_values, prefixed, unknown_name

MOST_RUNS, LARGEST_FILE = 10_000, 2**20
FIRST_TUNING_SEED = 1000
_LONG_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){32}""")
"""Dotted keys take tomllib a time that grows with the square of their length."""

Name = Annotated[str, Field(min_length=1, max_length=100)]
Names = Annotated[list[Name], Field(min_length=1)]
Count = Annotated[StrictInt, Field(gt=0, lt=2**31)]
Plain = Annotated[str, Field(pattern=r"^\w[\w.,:+&|-]*$")]
Seed = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Seeds = Count | Annotated[list[Seed], Field(min_length=1)]
Fraction = Annotated[float, Field(gt=0, le=1, strict=True)]
ByAlgorithm = dict[str, dict[str, Any]]


class Resources(BaseModel):
    """What each Slurm job asks for. The names go into a script, so they are kept plain."""

    model_config = ConfigDict(extra="forbid")

    partition: Plain | None = None
    account: Plain | None = None
    qos: Plain | None = None
    constraint: Plain | None = None
    minutes: Annotated[Count, Field(ge=5)] = 60
    cpus: Count = 1
    memory_gb: Count = 4
    gpus: Annotated[StrictInt, Field(ge=0)] = 0
    at_once: Count = 64


class ForDataset(BaseModel):
    """What differs for one dataset."""

    model_config = ConfigDict(extra="forbid")

    env: str | None = None
    reference_returns: tuple[float, float] | None = None
    settings: ByAlgorithm = {}


class Tuning(BaseModel):
    """A search for settings on seeds of its own, before the study's runs."""

    model_config = ConfigDict(extra="forbid")

    search: Annotated[ByAlgorithm, Field(min_length=1)]
    trials: Count | None = None
    seeds: Seeds = 2
    per_dataset: bool = False


class Study(BaseModel):
    """Every combination of these is one run."""

    model_config = ConfigDict(extra="forbid")

    algorithms: Names
    datasets: Annotated[list[str | InstanceOf[Dataset]], Field(min_length=1)]
    rewards: Names = ["dense"]
    seeds: Seeds = 3
    data_fractions: Annotated[list[Fraction], Field(min_length=1)] | None = None
    preset: str = "fast"
    steps: Count | None = None
    eval_episodes: Count = 10
    env: str | None = None
    reference_returns: tuple[float, float] | None = None
    match: Annotated[str, AfterValidator(checked_feature)] | None = None
    settings: ByAlgorithm = {}
    per_dataset: dict[str, ForDataset] = {}
    tuning: Tuning | None = None
    slurm: Resources = Resources()

    _functions: dict[str, Any] = {}

    @property
    def reward_functions(self) -> dict[str, Any]:
        return self._functions

    @property
    def seed_list(self) -> Any:
        return range(self.seeds) if isinstance(self.seeds, int) else self.seeds

    @property
    def tuning_seeds(self) -> Any:
        """A number of them is counted from beyond the study's own."""
        assert self.tuning is not None
        if isinstance(asked := self.tuning.seeds, list):
            return asked
        first = FIRST_TUNING_SEED
        while any(seed in self.seed_list for seed in range(first, first + min(asked, MOST_RUNS))):
            first += FIRST_TUNING_SEED
        return range(first, first + asked)

    def algorithm_of(self, name: str) -> str:
        """A listed name is an algorithm's, or a variant's whose settings name the algorithm."""
        return algorithm_name(self.settings.get(name, {}).get("algorithm", name))

    def for_dataset(self, entry: str | Dataset) -> ForDataset:
        return self.per_dataset.get(entry_name(entry), ForDataset())


def entry_name(entry: str | Dataset) -> str:
    return entry if isinstance(entry, str) else entry.origin.name


def builtin_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}


def find_study(name: str | PathLike[str]) -> Path:
    """A file, or a built-in study's."""
    path, builtin = Path(name).expanduser(), builtin_studies()
    if path.is_file():
        return path
    if str(name) in builtin:
        return builtin[str(name)]
    hint = did_you_mean(path.name, [*(each.name for each in path.parent.glob("*.toml")), *builtin])
    raise OffrlError(f"There is no study file {path}.{hint} Built in: {', '.join(builtin)}.")


def read_study(path: Path) -> Study:
    with prefixed(str(path)):
        if path.stat().st_size > LARGEST_FILE:
            raise OffrlError(f"a study file may have {LARGEST_FILE // 2**20} MiB at most.")
        try:
            if _LONG_KEY.search(text := path.read_text("utf-8-sig")):
                raise RecursionError
            study = _validated(tomllib.loads(text), {})
        except RecursionError:
            raise OffrlError("its tables or lists are nested too deeply for a study.") from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise OffrlError(f"not a TOML file in UTF-8: {error}.") from error
        for env in (study.env, *(each.env for each in study.per_dataset.values())):
            if env and ":" in env:
                raise OffrlError(
                    f"env = {env!r} would import a module, which a file may not. If you trust it, "
                    "pass it as --env."
                )
    return study


def study_from(given: Mapping[str, Any]) -> Study:
    """Classes and environments are registered, so that from here on they are names too."""
    asked = _with_env_id(_plain(given))
    for key in ("algorithms", "datasets", "rewards"):
        if key in asked and not isinstance(asked[key], list | dict):
            asked[key] = [asked[key]]
    if isinstance(algorithms := asked.get("algorithms"), list):
        _require_distinct_names(algorithms, asked.get("settings"))
        asked["algorithms"] = [x if isinstance(x, str) else algorithm_name(x) for x in algorithms]
    if isinstance(datasets := asked.get("datasets"), dict):
        if not all(isinstance(each, Dataset) for each in datasets.values()):
            raise OffrlError("datasets is a list, or a dict from names to Dataset objects.")
        asked["datasets"] = [data.named(name) for name, data in datasets.items()]
    if isinstance(tables := asked.get("per_dataset"), dict):
        asked["per_dataset"] = {name: _with_env_id(each) for name, each in tables.items()}
    rewards = asked.get("rewards", ["dense"])
    pairs = [
        pair
        for each in (rewards if isinstance(rewards, list) else [rewards])
        for pair in (each.items() if isinstance(each, dict) else [(_reward_name(each), each)])
    ]
    for name, each in pairs:
        if name in SCHEMES if callable(each) else name != each:
            raise OffrlError(
                f"The reward {name!r} must be a function, under a name that is not a scheme's."
            )
    asked["rewards"] = [name for name, _ in pairs]
    return _validated(asked, {name: each for name, each in pairs if callable(each)})


def _require_distinct_names(algorithms: list[Any], settings: Any) -> None:
    tables = settings.values() if isinstance(settings, dict) else ()
    given = [*algorithms, *(each.get("algorithm") for each in tables if isinstance(each, dict))]
    named: dict[str, type] = {}
    for kind in (each for each in given if isinstance(each, type)):
        if named.setdefault(algorithm_name(kind), kind) is not kind:
            raise OffrlError(
                f"Two different classes are called {kind.__name__}. Make their difference a "
                "setting, or give each a name with offrl.register_algorithm."
            )


def _reward_name(reward: Any) -> str:
    return function_name(reward) if callable(reward) else str(reward)


def _with_env_id(table: Any) -> Any:
    has_env = isinstance(table, dict) and table.get("env") is not None
    return table | {"env": env_id(table["env"])} if has_env else table


def _plain(value: Any) -> Any:
    """As a TOML file would give it, but for objects that no file has."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, range) and len(value) > MOST_RUNS:
        raise OffrlError(f"{value} has more values than a study may have runs, {MOST_RUNS:,}.")
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, PathLike) else value


def _validated(asked: dict[str, Any], functions: dict[str, Any]) -> Study:
    try:
        study = Study.model_validate(asked)
    except ValidationError as error:
        tables: Any = {"slurm": Resources, "tuning": Tuning, "per_dataset": ForDataset}
        (place, *others) = {e["loc"][0] if e["loc"][1:] else None for e in error.errors()}
        known = (Study if others else tables.get(place, Study)).model_fields
        raise invalid_values("key", error, known) from None
    study._functions = functions
    _check(study)
    return study


def _check(study: Study) -> None:
    tuning, names = study.tuning, [entry_name(each) for each in study.datasets]
    lists = study.seeds, tuning and tuning.seeds, study.data_fractions
    for values in (study.algorithms, study.rewards, names, *lists):
        for value, count in Counter(values if isinstance(values, list) else ()).items():
            if count > 1:
                is_object = value in study.reward_functions or (
                    values is names and value not in study.datasets
                )
                hint = ' Give them names, as in {"first": ..., "second": ...}.' * is_object
                raise OffrlError(f"{value!r} is listed twice.{hint}")
    for reward in study.rewards:
        if reward not in SCHEMES and reward not in study.reward_functions:
            raise unknown_name("reward", reward, SCHEMES)
    if study.match and study.reward_functions:
        raise OffrlError("match judges by held-out episodes, so it takes no reward function.")
    for name in study.per_dataset:
        if name not in names:
            hint = did_you_mean(name, names)
            raise OffrlError(f"[per_dataset.{name}] is for a dataset that is not listed.{hint}")
    tables = {f"per_dataset.{k}.settings": x.settings for k, x in study.per_dataset.items()}
    tables |= {"settings": study.settings, "tuning.search": tuning.search if tuning else {}}
    for table, name in ((table, name) for table, own in tables.items() for name in own):
        if name not in study.algorithms:
            hint = did_you_mean(name, study.algorithms)
            raise OffrlError(f"[{table}.{name}] is for an algorithm that is not listed.{hint}")
    for name in study.algorithms:
        if study.algorithm_of(name) != name and name in algorithm_names():
            raise OffrlError(f"{name} is an algorithm's name, so a variant needs another.")
    listed = tuning.seeds if tuning and isinstance(tuning.seeds, list) else []
    if both := [seed for seed in listed if seed in study.seed_list]:
        raise OffrlError(
            f"Seed {both[0]} would both choose the settings and report on them. Give the tuning "
            "other seeds, or just their number."
        )
