"""A study file, and the runs that it stands for."""

import itertools
import math
import re
import tomllib
import typing
from collections import Counter
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from gymnasium.envs.registration import EnvSpec
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, ValidationError

from offrl.algorithms import algorithm_type, configure
from offrl.algorithms.base import Algorithm
from offrl.algorithms.conditioning import Statistic
from offrl.catalog import load_from
from offrl.data.dataset import Dataset
from offrl.data.hindsight import checked_feature, feature_values
from offrl.data.holdout import LOGS_SHARE, target_episodes
from offrl.data.rewards import SCHEMES, RewardScheme
from offrl.envs.making import declared_by_env
from offrl.envs.task import registered_spec
from offrl.evaluation.estimation.estimating import require_estimable
from offrl.evaluation.objective import Objective
from offrl.experiments.run import Problem, Run, adjustments_for, begun_with, method_code
from offrl.runs.code_hash import short_hash
from offrl.runs.folder import RunFolder
from offrl.runs.records import differences, provenance
from offrl.runtime.errors import OffrlError, did_you_mean, invalid_values, prefixed, unknown_name
from offrl.study.results import setting_text
from offrl.training.preparation import require_learnable

MOST_RUNS, LARGEST_FILE, LONGEST_FOLDER_NAME = 10_000, 2**20, 150
_LONG_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){32}""")
"""Dotted keys take tomllib a time that grows with the square of their length."""

Names = Annotated[list[str], Field(min_length=1)]
Count = Annotated[StrictInt, Field(gt=0, lt=2**31)]
Plain = Annotated[str, Field(pattern=r"^\w[\w.,:+&|-]*$")]
Seed = Annotated[StrictInt, Field(ge=0, lt=2**31)]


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


class Study(BaseModel):
    """Every combination of these is one run."""

    model_config = ConfigDict(extra="forbid")

    algorithms: Names
    datasets: Names
    rewards: Names = ["dense"]
    seeds: Count | Annotated[list[Seed], Field(min_length=1)] = 3
    preset: str = "fast"
    steps: Count | None = None
    eval_episodes: Count = 10
    env: str | None = None
    reference_returns: tuple[float, float] | None = None
    match: Annotated[str, AfterValidator(checked_feature)] | None = None
    settings: dict[str, dict[str, Any]] = {}
    slurm: Resources = Resources()


@dataclass(frozen=True, eq=False)
class Job:
    """One run, with what a worker needs to do it."""

    label: str
    run: Run
    source: tuple[Path, str]
    """The study file's folder, and the dataset as that file names it."""
    folder: RunFolder
    env_spec: EnvSpec | None
    """Carried along, since the user may have registered it in this process only."""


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
            study = Study.model_validate(tomllib.loads(text))
        except RecursionError:
            raise OffrlError("its tables or lists are nested too deeply for a study.") from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise OffrlError(f"not a TOML file in UTF-8: {error}.") from error
        except ValidationError as error:
            in_table = all(e["loc"][0] == "slurm" and e["loc"][1:] for e in error.errors())
            known = (Resources if in_table else Study).model_fields
            raise invalid_values("key", error, known) from None
        _check(study)
    return study


def _check(study: Study) -> None:
    seeds = study.seeds if isinstance(study.seeds, list) else []
    listed: list[list[Any]] = [study.algorithms, study.datasets, study.rewards, seeds]
    for values in listed:
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise OffrlError(f"{repeated[0]!r} is listed twice.")
    for reward in study.rewards:
        if reward not in SCHEMES:
            raise unknown_name("reward", reward, SCHEMES)
    for name in study.settings:
        if name not in study.algorithms:
            hint = did_you_mean(name, study.algorithms)
            raise OffrlError(f"[settings.{name}] is for an algorithm that is not listed.{hint}")
    if study.env and ":" in study.env:
        raise OffrlError(
            f"env = {study.env!r} would import a module, which a file may not. If you trust it, "
            "pass it as --env."
        )
    columns = sum(math.prod(map(len, _axes(study, name).values())) for name in study.algorithms)
    runs = columns * len(study.datasets) * len(study.rewards) * len(_seeds(study))
    if runs > MOST_RUNS:
        raise OffrlError(f"the grid has {runs:,} runs; the limit is {MOST_RUNS:,}. Split it.")
    _variants(study, [])


def plan(study: Study, base: Path, out: Path, env: str | None = None) -> list[Job]:
    """Check every dataset against the environment, and list the runs. Paths start at `base`."""
    env = env or study.env
    problems = []
    for entry in study.datasets:
        source = base.absolute(), entry
        data = declared_by_env(load_from(*source), env)
        problem = Problem.of(data, env, study.reference_returns)
        problem.log_warnings()
        with prefixed(data.origin.name):
            variants = _variants(study, problem.traits, _is_estimated(problem))
            if _is_estimated(problem):
                require_estimable(data)
            for _, name, _, algorithm in variants:
                require_learnable(name, algorithm, data)
            _check_matching(study, data, problem, [algorithm for *_, algorithm in variants])
        fitted = (RewardScheme.fit(reward, data) for reward in study.rewards)
        schemes = [(scheme, adjustments_for(data, scheme)) for scheme in fitted]
        problems.append((source, problem, schemes, variants))

    names = Counter(_folder_name(problem.summary["name"]) for _, problem, *_ in problems)
    first_kinds: dict[str, str] = {}
    jobs, codes = {}, {name: method_code(algorithm_type(name)) for name in study.algorithms}
    for source, problem, schemes, variants in problems:
        dataset = _folder_name(problem.summary["name"])
        if names[dataset] > 1:
            dataset += "-" + problem.summary["hash"][:8]
        # The same steps may come under two names, or with two environments.
        kind = repr((problem.summary["name"], problem.task))
        if first_kinds.setdefault(dataset, kind) != kind:
            dataset += "-" + short_hash(kind)
        spec = registered_spec(problem.task.env) if problem.task else None
        alike = Counter(_folder_name(label) for label, *_ in variants)
        # Seeds come first, so that a study stopped early has something for every cell.
        for seed, (scheme, adjustments), variant in itertools.product(
            _seeds(study), schemes, variants
        ):
            label, name, given, algorithm = variant
            method = _folder_name(label)
            method += f"-{short_hash(label)}" if alike[method] > 1 else ""
            path = out / "runs" / dataset / scheme.name / method / f"seed-{seed}"
            run = Run(
                name,
                algorithm,
                study.preset,
                scheme,
                seed,
                study.eval_episodes,
                problem,
                Objective(problem.task, study.match, _is_estimated(problem)),
                codes[name],
                adjustments,
            )
            earlier = begun_with(RunFolder(path), name, study.preset)
            # A study sets work from other versions aside, and starts afresh with today's defaults.
            if earlier and not differences(
                provenance(RunFolder(path).record()), provenance(run.record)
            ):
                run = replace(
                    run,
                    algorithm=configure(name, study.preset, earlier | given, traits=problem.traits),
                )
            title = f"{label}, {dataset}, {scheme.name}, seed {seed}"
            jobs[path] = Job(title, run, source, RunFolder(path), spec)
    return list(jobs.values())


def _check_matching(
    study: Study, data: Dataset, problem: Problem, methods: list[Algorithm]
) -> None:
    if study.match:
        if problem.task is None:
            raise OffrlError("match needs an environment to play in. Give one.")
        feature_values(study.match, data.episode(target_episodes(data)[0]))
    for method in methods:
        if study.match and method.held_out != "targets":
            raise OffrlError("match holds out its targets, so held_out cannot be set.")
        if isinstance(method.conditioning, Statistic):
            method.conditioning.features(data.episode(0))


def _is_estimated(problem: Problem) -> bool:
    return problem.task is None and not problem.layout.has_frames


def _seeds(study: Study) -> range | list[int]:
    return range(study.seeds) if isinstance(study.seeds, int) else study.seeds


def _axes(study: Study, name: str) -> dict[str, list[Any]]:
    """Each setting's values. For layer sizes one list is one value, and a list of lists an axis."""
    fields, axes = algorithm_type(name).model_fields, {}
    for key, value in study.settings.get(name, {}).items():
        if value == []:
            raise OffrlError(f"[settings.{name}] {key} lists no values.")
        takes_list = key in fields and typing.get_origin(fields[key].annotation) in (tuple, list)
        is_axis = isinstance(value, list) and (not takes_list or isinstance(value[0], list))
        axes[key] = value if is_axis else [value]
    return axes


def _variants(
    study: Study, traits: list[str], estimated: bool = False
) -> list[tuple[str, str, dict[str, Any], Algorithm]]:
    """The report's columns: a label, the method's name, the settings given, and the method."""
    variants = []
    labels: dict[tuple[str, Algorithm], str] = {}
    held_out = "targets" if study.match else LOGS_SHARE * estimated
    given = {"steps": study.steps, "feature": study.match, "held_out": held_out}
    for name in study.algorithms:
        axes, fields = _axes(study, name), algorithm_type(name).model_fields
        shared = {key: value for key, value in given.items() if value and key in fields}
        for values in itertools.product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            varied = [setting_text(key, chosen[key]) for key in axes if len(axes[key]) > 1]
            algorithm = configure(name, study.preset, shared | chosen, traits=traits)
            label = " ".join([name, *varied])
            if (twin := labels.setdefault((name, algorithm), label)) is not label:
                raise OffrlError(f"[settings.{name}] lists one value twice: {twin} and {label}.")
            variants.append((label, name, shared | chosen, algorithm))
    return variants


def _folder_name(text: str) -> str:
    name = re.sub(r"[^\w.=+-]+", "_", text).strip("._").lower()
    return name.encode()[:LONGEST_FOLDER_NAME].decode(errors="ignore") or "data"
