"""`offrl improve`: the plan, the choice, and one small run from end to end."""

import json
from dataclasses import fields, replace

import jax
import numpy as np
import pytest
from toys import TINY, ledge_arrays, tank_arrays

import offrl
from offrl.algorithms import configure
from offrl.data.identification import Findings
from offrl.data.rewards import RewardScheme
from offrl.evaluation.estimation.estimating import Estimate
from offrl.evaluation.objective import Objective
from offrl.experiments.run import Problem, Run
from offrl.improving import portfolio
from offrl.improving.choosing import Merit, choose
from offrl.improving.improve import summary
from offrl.improving.race import Race
from offrl.improving.selection import Selection
from offrl.runs.folder import RunFolder, runs_under


@pytest.fixture(scope="module")
def logs():
    data = offrl.Dataset.from_arrays(**tank_arrays())
    names = {"observation_names": ("<b>level</b>", "spare"), "action_names": ("$valve$",)}
    return replace(data, origin=replace(data.origin, name="<i>tank</i>", **names))


def planned(data, minutes, cores):
    seconds = portfolio.training_seconds(data, minutes, cores)
    first = portfolio.first_round(portfolio.suited_to(data, Findings(False, {})), seconds)
    spare = seconds - sum(each.cost for each in first)
    return first, portfolio.second_round(first[1:], spare, cores), seconds


def test_more_time_or_cores_give_more_training_within_the_budget(logs):
    costs = []
    for minutes, cores in ((1, 2), (2, 2), (5, 2), (10, 2), (5, 16), (60, 4)):
        first, second, seconds = planned(logs, minutes, cores)
        assert first[0].name == "weighted-bc"
        assert len({each.name for each in first + second}) == len(first + second)
        assert max(each.cost for each in first + second) < 60 * minutes
        costs.append(sum(each.cost for each in first + second))
        assert costs[-1] <= seconds
    assert costs == sorted(set(costs))
    assert planned(logs, 5, 2)[:2] == ([*portfolio.PORTFOLIO], [])


def test_the_portfolio_suits_the_data():
    first, _, _ = planned(offrl.Dataset.from_arrays(**ledge_arrays()), 5, 2)
    assert {x.name for x in portfolio.PORTFOLIO} - {x.name for x in first} == {"model-ac-bold"}
    arrays = tank_arrays() | {"actions": tank_arrays()["actions"][:, 0] // 34}
    first, _, _ = planned(offrl.Dataset.from_arrays(**arrays, discrete=True), 5, 2)
    assert {each.algorithm for each in first} == {"weighted-bc", "trust-ac", "iql", "bc"}


@pytest.mark.parametrize(
    ("rivals", "chosen"),
    [
        ({}, "weighted-bc"),
        ({"a": Merit(10, 0)}, "weighted-bc"),
        ({"a": Merit(14, 5)}, "weighted-bc"),
        ({"a": Merit(14, 1), "b": Merit(30, 1, at_risk=18)}, "a"),
        ({"a": Merit(20, 1), "b": Merit(30, 1, credit=0.3)}, "a"),
        ({"a": Merit(20, 1), "b": Merit(60, 1, credit=0.3)}, "b"),
    ],
)
def test_the_clone_wins_unless_there_is_evidence_for_more(rivals, chosen):
    assert choose(rivals | {"weighted-bc": Merit(10, 1)})[0] == chosen


def test_starting_from_anothers_clone_and_models_changes_only_rounding(logs, tmp_path):
    problem, scheme = Problem.of(logs, None), RewardScheme.fit("dense", logs)

    def trained(name, method, steps, donor=None, **more):
        chosen = configure(method, "fast", TINY[method] | more, steps, problem.traits)
        run, seen = Run(method, chosen, "fast", scheme, 0, 1, problem, Objective(None)), []
        policy = run.execute(logs, folder := RunFolder(tmp_path / name), seen.append, donor=donor)
        return (run, folder), jax.tree.leaves(policy.actor), seen[0]

    clone = trained("clone", "weighted-bc", 50, batch_size=64)[0]
    careful, _, first = trained("careful", "model-ac", 100, clone)
    _, shared, second = trained("shared", "model-ac", 100, careful, tolerance=1.0)
    _, alone, third = trained("alone", "model-ac", 100, tolerance=1.0)
    assert (first, second, third) == (75, 100, 25)
    for own, other in zip(shared, alone, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)


def test_a_stopped_run_resumes_chooses_and_reports(logs, tmp_path, monkeypatch):
    out, folder = tmp_path / "best", RunFolder(tmp_path / "best")
    monkeypatch.setattr(portfolio, "PORTFOLIO", portfolio.PORTFOLIO[:2])
    monkeypatch.setattr(portfolio, "PLANNED_SHARE", 0.0)  # the shortest runs, with no hurry
    take = Race._take

    def stop_at_a_merit(race, outcome):
        take(race, outcome)
        if race.merits:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Race, "_take", stop_at_a_merit)
        offrl.improve(logs, out=out, workers=1, env="Tank-v0")
    stamps = {file: file.stat().st_mtime_ns for file in out.rglob("policy.safetensors")}
    assert len(stamps) == 2 and not folder.is_done
    (damaged := out / "candidates" / "trust-ac" / "policy.safetensors").write_text("cut")
    del stamps[damaged]
    policy = offrl.improve(logs, out=out, workers=1, env="Tank-v0")
    assert stamps == {file: file.stat().st_mtime_ns for file in stamps}

    found = json.loads(json.dumps(summary(folder)))
    assert found.keys() > {each.name for each in fields(Estimate)}
    assert (found["algorithm"], found["verdict"]) == (policy.about.algorithm, "better")
    assert found["episodes"] == (~policy.has_seen(logs)).sum() == 30
    assert found["gain"] == offrl.estimate(offrl.load_policy(out), logs).gain
    assert found["evaluation"]["return_mean"] == offrl.evaluate(policy).return_mean > -400
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;level&lt;/b&gt;" in page and "<i>" not in page
    assert runs_under(tmp_path) == [folder]

    with pytest.raises(offrl.OffrlError, match="seed is 0 there, 1 here"):
        offrl.improve(logs, out=out, seed=1, env="Tank-v0")
    with pytest.raises(offrl.OffrlError, match="writes its own report"):
        offrl.write_report(out)
    assert (out / "report.html").read_text() == page


def test_with_no_time_only_the_clone_is_trained_and_an_environment_can_judge_it(logs, tmp_path):
    policy = offrl.improve(logs, out=tmp_path, minutes=0.01, env="Tank-v0", select="env")
    standings = Selection.read(RunFolder(tmp_path)).candidates
    assert [each.dropped is None for each in standings] == [True, False, False, False]
    truth = offrl.evaluate(policy, episodes=300).return_mean
    assert standings[0].merit.gain == pytest.approx(truth - logs.returns.mean(), abs=30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "above 0"),
        ({"minutes": float("nan")}, "above 0"),
        ({"select": "sim"}, "logs, env"),
        ({"select": "env"}, "needs one"),
        ({}, "holds other files"),
    ],
)
def test_bad_requests_are_refused_and_change_nothing(logs, tmp_path, options, message):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.improve(logs, out=tmp_path, **options)
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]
