"""Estimates without a simulator, on tasks whose values are known."""

import json

import numpy as np
import pytest
from toys import TINY, best_valve, dosing_arrays, tank_arrays, walk, write_hdf5

import offrl
from offrl.algorithms import configure
from offrl.cli import main
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.confounding import HiddenCause, strength_to_erase
from offrl.evaluation.estimation.fitted_q import fitted_gains
from offrl.evaluation.estimation.horizons import Horizon
from offrl.evaluation.estimation.intervals import Reading, Readings, combined
from offrl.evaluation.estimation.replaying import actions_in_logs
from offrl.evaluation.estimation.verdicts import PlantEvidence, judged
from offrl.policy.functions import FunctionEpisodes


@pytest.fixture(scope="module")
def logs():
    return offrl.Dataset.from_arrays(**tank_arrays(400, good_share=0.5, noise=15.0))


def test_fitted_q_on_a_chain_is_the_policys_gain_over_the_logs():
    """Each of three steps pays 1 for action 1, and the last 3. The logs take it half the time."""
    actions, place = np.random.default_rng(0).integers(2, size=600), np.arange(600) % 3
    data = offrl.Dataset.from_arrays(
        observations=place,
        actions=actions,
        rewards=(1 + 2 * (place == 2)) * actions,
        terminals=place == 2,
        discrete=True,
    )
    gains = fitted_gains(data, Scaling.fit(data), np.ones(600, int), Horizon.of(data), 200)
    assert gains[0] == pytest.approx(5 - data.returns.mean(), abs=0.02)


@pytest.mark.parametrize(
    ("lengths", "endings", "expected"),
    [
        ([5, 9, 9], "tto", (9, False, -1)),
        ([5, 9, 9], "ttt", (9, False, 8)),
        ([5, 7, 9], "ttt", (9, True, -1)),
        ([1, 1, 1], "ttt", (1, False, -1)),
    ],
)
def test_the_horizon(lengths, endings, expected):
    assert Horizon.of(offrl.Dataset.from_arrays(**walk(lengths, endings)))[:3] == expected


@pytest.mark.parametrize("has_endings", [False, True])
def test_no_way_of_ending_episodes_makes_a_gain_where_actions_do_nothing(has_endings):
    """A final cost on a row with no next state, or true endings among limits that vary."""
    random = np.random.default_rng(0)
    limits, lives = random.integers(3, 15, 160), random.geometric(0.15, 160)
    limits[0] = lives[0] = 60
    lengths = np.minimum(limits, lives) if has_endings else np.full(160, 10)
    ends, steps = np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1), lengths.sum()
    data = offrl.Dataset.from_arrays(
        observations=random.normal(size=(steps, 2)),
        actions=random.normal(size=(steps, 1)),
        rewards=random.normal(1, 0.1, steps) - 10 * ends * (not has_endings),
        terminals=ends & np.repeat(has_endings & (lives <= limits), lengths),
        episode_ends=ends,
        in_order=True,
        no_hidden_causes=True,
    )
    found = offrl.estimate(lambda seen: 0, data)
    assert found.gain_low < 0 < found.gain_high
    assert abs(found.gain) < 1


def test_a_function_sees_flags_exactly_and_an_untried_action_is_no_gain():
    flags, actions = np.random.default_rng(0).integers(2, size=(2, 1000))
    seen = {"flag": flags, "age": np.linspace(0, 1, 1000)}
    data = offrl.Dataset.from_arrays(
        observations=seen,
        actions=actions,
        rewards=flags == actions,
        terminals=flags < 2,
        discrete=True,
    )
    found = offrl.estimate(lambda x: {0: 0, 1: 1}[x["flag"]] if x["age"] < 0.9 else 7, data)
    assert (found.verdict, found.gain > 0.3) == ("unclear", True)
    assert "never tried" in found.reasons[0]
    with pytest.raises(offrl.OffrlError, match="Its names are"):
        offrl.estimate(lambda x: x["flags"], data)


def test_a_sequence_policy_is_replayed_with_each_episodes_own_history(logs):
    policy, few = (
        offrl.train("dt", logs, steps=1, settings=TINY["dt"] | {"action_tokens": False}),
        logs.only(np.arange(400) < 3),
    )
    found, episode, reward = actions_in_logs(policy, few), policy.start(), None
    for row in range(20, 40):
        assert episode.act(few.states[row], reward) == pytest.approx(found[row], abs=1e-3)
        reward = few.rewards[row]
    final = few.next_rows[39]
    assert episode.act(few.states[final], reward) == pytest.approx(found[final], abs=1e-3)


def test_a_trained_policy_gets_its_verdict_from_episodes_that_it_never_saw(logs):
    policy = offrl.train("weighted-bc", logs, steps=1000, settings=TINY["weighted-bc"])
    found = offrl.estimate(policy, logs)
    truth = offrl.evaluate(policy, "Tank-v0", episodes=200).return_mean
    assert (found.verdict, found.episodes, found.behaviour) == ("better", 80, logs.returns.mean())
    assert found.low <= truth <= found.high
    assert found.gain == pytest.approx(found.estimate - found.behaviour)
    assert 0 < found.gain_high - found.gain_low < (truth - found.behaviour) / 2
    policy = offrl.train("bc", logs.only(np.arange(400) < 80), steps=1, settings={"held_out": 0})
    found = offrl.estimate(policy, logs.only(np.arange(400) < 80))
    assert (found.verdict, found.held_out) == ("unclear", False)
    assert "trained on these episodes" in found.reasons[0]


@pytest.mark.parametrize("flag", ["timeouts", "terminals"])
def test_a_function_is_estimated_alike_however_the_time_limit_is_flagged(flag):
    arrays = dict(tank_arrays(80, good_share=0.5, noise=15.0))
    ends = {"timeouts": np.zeros(1600, bool), "terminals": np.zeros(1600, bool)}
    data = offrl.Dataset.from_arrays(**arrays | ends | {flag: arrays["timeouts"]})
    high, higher, away = (
        offrl.estimate(lambda seen, by=by: best_valve(seen[0] - by), data) for by in (30, 80, 400)
    )
    # After a step or two on the way, each of the 20 costs what the level is off by.
    assert high.low < -600 < high.high
    assert higher.low < -1560 < higher.high
    assert (high.verdict, higher.verdict, away.verdict) == ("better", "worse", "unclear")
    assert "leaves the data" in away.reasons[0]
    assert high.unfamiliar_share < 0.1 < 0.5 < away.unfamiliar_share


@pytest.mark.parametrize("lasts", [False, True])
def test_a_gain_that_a_hidden_cause_makes_up_is_not_called_better(lasts):
    def least(seen):
        return -0.8

    data = offrl.Dataset.from_arrays(**dosing_arrays(lasts=lasts, is_logged=False))
    found = offrl.estimate(least, data)
    assert dosing_arrays(least, lasts, False)["rewards"].mean() < data.rewards.mean()
    assert (found.verdict, found.gain_low > 0) == ("unclear", True)
    assert "hidden cause" in found.reasons[0]
    assert found.hidden_cause.has_signs == lasts
    if not lasts:
        vouched = offrl.Dataset.from_arrays(**dosing_arrays(), no_hidden_causes=True)
        assert offrl.estimate(least, vouched).verdict == "better"


def test_with_the_cause_logged_a_real_gain_is_called_better(tmp_path, monkeypatch, capsys):
    arrays = dosing_arrays(is_logged=True)
    (tmp_path / "rules.py").write_text(
        "def dose(seen):\n    print(end='.')\n    return seen[1] + 0.3"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(["estimate", "rules:dose", str(write_hdf5(tmp_path / "doses.h5", arrays)), "--json"])
    found = json.loads(capsys.readouterr().out)
    truth = 20 * dosing_arrays(lambda x: x[1] + 0.3, is_logged=True)["rewards"].mean()
    assert (stop.value.code or 0, found["verdict"]) == (0, "better")
    assert found["gain"] == pytest.approx(truth - found["behaviour"], rel=0.3)


def test_the_strength_of_a_hidden_cause_is_where_its_bias_equals_the_gain():
    assert strength_to_erase(0.75 / 0.25**0.5 * 4, 4) == pytest.approx(0.75)
    assert (strength_to_erase(1, 0), strength_to_erase(0, 0)) == (1, 0)


def test_the_declaration_is_stored_with_an_import(tmp_path):
    log = {"x": np.arange(9.0), "u": np.arange(9.0) % 4, "r": np.ones(9)}
    names = {"observations": "x", "actions": "u", "reward": "r"}
    offrl.import_table(log, out=tmp_path / "log", no_hidden_causes=True, **names)
    assert offrl.load_dataset(tmp_path / "log").origin.no_hidden_causes
    assert not offrl.import_table(log, **names).origin.no_hidden_causes
    with pytest.raises(offrl.OffrlError, match="True or False"):
        offrl.import_table(log, no_hidden_causes="no", **names)


@pytest.mark.parametrize(
    ("models", "fitted", "more", "verdict", "reason"),
    [
        ((50, 48), 52, {}, "better", ""),
        ((-50, -48), -52, {}, "worse", ""),
        ((50, 48), -10, {}, "unclear", "disagree"),
        ((50, 48), 0.5, {}, "unclear", "disagree"),
        ((50, 48), None, {}, "unclear", "did not converge"),
        ((2, 2), 2, {}, "unclear", "episodes that the policy was not"),
        ((50, 48), 52, {"at_risk": 60}, "unclear", "risks outside the logged states"),
        ((50, 48), 52, {"unusual_share": 0.3}, "unclear", "leaves the data"),
        ((-50, -48), -52, {"outliving": 90}, "unclear", "within the uncertainty"),
    ],
)
def test_the_verdict(models, fitted, more, verdict, reason):
    readings = Readings([Reading(x, 1, 1) for x in models], 0, 1, fitted and Reading(fitted, 1))
    readings = readings._replace(**more)
    evidence = HiddenCause(1, 0.2, False), PlantEvidence(False, {}, {}, {})
    logs = offrl.Dataset.from_arrays(**tank_arrays(50))
    found, doubts = judged(combined(readings)[0], readings, *evidence, logs, True)
    assert (found, reason in " ".join(map(" ".join, doubts))) == (verdict, True)


def test_a_function_sees_names_and_labels_and_a_class_starts_afresh_in_each_episode():
    log = {"sky": ["sun", "rain"] * 6, "x": np.arange(12.0), "mode": ["a", "b", "c"] * 4}
    names = {"observations": "sky,x", "actions": "mode,x2", "reward": "x"}
    data = offrl.import_table(log | {"x2": np.arange(12) / 7}, episode_steps=4, **names)

    class Counting:
        steps = 0

        def __call__(self, seen):
            self.steps += 1
            return {"x2": self.steps + seen[1], "mode": "c" if seen["sky"] == "rain" else "a"}

    found = actions_in_logs(Counting, data)[:12]
    np.testing.assert_array_equal(found.T, [[0, 2] * 6, np.arange(12) + np.arange(12) % 4 + 1])
    for answer in (["d", 1], ["a"], ["a", np.nan], None, {"mode": "a"}):
        with pytest.raises(offrl.OffrlError, match=r"2 finite values \(mode, x2\). The logs have"):
            FunctionEpisodes(lambda seen, x=answer: x, data, 1).act(
                data.states[:1], np.zeros(1), None
            )


def test_a_study_with_no_environment_estimates_its_runs(tmp_path):
    file = write_hdf5(tmp_path / "tank.h5", tank_arrays(400, good_share=0.5, noise=15.0))
    grid = f'algorithms = ["weighted-bc"]\ndatasets = ["{file.name}"]\nseeds = 1\nsteps = 1000'
    (tmp_path / "grid.toml").write_text(grid)
    (run,) = offrl.run_study(tmp_path / "grid.toml", tmp_path / "out").comparison.runs
    assert (run.result["verdict"], run.result["episodes"]) == ("better", 80)
    assert "Use weighted-bc" in (tmp_path / "out" / "report.html").read_text()


def test_episodes_are_known_again_in_a_log_that_is_cut_elsewhere():
    random = np.random.default_rng(0)
    log = dict(zip("xur", random.normal(size=(3, 3000)), strict=True))

    def part(first, last, digits=9, steps=100):
        columns = {name: values[first:last].round(digits) for name, values in log.items()}
        names = {"observations": "x", "actions": "u", "reward": "r"}
        return offrl.import_table(columns, episode_steps=steps, **names)

    policy = offrl.train("bc", part(0, 1000), steps=1, settings=TINY["bc"])
    assert policy.has_seen(part(530, 3000)).tolist() == [True] * 5 + [False] * 20
    assert policy.has_seen(part(0, 2000, 4, 50)).tolist() == [True] * 20 + [False] * 20


def test_an_episode_and_its_copy_are_held_out_together():
    twice = {name: np.concatenate([x, x]) for name, x in tank_arrays(40).items()}
    data = offrl.Dataset.from_arrays(**twice)
    held = configure("bc", traits=["logs"]).held_out_rows(data)[data.last_rows]
    assert held.any()
    np.testing.assert_array_equal(held[:40], held[40:])


def test_other_columns_are_refused(logs):
    policy = offrl.train("bc", logs, steps=1, settings=TINY["bc"])
    other = offrl.Dataset.from_arrays(observations=[1, 2], actions=[1, 2], rewards=[1, 2])
    with pytest.raises(offrl.OffrlError, match=r"shape \(1,\), but the policy was trained on"):
        offrl.estimate(policy, other)
