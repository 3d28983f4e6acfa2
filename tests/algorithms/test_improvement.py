"""Weighted cloning and the two methods that start from it, against values known in closed form."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from toys import LEVEL, TINY, ledge_arrays, tank_arrays, walk

import offrl
from offrl.algorithms import configure
from offrl.algorithms.base import Spec
from offrl.algorithms.improvement.base import Stakes, halves
from offrl.algorithms.improvement.trust_ac import agreed_direction, weights_of_others
from offrl.algorithms.weighting import return_weights
from offrl.data.neighbours import References
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.study.forecast import _cost
from offrl.training.loop import initial_state, updates
from offrl.training.preparation import prepare

NEW = ["weighted-bc", "trust-ac", "model-ac"]


def bandit(actions, rewards, observations=None, **options):
    ones = np.ones(len(rewards))
    seen = ones if observations is None else observations
    return offrl.Dataset.from_arrays(
        observations=seen, actions=actions, rewards=rewards, terminals=ones, **options
    )


def single_steps(actions, rewards, observations=None):
    """Episodes of one step that stop at a time limit, and so are no bandit."""
    seen = np.ones(len(rewards)) if observations is None else observations
    arrays = {"observations": seen, "next_observations": seen, "timeouts": np.ones(len(rewards))}
    return offrl.Dataset.from_arrays(**arrays, actions=actions, rewards=rewards)


def weights_of(data, temperature=0.05, **options):
    return return_weights(data, data.rewards, np.zeros(data.steps, bool), temperature, **options)


def trained(name, data, **settings):
    algorithm = configure(name, settings=TINY[name] | settings)
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme())
    first = initial_state(algorithm, prepared.spec, 0)
    *_, (_, state, metrics) = updates(algorithm, first, prepared.buffer, 0)
    return state, metrics


def test_failures_keep_some_weight_where_episodes_only_succeed_or_fail():
    arrays = walk([4] * 20, "t" * 20) | {"rewards": np.tile([0, 0, 0, 1.0, 0, 0, 0, 0], 10)}
    data = offrl.Dataset.from_arrays(**arrays | {"observations": np.zeros(80)})
    np.testing.assert_allclose(weights_of(data)[[0, 4]], [1, np.exp(-4)])


def test_a_weight_falls_by_e_for_each_temperature_of_the_spread():
    data = single_steps(np.zeros(300), np.tile([0.0, 1.0, 2.0], 100))
    np.testing.assert_allclose(weights_of(data, 0.5)[:3], np.exp([-2, -1, 0]), rtol=1e-5)


def test_in_a_bandit_log_a_weight_is_linear_in_the_reward():
    assert weights_of(bandit(np.zeros(3), [1.0, 2, 5]), 0.5).tolist() == [0.5, 0.75, 1.5]


def test_an_episode_from_a_hard_start_is_held_against_others_from_there():
    hard, good = np.repeat([0, 1], 200), np.tile([0, 1], 200)
    data = single_steps(good, good - 10.0 * hard, observations=hard)
    weights = weights_of(data)
    assert (weights[good == 1] == 1).all()
    assert weights[good == 0].max() < 0.2


def test_the_weighted_clone_has_the_weighted_mean_and_noise():
    """Actions ±1 weigh 1 and 1/e: the mean is tanh(1/2), and the variance 1 less its square."""
    actions = np.tile([1.0, -1.0], 200)
    state, _ = trained(
        "weighted-bc", single_steps(actions, actions), return_temperature=1, steps=1500
    )
    mean, log_std = (x.item() for x in state.actor.gaussian(jnp.zeros((1, 0))))
    assert mean == pytest.approx(math.tanh(0.5), abs=0.02)
    assert math.exp(log_std) == pytest.approx(1 / math.cosh(0.5), abs=0.02)


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize(("signal", "expected"), [(0, 0), (1e3, 1)])
def test_agreement_is_none_on_noise_and_full_on_signal(size, signal, expected):
    first, second = jnp.asarray(signal + np.random.default_rng(0).normal(size=(2, 20_000, size)))
    assert agreed_direction(first, second)[1] == pytest.approx(expected, abs=0.04)


def test_trust_ac_steps_up_a_clear_slope_by_its_step_size_in_units_of_the_noise():
    actions = np.random.default_rng(0).uniform(-1, 1, 4000)
    settings = {"return_temperature": 1e6, "step_size": 0.5, "steps": 6000, "batch_size": 256}
    state, metrics = trained("trust-ac", bandit(actions, actions), **settings)
    assert metrics["agreement"] > 0.95
    moved = 0.5 * (metrics["agreement"] - 0.06) * actions.std()
    assert state.actor(jnp.zeros((1, 0))).item() == pytest.approx(actions.mean() + moved, abs=0.03)


def noise_only(steps=4000):
    random = np.random.default_rng(0)
    seen, actions = random.normal(size=(steps + 1, 4)), random.uniform(-1, 1, (steps, 3))
    return offrl.Dataset.from_arrays(
        observations=seen[:-1],
        next_observations=seen[1:],
        actions=actions,
        rewards=random.normal(size=steps),
        timeouts=np.arange(steps) % 40 == 39,
    )


@pytest.mark.parametrize("name", ["trust-ac", "model-ac"])
def test_where_the_logs_show_nothing_the_policy_stays_its_clone(name):
    assert trained(name, noise_only(), steps=8000)[1]["deviation"] < 0.2


def test_model_ac_finds_the_optimal_gain_of_a_linear_plant():
    """x′ = x + a and r = −x² − a², whose Riccati equation gives a = −0.618 x without a discount."""
    random = np.random.default_rng(0)
    actions, states = random.uniform(-1, 1, (400, 10)), [random.uniform(-1, 1, 400)]
    for step in range(10):
        actions[:, step] -= 0.3 * states[-1]
        states.append(states[-1] + actions[:, step])
    here, there = np.transpose(states[:-1]).ravel(), np.transpose(states[1:]).ravel()
    data = offrl.Dataset.from_arrays(
        observations=here,
        next_observations=there,
        actions=actions.ravel(),
        rewards=-(here**2) - actions.ravel() ** 2,
        timeouts=np.arange(4000) % 10 == 9,
    )
    settings = TINY["model-ac"] | {"cloning_share": 0.1, "model_share": 0.7}
    policy = offrl.train("model-ac", data, steps=12_000, settings=settings)
    above, below = (policy.start().act([x]) for x in (0.5, -0.5))
    assert below - above == pytest.approx(0.618, abs=0.06)


@pytest.mark.parametrize("name", NEW)
def test_no_unit_or_offset_changes_what_is_learned(name):
    plain = tank_arrays()
    changed = plain | {key: plain[key] * [1e-3, 50] - 7 for key in plain if "observations" in key}
    changed |= {"actions": plain["actions"] / 64 + 2, "rewards": 1e4 * plain["rewards"] + 1e7}
    first, second = (
        offrl.train(name, offrl.Dataset.from_arrays(**arrays), steps=1500, settings=TINY[name])
        for arrays in (plain, changed)
    )
    for level in LEVEL + np.array([-60, -20, 0, 20, 60]):
        other = (second.start().act([level * 1e-3 - 7, 343]) - 2) * 64
        assert other == pytest.approx(first.start().act([level, 7]), abs=1.5)


@pytest.mark.parametrize("name", NEW)
def test_no_unit_of_the_rewards_matters_where_episodes_end(name):
    plain = ledge_arrays()
    first, second = (
        offrl.train(name, offrl.Dataset.from_arrays(**arrays), steps=1500, settings=TINY[name])
        for arrays in (plain, plain | {"rewards": plain["rewards"] / 3000})
    )
    assert first.start().act([0.1]) == pytest.approx(second.start().act([0.1]), abs=0.01)


@pytest.mark.parametrize(("reward", "sign"), [(1.0, -1), (-1.0, 1), (0.0, 0)])
def test_an_early_ending_forfeits_what_going_on_would_earn(reward, sign):
    terminals = np.isin(np.arange(500), [99, 499])
    data = offrl.Dataset.from_arrays(
        observations=np.arange(500.0),
        actions=np.zeros(500),
        rewards=np.where(terminals, 5, reward),
        terminals=terminals,
    )
    stakes = Stakes.of(data, data.rewards, np.full(500, 1 / 500), 0.99)
    # Half the longest episode is 200 steps, of which the discount sees 100.
    assert stakes.ending == pytest.approx(sign * 100 * abs(stakes.rewards[0]))


def test_the_halves_share_no_row_and_follow_no_period():
    first, second = halves(np.ones(20_000))
    assert (first + second == 1).all()
    assert abs(first.reshape(-1, 100).mean(0) - 0.5).max() < 0.15


def test_a_rows_own_luck_never_raises_its_chance_with_the_critics():
    found = weights_of_others(
        np.array([1.0, 1, 0.2, 0.4]), np.zeros(4, int), np.array([0, 0, 1, 2])
    )
    np.testing.assert_allclose(found, [0.3, 0.3, 0.8, 2.2 / 3])


def test_a_state_is_not_made_familiar_by_its_own_episode():
    seen = np.concatenate([np.arange(10) / 100, 10 + np.arange(10) / 100])
    data = offrl.Dataset.from_arrays(
        observations=seen, actions=seen, rewards=seen, timeouts=np.arange(20) % 10 == 9
    )
    scaling = Scaling.fit(data)
    references = References.drawn(data, scaling, np.ones(20), 20)
    assert references.nearest_to_logged(data, scaling, np.arange(20))[1].min() > 1.9


@pytest.mark.parametrize("name", ["iql", "td3-bc", "cql"])
def test_value_learners_are_not_drawn_to_a_lottery(name):
    """One action always pays 1. The other pays 4 in one case of eight, and else nothing."""
    gambles = np.arange(1600) % 2
    data = bandit(2.0 * gambles - 1, np.where(gambles, 4.0 * (np.arange(1600) % 16 == 1), 1))
    policy = offrl.train(name, data, steps=1500, settings=TINY[name])
    assert policy.start().act([1.0]) < 0


@pytest.mark.parametrize("constant", [0.05, 0.1, 1e9 / 3])
def test_a_constant_column_changes_no_weight(constant):
    plain = tank_arrays()
    changed = {key: plain[key] * [1, 0] + [0, constant] for key in plain if "observations" in key}
    first, second = (weights_of(offrl.Dataset.from_arrays(**x)) for x in (plain, plain | changed))
    np.testing.assert_allclose(first, second)


def test_pieces_of_an_endless_process_are_not_ranked_by_their_length():
    arrays = walk([20, 50, 100, 400], "oooo") | {"rewards": -np.ones(570)}
    np.testing.assert_allclose(weights_of(offrl.Dataset.from_arrays(**arrays)), 1, atol=1e-6)


@pytest.mark.parametrize("cost", [1e-3, 1e3])
def test_where_each_step_costs_the_same_that_cost_is_the_unit(cost):
    data = offrl.Dataset.from_arrays(**walk([20, 30], "tt") | {"rewards": np.full(50, -cost)})
    np.testing.assert_allclose(Stakes.of(data, data.rewards, np.ones(50) / 50, 0.99).rewards, -1)


@pytest.mark.parametrize("name", NEW)
def test_a_study_can_forecast_its_cost(name):
    assert _cost(configure(name), Spec(3, 2)).flops > 1e6
