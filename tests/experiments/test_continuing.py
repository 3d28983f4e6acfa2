"""`train --from`, reward functions, and environments that are given as objects."""

import gymnasium as gym
import numpy as np
import pytest
from toys import LEVEL, STEPS, TINY, Tank, run_command, tank_arrays

import offrl
from offrl import Dataset, OffrlError
from offrl.data.dataset import Origin
from offrl.envs.given import env_id
from offrl.envs.task import plainest_id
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
    options = {"env": "Tank-v0", "steps": 1, "settings": TINY["dt"]}
    with pytest.raises(OffrlError, match="does not pay"):
        offrl.train("dt", tank().relabel(lambda steps: 10 * steps.rewards), **options)
    same = tank().relabel(lambda x: -abs(x.next_observations[:, 0] - LEVEL), paid_by_env=True)
    assert offrl.train("dt", same, **options).about.task.env == "Tank-v0"


def test_an_environment_is_known_by_what_it_does():
    def counted():
        return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(Tank(), STEPS))

    name = env_id(limited := counted())
    limited.reset()
    limited.step([20.0])
    assert env_id(limited) == env_id(counted) == name != env_id(gym.wrappers.TimeLimit(Tank(), 5))
    assert gym.spec(name).max_episode_steps == STEPS
    standard = env_id(gym.make("Hopper-v4"))
    assert plainest_id(standard, Origin(env="Hopper-v4")) == "Hopper-v4"
    assert plainest_id(standard, Origin(env="Hopper-v4", max_episode_steps=5)) == standard
    kinds = (gym.make("Hopper-v4", ctrl_cost_weight=x) for x in (0.1, 0.2))
    assert len({"Hopper-v4", *map(plainest_id, map(env_id, kinds))}) == 3
    cart = gym.make("CartPole-v1")
    cart.unwrapped.x_threshold = 1
    assert gym.make(plainest_id(env_id(cart))).unwrapped.x_threshold == 1


def test_an_object_whose_copies_would_mislead_is_refused():
    slippery, strict = gym.make("Hopper-v4"), gym.make("Hopper-v4")
    slippery.unwrapped.model.geom_friction[1] = 0
    strict.unwrapped._healthy_z_range = (0.7, 9)
    for env, message in [
        (slippery, "loses the changes"),
        (strict, "loses the changes"),
        (Tank(seeded=False), "ignores the seed"),
        (lambda: "Hopper-v4", "a function that makes one"),
    ]:
        with pytest.raises(OffrlError, match=message):
            env_id(env)
    assert len({env_id(lambda: Tank(seeded=False)) for _ in range(2)}) == 1


def test_an_object_a_class_and_an_id_give_the_same_episodes(first):
    policy, shared = offrl.load_policy(first), Tank()
    for env in (Tank, Tank(), lambda: shared):
        assert offrl.evaluate(policy, env).returns == offrl.evaluate(policy, "Tank-v0").returns


def test_runs_that_go_on_keep_their_seeds_and_are_pooled_only_if_their_starts_were_alike(tmp_path):
    for seed, steps in ((0, 25), (1, 25), (2, 50)):
        options = {"seed": seed, "steps": steps, "settings": TINY["bc"], "env": "Tank-v0"}
        offrl.train("bc", tank(), out=tmp_path / f"{seed}", **options)
        later = tmp_path / "later" / f"{seed}"
        offrl.train("bc", tank(), from_run=tmp_path / f"{seed}", steps=1, out=later)
    runs = offrl.write_report(tmp_path / "later").runs.drop_nulls("value")
    assert sorted(runs.group_by("variant").agg("seed")["seed"].to_list()) == [[0, 1], [2]]


def test_a_followers_histograms_keep_their_range(tmp_path):
    first = offrl.train("cdt", tank(), out=tmp_path, steps=1, settings=TINY["cdt"])
    later = offrl.train("cdt", tank().select(tank().returns > -170), from_run=tmp_path)
    assert (later.hindsight.low, later.hindsight.high) == (
        first.hindsight.low,
        first.hindsight.high,
    )
