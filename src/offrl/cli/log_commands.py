"""Commands from a table of logs to a deployed policy."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from offrl.cli.app import References, Values, app, as_rows


@app.command(name="import", sort_key=9)
def import_table(
    *logs: str,
    out: Path,
    observations: str | None = None,
    actions: str | None = None,
    reward: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    next_observations: str | None = None,
    episode: str | None = None,
    time: str | None = None,
    terminal: str | None = None,
    timeout: str | None = None,
    discrete: bool = False,
    categories: str | None = None,
    allowed: str | None = None,
    reward_timing: str = "same",
    action_limits: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    disturbances: str | None = None,
    limit: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True, negative=())] = None,
    max_move: Annotated[list[str] | None, Parameter(negative=())] = None,
    gap: float | None = None,
    episode_steps: int | None = None,
    drop_missing: bool = False,
    no_hidden_causes: bool = False,
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str = "utf-8",
) -> None:
    """Turn tables with a row per step, or a file of arrays, into a dataset.

    Parameters
    ----------
    logs
        CSV, TSV or Parquet files, or a pattern for them; or one npz, HDF5 or pickle file or folder.
    observations
        Column names or patterns, as in level,temp_*. In a file of arrays, the options name keys.
    actions
        Likewise: what was done in answer to that row's observation.
    reward
        A column, or arithmetic over columns, as in "-abs(level - 50) - 0.1 * valve^2". Logs without
        one can only be cloned.
    out
        The folder for the Minari dataset.
    next_observations
        The columns that hold what each action led to; by default those named as next_level is.
    episode
        The columns that identify an episode. Each row's file is in the column `file`.
    time
        The column that orders the rows: dates, seconds or a counter. Gaps end episodes.
    terminal
        A column, or a test as in "temp > 90", that flags a true ending, such as a crash.
    timeout
        Likewise for an episode that was stopped but could have gone on.
    discrete
        Every action is a choice, coded as a whole number.
    categories
        The observations and actions whose numbers are labels. Words and Booleans always are.
    allowed
        The columns that are 1 where an action was allowed, each named after it, as in can_*.
    reward_timing
        same if a row's reward is for that row's action; next if it is on the row after.
    action_limits
        LOW:HIGH for all actions, or one for each, as in 0:100,-1:1.
    disturbances
        The observations that no action moves, such as the weather, a price or a set point.
    limit
        What an observation must keep to, as in "temp <= 85" or "20 <= level <= 90". Repeatable.
    max_move
        The most that an action may change in one step, as in valve=5. Repeatable.
    gap
        A longer step in time than this ends an episode; in seconds, for dates.
    episode_steps
        Cut an endless process into episodes of this length.
    drop_missing
        Leave out the steps that lack a value, and cut episodes there.
    no_hidden_causes
        Vouch that whatever decided the actions is among the observations, or was chance.
    decimal
        The decimal mark, if the file leaves it in doubt.
    date_order
        dmy, mdy or ymd, if the file leaves it in doubt.
    encoding
        The text's encoding, such as cp1252 or utf-16.
    """
    options = {name: x for name, x in locals().items() if x is not None and name != "logs"}
    from offrl.cli.printing import print_dataset
    from offrl.data import importing
    from offrl.data.inspection import inspected

    print_dataset(inspected(importing.import_table(logs, **options)))
    print(f"The dataset is in {out}")


@app.command(sort_key=-1)
def improve(
    data: str,
    /,
    *,
    out: Path,
    minutes: float = 5.0,
    env: str | None = None,
    select: str = "logs",
    seed: int = 0,
    workers: int | None = None,
    reference_returns: References = None,
    json: bool = False,
) -> None:
    """Train several methods, choose one from the logs, and say whether it beats them. Resumable.

    Parameters
    ----------
    data
        A file, a Minari folder or id, or a name from `offrl list`.
    out
        The run's folder, which gets the policy and report.html.
    minutes
        The time allowed. With more of it, or more cores, more candidates are trained.
    env
        A Gymnasium id to score the chosen policy in, if the data names none.
    select
        logs, or env to choose by playing in the environment.
    seed
        Fixes the training of every candidate.
    workers
        Processes; by default one per core, as far as memory allows.
    reference_returns
        The two returns that score 0 and 100.
    json
        Print one JSON object.
    """
    options = {name: x for name, x in locals().items() if name not in ("data", "json")}
    from offrl.cli.printing import print_improvement, print_json
    from offrl.improving import improve as improving
    from offrl.runs.folder import RunFolder

    with redirect_stdout(sys.stderr):  # some environments print
        improving.improve(data, **options)
    (print_json if json else print_improvement)(improving.summary(RunFolder(out.expanduser())))


@app.command(sort_key=10)
def estimate(run: str, data: str, /, *, json: bool = False) -> None:
    """Estimate a policy's gain over the logged controller, from the logs and with no simulator.

    Parameters
    ----------
    run
        A run's folder, its policy.safetensors, or module:function from observation to action.
    data
        Logs, of which only the episodes that the policy was not trained on are used.
    json
        Print one JSON object.
    """
    from offrl.catalog import load_dataset
    from offrl.cli.printing import print_estimate, print_json
    from offrl.evaluation.estimation import estimating
    from offrl.policy.functions import named_policy

    with redirect_stdout(sys.stderr):  # a controller may print
        found = estimating.estimate(named_policy(run), load_dataset(data))
    (print_json if json else print_estimate)(found.to_dict())


@app.command(sort_key=11)
def export(
    run: Path,
    file: Path,
    /,
    *,
    data: str | None = None,
    target_return: float | None = None,
    values: Values = None,
) -> None:
    """Write a policy as one ONNX file, once it has given the same actions on logged episodes.

    Parameters
    ----------
    run
        A run's folder.
    file
        The .onnx file to write.
    data
        The run's data, if it has moved.
    target_return
        What a sequence policy aims for; by default a high return in its data.
    values
        For cdt, the values of its feature to hold in turn.
    """
    from offrl.catalog import data_of_run
    from offrl.cli.printing import print_export
    from offrl.policy import exporting
    from offrl.policy.trained import load_policy
    from offrl.runs.folder import RunFolder

    folder = RunFolder(run.expanduser())
    policy = load_policy(folder.finished_policy())
    logs = data_of_run(folder, data, "The file is checked on")
    asked = as_rows(values) if values else None
    print_export(
        exporting.export(policy, file, logs, target_return=target_return, values=asked), file
    )
