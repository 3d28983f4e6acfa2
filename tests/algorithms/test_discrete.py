"""Discrete actions."""

import numpy as np
import pytest
from toys import TINY

import offrl

CHOICES = np.array([3, 5, 9])


def signposts(steps=1800, poor_share=0.0):
    """Single steps in which the observation names the one action that pays."""
    random = np.random.default_rng(0)
    right = random.integers(3, size=steps)
    taken = np.where(random.random(steps) < poor_share, (right + 1) % 3, right)
    arrays = {"observations": np.eye(3)[right], "actions": CHOICES[taken]}
    return offrl.Dataset.from_arrays(
        **arrays, rewards=taken == right, terminals=np.ones(steps), discrete=True
    )


@pytest.mark.parametrize(
    "name",
    ["bc", "filtered-bc", "weighted-bc", "trust-ac", "cql", "iql", "dt", "dc", "ds4", "odc", "rvs"],
)
def test_takes_the_action_that_pays_though_most_logs_take_another(name, tmp_path):
    settings = TINY[name] | ({"width": 32, "action_tokens": False} if name == "dt" else {})
    offrl.train(name, signposts(poor_share=0.7), steps=1500, settings=settings, out=tmp_path)
    policy = offrl.load_policy(tmp_path)
    actions = [policy.start().act(sign) for sign in np.eye(3)]
    assert actions == ([5, 9, 3] if name == "bc" else [3, 5, 9])
    assert isinstance(actions[0], np.integer)


def test_sampled_actions_follow_the_logged_frequencies_and_their_seed():
    settings = TINY["dt"] | {"sample_actions": True}
    data = offrl.Dataset.from_arrays(
        observations=np.ones(400),
        actions=np.tile([0, 0, 0, 1], 100),
        rewards=np.ones(400),
        terminals=np.ones(400),
        discrete=True,
    )
    policy = offrl.train("dt", data, steps=600, settings=settings)
    first, second = ([policy.start(seed=n).act([1.0]) for n in range(400)] for _ in range(2))
    assert first == second
    assert np.mean(first) == pytest.approx(0.25, abs=0.07)


def test_discrete_cql_learns_the_best_actions_value_on_a_chain():
    """At the second step only action 1 pays, so the first is worth discount · 2, not half that."""
    actions = np.random.default_rng(0).integers(2, size=800)
    second = np.arange(800) % 2
    data = offrl.Dataset.from_arrays(
        observations=second,
        actions=actions,
        rewards=2.0 * second * actions,
        terminals=second,
        discrete=True,
    )
    settings = TINY["cql"] | {"penalty_weight": 0, "discount": 0.8, "reward_scaling": "none"}
    policy = offrl.train("cql", data, steps=1500, settings=settings)
    q = policy.actor(policy.scaling.encode_observations(np.array([[0.0], [1.0]])))
    np.testing.assert_allclose(q, [[1.6, 1.6], [0, 2]], atol=0.05)


@pytest.mark.parametrize("name", ["td3-bc", "rebrac", "awr", "bcq", "bear", "brac", "model-ac"])
def test_a_method_that_cannot_take_them_lists_those_that_can(name):
    with pytest.raises(offrl.OffrlError, match=r"cannot take discrete.*can: bc, filtered-bc, w"):
        offrl.train(name, signposts())


def test_an_environment_with_other_actions_is_refused():
    data = offrl.Dataset.from_arrays(
        observations=np.eye(4), actions=[0, 1, 2, 1], rewards=np.ones(4), discrete=True
    )
    with pytest.raises(offrl.OffrlError, match=r"from 0 to 2 are logged.*Discrete\(2\)"):
        offrl.train("bc", data, env="CartPole-v1")
