"""Each kind of data goes the whole way: a policy learns, is estimated, saved and exported."""

import json
from dataclasses import replace

import gymnasium as gym
import kinds
import numpy as np
import onnxruntime
import polars as pl
import pytest
from toys import TINY, run_command, tank_arrays, without

import offrl
from offrl import Dataset, OffrlError
from offrl.algorithms import configure
from offrl.data.inspection import summarise
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.data.schema import Category, Schema
from offrl.envs.observations import as_logged
from offrl.training.loop import trained
from offrl.training.preparation import prepare


def learned(name, data, steps=1000, **options):
    return offrl.train(name, data, steps=steps, settings=TINY[name], progress=False, **options)


def exported(policy, data, folder):
    """Its metadata, and a function from one row to its action and unfamiliarity."""
    offrl.export(policy, folder / "policy.onnx", data)  # which compares it with Python's actions
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    return about, lambda row: [x[0] for x in session.run(None, {"observation": np.float32([row])})]


@pytest.fixture(scope="module")
def room():
    return offrl.import_table(kinds.room_log(), **kinds.ROOM)


@pytest.fixture(scope="module")
def room_policy(room, tmp_path_factory):
    learned("weighted-bc", room, out=(out := tmp_path_factory.mktemp("run")))
    return offrl.load_policy(out)


@pytest.mark.parametrize("name", ["filtered-bc", "dt", "iql", "trust-ac", "model-ac"])
def test_words_and_a_switch_beside_a_continuous_action_are_learned(room, name):
    assert room.returns.mean() < 6
    assert offrl.evaluate(learned(name, room, 1500), "Room-v0").return_mean > 17


def test_a_policy_takes_and_gives_labels_and_onnx_their_codes(room, room_policy, tmp_path):
    about, run = exported(room_policy, room, tmp_path)
    (weathers,), (modes,) = about["observation_labels"], about["action_labels"]
    for weather, code in zip(weathers["labels"], weathers["codes"], strict=True):
        fan, pump, mode = room_policy.start().act({"weather": weather.upper(), "temp": 0.2})
        assert (pump, mode) == (weather == "sun", kinds.BEST_MODE[weather])
        assert room_policy.start().act([0.2, weather]).tolist() == [fan, pump, mode]
        action, unfamiliarity = run([0.2, code])
        assert action.tolist() == [pytest.approx(fan, abs=1e-5), pump, modes["labels"].index(mode)]
        assert unfamiliarity < 1 < run([0.2, 3])[1]


def test_an_unseen_label_is_an_error_unless_asked_to_go_on(room_policy):
    seen = {"temp": 0.2, "weather": "fog"}
    with pytest.raises(OffrlError, match=r"'fog' in the column 'weather'.*'rain'.*allow_unseen"):
        room_policy.start().act(seen)
    episode = room_policy.start(allow_unseen=True)
    assert episode.act(seen)[2] in kinds.BEST_MODE.values()
    assert episode.unfamiliarity > 1


def test_newer_logs_with_other_labels_are_estimated_in_the_policys_codes(room_policy):
    log = kinds.room_log(400).filter(pl.col("day") >= 300)
    is_odd = (pl.col("day") == 399) & (pl.col("weather") == "rain")
    log = log.with_columns(weather=pl.when(is_odd).then(pl.lit("fog")).otherwise("weather"))
    found = offrl.estimate(room_policy, offrl.import_table(log, **kinds.ROOM))
    truth = offrl.evaluate(room_policy, "Room-v0", episodes=50).return_mean
    assert (found.verdict, found.held_out) == ("better", True)
    assert found.estimate == pytest.approx(truth, abs=1.5)
    with pytest.raises(OffrlError, match="numbers in observation column 'weather'"):
        offrl.estimate(room_policy, offrl.import_table(log.with_columns(weather=1), **kinds.ROOM))


def test_a_number_that_may_be_a_label_or_a_code_is_refused(room_policy):
    schema = Schema((Category(1, ("1", "2", "X")),))
    layout = replace(room_policy.about.layout, schema=schema)
    assert [as_logged(x, layout)[1] for x in ([0.5, 2], np.array([0.5, 0]))] == [1, 0]
    with pytest.raises(OffrlError, match="or the code of another"):
        as_logged(np.array([0.5, 2]), layout)


def test_numbers_are_never_guessed_to_be_the_words(room_policy):
    class Numbered(kinds.Room):
        action_space = gym.spaces.Dict(
            dict(kinds.Room.action_space) | {"mode": gym.spaces.Discrete(3)}
        )

    gym.register("NumberedRoom-v0", Numbered, max_episode_steps=10)
    with pytest.raises(OffrlError, match="the data's are words"):
        offrl.evaluate(room_policy, "NumberedRoom-v0")


@pytest.mark.parametrize("task", ["Panel", "Switchboard"])
def test_an_environment_declares_its_discrete_spaces_for_the_runs_whole_life(task, tmp_path):
    np.savez(tmp_path / "log.npz", **kinds.logged(task))
    policy = learned("weighted-bc", tmp_path / "log.npz", env=f"{task}-v0", out=tmp_path / "run")
    best = gym.make(f"{task}-v0").unwrapped.best
    actions = np.array([policy.start().act(state) for state in range(6)])
    assert (actions.dtype, actions.tolist()) == (np.int64, best.tolist())
    assert (policy.about.spec.observation_size, offrl.evaluate(policy).return_mean) == (6, 20)
    if task == "Panel":
        assert "Wrote" in run_command("export", "run", "a.onnx", cwd=tmp_path).stdout


def test_a_dict_of_actions_comes_back_as_one():
    log = kinds.room_log().with_columns(pl.col("pump") == 1)
    seen, taken = (
        {key: log[key].to_numpy() for key in kinds.ROOM[x].split(",")}
        for x in ("observations", "actions")
    )
    data = Dataset.from_arrays(
        observations=seen, actions=taken, rewards=log["r"], timeouts=np.arange(3000) % 10 == 9
    )
    policy = learned("weighted-bc", data)
    with pytest.raises(OffrlError, match="parts, in order"):
        policy.fitted(Dataset.from_arrays(observations=dict(reversed(seen.items())), actions=taken))
    action = policy.start().act({"temp": 0.0, "weather": "sun"})
    assert action == {"fan": pytest.approx(0, abs=0.2), "pump": True, "mode": "boost"}
    assert action["pump"] is True


@pytest.fixture(scope="module")
def lottery():
    return Dataset.from_arrays(**kinds.logged("Lottery", 3000))


def test_cql_backs_up_only_allowed_actions(lottery):
    settings = TINY["cql"] | {"penalty_weight": 0, "reward_scaling": "none", "discount": 1 - 1e-9}
    cql, scaling = configure("cql", "fast", settings, 1500, ["discrete"]), Scaling.fit(lottery)
    prepared = prepare(cql, lottery, scaling, RewardScheme())
    critic = trained(cql, prepared.spec, prepared.buffer, 0).actor
    chance = lottery.observations[lottery.timesteps == 1, -1].mean()
    q = critic(scaling.encode_observations(lottery.states[:1]))[0]
    assert q[:2].tolist() == pytest.approx([1, 3 * chance], abs=0.08)


@pytest.mark.parametrize("name", ["iql", "trust-ac"])
def test_a_prize_that_is_seldom_allowed_does_not_lure(lottery, name):
    assert offrl.evaluate(learned(name, lottery, 1500), "Lottery-v0").return_mean == 1


def test_a_mask_holds_in_acting_in_estimates_and_in_onnx(lottery, tmp_path):
    policy = learned("bc", lottery, 300)
    about, run = exported(policy, lottery, tmp_path)
    assert about["masks"][2] == {"column": 3, "action": 0, "code": 2}
    for action, mask in enumerate(np.eye(3)):  # no logged mask is like these
        assert policy.start().act([0], allowed=mask) == run([0, *mask])[0] == action
    assert run([0, 0, 0, 0])[1] > 1
    for mask, message in [
        (None, "allowed=mask"),
        ([0, 0, 0], "allows none"),
        ([1, 1], "each of the 3"),
    ]:
        with pytest.raises(OffrlError, match=message):
            policy.start().act([0], allowed=mask)
    takes_prize = policy.start().act([1], allowed=[1, 1, 1]) == 2
    found = offrl.estimate(policy, lottery)
    assert found.models.estimate == pytest.approx(0.3 * takes_prize, abs=0.1)
    assert found.fitted_q.estimate == pytest.approx(0.3 * takes_prize, abs=0.1)


def test_demonstrations_without_rewards_are_cloned_and_nothing_else(tmp_path):
    data = Dataset.from_arrays(**without(tank_arrays(good_share=1.0), "rewards"))
    assert offrl.evaluate(learned("bc", data), "Tank-v0").return_mean > -250
    policy = learned("bdt", data, 1)
    for name in ("iql", "dt", "weighted-bc", "cdt"):
        with pytest.raises(OffrlError, match=f"{name} needs rewards.*bc"):
            learned(name, data)
    with pytest.raises(OffrlError, match="needs rewards"):
        offrl.estimate(policy, data)
    with pytest.raises(OffrlError, match="needs rewards"):
        learned("bc", data, reward="sparse")


@pytest.mark.parametrize("name", ["weighted-bc", "iql"])
def test_on_a_bandit_log_a_policy_shuns_the_gamble_and_its_value_is_estimated(name):
    log = kinds.offer_log(20_000)
    data = offrl.import_table(log, **kinds.OFFERS)
    summary = summarise(data)
    assert (summary["is_bandit"], summary["warnings"]) == (True, [])
    assert summary["by_action"][2]["action"] == "gamble"
    policy, contexts = learned(name, data, 1500), log.head(500)
    offers = [policy.start().act(row) for row in contexts.iter_rows(named=True)]
    assert "gamble" not in offers
    if name == "iql":
        found = offrl.estimate(policy, data)
        assert (
            kinds.offer_value(contexts["age"].to_numpy(), contexts["segment"], offers).mean() > 0.64
        )
        assert (found.gain_low > 0, found.episodes) == (True, 4000)
        assert ["hidden cause" in each for each in found.reasons] == [True]
        assert offrl.estimate(policy, data.vouched(True)).verdict == "better"
        best = (0.80625 + 2 * 0.6) / 3  # with new customers, and with the two other kinds
        assert found.low < best < found.high < found.low + 0.08
