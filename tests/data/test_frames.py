"""Image observations: stacks, the encoder, Atari and its files."""

import gzip

import gymnasium as gym
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from toys import TINY

import offrl
from offrl.data.buffer import Buffer
from offrl.data.frames import shrunk
from offrl.data.scaling import Scaling
from offrl.envs.task import standard_task
from offrl.nets.frames import Convolution2D
from offrl.policy.episodes import Episodes, controller_for

SMALL = {"channels": (4, 8, 8), "frame_stack": 2, "batch_size": 16}


def bar(row):
    frame = np.zeros((36, 36), np.uint8)
    frame[row : row + 4] = 255
    return frame


def moving_bars(episodes=200):
    """A bar moves up or down to the middle. Naming the way that it came pays, once it is there."""
    random = np.random.default_rng(0)
    ways, actions = random.integers(2, size=episodes), random.integers(2, size=(episodes, 2))
    actions[:, 1] = np.where(random.random(episodes) < 0.9, ways, 1 - ways)
    return offrl.Dataset.from_arrays(
        observations=np.array([bar(row) for way in ways for row in (4 + 24 * way, 16)]),
        actions=actions.ravel(),
        rewards=((actions == ways[:, None]) & [False, True]).ravel(),
        terminals=np.tile([0, 1], episodes),
        discrete=True,
    )


@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_the_convolution_agrees_with_lax(kernel, stride):
    layer = Convolution2D(3, 5, kernel, stride, key=jax.random.key(0))
    images, reach = jax.random.normal(jax.random.key(1), (2, 21, 19, 3)), kernel // stride
    weight = layer.weight.reshape(stride, stride, 3, reach, reach, 5).transpose(3, 0, 4, 1, 2, 5)
    expected = jax.lax.conv_general_dilated(
        images,
        weight.reshape(kernel, kernel, 3, 5),
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    np.testing.assert_allclose(layer(images), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["bc", "cql", "iql", "dc", "rvs"])
def test_learns_what_only_a_stack_of_frames_shows(name, tmp_path):
    settings = TINY[name] | SMALL | ({"context": 1} if name == "dc" else {})
    offrl.train(name, moving_bars(), steps=500, settings=settings, out=tmp_path)
    policy = offrl.load_policy(tmp_path)
    for way in (0, 1):
        episode = policy.start()
        episode.act(bar(4 + 24 * way))
        assert episode.act(bar(16), 0) == way


def test_frames_stay_bytes_and_are_stacked_alike_in_training_and_acting():
    frames = np.array([bar(row) for row in range(8)])
    data = offrl.Dataset.from_arrays(
        observations=frames, actions=np.arange(8.0), rewards=np.ones(8), timeouts=np.arange(8) == 2
    )
    buffer = Buffer.build(data, Scaling.fit(data), data.rewards, np.ones(8, bool), stack=4)
    assert (buffer.states.dtype, buffer.states.shape) == (np.uint8, frames.shape)
    batch = buffer.at(jnp.arange(3, 8))
    assert not batch.observations[0, :3].any()  # nothing of the episode before
    np.testing.assert_array_equal(batch.next_observations[:-1], batch.observations[1:])
    policy = offrl.train("bc", data, steps=1, settings=TINY["bc"] | SMALL | {"frame_stack": 4})
    actors = Episodes(controller_for(policy), [0])
    for frame, stack in zip(frames[3:], batch.observations, strict=True):
        actors.act(frame[None], np.zeros(1))
        np.testing.assert_allclose(actors.state.history.observations[0, -1], stack, atol=1e-5)
    with pytest.raises(offrl.OffrlError, match="whole numbers from 0 to 255"):
        policy.start().act(frames[0] / 255)
    with pytest.raises(offrl.OffrlError, match="cannot take image observations"):
        offrl.train("td3-bc", data)


def test_the_papers_scores():
    assert standard_task("ALE/Pong-v5").score(15) == 100
    assert standard_task("BreakoutNoFrameskip-v4").score(2) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minaris_atari_frames_match_those_of_the_game(storage):
    standard_task("ALE/Pong-v5")
    game = gym.make("ALE/Pong-v5", max_episode_steps=30, repeat_action_probability=0.0)
    env = minari.DataCollector(game, data_format=storage)
    screens = [env.reset(seed=0)[0]] + [env.step(step % 6)[0] for step in range(30)]
    env.create_dataset("atari/pong/own-v0")
    data = offrl.load_dataset("atari/pong/own-v0")
    assert (data.states.dtype, data.states.shape, data.discrete) == (np.uint8, (31, 84, 84), True)
    assert np.abs(data.states - np.array([shrunk(each) for each in screens], int)).mean() < 1
    if storage == "hdf5":
        policy = offrl.train("bc", data, steps=1, settings=TINY["bc"] | SMALL, eval_episodes=1)
        outcome = offrl.evaluate(policy, episodes=1)
        assert (outcome.lengths, outcome.score) == ([30], pytest.approx(100 * 21 / 36))


def write_checkpoint(folder, number, pieces, add_count):
    """Each piece is an episode's brightness, its steps, and whether its start and end are there."""
    rows = []
    for brightness, steps, starts, ends in pieces:
        rows += [(0, 0, 0, 0)] * 3 * starts
        rows += [(brightness, t % 6, 1, ends and t == steps - 1) for t in range(steps)]
    shades, actions, rewards, terminals = np.array(rows).T
    columns = {
        "$store$_observation": np.tile(shades.astype(np.uint8)[:, None, None], (1, 84, 84)),
        "$store$_action": actions.astype(np.int32),
        "$store$_reward": rewards.astype(np.float32),
        "$store$_terminal": terminals.astype(np.uint8),
        "add_count": np.array(add_count),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in columns.items():
        with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb") as file:
            np.save(file, array)


def test_dqn_replay_gives_whole_episodes_without_their_padding(tmp_path):
    folder = tmp_path / "Pong" / "1" / "replay_logs"
    write_checkpoint(folder, 0, [(10, 600, 1, 1), (20, 600, 1, 1), (30, 9, 1, 0)], 1218)
    # The ring has wrapped: its start is the end of an episode, and its cursor is inside another.
    pieces = [(30, 9, 0, 1), (40, 600, 1, 1), (50, 20, 1, 1), (60, 600, 1, 1)]
    write_checkpoint(folder, 1, pieces, 1238 + 620)
    data = offrl.load_dataset(folder.parent)
    assert data.observations[data.offsets[:-1], 0, 0].tolist() == [10, 20, 40, 60]
    assert data.returns.tolist() == [600] * 4
    assert data.terminated.all()
    assert (data.origin.env, data.origin.reward_limit) == ("ALE/Pong-v5", 1)
    part = offrl.load_dataset(f"{folder}:1k")
    assert part.observations[part.offsets[:-1], 0, 0].tolist() == [10, 40]
    (folder / "$store$_action_ckpt.1.gz").unlink()
    with pytest.raises(offrl.OffrlError, match=r"action_ckpt\.1\.gz.*missing"):
        offrl.load_dataset(folder)


def test_the_scripted_player_beats_random_play_on_real_frames():
    data = offrl.load_dataset("pong-scripted:1k")
    assert data.observations.shape[1:] == (84, 84)
    assert data.returns.mean() > -15
    assert data.states.ctypes.data % 64 == 0  # so JAX does not copy them
