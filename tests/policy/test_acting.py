"""What every way of acting must do with awkward inputs: Python, rollouts and the ONNX file."""

import json
from collections import namedtuple
from dataclasses import replace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import onnxruntime
import polars as pl
import pytest
from safetensors.numpy import load_file, save_file
from toys import LEVEL, STEPS, TINY, Tank, as_arrays, tank_arrays

import offrl
from offrl import OffrlError, algorithms
from offrl.algorithms.cloning.bc import BC
from offrl.algorithms.conditioning import supported_target

HERE = [LEVEL + 20, 7.0]


@pytest.fixture(scope="module")
def tank():
    return offrl.Dataset.from_arrays(**tank_arrays())


@pytest.fixture(scope="module")
def dt(tank):
    return offrl.train("dt", tank, steps=25, settings=TINY["dt"])


def graph_of(policy, data, folder):
    """One step of the exported file."""
    size = offrl.export(policy, folder / "policy.onnx", data)["state_size"]
    session = onnxruntime.InferenceSession(folder / "policy.onnx")

    def step(observation, reward=0.0, state=None):
        state = np.zeros((1, size), "f") if state is None else state
        given = {"observation": np.float32([observation]), "reward": np.float32([reward])}
        given["state"] = state
        return session.run(None, {each.name: given[each.name] for each in session.get_inputs()})

    return step


@pytest.fixture(scope="module")
def graph(dt, tank, tmp_path_factory):
    return graph_of(dt, tank, tmp_path_factory.mktemp("graph"))


class Series:
    """As much of a pandas row as matters: labels, and values in their order."""

    def __init__(self, values):
        self.keys, self.values = values.keys, values

    def __getitem__(self, label):
        return self.values[label]

    def __array__(self, *arguments, **options):
        return np.array(list(self.values.values()))


def test_labelled_input_is_read_by_its_labels():
    temp, wet, noise = np.random.default_rng(0).uniform(10, 70, (3, 300))
    table = pl.DataFrame({"temp": temp, "wet": wet, "fan": temp + noise, "r": noise})
    data = offrl.import_table(table, observations="temp,wet", actions="fan", reward="r")
    policy, row = offrl.train("bc", data, steps=25, settings=TINY["bc"]), {"wet": 50, "temp": 15}
    frame, expected = pl.DataFrame([row]), policy.start().act([15, 50])
    assert expected != policy.start().act([50, 15])
    named = namedtuple("Row", row)(**row), frame.to_numpy(structured=True)[0]
    for given in (row, Series(row), frame, *named, Series({0: 15, 1: 50}), (15, 50)):
        assert policy.start().act(given) == expected
    for given in (Series({"wet": 50, "heat": 15}), pl.DataFrame([row, row])):
        with pytest.raises(OffrlError, match="no value for the column 'temp'"):
            policy.start().act(given)


class Orders(gym.Env):
    """Pays 1 for ordering exactly as many as are wanted."""

    observation_space = gym.spaces.Box(0, 5, (1,))
    action_space = gym.spaces.Box(0, 5, (1,), np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = 0
        return self.step([0])[0], {}

    def step(self, action):
        reward, self.wanted = action[0] == self.wanted, self.np_random.integers(6)
        return np.float32([self.wanted]), np.array([reward], float), False, False, {}


gym.register("Orders-v0", Orders, max_episode_steps=20)


def test_integer_actions_are_rounded_and_a_reward_may_be_an_array_of_one(tmp_path):
    wanted = np.random.default_rng(0).integers(6, size=(401, 1)).astype(float)
    rows = [(x, x, 1.0, False, n % 20 == 19, wanted[n + 1]) for n, x in enumerate(wanted[:-1])]
    data, options = offrl.Dataset.from_arrays(**as_arrays(rows)), {"settings": TINY["bc"]}
    unaware, policy = (
        offrl.train("bc", data, steps=1000, env=x, **options) for x in (None, "Orders-v0")
    )
    assert offrl.evaluate(unaware, "Orders-v0").return_mean == 20
    step = graph_of(policy, data, tmp_path)
    for n in range(6):
        assert policy.start().act([n]) == n == step([n])[0]


class FourValues(Tank):
    def step(self, action):
        return *super().step(action)[:3], {}


class NoOptions(Tank):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoInfo(Tank):
    def reset(self, **options):
        return super().reset(**options)[0]


class TwoRewards(Tank):
    def step(self, action):
        return super().step(action)[0], np.ones(2), False, False, {}


class OtherShape(Tank):
    def step(self, action):
        return 1.0, *super().step(action)[1:]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (FourValues, "truncated"),
        (NoOptions, "options"),
        (NoInfo, "info"),
        (TwoRewards, "one number"),
    ],
)
def test_a_home_made_environment_is_refused_before_training(kind, message, tank, tmp_path):
    gym.register(name := f"{kind.__name__}-v0", kind, max_episode_steps=STEPS)
    with pytest.raises(OffrlError, match=message):
        offrl.train("bc", tank, env=name, out=tmp_path / "run")
    with pytest.raises(OffrlError, match=message):
        offrl.collect(name, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_step_must_observe_as_a_reset_does(dt):
    gym.register("OtherShape-v0", OtherShape, max_episode_steps=STEPS)
    with pytest.raises(OffrlError, match="unlike its reset"):
        offrl.evaluate(dt, "OtherShape-v0")


def test_neither_padding_nor_a_logged_goal_is_unfamiliar_and_a_far_goal_is(tank):
    data = replace(tank, rewards=tank.rewards / 1000 - 10)
    episode = offrl.train("dt", data, steps=1, reward="delayed", settings=TINY["dt"]).start()
    episode.act(tank.observations[19])
    assert episode.unfamiliarity < 1
    policy = offrl.train("rvs", tank, steps=1, settings=TINY["rvs"] | {"condition": "goal"})
    for level in (LEVEL, LEVEL + 5000):
        episode = policy.start(target=[level, 7])
        episode.act(tank.observations[19])
        assert (episode.unfamiliarity > 1) == (level > LEVEL)


@pytest.mark.parametrize("target", ["5", [1, 2], 1e300, np.nan])
def test_a_target_return_is_one_sensible_number(dt, target):
    with pytest.raises(OffrlError, match="target return"):
        dt.start(target)


def test_what_is_no_observation_is_named(dt):
    with pytest.raises(OffrlError, match="Pass its first part"):
        dt.start().act(Tank().reset())
    with pytest.raises(OffrlError, match="not an array of numbers"):
        dt.start().act([1.0, [2.0, 3.0]])


def test_a_missing_reward_is_an_error_only_where_it_is_needed(dt, tank):
    episode = dt.start(target_return=-100)
    episode.act(HERE)
    with pytest.raises(OffrlError, match="needs the last action's reward"):
        episode.act(HERE)
    episode.act(HERE, np.array([-20.0]))
    assert episode.return_to_go == -80
    for name, reward in (("dt", "delayed"), ("rvs", "dense")):
        policy = offrl.train(name, tank, steps=1, reward=reward, settings=TINY[name])
        told, untold = policy.start(), policy.start()
        assert [told.act(HERE, -20) for _ in "12"] == [untold.act(HERE) for _ in "12"]


def test_an_absurd_reward_is_flagged_and_forgotten(dt, graph):
    episode, clean, state = dt.start(), dt.start(), None
    for reward in (0, -20, -1e9, -20):
        action, unfamiliarity, state = graph(HERE, reward, state)
        assert episode.act(HERE, reward) == clean.act(HERE, reward * (reward > -1e9))
        assert action[0] == pytest.approx(episode._episodes.actions[0], abs=1e-2)
        assert unfamiliarity[0] == pytest.approx(episode.unfamiliarity, rel=0.05)
        assert (episode.unfamiliarity > 100) == (reward == -1e9)


def test_the_target_is_set_anew_past_the_logged_horizon(dt):
    episode = dt.start()
    actions = [episode.act(HERE, -20).item() for _ in range(3 * STEPS)]
    assert actions == 3 * actions[:STEPS]


def test_unfamiliarity_covers_all_that_the_policy_goes_by(dt, graph, tank):
    def after(*observations, **asked):
        episode = dt.start(**asked)
        assert episode.unfamiliarity is None
        for observation in observations:
            episode.act(observation, -1)
        return episode.unfamiliarity

    usual, far = tank.observations[19], [LEVEL + 900, 7]
    assert after(usual) < 1 and after(far, usual, usual, usual) < 1
    assert min(after(far), after(far, usual), after([usual[0], 8])) > 1
    assert min(after(usual, target_return=5000), after(usual, target_return=-1e5)) > 1
    _, calm, state = graph(usual)
    assert calm == pytest.approx(after(usual), abs=0.02)
    for damaged in (state * np.nan, state + 1e4):
        action, unfamiliarity, state = graph(usual, -1, damaged)
        assert unfamiliarity > 1 and 0 <= action <= 100 and np.isfinite(state).all()
    assert offrl.evaluate(dt, "Tank-v0", target_return=5000).unfamiliar_share == 1


def test_export_takes_only_the_policys_own_data(dt, tmp_path):
    with pytest.raises(OffrlError, match="not the data that the policy was trained on"):
        offrl.export(dt, tmp_path / "x.onnx", offrl.Dataset.from_arrays(**tank_arrays(100)))


def test_a_change_anywhere_in_a_policy_file_is_noticed(dt, tmp_path):
    dt.save(file := tmp_path / "policy.safetensors")
    content = file.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    arrays, text = load_file(file), header["offrl"]
    swapped = {"scaling.mean": arrays["scaling.mean"].view(np.int64)}
    for changed, said in (
        (arrays, text.replace('"horizon": 20', '"horizon": 21')),
        (arrays | swapped, text),
    ):
        save_file(changed, file, {"offrl": said})
        with pytest.raises(OffrlError, match="damaged"):
            offrl.load_policy(file)


class Lagging(BC):
    fast: ClassVar = {"hidden": (8,), "steps": 25}

    @property
    def history(self):
        return 2

    def act(self, actor, history, memory):
        return actor(history.observations[:, 0]), memory


def test_a_plug_in_with_a_history_is_exported_with_a_state(tank, tmp_path, monkeypatch):
    monkeypatch.setitem(algorithms._REGISTRY, "lagging", Lagging)
    policy = offrl.train("lagging", tank)
    step, episode, state = graph_of(policy, tank, tmp_path), policy.start(), None
    for observation in tank.observations[:3]:
        action, _, state = step(observation, 0, state)
        assert action[0] == pytest.approx(episode.act(observation), abs=1e-2)


def test_a_plug_in_is_never_left_without_the_target_that_it_asks_for(tank, monkeypatch):
    class Aiming(BC):
        aim: ClassVar = "return"

    monkeypatch.setitem(algorithms._REGISTRY, "aiming", Aiming)
    with pytest.raises(OffrlError, match="Call it `conditioning`"):
        offrl.train("aiming", tank)


def test_the_default_target_is_one_that_many_steps_show():
    def target(returns, lengths=None):
        return supported_target(np.array(returns, float), lengths or np.ones(len(returns)))

    assert target(range(-100, 0)) == -11
    assert target([0] * 98 + [1] * 2) == 1
    assert target([*range(95), 900, 910, 920, 930, 940]) == 920
    assert target([*range(99), 1e6]) == target([*range(98), 150, 150]) == 89
    assert target([0] * 99 + [1]) == 1
    assert target(-np.arange(1, 101), [*range(1, 101)]) == -11
    skewed = np.random.default_rng(0).exponential(size=(100, 200))
    assert all(target(each) < each.max() for each in skewed)
    assert target([1] * 50 + [2], [1] * 50 + [50]) == 2
    assert target([*range(100), 120, 120, 120]) == 120
    assert target([7]) == 7
