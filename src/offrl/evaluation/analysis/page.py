"""`offrl analyze`: one page in the run's folder."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from offrl.catalog import as_dataset
from offrl.data.dataset import Dataset
from offrl.envs.given import Env
from offrl.evaluation.analysis import figures
from offrl.evaluation.analysis.measuring import measure
from offrl.evaluation.rollout import MOST_AT_ONCE, task_for
from offrl.nets.sequence import SequenceModel
from offrl.pages import PAGE_MARK, render
from offrl.policy.trained import load_policy
from offrl.runs.folder import RunFolder
from offrl.runtime.errors import OffrlError, require_count
from offrl.runtime.files import require_replaceable, write_page


def analyze(
    run: str | PathLike[str],
    env: Env | None = None,
    *,
    data: Dataset | str | PathLike[str] | None = None,
    episodes: int = 10,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Path:
    """Write what the policy of `run` relies on to analysis.html there, and return that path.

    The policy plays in `env`, by default the run's. Attention and predicted returns come from
    those episodes or, if it is given, from `data`. `functions` are as for `load_policy`.
    """
    require_count("episodes", episodes, least=1, most=MOST_AT_ONCE)
    folder = RunFolder(Path(run).expanduser())
    policy = load_policy(folder.finished_policy(), functions)
    if policy.about.spec.memory:
        raise OffrlError("analyze takes policies without a plant's limits or lookback.")
    if policy.algorithm.conditioning is None and not isinstance(policy.actor, SequenceModel):
        raise OffrlError(
            f"{policy.about.algorithm} looks only at the present state, so there is nothing to "
            "analyze. This is for the sequence models, such as dt and dc, and for rvs."
        )
    if policy.hindsight is not None:
        raise OffrlError("This policy follows examples, not a return. Use `offrl match`.")
    if policy.about.layout.has_frames:
        raise OffrlError("analyze takes policies with vector observations, not frames.")
    require_replaceable(page := folder.path / "analysis.html", PAGE_MARK)
    logged = None if data is None else as_dataset(data)
    task = task_for(policy, env) if env or policy.about.task else None
    analysis = measure(policy, task, logged, episodes)
    title = f"{policy.about.algorithm} on {policy.about.layout.origin.name}"
    write_page(page, render("analysis.html", title=title, analysis=analysis, figures=figures))
    return page
