"""The ONNX file against the policy that it was made of."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from toys import LEVEL, TINY, tank_arrays

import offrl
from offrl.policy.graph import Graph


def exported(tmp_path, name, data, reward="dense", **settings):
    policy = offrl.train(name, data, steps=25, reward=reward, settings=TINY[name] | settings)
    offrl.export(policy, tmp_path / "policy.onnx", data)
    return policy, onnxruntime.InferenceSession(tmp_path / "policy.onnx")


def about(session):
    return {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


def actions_of(session, observations, rewards):
    state = np.zeros((1, about(session)["state_size"]), np.float32)
    for observation, reward in zip(observations, np.float32([np.nan, *rewards]), strict=False):
        given = {"observation": observation[None], "reward": reward[None], "state": state}
        action, _, state = session.run(["action", "unfamiliarity", "next_state"], given)
        yield action[0]


def assert_loads_in_onnxruntime_1_20(file):
    """It reads IR versions up to 10 and opsets up to 21."""
    model = onnx.load(file)
    assert model.ir_version <= 10
    assert {each.domain: each.version for each in model.opset_import} == {"": 18}
    onnx.checker.check_model(model)  # every operator exists in that opset


@pytest.fixture(scope="module")
def tank():
    return offrl.Dataset.from_arrays(**tank_arrays())


@pytest.mark.parametrize(
    ("name", "reward"),
    [
        ("dt", "dense"),
        ("dc", "sparse"),
        ("ds4", "delayed"),
        ("rvs", "dense"),
        ("bdt", "dense"),
        ("reinformer", "dense"),
    ],
)
def test_a_sequence_policy_keeps_its_own_books_before_and_after_its_context_fills(
    tank, tmp_path, name, reward
):
    policy, session = exported(tmp_path, name, tank, reward)
    observations, _, rewards = tank.episode(5)
    observations, episode = observations.astype(np.float32), policy.start()
    expected = list(map(episode.act, observations, [None, *rewards]))
    found = list(actions_of(session, observations, rewards))
    np.testing.assert_allclose(found, expected, atol=1e-5 * 100)
    assert_loads_in_onnxruntime_1_20(tmp_path / "policy.onnx")


@pytest.mark.parametrize("name", ["iql", "filtered-bc"])
def test_raw_units_limits_and_unfamiliar_observations(name, tank, tmp_path):
    policy, session = exported(tmp_path, name, tank)
    assert [each.name for each in session.get_inputs()] == ["observation"]
    logged = tank.observations.astype(np.float32)
    actions, unfamiliarity = session.run(["action", "unfamiliarity"], {"observation": logged})
    assert actions[9] == pytest.approx(policy.start().act(logged[9]), abs=1e-3)
    assert (unfamiliarity > 1).mean() < 0.02
    strange = np.float32([[LEVEL + 900, 7], [LEVEL, 8], [np.nan, 7], [LEVEL, -np.inf], [1e30, 7]])
    actions, unfamiliarity = session.run(None, {"observation": strange})
    assert (unfamiliarity > 1).all()
    assert ((actions >= 0) & (actions <= 100)).all()
    assert (about(session)["action_low"], about(session)["action_high"]) == ([0], [100])


def test_discrete_actions_from_frames(tmp_path, capfd):
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(40, 36, 36), dtype=np.uint8)
    data = offrl.Dataset.from_arrays(
        observations=frames, actions=random.choice([3, 8], 40), rewards=np.ones(40), discrete=True
    )
    policy, session = exported(tmp_path, "cql", data, channels=(2, 2, 2), batch_size=8)
    assert list(actions_of(session, frames, data.rewards)) == list(map(policy.start().act, frames))
    assert "onnxruntime" not in capfd.readouterr().err
    assert_loads_in_onnxruntime_1_20(tmp_path / "policy.onnx")


def test_a_policy_for_an_endless_process_begins_afresh_by_itself(tank, tmp_path):
    data = replace(tank, origin=replace(tank.origin, endless=True))
    policy, session = exported(tmp_path, "dc", data)
    observations, _, rewards = (np.concatenate([x, x]).astype("f") for x in data.episode(5))
    expected = list(map(policy.start().act, observations, [None, *rewards]))
    np.testing.assert_array_equal(expected[:20], expected[20:])
    np.testing.assert_allclose(
        list(actions_of(session, observations, rewards)), expected, atol=1e-3
    )


def test_a_file_that_disagrees_is_not_written(tank, tmp_path, monkeypatch):
    (tmp_path / "policy.onnx").write_text("the offrl_policy in service")
    monkeypatch.setattr(Graph, "__call__", lambda self, x: (x[:, :1] / 100, x[:, 0]))
    with pytest.raises(offrl.OffrlError, match="disagrees with the trained policy"):
        exported(tmp_path, "bc", tank)
    assert (tmp_path / "policy.onnx").read_text() == "the offrl_policy in service"


def test_only_offrls_own_files_are_replaced(tank, tmp_path):
    policy, _ = exported(tmp_path, "bc", tank)
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()
    writers = {
        "policy.onnx": lambda file: offrl.export(policy, file, tank),
        "policy.safetensors": policy.save,
    }
    for name, write in writers.items():
        write(tmp_path / name), write(tmp_path / name)
        (tmp_path / name).write_text("mine")
        with pytest.raises(offrl.OffrlError, match="not written by offrl"):
            write(tmp_path / name)
        assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["fql", "edac"])
def test_a_policy_with_no_memory_gives_what_predict_does(tank, tmp_path, name):
    policy, session = exported(tmp_path, name, tank)
    seen = tank.observations[:7].astype(np.float32)
    np.testing.assert_allclose(
        session.run(["action"], {"observation": seen})[0], policy.predict(seen), atol=0.1
    )
