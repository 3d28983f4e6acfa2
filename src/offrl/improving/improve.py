"""`offrl improve`: train a portfolio, choose from the logs, and estimate on other episodes."""

import json
import logging
import numbers
import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path

import numpy as np

from offrl.algorithms import configure
from offrl.catalog import as_dataset
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.holdout import LOGS_SHARE
from offrl.data.identification import Identification
from offrl.data.rewards import RewardScheme
from offrl.data.sharing import Shared
from offrl.data.steps import Steps
from offrl.data.streams import as_stream, is_stream
from offrl.envs.given import Env, env_id
from offrl.envs.making import declared_by_env
from offrl.evaluation.estimation.estimating import Estimate, assess, require_estimable
from offrl.evaluation.objective import Objective
from offrl.evaluation.rollout import episode_seeds, evaluate, roll_out
from offrl.experiments.run import Problem, Run, adjustments_for, method_code
from offrl.improving import portfolio
from offrl.improving.choosing import Merit, choose, leads
from offrl.improving.portfolio import Candidate
from offrl.improving.race import Entry, Race
from offrl.improving.report import report_page
from offrl.improving.selection import Selection, Standing
from offrl.pages.drawing import is_keeping_figures
from offrl.policy.episodes import controller_for
from offrl.policy.trained import Policy, load_policy
from offrl.runs.folder import RunFolder
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError, require_count, unknown_name
from offrl.runtime.files import exclusive, write_atomically, write_page
from offrl.runtime.memory import free_bytes
from offrl.runtime.progress import progress_bar
from offrl.runtime.workers import Pool, worker_count
from offrl.study.placement import BYTES_PER_STEP, PROCESS_BYTES

MOST_MINUTES = 7 * 24 * 60
EVAL_EPISODES, CHOOSING_EPISODES, CHOOSING_STEPS, CHOOSING_STREAM = 10, 20, 10_000, 2
SCORES = (
    *("env", "simulator", "returns", "return_mean", "return_max", "score", "success_rate"),
    *("target_return", "reference_source"),
)
REPORT_NAME = "report.html"

logger = logging.getLogger("offrl")


def improve(
    data: Dataset | str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    minutes: float = 5.0,
    env: Env | None = None,
    select: str = "logs",
    seed: int = 0,
    workers: int | None = None,
    reference_returns: tuple[float, float] | None = None,
    progress: bool = True,
) -> Policy:
    """The best of the policies that can be trained on `data` within `minutes`.

    It is chosen from the logs alone, unless `select` is "env". With `out`, that folder gets the
    run, its estimate in result.json and report.html, and the same call resumes it.
    """
    began, seed = time.monotonic(), require_count("seed", seed, least=0)
    if select not in ("logs", "env"):
        raise unknown_name("way to select", select, ("logs", "env"))
    is_number = isinstance(minutes, numbers.Real) and not isinstance(minutes, bool)
    if not (is_number and 0 < minutes <= MOST_MINUTES):
        raise OffrlError(f"minutes must be above 0 and at most {MOST_MINUTES:,}, not {minutes!r}.")
    env = None if env is None else env_id(env)
    cores, data = worker_count(workers), as_stream(declared_by_env(as_dataset(data), env))
    if data.has_frames:
        raise OffrlError("improve cannot judge policies on frames. Compare methods with a study.")
    require_estimable(data)
    problem = Problem.of(data, env, reference_returns)
    if select == "env" and not problem.task:
        raise OffrlError("Selecting in an environment needs one, and the data names none: --env.")
    problem.log_warnings()
    cores = max(min(cores, free_bytes() // (2 * PROCESS_BYTES + BYTES_PER_STEP * data.steps)), 1)
    asked = {
        "data hash": data.content_hash,
        "no_hidden_causes": data.origin.no_hidden_causes,
        **{"minutes": float(minutes), "select": select, "seed": seed},
        "env": problem.task and problem.task.env,
        "reference returns": problem.task and problem.task.reference_returns,
    }
    asked = json.loads(json.dumps(asked))  # as stored
    with ExitStack() as stack:
        path = Path(out).expanduser() if out else stack.enter_context(tempfile.TemporaryDirectory())
        folder = RunFolder(Path(path))
        Selection.resumed(folder, asked, cores)  # before the lock leaves a file there
        stack.enter_context(exclusive(folder.path))
        selection = Selection.resumed(folder, asked, cores)
        for run in (folder, *map(RunFolder, folder.path.glob("candidates/*"))):
            _reopen_if_damaged(run)
        if folder.is_done and (folder.path / REPORT_NAME).exists() and not is_keeping_figures():
            logger.info("%s is already done.", folder.path)
            return load_policy(folder.path)
        if not (selection.chosen and _candidate_folder(folder, selection.chosen).is_done):
            selection.write(folder)
            _select(data, problem, folder, selection, began + 60 * minutes, cores, progress)
        return _conclude(data, folder, selection)


def summary(folder: RunFolder) -> Record:
    """What `offrl improve --json` prints."""
    selection, result = Selection.read(folder), folder.result()
    candidates = [
        each.model_dump() | {"merit": each.merit and each.merit._asdict()}
        for each in selection.candidates
    ]
    return {each.name: result[each.name] for each in fields(Estimate)} | {
        "algorithm": folder.record()["algorithm"],
        "chosen": selection.chosen,
        "why": selection.why,
        "selected_by": selection.asked["select"],
        "candidates": candidates,
        "evaluation": {key: result[key] for key in SCORES} if "returns" in result else None,
        "run": str(folder.path),
        "report": str(folder.path / REPORT_NAME),
    }


def _reopen_if_damaged(run: RunFolder) -> None:
    """Its policy is then made again, from its checkpoint or its candidate."""
    try:
        if run.is_done:
            load_policy(run.path)
    except OffrlError as error:
        logger.warning("%s Making it again.", error)
        run.result_file.unlink()


def _candidate_folder(folder: RunFolder, name: str) -> RunFolder:
    return RunFolder(folder.path / "candidates" / Path(name).name)


def _select(
    data: Dataset,
    problem: Problem,
    folder: RunFolder,
    selection: Selection,
    end: float,
    cores: int,
    progress: bool,
) -> None:
    asked, scheme = selection.asked, RewardScheme.fit("dense", data)

    def entry(candidate: Candidate) -> Entry:
        name, seed = candidate.algorithm, (asked["seed"] + candidate.seed_offset) % 2**31
        steps = round(candidate.length * configure(name, traits=problem.traits).steps)
        settings = {**candidate.settings, "held_out": LOGS_SHARE}
        method = configure(name, "fast", settings, steps, problem.traits)
        given = name, method, "fast", scheme, seed, EVAL_EPISODES, problem, Objective(None)
        run = Run(*given, method_code(type(method)), adjustments_for(data, scheme))
        return Entry(candidate, run, _candidate_folder(folder, candidate.name))

    seconds = portfolio.training_seconds(data, asked["minutes"], selection.cores)
    suited = portfolio.suited_to(data, Identification.of(data, problem.scaling).findings())
    first = portfolio.first_round(suited, seconds)
    spare = seconds - sum(each.cost for each in first)
    judging = portfolio.judging_seconds((1 - LOGS_SHARE) * data.steps) * (asked["select"] == "logs")
    total = judging + seconds - spare * (spare < portfolio.LEAST_REFINING_SECONDS)
    logger.info("Training %s on %d cores.", ", ".join(each.name for each in first), cores)
    with ExitStack() as stack:
        (scratch := folder.path.absolute() / ".shared").mkdir(exist_ok=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        shared = Shared.of(data, Steps.for_training(data, problem.scaling), scratch / "data")
        pool = stack.enter_context(closing(Pool({"all": [{}] * cores})))
        advance = stack.enter_context(progress_bar("candidates", total, shown=progress))
        deadline = end - portfolio.concluding_seconds(data)
        race = Race(
            *(pool, cores, shared, deadline, judging, selection.merits),
            on_merit=lambda: selection.write(folder),
            on_work=lambda done: advance(min(done, total)),
        )

        def run_round(candidates: list[Candidate]) -> None:
            race.run([*map(entry, candidates)])
            for name in race.entries.keys() - race.merits.keys() - race.dropped.keys():
                race.merits[name] = _played(load_policy(race.entries[name].folder.path), data)

        run_round(first)
        selection.leaders = selection.leaders or list(leads(race.merits))
        selection.write(folder)
        leaders = [race.entries[x].candidate for x in selection.leaders if x in race.entries]
        run_round(portfolio.second_round(leaders, spare, selection.cores))
        advance(total)
    selection.candidates = [
        Standing(
            **{key: asdict(each.candidate)[key] for key in ("name", "algorithm", "about")},
            steps=each.run.algorithm.steps,
            merit=race.merits.get(each.candidate.name),
            dropped=race.dropped.get(each.candidate.name),
        )
        for each in sorted(race.entries.values(), key=lambda x: portfolio.boldness(x.candidate))
    ]
    selection.merits = {x.name: x.merit for x in selection.candidates if x.merit}
    selection.chosen, selection.why = choose(selection.merits)
    selection.write(folder)


def _played(policy: Policy, data: Dataset) -> Merit:
    """From other starts than those of the final score."""
    assert policy.about.task is not None
    count = int(min(max(CHOOSING_EPISODES, CHOOSING_STEPS // data.lengths.max()), 500))
    seeds = episode_seeds(0, count, CHOOSING_STREAM)
    declared, task = data.origin.declared, policy.about.task
    played = roll_out(controller_for(policy), task, seeds, read=lambda x: [flatten(x.observations)])
    broken = declared.broken(np.concatenate([each.columns[0] for each in played.played]))
    returns, behaviour = played.returns, data.returns[data.whole].mean()
    if is_stream(data):
        returns, behaviour = np.divide(returns, played.lengths).tolist(), data.rewards.mean()
    return Merit.in_env(returns, behaviour, float(broken.mean(0).max(initial=0)))


def _conclude(data: Dataset, folder: RunFolder, selection: Selection) -> Policy:
    """The folder becomes the chosen candidate's run, and is marked done last."""
    source = _candidate_folder(folder, selection.chosen)
    policy, result = load_policy(source.path), source.result()
    assessment = assess(policy, data)
    played = evaluate(policy, episodes=EVAL_EPISODES).to_dict() if policy.about.task else None
    write_page(folder.path / REPORT_NAME, report_page(policy, selection, assessment, played))
    for file in (
        source.record_file,
        source.metrics_file,
        source.checkpoint_file,
        source.policy_file,
    ):
        if file.exists():
            write_atomically(folder.path / file.name, file.read_bytes())
    folder.finish(result | (played or {}) | assessment.estimate.to_dict())
    return policy
