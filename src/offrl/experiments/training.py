"""`offrl train`: from what the user asks for to one run."""

import logging
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any

from offrl.algorithms import algorithm_name, configure
from offrl.algorithms.base import Algorithm
from offrl.catalog import as_dataset
from offrl.data.dataset import Dataset
from offrl.data.rewards import RewardScheme, function_name
from offrl.data.transitions import RewardFunction
from offrl.envs.given import Env, env_id
from offrl.envs.making import declared_by_env
from offrl.envs.task import registered_spec
from offrl.evaluation.objective import Objective
from offrl.experiments.continuing import Start
from offrl.experiments.probing import Probe, checked_probe
from offrl.experiments.run import Problem, Run, adjustments_for, begun_with, method_code
from offrl.policy.trained import Policy
from offrl.runs.folder import RunFolder
from offrl.runs.tracking import Callback, Tracker
from offrl.runtime.devices import device_name, with_advice
from offrl.runtime.errors import OffrlError, require_count
from offrl.runtime.progress import progress_bar
from offrl.training.preparation import require_learnable

logger = logging.getLogger("offrl")


def train(
    algorithm: str | type[Algorithm],
    data: Dataset | str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    env: Env | None = None,
    reward: str | RewardFunction | None = None,
    preset: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    from_run: str | PathLike[str] | None = None,
    eval_episodes: int = 10,
    reference_returns: tuple[float, float] | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    callback: Callback | None = None,
    probe: Probe | None = None,
) -> Policy:
    """Train `algorithm`, a name or a class of your own, on `data` and return the final policy.

    With `out`, the run is kept in that folder, and the same call resumes it. With an environment,
    given or named by the data, the folder also gets a learning curve and a final score.
    `reward` is a scheme, by default dense, or a function. By default `preset` is fast and `seed` 0.
    `from_run` names a finished run, whose networks are trained for `steps` more updates. Its
    reward, preset, settings, seed and environment are then the defaults.
    `callback` is given each logged step's metrics as a dict; `tensorboard` writes them to `out`.
    `probe` is given the step and the policy so far, and may return a dict of numbers to log.
    """
    name = algorithm_name(algorithm)  # a misspelt one is refused before any data is fetched
    eval_episodes = require_count("eval_episodes", eval_episodes, least=1)
    if tensorboard and not out:
        raise OffrlError("tensorboard writes into the run's folder, so give `out`.")
    tracker, probe = Tracker(callback, tensorboard), checked_probe(probe)
    start = None if from_run is None else Start.of(from_run)
    own_seed = start.policy.about.seed if start else 0
    seed = own_seed if seed is None else require_count("seed", seed, least=0)
    preset, earlier = _defaults(name, preset, out, start)
    if earlier:
        settings = earlier | ({"steps": steps} if steps else {}) | dict(settings or {})
    env = None if env is None else env_id(env)
    if start and not env:
        env, references = _task_of(start)
        reference_returns = reference_returns or references
    data = declared_by_env(as_dataset(data), env)
    data = start.fitted(data) if start else data
    scheme = _scheme(reward, data, start)
    problem = Problem.of(data, env, reference_returns, start.policy.scaling if start else None)
    method = configure(name, preset, settings, steps, problem.traits)
    require_learnable(name, method, data)
    problem.require_scorable(method, scheme)
    if start:
        start.require_same_networks(method)
    problem.log_warnings()
    run = Run(
        *(name, method, preset, scheme, seed, eval_episodes, problem, Objective(problem.task)),
        code=method_code(type(method)),
        adjustments=adjustments_for(data, scheme),
        start=start,
        probe=probe,
    )
    with ExitStack() as stack:
        path = Path(out).expanduser() if out else stack.enter_context(tempfile.TemporaryDirectory())
        folder, label = RunFolder(Path(path)), f"{name} on {device_name()}"
        logger.info("Device: %s.", with_advice(device_name()))
        advance = stack.enter_context(progress_bar(label, method.steps, shown=progress))
        stack.enter_context(closing(tracker))

        def on_step(step: int) -> None:
            advance(step)
            tracker.catch_up(folder)

        policy = run.execute(data, folder, on_step)
        tracker.catch_up(folder)
        if fault := folder.result().get("critic_warning"):
            logger.warning("%s", fault)
        return policy


def _defaults(
    name: str, preset: str | None, out: str | PathLike[str] | None, start: Start | None
) -> tuple[str, dict[str, Any]]:
    """The preset, and the settings of any earlier work that this run goes on with."""
    folder = RunFolder(Path(out).expanduser()) if out else None
    if start is None:
        preset = preset or "fast"
        if earlier := begun_with(folder, name, preset) if folder else {}:
            logger.info("%s is from an earlier offrl, and keeps the settings it began with.", out)
        return preset, earlier
    about, source, own = start.policy.about, start.folder.path, start.folder.record()["preset"]
    if folder and folder.path.resolve() == source.resolve():
        raise OffrlError(f"{source} is left as it is, so give another folder for the new run.")
    if (name, preset or own) != (about.algorithm, own):
        raise OffrlError(f"{source} is a run of {about.algorithm} with the {own} preset, not this.")
    return own, about.settings


def _task_of(start: Start) -> tuple[str | None, tuple[float, float] | None]:
    """Its environment, if this process knows it, and any references that the user gave."""
    if (task := start.policy.about.task) is None:
        return None, None
    try:
        registered_spec(task.env)
    except OffrlError as error:
        logger.warning("The first run's environment is not used. %s", error)
        return None, None
    return task.env, task.reference_returns if task.reference_source == "the user" else None


def _scheme(reward: Any, data: Dataset, start: Start | None) -> RewardScheme:
    """A run that goes on keeps a sparse scheme's threshold, so that its values still hold."""
    own = start.policy.about.reward if start else None
    if own and reward in (None, own.name):
        return own
    if callable(reward):
        scheme = RewardScheme.fit(function_name(reward), data, reward)
    else:
        scheme = RewardScheme.fit("dense" if reward is None else reward, data)
    if own and not (own.is_dense and scheme.is_dense):
        raise OffrlError(f"The run was trained on the {own.name} reward, which it must keep.")
    return scheme
