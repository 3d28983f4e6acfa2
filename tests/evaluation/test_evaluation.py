import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from toys import TINY, tank_arrays, walk, write_hdf5

import offrl
from offrl.evaluation.rollout import episode_seeds
from offrl.evaluation.video import _follow_the_body, film_path
from offrl.experiments.run import Problem
from offrl.policy import trained as policy_module


def train(name, data, **options):
    return offrl.train(name, data, steps=25, settings=TINY[name], **options)


@pytest.fixture(scope="module")
def policy():
    return train("dt", offrl.Dataset.from_arrays(**tank_arrays()), reward="sparse")


def test_batched_episodes_equal_those_played_one_by_one(policy, monkeypatch):
    calls, act = [], policy_module._compiled
    monkeypatch.setattr(policy_module, "_compiled", lambda *given: calls.append(1) or act(*given))
    outcome = offrl.evaluate(policy, "Tank-v0", episodes=4, seed=5)
    assert len(calls) == 20
    for seed, expected in zip(episode_seeds(5, 4), outcome.returns, strict=True):
        env, episode, rewards = gym.make("Tank-v0"), policy.start(), [0.0]
        observation, _ = env.reset(seed=seed)
        for _ in range(20):
            observation, reward, *_ = env.step(episode.act(observation, rewards[-1]))
            rewards.append(reward)
        assert sum(rewards) == pytest.approx(expected, rel=1e-3)
    assert (outcome.score, outcome.return_max) == (None, max(outcome.returns))


def test_a_seed_repeats_exactly_and_an_environment_that_ignores_it_is_flagged(policy):
    first, again, other = (offrl.evaluate(policy, "Tank-v0", seed=seed) for seed in (1, 1, 2))
    assert first.returns == again.returns != other.returns
    assert not first.task.notes
    assert "ignores its seed" in offrl.evaluate(policy, "UnseededTank-v0").task.notes[0]


@pytest.mark.parametrize("env", [None, "Ant-v5"])
def test_ants_111_columns_evaluate_on_todays_gymnasium(tmp_path, env):
    random = np.random.default_rng(0)
    arrays = walk([50], "o") | {
        "observations": np.pad(random.normal(size=(50, 27)), ((0, 0), (0, 84))),
        "actions": random.uniform(-1, 1, (50, 8)),
    }
    data = offrl.load_dataset(write_hdf5(tmp_path / "ant_medium-v2.hdf5", arrays))
    policy = train("bc", data, eval_episodes=1)
    outcome = offrl.evaluate(policy, env, episodes=1)
    assert outcome.score == pytest.approx(100 * (outcome.return_mean + 325.6) / (3879.7 + 325.6))
    wide = arrays["observations"][0]
    np.testing.assert_array_equal(policy.start().act(wide), policy.start().act(wide[:27]))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", r"observations have shape \(3,\), the data's \(2,\)"),
        ("MountainCar-v0", "its actions are Discrete"),
        ("MountainCarContinuous-v0", "actions from 0 to 100 are logged, and it takes -1 to 1"),
        ("pendulum-v1", "Did you mean 'Pendulum-v1'"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused_before_training(
    tank_file, tmp_path, env, message
):
    with pytest.raises(offrl.OffrlError, match=message):
        train("bc", tank_file, env=env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_bad_input_to_a_policy_is_refused_and_leaves_the_episode_intact(policy):
    episode = policy.start()
    with pytest.raises(offrl.OffrlError, match=r"shape \(3,\)"):
        episode.act([1, 2, 3])
    with pytest.raises(offrl.OffrlError, match="not finite at column 0"):
        episode.act([np.nan, 7])
    assert episode.act([5000, 7]) == policy.start().act([5000, 7])
    with pytest.raises(offrl.OffrlError, match="names no environment"):
        offrl.evaluate(policy)


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_filming_shows_the_first_episode_and_changes_no_return(tmp_path, name):
    arrays = walk([50], "o") | {"observations": np.random.default_rng(0).normal(size=(50, 3))}
    policy = train("bc", offrl.Dataset.from_arrays(**arrays))
    filmed = offrl.evaluate(policy, "Pendulum-v1", episodes=2, video=tmp_path / name)
    assert filmed.returns == offrl.evaluate(policy, "Pendulum-v1", episodes=2).returns
    assert film_path(tmp_path / name)  # it is known as ours, and may be replaced
    (tmp_path / "holiday.gif").write_text("mine")
    with pytest.raises(offrl.OffrlError, match="not written by offrl"):
        offrl.evaluate(policy, "Pendulum-v1", video=tmp_path / "holiday.gif")
    assert {path.name for path in tmp_path.iterdir()} == {name, "holiday.gif"}
    with imageio.get_reader(tmp_path / name) as reader:
        frames = [frame.sum() for frame in reader]
    assert 150 < len(frames) <= 200
    assert len(set(frames)) > 20


def test_what_cannot_be_filmed_is_refused(policy, tmp_path):
    with pytest.raises(offrl.OffrlError, match="cannot draw itself"):
        offrl.evaluate(policy, "Tank-v0", video=tmp_path / "film.gif")
    with pytest.raises(offrl.OffrlError, match=r"must end in \.mp4 or \.gif"):
        offrl.evaluate(policy, "Tank-v0", video=tmp_path / "film.txt")


def test_the_camera_follows_the_body_and_leaves_the_physics_alone():
    plain, filmed = (gym.make("Ant-v5") for _ in range(2))
    _follow_the_body(filmed.unwrapped)
    assert filmed.unwrapped.mujoco_renderer.camera_id == filmed.unwrapped.model.camera("track").id
    plain.reset(seed=0), filmed.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (100, 8)):
        np.testing.assert_array_equal(plain.step(action)[0], filmed.step(action)[0])


def test_ants_columns_and_costs_are_changed_only_for_the_older_ant():
    def task(columns, env):
        seen = np.pad(np.random.default_rng(0).normal(size=(50, 27)), ((0, 0), (0, columns - 27)))
        arrays = walk([50], "o") | {"observations": seen, "actions": np.zeros((50, 8))}
        return Problem.of(offrl.Dataset.from_arrays(**arrays), env).task

    assert "contact_cost_weight" in task(111, "Ant-v5").kwargs
    assert "contact_cost_weight" not in task(27, "Ant-v5").kwargs
    gym.register("mine/Ant-v0", gym.spec("Ant-v4").entry_point, max_episode_steps=5)
    with pytest.raises(offrl.OffrlError, match=r"shape \(27,\), the data's \(111,\)"):
        task(111, "mine/Ant-v0")
