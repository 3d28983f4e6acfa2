"""Steps are chained only where the data shows that they follow each other."""

import pickle
from functools import cache

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from toys import TINY, as_arrays, played, without, write_hdf5

import offrl
from offrl import Dataset, OffrlError
from offrl.data.inspection import summarise
from offrl.evaluation.estimation.replaying import actions_in_logs

SHUFFLED = np.random.default_rng(0).permutation(2000)
OPTIONS = {"observations": "s*", "actions": "a", "reward": "r"}
FLAGS = {"terminal": "fell", "timeout": "over"}


def swings():
    return played("Pendulum-v1", 10)


def as_table(arrays, later="next_s{}"):
    def spread(key, name):
        columns = np.reshape(arrays[key], (len(arrays["rewards"]), -1)).T
        return {name.format(n): column for n, column in enumerate(columns)}

    columns = spread("observations", "s{}") | spread("actions", "a") | spread("rewards", "r")
    columns |= spread("terminals", "fell") | spread("timeouts", "over")
    return pl.DataFrame(columns | (spread("next_observations", later) if later else {}))


def rows_of(arrays, rows):
    return {key: array[rows] for key, array in arrays.items()}


def assert_pairs(data, arrays):
    np.testing.assert_array_equal(data.observations, arrays["observations"])
    np.testing.assert_array_equal(data.states[data.next_rows], arrays["next_observations"])


@pytest.mark.parametrize(
    "later", ["next_s{}", "s{}_next", "Next S{}", "s{}'", "s{}_tp1", "s_next_{}"]
)
def test_plainly_named_next_observations_are_used_and_never_observed(later):
    data = offrl.import_table(as_table(swings(), later), **OPTIONS)
    assert data.origin.observation_names == ("s0", "s1", "s2")
    assert (data.lengths.tolist(), data.truncated.all()) == ([200] * 10, True)
    assert_pairs(data, swings())


def test_shuffled_transitions_are_refused_unless_their_next_observations_are_named(tmp_path):
    arrays = rows_of(swings(), SHUFFLED[:600])
    with pytest.raises(OffrlError, match=r"not in order.*--next-observations"):
        offrl.import_table(as_table(arrays), **OPTIONS, **FLAGS)
    table, names = as_table(arrays, "b{}"), {"next_observations": "b0,b1,b2"}
    data = offrl.import_table(table, **OPTIONS, **FLAGS, **names, out=tmp_path / "out")
    assert_pairs(data, arrays)
    assert offrl.load_dataset(tmp_path / "out").content_hash == data.content_hash
    policy = offrl.train("iql", data, steps=1, settings=TINY["iql"])
    for name, reward in (("dt", "dense"), ("filtered-bc", "dense"), ("iql", "sparse")):
        with pytest.raises(OffrlError, match="needs whole episodes"):
            offrl.train(name, data, reward=reward)
    with pytest.raises(OffrlError, match="needs whole episodes"):
        offrl.estimate(policy, data)


def test_next_observations_are_paired_by_name_before_position():
    names = {"observations": "s2,s0,s1", "next_observations": "next_*"}
    data = offrl.import_table(as_table(swings()), **OPTIONS | names)
    np.testing.assert_array_equal(
        data.states[data.next_rows], swings()["next_observations"][:, [2, 0, 1]]
    )


def test_next_observations_that_were_measured_twice_are_stored_and_acted_on(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, (2000, 3))
    arrays = swings() | {"next_observations": swings()["next_observations"] + noise}
    offrl.import_table(
        as_table(arrays), **OPTIONS, **FLAGS, next_observations="next_*", out=tmp_path / "out"
    )
    data = offrl.load_dataset(tmp_path / "out")
    assert data.episodes == 10
    assert_pairs(data, arrays)
    actions = actions_in_logs(offrl.train("bc", data, steps=1, settings=TINY["bc"]), data)
    np.testing.assert_array_equal(actions[data.next_rows[:199]], actions[1:200])


DISORDERS = {
    "shuffled": lambda arrays: SHUFFLED,
    "sorted": lambda arrays: arrays["observations"][:, 2].argsort(),
    "by reward": lambda arrays: arrays["rewards"].argsort(),
    "in turn": lambda arrays: np.arange(2000).reshape(5, -1).T.ravel(),
}


@pytest.mark.parametrize("disorder", DISORDERS)
def test_rows_in_no_order_are_never_chained(disorder, tmp_path):
    arrays = without(rows_of(swings(), DISORDERS[disorder](swings())), "next_observations")
    with pytest.raises(OffrlError, match=r"Nothing shows that the rows are in order.*--time"):
        offrl.import_table(as_table(arrays, None), **OPTIONS, **FLAGS)
    offrl.import_table(as_table(arrays, None), **OPTIONS, out=tmp_path / "bare")
    for source in (tmp_path / "bare", write_hdf5(tmp_path / "log.hdf5", arrays)):
        data = offrl.load_dataset(source)
        assert data.leads_nowhere.all()
        assert "only bc can" in " ".join(summarise(data)["warnings"])
        for name in ("iql", "dt"):
            with pytest.raises(OffrlError, match="can only be cloned"):
                offrl.train(name, data)


def test_ids_do_not_order_the_rows_within_an_episode_and_a_clock_does():
    table = as_table(swings(), None).with_columns(run=np.arange(2000) // 200, n=np.arange(2000))
    mixed = table[SHUFFLED].sort("run", maintain_order=True)
    with pytest.raises(OffrlError, match="Nothing shows"):
        offrl.import_table(mixed, **OPTIONS, episode="run")
    ordered = offrl.import_table(mixed, **OPTIONS, episode="run", time="n")
    assert ordered.content_hash == offrl.import_table(table, **OPTIONS, episode="run").content_hash


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "Acrobot-v1"])
def test_rows_in_order_are_known_as_such_with_or_without_flags(env):
    arrays = without(played(env, 10 if env[0] in "PA" else 60), "next_observations")
    assert not Dataset.from_arrays(**arrays).is_unordered
    assert not Dataset.from_arrays(**without(arrays, "terminals", "timeouts")).is_unordered


def test_order_shows_in_dynamics_of_any_shape():
    random = np.random.default_rng(0)
    leads_to, actions, states = (
        random.integers(50, size=(50, 3)),
        random.integers(3, size=2000),
        [0],
    )
    for action in actions[:-1]:
        states.append(leads_to[states[-1], action])
    data = Dataset.from_arrays(observations=states, actions=actions, rewards=random.random(2000))
    assert not data.is_unordered


@pytest.mark.parametrize("key", ["next_obs", "observations_next", "next_states", "obs2"])
def test_files_give_their_next_observations_under_any_plain_name(key, tmp_path):
    arrays = rows_of(swings(), SHUFFLED)
    renamed = without(arrays, "next_observations") | {key: arrays["next_observations"]}
    np.savez(tmp_path / "log.npz", **renamed)
    (tmp_path / "log.pkl").write_bytes(pickle.dumps([renamed]))
    write_hdf5(tmp_path / "log.hdf5", renamed)
    for file in tmp_path.iterdir():
        assert_pairs(data := offrl.load_dataset(file), arrays)
        assert data.is_loose


@cache
def vector_log(name, count):
    """Each array as (time, environment, ...), and which of those rows are real steps."""
    env, rows = gym.make_vec(name, count, vectorization_mode="sync"), []
    env.action_space.seed(0)
    seen = env.reset(seed=0)[0]
    for _ in range(1100):
        reached, *outcome, _ = env.step(action := env.action_space.sample())
        rows.append((seen, action, *outcome, reached))
        seen = reached
    arrays = as_arrays(rows)
    ended = arrays["terminals"] | arrays["timeouts"]
    return arrays, np.vstack([np.ones((1, count), bool), ~ended[:-1]])


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1", "MountainCar-v0"])
@pytest.mark.parametrize(("count", "with_next"), [(1, True), (1, False), (3, True)])
def test_a_vector_environments_log_gives_its_real_steps(name, count, with_next, tmp_path):
    arrays, is_real = vector_log(name, count)
    arrays = arrays if with_next else without(arrays, "next_observations")
    logged = {key: np.concatenate(array) for key, array in arrays.items()}
    real = {key: array.swapaxes(0, 1)[is_real.T] for key, array in arrays.items()}
    data = offrl.load_dataset(write_hdf5(tmp_path / "log.hdf5", logged))
    assert data.content_hash == Dataset.from_arrays(**real).content_hash
    assert (
        data.table_rows[: data.steps].tolist()
        == np.arange(is_real.size).reshape(-1, count).T[is_real.T].tolist()
    )
    tables = (as_table(each, "next_s{}" if with_next else None) for each in (logged, real))
    assert len({offrl.import_table(each, **OPTIONS, **FLAGS).content_hash for each in tables}) == 1


@pytest.mark.parametrize("with_next", [True, False])
def test_a_first_step_that_earns_nothing_is_no_reset(with_next):
    arrays = without(swings(), "next_observations")
    arrays["rewards"] = np.where(np.arange(2000) % 200, arrays["rewards"], 0)
    copied = np.roll(arrays["observations"], -1, axis=0) if with_next else None
    assert Dataset.from_arrays(**arrays, next_observations=copied).steps == 2000


def test_a_first_order_that_fills_the_shelves_is_no_reset():
    days, random = np.tile(np.arange(21), 40), np.random.default_rng(0)
    stock = np.where(days == 0, 0, 100 - 4 * days + random.normal(0, 1, 840))
    arrays = {"observations": stock, "actions": random.random(840), "rewards": 4.0 * (days > 0)}
    assert Dataset.from_arrays(**arrays, timeouts=days == 20).steps == 840


def test_an_unused_counter_proves_no_order_but_shows_a_lack_of_it():
    table = as_table(swings(), None)
    with pytest.raises(OffrlError, match="Nothing shows"):
        offrl.import_table(table[SHUFFLED].with_row_index("tick"), **OPTIONS, **FLAGS)
    timed = table.with_row_index("Time (s)")
    for rows in (timed.reverse(), timed[np.sort(SHUFFLED[:1000])]):
        with pytest.raises(OffrlError, match="runs backwards or skips"):
            offrl.import_table(rows, **OPTIONS, **FLAGS)


def test_a_forecast_is_no_next_observation():
    table = as_table(swings()).with_columns(pl.col("^next.*$") + 0.05)
    data = offrl.import_table(table, **OPTIONS, **FLAGS)
    np.testing.assert_array_equal(data.next_rows[:199], np.arange(1, 200))
    assert "'next_s0' is named like a next observation" in data.notes[0]


def test_an_overshooting_controller_is_not_two_machines():
    random, levels = np.random.default_rng(0), [1.0]
    for push in (pushes := random.normal(size=2000))[:-1]:
        levels.append(-0.85 * levels[-1] + 0.3 * push)
    assert not Dataset.from_arrays(observations=levels, actions=pushes, rewards=pushes).is_unordered


def test_independent_rows_are_chained_with_a_warning_or_on_the_users_word():
    seen, taken, earned = np.random.default_rng(0).normal(size=(3, 600))
    arrays = {"observations": seen, "actions": taken, "rewards": earned}
    assert Dataset.from_arrays(**arrays).is_unordered
    assert not Dataset.from_arrays(**arrays, in_order=True).is_unordered
    regular = Dataset.from_arrays(**arrays, timeouts=np.arange(600) % 20 == 19)
    assert (regular.is_unordered, "No row seems" in regular.notes[0]) == (False, True)
