"""`train --from`, reward functions, and environments that are given as objects."""

import gymnasium as gym
import numpy as np
import pytest
from toys import LEVEL, STEPS, TINY, Tank, run_command, tank_arrays

import offrl
from offrl import Dataset, OffrlError
from offrl.envs.given import env_id
from offrl.runs.folder import RunFolder

SEEN = np.array([[LEVEL - 30, 7], [LEVEL + 30, 7]])


def tank(episodes=150, **changes):
    return Dataset.from_arrays(**tank_arrays(episodes, good_share=1.0) | changes)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    offrl.train("bc", tank(60), out=out, steps=600, settings=TINY["bc"])
    return out


def test_a_run_goes_on_from_the_weights_and_settings_of_another(first, tmp_path):
    before = {path: path.read_bytes() for path in first.iterdir()}
    data = tank().save(tmp_path / "newer")
    done = run_command(
        "train", "bc", data.source, "--from", first, "--steps", 1, "--out", tmp_path / "a"
    )
    assert done.returncode == 0, done.stderr
    old, new = offrl.load_policy(first), offrl.load_policy(tmp_path / "a")
    assert new.algorithm.hidden == (32, 32)
    assert 0 < np.abs(new.predict(SEEN) - old.predict(SEEN)).max() < 3
    assert before == {path: path.read_bytes() for path in first.iterdir()}
    # What the first run learned from can never again count as held out.
    trained_on = np.flatnonzero(old.has_seen(data))
    assert len(trained_on) == 48
    assert new.has_seen(data)[trained_on].all()
    assert 0 < len(RunFolder(tmp_path / "a").result()["held_out_episodes"]) < 30
    with pytest.raises(OffrlError, match="did not start from the same run"):
        offrl.train("bc", data, out=tmp_path / "a", steps=1, settings=TINY["bc"])


def test_it_learns_what_newer_logs_show(first):
    mirrored = tank(actions=100 - tank_arrays(150, good_share=1.0)["actions"])
    policy = offrl.train("bc", mirrored, from_run=first)
    assert policy.predict(SEEN).ravel() == pytest.approx([20, 80], abs=6)


def test_what_the_networks_have_no_place_for_is_refused(first, tmp_path):
    arrays = tank_arrays(150, good_share=1.0)
    moving = arrays["observations"] + [0, 1] * arrays["observations"][:, :1]
    reached = arrays["next_observations"] + [0, 1] * arrays["next_observations"][:, :1]
    for options, message in [
        ({"algorithm": "iql"}, "is a run of bc"),
        ({"settings": {"hidden": (8,)}}, "other networks"),
        ({"out": first}, "left as it is"),
        ({"reward": "sparse"}, "must keep"),
        ({"data": tank(actions=2 * arrays["actions"])}, "new values of action"),
        ({"data": tank(observations=moving, next_observations=reached)}, "once constant"),
    ]:
        with pytest.raises(OffrlError, match=message):
            asked = {"algorithm": "bc", "data": tank(), "out": tmp_path / "new"} | options
            offrl.train(**asked, from_run=first)
    assert not (tmp_path / "new").exists()


def height(steps):
    return steps.next_observations[:, 0] - LEVEL + steps.rewards + steps.actions[:, 0]


def test_a_reward_function_is_counted_down_in_acting_too(tmp_path):
    policy = offrl.train(
        "dt", tank(), reward=height, out=tmp_path, steps=1, settings=TINY["dt"], env="Tank-v0"
    )
    episode = policy.start(target_return=100)
    action = episode.act([LEVEL, 7])
    episode.act([LEVEL + 4, 7], -1.0)
    assert episode.return_to_go == pytest.approx(100 - (4 - 1 + action[0]))
    with pytest.raises(OffrlError, match="no file holds"):
        offrl.evaluate(offrl.load_policy(tmp_path))
    with pytest.raises(OffrlError, match="another reward function"):
        offrl.load_policy(tmp_path, {"reward": lambda steps: steps.rewards})
    played = offrl.evaluate(offrl.load_policy(tmp_path, {"reward": height}))
    assert played.returns == RunFolder(tmp_path).result()["returns"]
    with pytest.raises(OffrlError, match="no ONNX file"):
        offrl.export(policy, tmp_path / "policy.onnx", tank())
    with pytest.raises(OffrlError, match="depends on other steps"):
        offrl.train("bc", tank(), reward=lambda steps: steps.rewards - steps.rewards.mean())


def test_relabelled_rewards_are_never_counted_down_by_the_environments():
    data = offrl.load_dataset("hopper-medium:2k").relabel(lambda steps: 10 * steps.rewards)
    with pytest.raises(OffrlError, match="does not pay"):
        offrl.train("dt", data)


def test_an_environment_is_known_by_what_it_does():
    limited = gym.wrappers.TimeLimit(Tank(), STEPS)
    name = env_id(limited)
    limited.reset()
    limited.step([20.0])
    assert env_id(limited) == name != env_id(gym.wrappers.TimeLimit(Tank(), 5))
    assert gym.spec(name).max_episode_steps == STEPS
    assert env_id(gym.make("Hopper-v4")) == env_id(lambda: gym.make("Hopper-v4")) == "Hopper-v4"
    kinds = (gym.make("Hopper-v4", ctrl_cost_weight=x).unwrapped for x in (0.1, 0.2))
    assert len({"Hopper-v4", *map(env_id, kinds)}) == 3
    cart = gym.make("CartPole-v1")
    cart.unwrapped.x_threshold = 1
    assert gym.make(env_id(cart)).unwrapped.x_threshold == 1
    heavy, strict = gym.make("Hopper-v4"), gym.make("Hopper-v4")
    heavy.unwrapped.model.opt.gravity[2] = -20
    strict.unwrapped._healthy_z_range = (0.7, 9)
    for changed in (heavy, strict):
        with pytest.raises(OffrlError, match="loses the changes"):
            env_id(changed)
    with pytest.raises(OffrlError, match="a function that makes one"):
        env_id(lambda: "Hopper-v4")


def test_an_object_a_class_and_an_id_give_the_same_episodes(first):
    policy = offrl.load_policy(first)
    returns = [offrl.evaluate(policy, env).returns for env in ("Tank-v0", Tank, Tank())]
    assert returns[0] == returns[1] == returns[2]
