"""Each method against values known in closed form, and on a task with a known best policy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import LEVEL, TINY, best_valve, tank_arrays

import offrl
from offrl.algorithms import algorithm_names, algorithm_type, configure
from offrl.algorithms.base import Algorithm, Spec
from offrl.algorithms.value.awr import lambda_returns
from offrl.algorithms.value.base import Batches
from offrl.algorithms.value.bear import discrepancy
from offrl.algorithms.value.brac import divergence
from offrl.algorithms.value.iql import advantage_weight, expectile_loss
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor
from offrl.nets.layers import dropout
from offrl.training.loop import initial_state, partition, update, updates
from offrl.training.preparation import prepare

RAW_VALUES = {
    "reward_factor": 1,
    "reward_scaling": "none",
    "start_at_mean_value": False,
    "target_rate": 0.1,
}


def trained_state(name, arrays, **settings):
    algorithm = configure(name, settings=TINY[name] | settings)
    data = offrl.Dataset.from_arrays(**arrays)
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme())
    *_, (_, state, metrics) = updates(
        algorithm, initial_state(algorithm, prepared.spec, 0), prepared.buffer, 0
    )
    return state, prepared.buffer, metrics


def logs(observations, rewards, ending, episodes=200):
    """The same episode many times over, with random actions that change nothing."""
    steps = len(rewards)
    return {
        "observations": np.tile(observations[:-1], (episodes, 1)),
        "next_observations": np.tile(observations[1:], (episodes, 1)),
        "actions": np.random.default_rng(0).uniform(-1, 1, (episodes * steps, 1)),
        "rewards": np.tile(rewards, episodes),
        "terminals": np.zeros(episodes * steps),
        "timeouts": np.zeros(episodes * steps),
        ending: np.tile(np.arange(steps) == steps - 1, episodes),
    }


def mean_q(name, state, buffer, row, period):
    rows = jnp.arange(row, int(buffer.last_rows.max()) + 1, period)
    return float(configure(name).q(state, buffer.states[rows], buffer.actions[rows]).mean())


VALUE_LEARNERS = [
    ("iql", {}),
    ("cql", {"penalty_weight": 0.0}),
    ("rebrac", {"critic_cloning": 0.0}),
    ("awr", {"target_rate": 1.0}),
    *((name, {}) for name in ("td3-bc", "bcq", "bear", "brac", "awac", "fql")),
    ("edac", {"temperature": 1e-6}),
    ("cal-ql", {"penalty_weight": 0.0}),
]


@pytest.mark.parametrize(("name", "settings"), VALUE_LEARNERS[:4])
def test_a_time_limit_is_not_an_ending(name, settings):
    arrays = logs(np.ones((4, 1)), np.ones(3), "timeouts")
    settings = RAW_VALUES | settings | {"steps": 1500, "discount": 0.9}
    state, buffer, _ = trained_state(name, arrays, **settings)
    assert mean_q(name, state, buffer, 2, 3) == pytest.approx(1 / (1 - 0.9), rel=0.03)


@pytest.mark.parametrize(
    ("name", "settings", "discount"),
    [(*each, 0.9) for each in VALUE_LEARNERS[:2]] + [(*each, 0.5) for each in VALUE_LEARNERS],
)
def test_q_on_a_chain_is_the_discounted_reward(name, settings, discount):
    arrays = logs(np.eye(4), np.array([0.0, 0.0, 2.0]), "terminals")
    settings = RAW_VALUES | settings | {"steps": 1000, "discount": discount}
    state, buffer, _ = trained_state(name, arrays, **settings)
    learned = [mean_q(name, state, buffer, row, 3) for row in range(3)]
    assert learned == pytest.approx([2 * discount**2, 2 * discount, 2], abs=0.05)


def test_iql_finds_the_expectile_and_the_weighted_action():
    """Actions ±1 pay 1 and 0: V is the expectile itself, and π's mean is tanh(β / 2)."""
    actions = np.tile([1.0, -1.0], 200)
    arrays = {"observations": np.ones(400), "actions": actions, "rewards": actions > 0}
    settings = {"steps": 2000, "expectile": 0.8, "inverse_temperature": 1.0, "batch_size": 256}
    settings["weighted_share"] = 0
    state, buffer, _ = trained_state(
        "iql", arrays | {"terminals": np.ones(400)}, **RAW_VALUES | settings
    )
    assert float(state.value.net(buffer.states[:1])[0, 0]) == pytest.approx(0.8, abs=0.03)
    assert float(state.actor(buffer.states[:1])[0, 0]) == pytest.approx(math.tanh(0.5), abs=0.03)


def test_iql_losses():
    np.testing.assert_allclose(expectile_loss(jnp.array([2.0, -1.0]), 0.7), [2.8, 0.3], rtol=1e-6)
    weights = advantage_weight(jnp.array([0.0, 1.0, 1e4]), 3.0)
    np.testing.assert_allclose(weights, [1, math.exp(3), 100], rtol=1e-5)


def test_the_baselines_own_terms():
    # Rewards 1 and 2, next values 10 and 20, discount 0.5 and λ 0.5.
    one_step, next_values, carry = jnp.array([[6.0, 12.0], [10, 20], [0.25, 0]])[:, None]
    assert lambda_returns(one_step, next_values, carry)[0].tolist() == [6.5, 12]
    here, there = jnp.zeros((1, 1, 2)), jnp.ones((1, 1, 2))
    assert discrepancy(here, there, 2.0)[0] == pytest.approx(math.sqrt(2 - 2 / math.e), 1e-4)
    narrow, wide = (jnp.zeros(1), jnp.zeros(1)), (jnp.ones(1), jnp.full(1, math.log(2)))
    assert divergence(narrow, wide) == pytest.approx(math.log(2) + 2 / 8 - 1 / 2)


def test_rebrac_pays_for_leaving_the_next_action_only_where_one_was_logged():
    free, held = (
        configure("rebrac", settings=TINY["rebrac"] | {"critic_cloning": c, "target_noise": 0})
        for c in (0, 2)
    )
    state, column = initial_state(free, Spec(1, 1), 0), jnp.zeros((2, 1))
    logged = state.target_actor(column) + 0.5
    batch = Batch(
        column, column, next_observations=column, next_actions=logged, continues=jnp.arange(2)
    )
    values = [each.next_value(state, batch, jax.random.key(0)) for each in (free, held)]
    np.testing.assert_allclose(values[0] - values[1], [0, 2 * 0.5**2], atol=1e-6)


@pytest.mark.parametrize(("target_gap", "direction"), [(-5.0, 1), (20.0, -1)])
def test_the_lagrange_multiplier_grows_only_while_the_gap_is_too_wide(target_gap, direction):
    cql = configure("cql", settings=TINY["cql"] | {"lagrange": True, "target_gap": target_gap})
    column = jnp.zeros((4, 1))
    zeros = column[:, 0]
    batch = Batch(column, column, rewards=zeros, terminals=zeros, next_observations=column)
    _, metrics = jax.jit(cql.update)(
        initial_state(cql, Spec(1, 1), 0), Batches(batch, batch), jax.random.key(0)
    )
    assert math.log(metrics["multiplier"]) == pytest.approx(1 + direction * cql.critic_rate, 1e-5)


def test_squashed_density_is_the_change_of_variables():
    actor, observations = SquashedActor(2, (8,), 3, key=jax.random.key(0)), jnp.ones((1, 2))
    actions, density = actor.sample(observations, jax.random.normal(jax.random.key(1), (5, 1, 3)))
    mean, log_std = np.array(actor.gaussian(observations), np.float64)
    actions = np.array(actions, np.float64)
    normal = stats.norm.logpdf(np.arctanh(actions), mean, np.exp(log_std))
    np.testing.assert_allclose(density, (normal - np.log1p(-(actions**2))).sum(-1), atol=1e-3)


def test_dropout_masks_are_unbiased_and_unrelated():
    first, second = (
        np.array(dropout(jnp.ones((500, 128)), 0.1, key=jax.random.key(k))) for k in (1, 2)
    )
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.005)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


def test_cloning_gives_the_mean_action_and_dt_the_one_that_earns_the_target():
    actions = np.tile([20.0, 20.0, 20.0, 80.0], 50)
    data = offrl.Dataset.from_arrays(
        observations=np.ones(200), actions=actions, rewards=actions / 10, terminals=np.ones(200)
    )
    bc, filtered, dt = (
        offrl.train(name, data, steps=1000, settings=TINY[name])
        for name in ("bc", "filtered-bc", "dt")
    )
    assert bc.start().act([1.0]) == pytest.approx(35, abs=1)
    assert filtered.start().act([1.0]) == pytest.approx(80, abs=2.5)
    assert dt.start().act([1.0]) == pytest.approx(80, abs=2)
    assert dt.start(target_return=2).act([1.0]) == pytest.approx(20, abs=2)


def test_cloning_answers_in_the_controllers_units():
    data = offrl.Dataset.from_arrays(**tank_arrays(good_share=1.0, noise=2.0))
    policy = offrl.train("bc", data, steps=1500)
    for level in LEVEL + np.array([-90, -30, 0, 25, 90]):
        # The second column was constant, so no value of it can matter.
        assert policy.start().act([level, -1e9]) == pytest.approx(best_valve(level), abs=3)
    assert 0 <= policy.start().act([1e9, 7])[0] <= 100


@pytest.mark.parametrize(
    ("name", "traits"),
    [(name, ()) for name in algorithm_names()]
    + [(name, traits) for name in algorithm_names() if (traits := algorithm_type(name).takes)],
)
def test_the_paper_preset_updates(name, traits):
    algorithm, arrays = configure(name, "paper", traits=traits), tank_arrays(20).copy()
    if "frames" in traits:
        arrays["observations"] = arrays["next_observations"] = np.zeros((400, 36, 40, 3), np.uint8)
    if "discrete" in traits:
        arrays["actions"] = arrays["actions"] // 40
    data = offrl.Dataset.from_arrays(**arrays, discrete="discrete" in traits)
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme())
    state = initial_state.eval_shape(algorithm, prepared.spec, 0)
    form, numbers = partition(algorithm, state, prepared.buffer)
    assert numbers, "a real-valued setting decides a branch, so its values cannot share a program"
    shapes = [x.shape for x in jax.tree.leaves(state)]
    for phase in range(len(algorithm.phases)):
        updated, metrics = update.eval_shape(form, phase, numbers, state, prepared.buffer, 0, 0)
        assert [x.shape for x in jax.tree.leaves(updated)] == shapes
        assert all(metric.shape == () for metric in metrics.values())


@pytest.mark.parametrize("name", algorithm_names())
def test_a_method_is_one_final_class_in_a_file_of_its_own(name):
    kind = algorithm_type(name)
    assert kind.__final__
    assert all(len(each.__bases__) == 1 for each in kind.__mro__[: kind.__mro__.index(Algorithm)])
    assert kind.__module__.rpartition(".")[2] == name.replace("-", "_")
    assert kind.model_fields.keys() - Algorithm.model_fields.keys() <= kind.__annotations__.keys()
    assert kind.presets.keys() <= kind.model_fields.keys()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("iql", {"expectil": 0.9}, "Unknown iql setting 'expectil'. Did you mean 'expectile'"),
        ("iql", {"gamma": 0.9}, "offrl calls it 'discount'"),
        ("iql", {"weight_temp": 3}, "offrl calls it 'inverse_temperature'"),
        ("iql", {"tau": 0.7}, "offrl calls it 'target_rate' or 'expectile'"),
        ("dt", {"context_size": 20}, "offrl calls it 'context'"),
        ("bc", {"expectile": 0.9}, "Unknown bc setting 'expectile'"),
        ("iql", {"expectile": 1.5}, "expectile = 1.5: Input should be less than 1"),
        ("iql", {"actor_rate": "nan"}, "actor_rate"),
        ("iql", {"steps": True}, "should be a number"),
        ("cql", {"target_gap": 5}, "no effect without lagrange"),
        ("dt", {"heads": 7}, "multiple of heads"),
        ("IQL", {}, "Did you mean 'iql'"),
    ],
)
def test_bad_settings_are_refused_with_the_nearest_name(name, settings, message):
    with pytest.raises(offrl.OffrlError, match=message):
        configure(name, settings=settings)
