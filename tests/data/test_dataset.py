"""Episode boundaries, and what reading and inspecting say about them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import played, walk, without

import offrl
from offrl import Dataset, OffrlError
from offrl.data.buffer import Buffer, has_target
from offrl.data.inspection import require_sane_values, summarise
from offrl.data.scaling import Scaling


def warnings_of(arrays):
    return " ".join(summarise(Dataset.from_arrays(**arrays))["warnings"])


@given(
    episodes=st.lists(st.tuples(st.integers(1, 9), st.sampled_from("to")), min_size=1, max_size=8),
    tail=st.integers(0, 5),
)
def test_every_row_lands_in_its_own_episode(episodes, tail):
    lengths, endings = zip(*episodes, *([(tail, "-")] if tail else []), strict=True)
    arrays = walk(lengths, endings, with_next=True)
    data = Dataset.from_arrays(**arrays)
    assert data.lengths.tolist() == list(lengths)
    assert data.terminated.tolist() == [ending == "t" for ending in endings]
    assert data.truncated.tolist() == [ending == "o" for ending in endings]
    assert data.unfinished.sum() == bool(tail)
    np.testing.assert_array_equal(data.states[data.next_rows], arrays["next_observations"])
    assert data.returns.sum() == pytest.approx(arrays["rewards"].sum())


@pytest.mark.parametrize("lengths", [[1], [4], [3, 1, 2]])
def test_one_more_observation_per_episode_gives_one_transition_per_action(lengths):
    arrays = walk(lengths, "o" * len(lengths), with_next=True)
    reached, ends = arrays.pop("next_observations"), np.cumsum(lengths)
    arrays["observations"] = np.insert(arrays["observations"], ends, reached[ends - 1], axis=0)
    data = Dataset.from_arrays(**arrays)
    assert has_target(data, data.rewards).sum() == sum(lengths)
    np.testing.assert_array_equal(data.states[data.next_rows], reached)


def test_no_transition_or_window_spans_two_episodes():
    data = Dataset.from_arrays(**walk([5, 2, 9, 3], "otot"))
    scaling = Scaling.fit(data)
    buffer = Buffer.build(data, scaling, data.rewards, has_target(data, data.rewards))

    def episode_of(observations):
        return np.round((observations[..., 0] * scaling.std[0] + scaling.mean[0]) / 10)

    batch = jax.device_get(buffer.transitions(500, key=jax.random.key(0)))
    assert (episode_of(batch.observations) == episode_of(batch.next_observations)).all()
    assert (batch.next_observations > batch.observations)[batch.terminals == 0].all()
    windows = jax.device_get(buffer.windows(500, 4, key=jax.random.key(0)))
    episodes = episode_of(windows.observations)
    assert (episodes == episodes[:, -1:])[windows.mask].all()
    assert (np.diff(windows.timesteps)[windows.mask[:, :-1]] == 1).all()
    assert not windows.observations[~windows.mask].any()


def test_no_window_runs_into_a_row_that_is_held_out():
    data, eligible = Dataset.from_arrays(**walk([30, 30], "tt")), np.arange(60) % 7 != 3
    buffer = Buffer.build(data, Scaling.fit(data), np.arange(60.0), eligible, held_out=~eligible)
    steps = jax.device_get(buffer.windows(200, 8, key=jax.random.key(0)))
    rows = steps.rewards.astype(int)
    assert set(rows[steps.mask]) == set(np.flatnonzero(eligible))
    assert eligible[rows[steps.continues == 1] + 1].all()


def test_stored_next_observations_win_over_the_next_row():
    arrays = walk([30, 30], "oo", with_next=True)
    arrays["next_observations"] += 0.006
    data = Dataset.from_arrays(**arrays)
    assert data.episodes == 2
    np.testing.assert_array_equal(data.states[data.next_rows], arrays["next_observations"])


def test_shuffled_transitions_are_not_read_as_sequences():
    order = np.random.default_rng(0).permutation(400)
    arrays = {k: v[order] for k, v in walk([20] * 20, "o" * 20, with_next=True).items()}
    assert Dataset.from_arrays(**arrays).episodes > 370


def test_a_done_column_does_not_make_timeouts_terminal():
    arrays = walk([4, 5, 6], "oto")
    data = Dataset.from_arrays(**arrays | {"terminals": arrays["terminals"] | arrays["timeouts"]})
    assert data.terminated.tolist() == [False, True, False]


def test_terminals_at_a_time_limit_are_timeouts_unless_timeouts_are_declared():
    arrays = walk([60, 25, 60, 60], "tttt")
    assert Dataset.from_arrays(**arrays).terminated.all()
    del arrays["timeouts"]
    assert Dataset.from_arrays(**arrays).terminated.tolist() == [False, True, False, False]
    assert "time limits" in warnings_of(arrays)


@pytest.mark.parametrize("with_next", [False, True])
def test_an_unflagged_reset_is_reported_with_its_row(with_next):
    arrays = walk([100, 70, 100], "o-o", with_next=with_next)
    assert "nflagged reset after row 169" in warnings_of(arrays)
    assert Dataset.from_arrays(**arrays).episodes == (3 if with_next else 2)
    assert "reset" not in warnings_of(walk([100, 70, 100], "ooo", with_next=with_next))


@pytest.mark.parametrize("with_next", [False, True])
def test_each_terminal_flag_ends_an_episode_and_a_run_of_them_is_reported(with_next):
    arrays = walk([40, 1, 40], "ttt", with_next=with_next)
    arrays["terminals"][34:40] = True
    assert Dataset.from_arrays(**arrays).lengths.tolist() == [35, 1, 1, 1, 1, 1, 1, 40]
    assert "consecutive terminal flags" in warnings_of(arrays)


@pytest.mark.parametrize(
    "left_out", [(), ("next_observations",), ("next_observations", "timeouts")]
)
def test_one_step_episodes_stay_apart(left_out):
    arrays = without(played("Blackjack-v1", 2000), *left_out)
    data = Dataset.from_arrays(**arrays, discrete=True)
    assert (data.episodes, np.abs(data.returns).max(), data.notes) == (2000, 1, ())
    assert not data.is_unordered


@pytest.mark.parametrize("mask", [[1, 0, 1], [0, 2], [True, False], [False] * 3, [[True] * 3]])
def test_only_a_boolean_mask_picks_episodes(mask):
    data = Dataset.from_arrays(**walk([2, 3, 4], "ooo"))
    assert data.only([True, False, True]).lengths.tolist() == [2, 4]
    with pytest.raises(OffrlError, match="mask"):
        data.only(np.array(mask))


def test_a_reward_on_a_timed_out_last_step_is_not_dropped():
    data = Dataset.from_arrays(**walk([3, 3], "oo"))
    assert has_target(data, data.rewards).tolist() == [1, 1, 0, 1, 1, 0]
    assert has_target(data, np.array([0, 0, 1.0, 0, 0, 0])).tolist() == [1, 1, 1, 1, 1, 0]


def test_whole_number_actions_stay_continuous():
    arrays = walk([6], "o") | {"actions": np.array([20.0, 30.0, 40.0] * 2)}
    assert not Dataset.from_arrays(**arrays).discrete
    assert Dataset.from_arrays(**arrays, discrete=True).discrete


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("observations", lambda x: np.where(x == x[7, 1], np.nan, x), "NaN at row 7, column 1"),
        ("rewards", lambda x: np.where(x == x[3], np.inf, x), "'rewards' is infinite at row 3"),
        ("actions", lambda x: x[:-1], "'actions' has 19 rows but there are 20 steps"),
        ("observations", lambda x: x[:-2], "'observations' has 18 rows"),
        ("terminals", lambda x: x * 2, "must be 0 or 1, but row 9 is 2"),
        ("rewards", lambda x: np.stack([x, x], 1), "one value per step"),
        ("actions", lambda x: x.astype(complex), "'actions' must be numbers"),
        ("rewards", lambda x: x[:0], "no steps"),
    ],
)
def test_bad_arrays_are_refused_by_key_and_row(key, change, message):
    arrays = walk([10, 10], "to")
    with pytest.raises(OffrlError, match=message):
        Dataset.from_arrays(**arrays | {key: change(arrays[key])})


def test_extreme_values_are_named_and_do_not_set_the_scale():
    arrays = walk([100, 100], "oo")
    clean = Scaling.fit(Dataset.from_arrays(**arrays))
    arrays["observations"][17, 1] = arrays["actions"][4, 0] = -9999
    assert "'observations' in column 1, at row 17: -9999" in warnings_of(arrays)
    scaling = Scaling.fit(Dataset.from_arrays(**arrays))
    np.testing.assert_allclose(scaling.std, clean.std, rtol=0.01)
    np.testing.assert_array_equal(scaling.action_low, clean.action_low)
    arrays["observations"][17, 1] = 1e25
    with pytest.raises(OffrlError, match="column 1, at row 17: 1e"):
        require_sane_values(Dataset.from_arrays(**arrays))


@given(unit=st.sampled_from([1e-9, 1.0, 1e9]), offset=st.sampled_from([0.0, -3.0, 1e8]))
def test_networks_see_the_same_numbers_in_any_units(unit, offset):
    arrays = walk([20, 20], "oo")
    other = {key: unit * (arrays[key] + offset) for key in ("observations", "actions")}
    plain, scaling = (Scaling.fit(Dataset.from_arrays(**a)) for a in (arrays, arrays | other))
    np.testing.assert_allclose(
        scaling.encode_observations(other["observations"]),
        plain.encode_observations(arrays["observations"]),
        atol=1e-5,
    )
    data = [Dataset.from_arrays(**each) for each in (arrays, arrays | other)]
    policies = (offrl.train("bc", each, steps=1, settings={"hidden": (4,)}) for each in data)
    first, second = (p.start().act(d.observations[9]) for p, d in zip(policies, data, strict=True))
    np.testing.assert_allclose(second, unit * (first + offset), rtol=0, atol=1e-4 * unit)


def test_flags_and_rewards_may_be_columns_of_any_type():
    arrays = walk([4, 6], "to")
    columns = {k: arrays[k].astype(float)[:, None] for k in ("rewards", "terminals", "timeouts")}
    same = Dataset.from_arrays(**arrays | columns)
    assert same.content_hash == Dataset.from_arrays(**arrays).content_hash


def test_a_fragment_flagged_as_truncated_is_cut_short():
    arrays = walk([50, 50, 4, 50, 7], "ootoo")
    data = Dataset.from_arrays(**arrays)
    assert data.whole.tolist() == [True, True, True, True, False]
    assert "before the time limit: episode 4" in warnings_of(arrays)


def test_survivors_whose_time_limit_has_no_flag_are_whole():
    arrays = walk([30, 99, 31, 99, 32], "t-t-t", with_next=True)
    del arrays["timeouts"]
    assert Dataset.from_arrays(**arrays).truncated.tolist() == [False, True, False, True, False]


def test_a_next_observation_from_after_the_reset_is_not_used():
    arrays = walk([30, 30, 30], "ooo")
    data = Dataset.from_arrays(**arrays, next_observations=np.roll(arrays["observations"], -1, 0))
    assert np.flatnonzero(~has_target(data, data.rewards)).tolist() == [29, 59, 89]


def test_rare_but_recurring_values_keep_their_range():
    arrays = walk([1000] * 10, "o" * 10)
    settling = np.tile(0.3 ** np.arange(1000.0), 10)
    arrays |= {"actions": settling, "observations": settling, "rewards": 1e-7 * arrays["rewards"]}
    arrays["rewards"][999] = 1
    data = Dataset.from_arrays(**arrays)
    require_sane_values(data)
    assert Scaling.fit(data).action_high == 1
    assert Scaling.fit(data).std == pytest.approx(settling.std())


def test_impacts_are_not_taken_for_resets():
    arrays = walk([4000], "o")
    arrays["observations"][:, 0] = np.random.default_rng(0).standard_t(2, 4000).clip(-300, 300)
    assert "reset" not in warnings_of(arrays)
    arrays["observations"][2000:, 1] -= 20
    assert "reset after row 1999:" in warnings_of(arrays)


def test_episodes_that_end_in_failure_need_no_flag():
    arrays = played("CartPole-v1", 60)
    unflagged = without(arrays, "terminals", "timeouts") | {"episode_ends": arrays["terminals"]}
    assert Dataset.from_arrays(**unflagged).terminated.all()
    accidents = np.isin(np.arange(2000), [150, 333, 710, 980, 1500])
    swings = without(played("Pendulum-v1", 10), "terminals")
    assert not Dataset.from_arrays(**swings, episode_ends=accidents).terminals.any()


def test_rewards_that_tell_nothing_are_reported_whatever_the_flags():
    arrays = played("CartPole-v1", 60)
    assert "Every reward" not in warnings_of(arrays)
    assert "Every reward is 0" in warnings_of(arrays | {"rewards": 0 * arrays["rewards"]})


def test_a_switch_among_continuous_actions_is_named():
    arrays = walk([50], "o")
    arrays["actions"] = np.column_stack([arrays["actions"], np.arange(50) % 2])
    assert "two values in action column 1." in warnings_of(arrays)


def test_one_fault_in_many_columns_is_one_line():
    arrays = walk([1000], "o")
    arrays["observations"] = np.random.default_rng(0).normal(size=(1000, 26)).cumsum(axis=0)
    arrays["observations"][300:400] = arrays["observations"][300]
    arrays["observations"][700] = -99999
    found = summarise(Dataset.from_arrays(**arrays))["warnings"]
    for kind in ("Stuck", "Error code", "Extreme"):
        (line,) = [each for each in found if each.startswith(kind)]
        assert "Likewise columns 1, 2, 3, 4, 5 and 20 more" in line


@pytest.mark.parametrize("dead_time", [0, 2])
def test_following_a_set_point_is_no_reset(dead_time):
    random = np.random.default_rng(0)
    aims, levels = np.repeat(random.uniform(20, 80, 30), 100), [50.0]
    for aim in np.roll(aims, dead_time)[:-1]:
        levels.append(levels[-1] + 0.9 * (aim - levels[-1]) + random.normal(0, 0.05))
    arrays = {"observations": np.array(levels), "actions": aims, "rewards": -aims}
    assert "reset" not in warnings_of(arrays)
    arrays["observations"][1050:1100] += 30
    assert "reset after rows 1049, 1099:" in warnings_of(arrays)
