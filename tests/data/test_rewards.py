"""The reward schemes, in training and in acting."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import TINY, walk

import offrl
from offrl.algorithms import configure
from offrl.data.buffer import returns_to_go
from offrl.data.rewards import SCHEMES, RewardScheme

# Returns 7, 0, 1, 2, 3: the 75th percentile is 3.
REWARDS = np.array([2, 0, 5, 0, 0, 0, 4, 0, -3, 0, 1, 1, 1, 1, 1], float)


def with_rewards(rewards, endings="otooo"):
    return offrl.Dataset.from_arrays(**walk([3] * len(endings), endings) | {"rewards": rewards})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense", REWARDS),
        ("sparse", [0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ("sparse-final", [0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ("delayed", [0, 0, 7, 0, 0, 0, 0, 0, 1, 0, 0, 2, 0, 0, 3]),
    ],
)
def test_schemes_pay_as_defined(name, expected):
    data = with_rewards(REWARDS)
    np.testing.assert_array_equal(RewardScheme.fit(name, data).relabel(data), expected)


def test_return_to_go_includes_the_current_reward():
    data = with_rewards(REWARDS)
    assert returns_to_go(data, data.rewards)[:3].tolist() == [7, 5, 5]


@pytest.mark.parametrize("name", SCHEMES)
def test_acting_counts_down_the_return_as_training_does(name):
    data = with_rewards(REWARDS)
    policy = offrl.train("dt", data, reward=name, steps=1, settings=TINY["dt"])
    expected = returns_to_go(data, policy.about.reward.relabel(data))
    assert policy.about.target_return == expected[data.offsets[:-1]].max()
    for start in data.offsets[:-1]:
        episode = policy.start(target_return=expected[start])
        for row in range(start, start + 3):
            episode.act(data.observations[row], data.rewards[row - 1] if row > start else None)
            assert episode.return_to_go == expected[row]


def test_a_tie_at_the_top_still_leaves_something_to_reward():
    data = with_rewards(np.array([0.1] * 12 + [0.0] * 3))
    rewards = RewardScheme.fit("sparse-final", data).relabel(data)
    assert data.per_episode(rewards).tolist() == [1, 1, 1, 1, 0]
    with pytest.raises(offrl.OffrlError, match="different returns"):
        RewardScheme.fit("sparse", with_rewards(np.full(15, 0.1)))


def test_an_unfinished_episode_is_not_ranked():
    data = with_rewards(-np.repeat([5.0, 4, 3, 2, 1], 3), "oooo-")
    kept = configure("filtered-bc").eligible_rows(data, data.rewards)
    assert np.flatnonzero(kept).tolist() == [9, 10, 11]
    assert RewardScheme.fit("sparse", data).threshold == -8.25


@pytest.mark.parametrize("fraction", [0.1, 0.8])
def test_filtered_bc_keeps_all_successes_and_no_failures(fraction):
    data = with_rewards(REWARDS)
    successes = np.zeros(15)
    successes[[2, 8]] = 1
    kept = configure("filtered-bc", settings={"fraction": fraction}).eligible_rows(data, successes)
    assert kept[::3].tolist() == [True, False, True, False, False]


def test_filtered_bc_keeps_skilled_episodes_and_not_lucky_starts():
    random = np.random.default_rng(0)
    starts, skilled = random.uniform(0, 100, 400), np.arange(400) % 10 == 0

    def kept(preset, luck):
        data = offrl.Dataset.from_arrays(
            observations=starts, actions=starts, rewards=luck + 10 * skilled, terminals=np.ones(400)
        )
        return configure("filtered-bc", preset).eligible_rows(data, data.rewards)

    np.testing.assert_array_equal(kept("fast", starts), skilled)
    assert starts[kept("paper", starts)].min() > 75
    unrelated = random.normal(0, 10, 400)
    np.testing.assert_array_equal(kept("fast", unrelated), kept("paper", unrelated))


@pytest.mark.parametrize("name", ["sparse", "sparse-final"])
@given(seed=st.integers(0, 999), offset=st.sampled_from([-3.0, -0.3, 0.0, 0.3, 3.0]))
def test_only_the_top_quarter_of_episodes_is_ever_paid(name, seed, offset):
    rewards = np.random.default_rng(seed).normal(offset, 1, 120)
    data = with_rewards(rewards, "t" * 40)
    scheme = RewardScheme.fit(name, data)
    paid = scheme.relabel(data)
    np.testing.assert_array_equal(
        data.per_episode(paid) > 0, data.returns > np.sort(data.returns)[29]
    )
    played = [scheme.over_episode(each) for each in np.split(rewards, 40)]
    np.testing.assert_array_equal(np.concatenate(played), paid)


def test_sparse_pays_every_step_above_the_threshold_where_rewards_add_up():
    data = with_rewards(np.repeat([1.0, 2, 3, 4, 9], 3))
    assert RewardScheme.fit("sparse", data).relabel(data).tolist() == [0] * 13 + [1, 1]


@pytest.mark.parametrize("bonus", [0, 100])
def test_where_steps_cost_the_quickest_episodes_earn_1_and_a_fragment_nothing(bonus):
    lengths = [*range(20, 8, -1), 2]
    arrays = walk(lengths, "t" * 12 + "-") | {"rewards": -np.ones(sum(lengths))}
    arrays["rewards"][np.cumsum([0, *lengths[:-1]])] += bonus
    data = offrl.Dataset.from_arrays(**arrays)
    paid = RewardScheme.fit("sparse", data).relabel(data)
    assert np.flatnonzero(paid).tolist() == data.last_rows[9:12].tolist()


def test_a_sole_reward_at_a_time_limit_is_worth_itself_and_no_more():
    steps = np.tile(np.arange(3.0), 40)
    arrays = {"observations": steps, "rewards": 5.0 * (steps == 2), "timeouts": steps == 2}
    data = offrl.Dataset.from_arrays(**arrays, actions=np.random.default_rng(0).random(120))
    lines = []
    offrl.train("iql", data, steps=2000, settings=TINY["iql"], callback=lines.append)
    q = [line["held_out_q"] for line in lines if "held_out_q" in line]
    assert q[-1] == pytest.approx(5 * (1 + 0.99 + 0.99**2) / 3, rel=0.05)
