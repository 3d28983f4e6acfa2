"""A plant's policies: what they learn, how they act, and what is estimated of them."""

import numpy as np
import onnxruntime
import pytest
from toys import delayed_arrays

import offrl
from offrl.envs.plants import Reactor
from offrl.improving.choosing import Merit, choose
from offrl.policy.episodes import Episodes, controller_for

DECLARED = {"disturbances": "observations[1]", "limit": "observations[0] <= 2", "max_move": 0.5}


@pytest.fixture(scope="module")
def logs():
    roles = {"observations": Reactor.sensors, "actions": "valve", "reward": "profit"}
    return offrl.import_table(
        Reactor.log(20_000), time="time", no_hidden_causes=True, **roles, **Reactor.declared
    )


@pytest.fixture(scope="module")
def policy(logs, tmp_path_factory):
    offrl.train("plant-search", logs, out=(folder := tmp_path_factory.mktemp("run")))
    return offrl.load_policy(folder)


@pytest.fixture(scope="module", params=["python", "onnx"])
def start(request, policy, logs, tmp_path_factory):
    """Gives a function from readings and the applied action to the action and its unfamiliarity."""

    def in_python():
        episode = policy.start()
        return lambda seen, applied: (episode.act(seen, applied=applied)[0], episode.unfamiliarity)

    def in_onnx():
        state = np.zeros((1, about["state_size"]), "f")

        def act(seen, applied):
            given = {"observation": np.float32([seen]), "applied": np.float32([[applied]])}
            action, unfamiliarity, state[:] = session.run(None, given | {"state": state})
            return float(action[0, 0]), unfamiliarity[0]

        return act

    if request.param == "python":
        return in_python
    about = offrl.export(policy, file := tmp_path_factory.mktemp("onnx") / "policy.onnx", logs)
    session = onnxruntime.InferenceSession(file)
    return in_onnx


def test_by_default_it_nears_the_reference_within_the_limit_and_is_estimated_so(policy, logs):
    (plant := Reactor(50)).reset(seed=1)
    actors = Episodes(controller_for(policy), range(50))
    steps = list(plant.run(lambda seen, last: actors.act(seen.T, 0 * last[0], last.T).T, 3100))[
        100:
    ]
    low, high = Reactor.reference_rewards
    for third in np.reshape([step.reward.mean() for step in steps], (3, -1)).mean(1):
        assert third - low > 0.7 * (high - low)
    assert np.mean([step.readings[0] > 85 for step in steps]) < 0.0005
    found = offrl.estimate(policy, logs)
    assert (found.verdict, found.unit, found.steps) == ("better", "step", 4000)
    assert found.gain_low < np.mean([step.reward for step in steps]) - low < found.gain_high
    assert found.behaviour == pytest.approx(logs.rewards.mean())
    assert found.violations["temp <= 85"] < 0.001


def test_no_action_is_further_than_a_move_from_what_was_applied(start, logs):
    act, random = start(), np.random.default_rng(0)
    applied = random.uniform(-20, 120, 300)  # also far outside the logged range
    rows = random.integers(logs.steps, size=300)
    moves = [act(logs.states[row], last)[0] - last for row, last in zip(rows, applied, strict=True)]
    assert 4.99 < np.abs(moves).max() <= 5


def test_by_default_its_own_action_was_applied(start, logs):
    told, untold, last = start(), start(), np.nan
    for seen in logs.states[:30]:
        last = told(seen, last)[0]
        assert untold(seen, np.nan)[0] == pytest.approx(last, abs=1e-4)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -999.0, 0.0, 1e30])
def test_a_faulty_reading_holds_the_action_and_spoils_no_later_step(start, logs, fault):
    clean, spoiled = start(), start()
    for row in range(1, 80):
        seen, applied = logs.states[row], logs.actions[row - 1, 0]
        wanted = clean(seen, applied)[0]
        action, unfamiliarity = spoiled([fault, *seen[1:]] if row == 40 else seen, applied)
        if row == 40:
            assert (action, unfamiliarity) == pytest.approx((applied, 1e9))
        else:
            assert action == pytest.approx(wanted, abs=0.01 if row > 55 else 1.5)
            assert unfamiliarity < 1


def test_faults_are_named_and_a_wrong_applied_action_is_refused(policy, logs):
    episode, seen = policy.start(), dict(zip(Reactor.sensors, logs.states[0], strict=True))
    assert episode.act(seen | {"feed": None}, applied={"valve": 60}) == [60]
    assert episode.faults == ["feed"]
    assert episode.act(seen, applied=1e6) == [60]
    assert episode.faults == ["applied"]
    episode.act(seen)
    assert episode.faults == []
    with pytest.raises(offrl.OffrlError, match=r"of 1 value \(valve\)"):
        episode.act(seen, applied=[1, 2])


def test_a_controller_of_ones_own_is_estimated_at_its_closed_form_value():
    data = offrl.Dataset.from_arrays(**delayed_arrays(20_000), **DECLARED, no_hidden_causes=True)
    # It cancels the load and holds the level at 1.5 or at 2.5, but only if the load is replayed.
    safe, unsafe = (offrl.estimate(lambda x, aim=aim: aim - x[1], data) for aim in (1.5, 2.5))
    assert (safe.estimate, unsafe.estimate) == pytest.approx((1.5, 2.5), abs=0.1)
    assert (safe.verdict, unsafe.verdict) == ("better", "unclear")
    assert safe.violations[DECLARED["limit"]] < 0.02 < 0.98 < unsafe.violations[DECLARED["limit"]]
    assert safe.logged_violations[DECLARED["limit"]] == np.mean(data.observations[:, 0] > 2)
    assert "break the limit" in unsafe.reasons[0]
    assert "larger move" in safe.notes[0]


def test_without_excitation_the_verdict_says_so():
    arrays = delayed_arrays(20_000, set_point_steps=False)
    found = offrl.estimate(lambda x: 0.3 - x[1], offrl.Dataset.from_arrays(**arrays, **DECLARED))
    assert found.verdict == "unclear"
    assert "Too little independent variation" in found.reasons[0]
    assert "test signal" in found.remedies[0]


@pytest.mark.parametrize("name", ["model-ac", "dt"])
def test_other_methods_keep_the_largest_move_too(name):
    data = offrl.Dataset.from_arrays(**delayed_arrays(3000), **DECLARED)
    policy = offrl.train(name, data, steps=50, settings={"lookback": 3})
    assert policy.about.spec.memory.action_steps == 3
    episode = policy.start()
    for applied in (-4.0, 4.0, 0.0):
        assert abs(episode.act(data.observations[0], 0.0, applied=applied)[0] - applied) <= 0.5


def test_a_shut_valve_is_believed_and_a_missing_label_or_an_unknown_choice_is_a_fault():
    seen, valve, _ = delayed_arrays(1000).values()
    words = np.random.default_rng(0).choice(["off", "on"], (2, 1000))
    table = {"level": seen[:, 0], "mode": words[0], "valve": 1e5 + valve / 50, "fan": words[1]}
    roles = {"observations": "level,mode", "actions": "valve,fan"}
    data = offrl.import_table(table | {"t": np.arange(1000)}, time="t", max_move=0.01, **roles)
    episode, seen = offrl.train("bc", data, steps=25).start(), {"level": 0, "mode": "on"}
    assert episode.act(seen, applied=[0, "on"])[0] == pytest.approx(0.01)
    assert (episode.faults, episode.unfamiliarity > 1) == ([], True)
    assert episode.act(seen | {"mode": None}, applied=[1e5, "off"]).tolist() == [1e5, "off"]
    assert episode.faults == ["mode"]
    assert episode.act(seen, applied=[1e5, "of"]).tolist() == [1e5, "off"]
    assert episode.faults == ["applied"]


def test_a_candidate_that_breaks_a_limit_is_not_chosen():
    def chosen(*shares):
        gains = {"weighted-bc": 0.0, "careful": -1.0, "bold": 5.0}
        pairs = zip(gains.items(), shares, strict=True)
        return choose({name: Merit(gain, 0.1, violations=x) for (name, gain), x in pairs})[0]

    assert chosen(0, 0, 0.0004) == "bold"
    assert chosen(0, 0, 0.01) == "weighted-bc"
    assert chosen(0.01, 0, 0.01) == "careful"
    assert chosen(0.01, 0.01, 0.015) == "bold"
