"""Tasks that pay only at a goal: Key-to-Door and the mazes."""

from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
from toys import TINY, run_command, walk, write_hdf5

import offrl
from offrl.envs.key_to_door import MOVES
from offrl.envs.making import make_env
from offrl.envs.task import Task, standard_task
from offrl.experiments.run import Problem
from offrl.runs.folder import RunFolder


@pytest.mark.parametrize("takes_key", [True, False])
def test_the_door_opens_only_with_the_key_which_no_later_observation_shows(takes_key):
    env = gym.make(standard_task("offrl/KeyToDoor-v0").env)
    observation, total, over = env.reset(seed=3)[0], 0, False
    while not over:
        towards = MOVES @ observation[-2:]
        action = towards.argmin() if observation[0] and not takes_key else towards.argmax()
        before = observation
        observation, reward, over, _, _ = env.step(action)
        total += reward
        if before[0] and observation[1]:
            np.testing.assert_array_equal(observation[[0, 1, 2, 5, 6, 7]], [0, 1, 0, 0, 0, 0])
    assert total == takes_key


def test_no_logged_maze_episode_goes_from_the_start_to_the_goal():
    data = offrl.load_dataset("pointmaze-stitch:20k")
    starts = data.observations[data.offsets[:-1]]
    (x, y), reached = starts[:, :2].T, data.returns > 0
    at_start = (x < -0.5) & (y > 0.5)
    assert at_start.any()
    assert reached.any()
    assert not (at_start & reached).any()


@pytest.mark.filterwarnings("ignore")
def test_antmaze_from_minari_has_each_methods_rewards_and_reports_success(tmp_path):
    maze = standard_task("AntMaze_UMaze-v4").env
    env = minari.DataCollector(gym.make(maze, max_episode_steps=10, continuing_task=True))
    env.action_space.seed(0)
    for seed in range(3):
        env.reset(seed=seed)
        for _ in range(10):
            env.step(env.action_space.sample())
    env.create_dataset("D4RL/antmaze/own-v1", ref_min_score=0, ref_max_score=10)
    for name, convention in {"iql": [1, -1], "cql": [10, -5], "rebrac": [100, 0]}.items():
        options = {"steps": 1, "settings": TINY[name], "eval_episodes": 2}
        policy = offrl.train(name, "D4RL/antmaze/own-v1", out=tmp_path / name, **options)
        assert [policy.algorithm.reward_factor, policy.algorithm.reward_shift] == convention
        assert policy.about.reward_unit == 1
        assert RunFolder(tmp_path / name).result()["success_rate"] == 0
    offrl.write_report(tmp_path)
    assert "% of episodes at the goal" in (tmp_path / "results.md").read_text()


def test_d4rls_antmaze_trains_but_is_never_scored_in_silence(tmp_path):
    arrays, random = walk([60] * 4, "oooo"), np.random.default_rng(0)
    arrays["observations"] = np.tile(arrays["observations"], 15)[:, :29]
    arrays["actions"] = random.uniform(-1, 1, (240, 8))
    arrays["terminals"][40:55] = True
    arrays["rewards"] = arrays["terminals"].astype(float)
    name = "Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse_fixed.hdf5"
    file = write_hdf5(tmp_path / name, arrays)
    assert offrl.load_dataset(file).lengths.tolist() == [55, 5, 60, 60, 60]  # no one-step episodes
    policy = offrl.train("iql", file, steps=1, settings=TINY["iql"])
    assert (policy.algorithm.reward_shift, policy.about.task) == (-1, None)
    with pytest.raises(offrl.OffrlError, match=r"cannot score.*its own ant"):
        offrl.evaluate(policy, "AntMaze_UMaze-v4")
    kwargs = {"exclude_current_positions_from_observation": False}
    gym.register("PlacedAnt-v0", gym.spec("Ant-v4").entry_point, max_episode_steps=5, kwargs=kwargs)
    notes = offrl.evaluate(policy, "PlacedAnt-v0", episodes=1).to_dict()["notes"]
    assert any("not comparable" in note for note in notes)


def test_a_mazes_conventions_need_its_data_and_not_only_its_name(tmp_path):
    arrays = walk([60] * 4, "oooo")
    arrays["terminals"][40:55] = True
    data = offrl.load_dataset(write_hdf5(tmp_path / "ant_maze_notes.hdf5", arrays))
    assert (data.episodes, data.origin.is_maze) == (19, False)
    maze = offrl.load_dataset("pointmaze-stitch:20k")
    assert "maze" in Problem.of(maze, None).traits
    stays_at_goal = replace(maze, terminals=np.zeros(maze.steps, bool))
    own = replace(maze, origin=replace(maze.origin, env=None))
    for other, env in ((stays_at_goal, None), (own, maze.origin.env)):
        assert "maze" not in Problem.of(other, env).traits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("AdroitHandDoor-v1", {}), ("FrankaKitchen-v1", {"tasks_to_complete": ["light switch"]})],
)
def test_adroit_and_kitchen_data_get_scores(name, kwargs, tmp_path):
    env = minari.DataCollector(make_env(Task(name, kwargs, 3)))
    env.reset(seed=0)
    for _ in range(3):
        env.step(env.action_space.sample())
    env.create_dataset("robot/own-v0", ref_min_score=0, ref_max_score=4)
    options = "--steps", 1, "--eval-episodes", 1, "--out", tmp_path / "run"
    assert run_command("train", "bc", "robot/own-v0", *options).returncode == 0
    assert RunFolder(tmp_path / "run").result()["score"] is not None
