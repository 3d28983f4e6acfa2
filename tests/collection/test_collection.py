"""The online agent, recording, and the built-in datasets."""

import logging

import gymnasium as gym
import jax
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box
from toys import best_valve, run_command

import offrl
from offrl.algorithms.base import Spec
from offrl.algorithms.value.sac import SAC
from offrl.catalog import builtin, recipes
from offrl.collection import online
from offrl.collection.snapshot import Snapshot, in_limits
from offrl.data.replay import Experience, Replay
from offrl.data.segments import n_step, segments
from offrl.envs.task import Task
from offrl.training.loop import initial_state, updates

SMALL = {"actor_hidden": (16, 16), "critic_hidden": (32, 32), "batch_size": 64, "discount": 0.9}


def replay_of(rewards, ends, terminals, capacity=None):
    count = np.arange(len(rewards), dtype="f")[:, None, None]
    rewards, ends, terminals = (np.array(x)[:, None] for x in (rewards, ends, terminals))
    steps = Experience(count, 0 * count, rewards.astype("f"), count + 1, terminals > 0, ends > 0)
    replay = Replay.empty(capacity or len(rewards), steps)
    for time in range(len(rewards)):
        replay = replay.add(Experience(*(x[time : time + 1] for x in steps)))
    return replay


def test_n_step_returns_stop_at_episode_ends_and_at_the_newest_step():
    ends, terminals = [0, 0, 0, 1, 0, 1, 0, 0], [0, 0, 0, 0, 0, 1, 0, 0]
    replay = replay_of([9, 1, 2, 4, 8, 16, 32, 64], ends, terminals, capacity=7)
    leaps = n_step(segments(replay, replay.draw(200, jax.random.key(0)), np.arange(3)), 0.5)
    columns = (
        leaps.observations[:, 0],
        leaps.rewards,
        0.5 * (1 - leaps.terminals),
        leaps.next_observations[:, 0],
    )
    assert set(zip(*(column.tolist() for column in columns), strict=True)) == {
        (1, 3, 0.125, 4),
        (2, 4, 0.25, 4),
        (3, 4, 0.5, 4),
        (4, 16, 0, 6),
        (5, 16, 0, 6),
        (6, 64, 0.25, 8),
        (7, 64, 0.5, 8),
    }


def test_sac_values_a_chain_at_its_discounted_reward():
    agent, replay = SAC(steps=500, **SMALL), replay_of([0, 0, 2], [0, 0, 1], [0, 0, 1])
    *_, (_, state, _) = updates(agent, initial_state(agent, Spec(1, 1), 0), replay, 0)
    q = state.critic.net(replay.ring.observations[:, 0], replay.ring.actions[:, 0]).mean(0)
    assert q.tolist() == pytest.approx([2 * 0.81, 2 * 0.9, 2], abs=0.03)


def test_a_resumed_agent_is_the_same_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(online, "REPLAY_STEPS", 3200)  # so that the ring wraps

    def train(name, stop_at=None):
        def on_step(step):
            if step == stop_at:
                raise KeyboardInterrupt

        task, folder = Task("Tank-v0", max_episode_steps=20), online.AgentFolder(tmp_path / name)
        return online.train_agent(SAC(steps=8000, **SMALL), task, 0, folder, on_step)

    with pytest.raises(KeyboardInterrupt):
        train("broken", stop_at=5400)
    for resumed, unbroken in zip(train("broken"), train("unbroken"), strict=True):
        assert resumed.read_bytes() == unbroken.read_bytes()


def test_collect_learns_and_records_four_qualities_that_minari_loads(tmp_path, monkeypatch):
    options = {"steps": 16_000, "size": 1000, "settings": SMALL}
    folders = offrl.collect("Tank-v0", tmp_path, **options)
    means = {quality: offrl.load_dataset(path).returns.mean() for quality, path in folders.items()}
    assert means["expert"] > -200
    assert means["expert"] > means["medium-expert"] > means["medium"]
    assert means["medium-replay"] < means["medium-expert"]

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    theirs, ours = minari.load_dataset("tank/expert-v0"), offrl.load_dataset(folders["expert"])
    assert theirs.total_steps == ours.steps == 1000
    np.testing.assert_array_equal(theirs[3].observations[:-1], ours.observations[60:80])
    assert len(minari.list_local_datasets()) == 4

    assert offrl.collect("Tank-v0", tmp_path, **options) == folders
    with pytest.raises(offrl.OffrlError, match="another agent, whose seed is 0"):
        offrl.collect("Tank-v0", tmp_path, seed=1, **options)


def test_a_users_policy_is_recorded_and_replays_in_minaris_environment(tmp_path):
    (tmp_path / "controller.py").write_text("def damp(seen):\n    return -5 * seen[2]\n")
    options = ("--policy", "controller:damp", "--size", 300, "--out", "logs")
    finished = run_command("collect", "Pendulum-v1", *options, cwd=tmp_path)
    dataset = minari.MinariDataset(tmp_path / finished.stdout.strip() / "data")
    env, episode = dataset.recover_environment(), dataset[1]
    env.reset(seed=int(next(iter(dataset.storage.get_episode_metadata([1])))["seed"]))
    assert [env.step(action)[1] for action in episode.actions] == episode.rewards.tolist()
    np.testing.assert_allclose(
        episode.actions[:, 0], (-5 * episode.observations[:-1, 2]).clip(-2, 2)
    )


def test_recording_never_overwrites_and_refuses_what_is_no_action(tmp_path):
    first, second = (
        offrl.record("Tank-v0", lambda seen: best_valve(seen[0]), tmp_path, size=size)
        for size in (20, 30)
    )
    assert [offrl.load_dataset(path).steps for path in (first, second)] == [20, 40]
    with pytest.raises(offrl.OffrlError, match=r"answered \[1, 2\]"):
        offrl.record("Tank-v0", lambda seen: [1, 2], tmp_path)
    with pytest.raises(offrl.OffrlError, match="needs continuous actions"):
        offrl.collect("CartPole-v1", tmp_path)


def test_structured_observations_and_discrete_actions_are_recorded(tmp_path):
    folder = offrl.record("Blackjack-v1", lambda hand: int(hand[0] < 17), tmp_path, size=30)
    data, theirs = offrl.load_dataset(folder), minari.MinariDataset(folder / "data")
    assert data.discrete
    np.testing.assert_array_equal(data.actions, data.observations[:, 0] < 17)
    assert theirs.observation_space == gym.make("Blackjack-v1").observation_space


@pytest.mark.parametrize(
    ("family", "least"),
    [("ant", 4500), ("hopper", 3000), ("walker2d", 4000), ("halfcheetah", 8000)],
)
def test_the_shipped_experts_still_run_well(family, least):
    data = offrl.load_dataset(f"{family}-expert:5k")
    assert 5000 <= data.steps < 6000
    assert data.returns.max() > least
    assert not data.unfinished.any()
    assert (
        Snapshot.load(recipes.SNAPSHOTS / family / "expert.safetensors").about["env"]
        == data.origin.env
    )


def test_builtin_data_is_cached_and_does_not_depend_on_the_cores(tmp_path, monkeypatch):
    first = offrl.load_dataset("hopper-medium-replay:2k")
    with monkeypatch.context() as patch:
        patch.setattr(builtin.recording, "record_parts", None)
        assert offrl.load_dataset("hopper-medium-replay:2000").content_hash == first.content_hash
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path))
    monkeypatch.setattr(builtin, "worker_count", lambda: 3)
    assert offrl.load_dataset("hopper-medium-replay:2k").content_hash == first.content_hash
    assert sum(path.stat().st_size for path in recipes.SNAPSHOTS.rglob("*.safetensors")) < 8e6


@pytest.mark.parametrize(
    ("name", "message"), [("ant-medium:2m", "from 1k to 1m"), ("ant-meduim", "mean 'ant-medium'")]
)
def test_bad_builtin_names_are_refused(name, message):
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.load_dataset(name)


def test_an_agent_that_learned_nothing_is_reported_and_sets_no_references(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("offrl"), "handlers", [caplog.handler])
    settings = SMALL | {"learning_rate": 1e-12}
    folders = offrl.collect("Tank-v0", tmp_path, steps=1, size=20, settings=settings, workers=1)
    assert "not clearly better" in caplog.text
    assert offrl.load_dataset(folders["expert"]).origin.reference_returns is None


def test_the_agents_integer_actions_are_rounded():
    taken = in_limits(np.array([-0.99, 0.1, 0.95]), Box(0, 5, (3,), np.int64))
    assert (taken.tolist(), taken.dtype) == ([0, 3, 5], np.int64)
