"""Commands that train and judge. Each imports only when it runs, so that --help stays quick."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from offrl.cli.app import References, Settings, Values, app, as_pairs, as_rows
from offrl.runtime.errors import OffrlError


@app.command(sort_key=0)
def study(
    study: str,
    /,
    *,
    out: Path | None = None,
    workers: int | None = None,
    env: str | None = None,
    executor: str = "local",
    group_size: int | None = None,
    tensorboard: bool = False,
) -> None:
    """Train a grid of runs, then write tables and a report. Run it again to resume.

    Parameters
    ----------
    study
        A TOML file, or a built-in name such as ant-quick.
    out
        The study's folder; by default studies/NAME.
    workers
        CPU processes; by default one per core, as far as memory allows.
    env
        Replaces the file's env. package:Id imports that package first.
    executor
        local, or slurm to submit job arrays with the file's [slurm] resources.
    group_size
        The most runs that train as one program; by default 1 on a CPU, and what fits on a GPU.
    tensorboard
        Also write each run's metrics for TensorBoard.
    """
    from offrl.cli.printing import print_comparison
    from offrl.study.running import run_study

    comparison = run_study(
        study,
        out,
        workers=workers,
        env=env,
        executor=executor,
        group_size=group_size,
        tensorboard=tensorboard,
    ).comparison
    print_comparison(comparison)
    if not any(run.status == "done" for run in comparison.runs):
        sys.exit("Error: every run failed.")


@app.command(sort_key=1)
def report(folder: Path, /, *, figures: Path | None = None) -> None:
    """Rebuild the tables and the report from the runs in a folder.

    Parameters
    ----------
    folder
        A study's folder, or any folder that holds runs.
    figures
        Also write every figure as a PDF, into this folder.
    """
    from offrl.cli.printing import print_comparison
    from offrl.study.report import write_report

    results = write_report(folder)
    print_comparison(results.comparison)
    if figures:
        print(f"Figures: {len(results.save_figures(figures))} PDF files in {figures}")


@app.command(sort_key=2)
def train(
    algorithm: str,
    data: str,
    /,
    *,
    out: Path,
    env: str | None = None,
    from_run: Annotated[Path | None, Parameter(name="--from")] = None,
    reward: str | None = None,
    preset: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    settings: Settings = None,
    eval_episodes: int = 10,
    reference_returns: References = None,
    tensorboard: bool = False,
) -> None:
    """Train one policy. Run it again to resume.

    Parameters
    ----------
    algorithm
        A name from `offrl list`.
    data
        A file, a Minari folder or id, or a name from `offrl list`.
    out
        The run's folder.
    env
        The Gymnasium id to score in, if the data names none.
    from_run
        A finished run to go on from, with its networks and settings, for --steps more updates.
    reward
        dense (the default), sparse, sparse-final or delayed.
    preset
        fast (the default), or paper for the published settings.
    steps
        Gradient updates; by default the preset's.
    seed
        Fixes the whole run; by default 0.
    settings
        key=value, for any setting in `offrl list`.
    eval_episodes
        Episodes in the final evaluation.
    reference_returns
        The two returns that score 0 and 100.
    tensorboard
        Also write the metrics for TensorBoard.
    """
    from offrl.cli.printing import print_run
    from offrl.experiments import training
    from offrl.runs.folder import RunFolder

    training.train(
        algorithm,
        data,
        out=out,
        env=env,
        from_run=from_run,
        reward=reward,
        preset=preset,
        steps=steps,
        seed=seed,
        settings=as_pairs(settings or []),
        eval_episodes=eval_episodes,
        reference_returns=reference_returns,
        tensorboard=tensorboard,
    )
    print_run(RunFolder(out.expanduser()))


@app.command(sort_key=3)
def evaluate(
    run: Path,
    /,
    *,
    env: str | None = None,
    episodes: int = 10,
    target_return: float | None = None,
    video: Path | None = None,
    seed: int | None = None,
    reference_returns: References = None,
    json: bool = False,
) -> None:
    """Score a trained policy in an environment.

    Parameters
    ----------
    run
        A run's folder, or its policy.safetensors.
    env
        A Gymnasium id; by default the run's.
    episodes
        How many episodes to run.
    target_return
        What a sequence policy aims for; by default a high return in its data.
    video
        Film the first episode to this .mp4 or .gif file.
    seed
        Fixes the start states; by default the run's seed.
    reference_returns
        The two returns that score 0 and 100.
    json
        Print one JSON object.
    """
    from offrl.cli.printing import print_evaluation, print_json
    from offrl.evaluation import rollout
    from offrl.policy.trained import load_policy

    with redirect_stdout(sys.stderr):  # some environments print
        outcome = rollout.evaluate(
            load_policy(run),
            env,
            episodes=episodes,
            target_return=target_return,
            video=video,
            seed=seed,
            reference_returns=reference_returns,
        )
    (print_json if json else print_evaluation)(outcome.to_dict())


@app.command(sort_key=4)
def inspect(data: str, /, *, json: bool = False) -> None:
    """Show a dataset's episodes, returns and anything suspicious.

    Parameters
    ----------
    data
        A file, a Minari folder or id, or a name from `offrl list`.
    json
        Print one JSON object.
    """
    from offrl.catalog import load_dataset
    from offrl.cli.printing import print_dataset, print_json
    from offrl.data.inspection import inspected

    (print_json if json else print_dataset)(inspected(load_dataset(data)))


@app.command(sort_key=5)
def collect(
    env: str,
    /,
    *,
    out: Path,
    steps: int | None = None,
    size: int = 200_000,
    seed: int = 0,
    medium_return: float | None = None,
    policy: str | None = None,
    settings: Settings = None,
    workers: int | None = None,
) -> None:
    """Train an online agent and record four datasets, or record your policy. Resumable.

    Parameters
    ----------
    env
        A Gymnasium id. package:Id imports that package first.
    out
        The folder for the agent and the Minari datasets.
    steps
        Environment steps to train the agent for; by default a million.
    size
        Steps in each dataset, rounded up to whole episodes.
    seed
        Fixes the agent and the data.
    medium_return
        The return that medium data should have; by default halfway to the expert's.
    policy
        Record this instead: a run, or module:function from observation to action.
    settings
        key=value, for any of the agent's settings in `offrl list`.
    workers
        Recording processes; by default one per core.
    """
    from offrl.collection import collecting

    if policy is None:
        folders = collecting.collect(
            env,
            out,
            steps=steps,
            size=size,
            seed=seed,
            medium_return=medium_return,
            settings=as_pairs(settings or []),
            workers=workers,
        )
        print(*folders.values(), sep="\n")
    elif any(each is not None for each in (steps, medium_return, settings, workers)):
        raise OffrlError("--policy trains no agent, so it takes only --out, --size and --seed.")
    else:
        print(collecting.record(env, policy, out, size=size, seed=seed))


@app.command(sort_key=6)
def finetune(
    run: Path,
    /,
    *,
    out: Path,
    env: str | None = None,
    data: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    settings: Settings = None,
) -> None:
    """Continue a value learner, odt or odc online. Run it again to resume.

    Parameters
    ----------
    run
        The offline run's folder, which is left as it is.
    out
        The new run's folder.
    env
        A Gymnasium id; by default the run's.
    data
        The run's data, if it has moved.
    steps
        Environment steps; by default the preset's.
    seed
        Fixes the exploration; by default the run's seed.
    settings
        key=value, for any of the fine-tuning settings in `offrl list`.
    """
    from offrl.cli.printing import print_finetuning
    from offrl.experiments import finetuning
    from offrl.runs.folder import RunFolder

    chosen = as_pairs(settings or [])
    finetuning.finetune(run, out, env=env, data=data, steps=steps, seed=seed, settings=chosen)
    print_finetuning(RunFolder(out.expanduser()))


@app.command(sort_key=7)
def analyze(
    run: Path, /, *, env: str | None = None, data: str | None = None, episodes: int = 10
) -> None:
    """Write a page on what a sequence policy relies on.

    Parameters
    ----------
    run
        A run's folder, where analysis.html is written.
    env
        A Gymnasium id to play in; by default the run's.
    data
        Take attention and predicted returns from these logged episodes.
    episodes
        Episodes for each zeroed input, and from the data.
    """
    from offrl.evaluation.analysis import page

    print(page.analyze(run, env, data=data, episodes=episodes))


@app.command(sort_key=8)
def match(
    run: Path,
    /,
    *,
    feature: str | None = None,
    values: Values = None,
    env: str | None = None,
    data: str | None = None,
    episodes: int = 5,
    video: Path | None = None,
    seed: int | None = None,
    json: bool = False,
) -> None:
    """Measure how closely a policy follows held-out examples, or values that you ask for.

    Parameters
    ----------
    run
        A run's folder, where match.html is written.
    feature
        reward, or columns as in obs:8; by default the policy's own, or else reward.
    values
        Hold these values of the feature in turn, as in 1 3, or 2,0 0,2 for two columns.
    env
        A Gymnasium id; by default the run's.
    data
        The run's data, if it has moved.
    episodes
        Episodes for each target.
    video
        Film the first episode to this .mp4 or .gif file.
    seed
        Fixes the start states; by default the run's seed.
    json
        Print one JSON object.
    """
    from offrl.catalog import data_of_run
    from offrl.cli.printing import print_json, print_match
    from offrl.evaluation import matching
    from offrl.pages import PAGE_MARK, histograms, render
    from offrl.policy.trained import load_policy
    from offrl.runs.folder import RunFolder
    from offrl.runtime.files import require_replaceable, write_page

    folder = RunFolder(run.expanduser())
    policy = load_policy(folder.finished_policy())
    require_replaceable(page := folder.path / "match.html", PAGE_MARK)
    logs = None if values else data_of_run(folder, data, "The targets are in")
    with redirect_stdout(sys.stderr):  # some environments print
        result = matching.match(
            policy,
            logs,
            env,
            feature=feature,
            values=as_rows(values) if values else None,
            episodes=episodes,
            seed=seed,
            video=video,
        ).to_dict()
    title = f"{policy.about.algorithm} on {policy.about.layout.origin.name}"
    write_page(page, render("match.html", title=title, result=result, histograms=histograms))
    (print_json if json else print_match)(result | {"page": str(page)})


@app.command(name="list", sort_key=12)
def list_all(algorithm: str | None = None, /) -> None:
    """List the algorithms with their settings, and the rewards, datasets and studies.

    Parameters
    ----------
    algorithm
        Show only this one's settings.
    """
    from offrl.cli.listing import listing
    from offrl.cli.printing import print_listing

    print_listing(listing(algorithm))
