"""`offrl finetune`: continuing a trained policy online, in a run folder of its own."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from offrl.algorithms.base import Explores
from offrl.algorithms.value.base import ValueLearner
from offrl.catalog import data_of_run, shareable
from offrl.data.dataset import Dataset
from offrl.data.episode_replay import EpisodeReplay
from offrl.envs.given import Env
from offrl.envs.task import require_own_rewards
from offrl.evaluation.rollout import task_for
from offrl.evaluation.scoring import curve_point, played
from offrl.experiments.continuing import Start
from offrl.experiments.online_sequences import OnlineSequences, SequencePlan
from offrl.experiments.online_values import OnlineValues, ValuePlan
from offrl.experiments.run import conclude, env_code, method_code, package_versions
from offrl.pages.drawing import as_svg, is_keeping_figures
from offrl.pages.finetuning_curve import curve
from offrl.policy.trained import Policy, load_policy
from offrl.runs.folder import RunFolder
from offrl.runtime.devices import device_name, with_advice
from offrl.runtime.errors import OffrlError, require_count
from offrl.runtime.files import write_atomically
from offrl.runtime.progress import progress_bar
from offrl.training.trainer import Trainer, failing_on_divergence

CURVE_POINTS = 8

logger = logging.getLogger("offrl")


def finetune(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    env: Env | None = None,
    data: Dataset | str | PathLike[str] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    progress: bool = True,
) -> Policy:
    """Continue a value learner, `odt` or `odc` for `steps` environment steps, in the folder `out`.

    The same call resumes. `data` is needed only if the run's own can no longer be found, and
    `functions` are as for `load_policy`.
    """
    start, folder = Start.of(run, functions), RunFolder(Path(out).expanduser())
    source, policy, stored = start.folder, start.policy, start.folder.record()
    if not isinstance(policy.algorithm, Explores):
        raise OffrlError(
            f"{policy.about.algorithm} cannot explore, as fine-tuning needs. Train odt or odc, or "
            "a value learner such as iql."
        )
    if policy.about.layout.has_frames:
        raise OffrlError("finetune takes policies with vector observations, not frames.")
    if policy.about.spec.memory:
        raise OffrlError("finetune cannot keep a plant's limits or lookback while it explores.")
    is_value = isinstance(policy.algorithm, ValueLearner)
    kind: Any = OnlineValues if is_value else OnlineSequences
    plans = ValuePlan if is_value else SequencePlan
    plan = plans.configured("finetune", stored["preset"], settings, steps)
    seed = policy.about.seed if seed is None else require_count("seed", seed, least=0)
    task = task_for(policy, env)
    policy.about.reward.require_function()
    require_own_rewards(True, policy.about.layout, task)
    policy = replace(policy, about=replace(policy.about, task=task, seed=seed))
    record = stored | {
        "seed": seed,
        "task": asdict(task),
        "settings": stored["settings"] | {f"finetune.{k}": v for k, v in plan.model_dump().items()},
        "finetuned_from": start.checksum,
        **({"base": start.base} if "finetuned_from" in stored else {}),
        "source": stored["source"] and shareable(stored["source"]),
        "default_target": None if is_value else "supported",
        "estimated": False,
        "matched": None,
        "code": method_code(type(policy.algorithm)),
        "env_code": env_code(task),
        "versions": package_versions(task),
    }
    folder.require_free_for(record)
    if folder.is_done:
        logger.info("%s is already fine-tuned.", folder.path)
        if is_keeping_figures():
            as_svg(curve, folder.metrics())
        return load_policy(folder.path, functions)

    given = policy.algorithm, policy.about.spec, seed, folder, plan.steps
    trainer = Trainer(*given, clock="env_steps", logged_points=CURVE_POINTS)
    trainer.progress["rounds"] = 0
    trainer.resume()
    if not trainer.done:
        trainer.start_from(start.state)
        if data is not None and not is_value and EpisodeReplay.stored(trainer.extras):
            raise OffrlError(f"{source.path} has a replay of its own, so it takes no data.")
    online = kind.of(policy, plan, trainer, lambda: data_of_run(source, data, "It learns from"))
    trainer.check = lambda state: curve_point(online.policy, state, stored["eval_episodes"])
    with folder.claim(record), progress_bar("fine-tuning", plan.steps, shown=progress) as advance:
        folder.forget_failure()
        logger.info("Device: %s.", with_advice(device_name()))
        if not trainer.done:
            trainer.progress["step"] = policy.algorithm.steps
            trainer.log(lambda: trainer.state, {})
        with failing_on_divergence(folder):
            trainer.fit(online.rounds(), advance)
        write_atomically(folder.path / "curve.svg", as_svg(curve, folder.metrics()))
        final = played(online.policy, trainer.state, stored["eval_episodes"])
        held_out = {"held_out_episodes": source.result().get("held_out_episodes", [])}
        conclude(trainer, online.policy, held_out | final)
        return online.policy
