"""What sets AWAC, EDAC, Cal-QL and FQL apart, against values known in closed form."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import TINY

import offrl
from offrl.algorithms import configure
from offrl.algorithms.base import Spec
from offrl.algorithms.value.base import Batches
from offrl.algorithms.value.edac import similarity
from offrl.algorithms.value.fql import densest, flow_loss, flowed
from offrl.data.buffer import discounted_returns
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.training.loop import initial_state
from offrl.training.preparation import prepare

RAW = {"reward_scaling": "none", "weighted_share": 0, "held_out": 0, "batch_size": 256}


def bandit(actions, rewards):
    ones = np.ones(len(actions))
    return offrl.Dataset.from_arrays(
        observations=ones, actions=actions, rewards=rewards, terminals=ones
    )


def test_awac_weights_actions_by_the_exponential_of_their_advantage():
    """With Q = a and V = 0, actions ±1 weigh exp(±1/λ), and the loss is least at tanh(1/λ)."""
    awac = configure("awac", settings={"temperature": 2.0})
    column = jnp.array([[1.0], [-1.0]])

    class Fixed:
        def explore(self, observations, noise):
            return 0 * noise

        def error(self, observations, actions):
            return jnp.square(actions - self.mean)[:, 0]

    def loss(mean):
        (actor := Fixed()).mean = mean

        def critic(seen, taken):
            return jnp.stack([taken[..., 0], taken[..., 0] + 9 * (taken[..., 0] == 0)])

        return awac.actor_loss(actor, critic, Batch(column, column), jax.random.key(0))

    assert loss(0.0) == pytest.approx(math.cosh(0.5))
    assert jax.grad(loss)(math.tanh(0.5)) == pytest.approx(0, abs=1e-6)


def test_edacs_similarity_is_the_sum_of_cosines_over_k_less_one():
    slopes = jnp.array([[[2.0, 0]], [[0, 5.0]], [[3.0, 3.0]]])
    assert similarity(slopes) == pytest.approx(2 * (0 + 2 * math.sqrt(0.5)) / 2)
    assert similarity(jnp.array([[[1.0, 2]], [[-2.0, -4]]])) == pytest.approx(-2)


def test_edac_backs_up_the_lowest_critic_less_the_log_density():
    edac = configure("edac", settings=TINY["edac"] | {"temperature": 0.5})
    state, key, seen = initial_state(edac, Spec(1, 2), 0), jax.random.key(0), jnp.ones((3, 1))
    actions, log_probs = state.actor.sample(seen, jax.random.normal(key, (3, 2)))
    q, slopes = state.target.with_slopes(seen, actions)
    value = edac.next_value(state, Batch(seen, actions, next_observations=seen), key)
    np.testing.assert_allclose(value, np.min(q, axis=0) - 0.5 * log_probs, rtol=1e-5)
    nudged = state.target(seen, actions + jnp.array([[1e-3, 0]]))
    np.testing.assert_allclose(slopes[..., 0], (nudged - q) / 1e-3, atol=2e-2)


@given(st.lists(st.tuples(st.floats(-9, 9), st.sampled_from("...to")), min_size=1, max_size=12))
def test_discounted_returns_stop_at_endings_and_go_on_past_time_limits(steps):
    rewards, flags = map(np.array, zip(*steps, strict=True))
    lasts = np.union1d(np.flatnonzero(flags != "."), [len(flags) - 1])
    expected = []
    for own, last in zip(np.split(rewards, lasts[:-1] + 1), lasts, strict=True):
        whole = np.append(own, np.full(60, own.mean() * (flags[last] != "t")))
        expected += [whole[n:] @ 0.5 ** np.arange(len(whole) - n) for n in range(len(own))]
    assert discounted_returns(rewards, 0.5, lasts, flags == "t") == pytest.approx(
        expected, abs=1e-6
    )


def test_cal_ql_floors_only_the_policys_actions():
    method = configure(
        "cal-ql", settings=TINY["cal-ql"] | {"cloning_share": 0, "action_samples": 1}
    )
    state, column = initial_state(method, Spec(1, 1), 0), jnp.zeros((1, 1))
    batch = Batch(column, column)

    def critic(seen, taken):
        return jnp.stack([taken[..., 0]] * 2)

    def gap(floor):
        drawn = jnp.array([-3.0, -2.0, 4.0])[:, None, None], jnp.zeros((3, 1))
        given = critic, state, Batches(batch, batch), jnp.zeros(1), drawn, 1.0, floor
        return method.cql.critic_loss(*given)[1]["gap"]

    assert gap(None) == pytest.approx(np.log(np.exp([-3, -2, 4]).sum()))
    assert gap(jnp.array([3.0])) == pytest.approx(np.log(np.exp([-3, 3, 4]).sum()))


def test_cal_qls_floor_is_the_logs_return_in_the_critics_units():
    steps = np.tile([0.0, 1], 20)
    data = offrl.Dataset.from_arrays(
        observations=steps, actions=steps / 3, rewards=4 * steps, terminals=steps
    )
    method = configure("cal-ql", settings={"discount": 0.5, "reward_shift": -1})
    prepared = prepare(method, data, Scaling.fit(data), RewardScheme())
    batch = method.sample(prepared.buffer, jax.random.key(0)).weighted
    last = 3 * 4 / 2 - 1  # reward_factor, over the rewards' standard deviation
    expected = np.where(batch.terminals, last, -1 + 0.5 * last)
    np.testing.assert_allclose(batch.returns_to_go, expected)


def test_fqls_flow_loss_and_euler_steps():
    batch = Batch(jnp.zeros((4000, 1)), jnp.full((4000, 1), 0.5))

    def exact(inputs):
        return (0.5 - inputs[:, 1:2]) / (1 - inputs[:, 2:])

    key, latents = jax.random.key(0), jnp.array([[-2.0], [0.3]])
    assert flow_loss(exact, batch, key)[0] == pytest.approx(0, abs=1e-4)
    assert flow_loss(lambda x: 0 * x[:, :1], batch, key)[0] == pytest.approx(1.25, abs=0.08)
    np.testing.assert_allclose(flowed(exact, 0 * latents, latents, 5), 0.5, atol=1e-6)
    shrunk = flowed(lambda x: -x[:, 1:2], 0 * latents, latents, 2)
    np.testing.assert_allclose(shrunk, latents / 4)


def test_fql_acts_within_a_mode_where_cloning_acts_between_two():
    assert densest(jnp.array([0.0, -1, -1, 1, 1, 1])[:, None, None]).tolist() == [[1]]
    actions = np.tile([-0.8, 0.8], 200) + np.random.default_rng(0).normal(0, 0.03, 400)
    settings = TINY["fql"] | RAW | {"distillation_weight": 100}
    policy = offrl.train("fql", bandit(actions, np.ones(400)), steps=1500, settings=settings)
    assert abs(policy.predict([[1.0]]).item()) == pytest.approx(0.8, abs=0.15)


@pytest.mark.parametrize(
    ("name", "traits", "published"),
    [
        ("awac", (), {"actor_hidden": (256,) * 3, "critic_rate": 3e-4, "temperature": 1 / 3}),
        ("awac", ("maze",), {"temperature": 0.1, "reward_shift": -1}),
        ("edac", (), {"steps": 3e6, "actor_rate": 1e-4, "critics": 10, "cloning_weight": 0}),
        ("cal-ql", (), {"penalty_weight": 10, "actor_rate": 3e-5, "cloning_share": 0}),
        ("cal-ql", ("maze",), {"penalty_weight": 5, "target_gap": 0.8, "best_backup": True}),
        ("fql", (), {"critic_hidden": (512,) * 4, "flow_steps": 10, "lowest_backup": False}),
    ],
)
def test_the_paper_preset_has_the_published_values(name, traits, published):
    common = {"discount": 0.99, "target_rate": 0.005, "batch_size": 256, "weighted_share": 0}
    assert (common | published).items() <= dict(configure(name, "paper", traits=traits)).items()
