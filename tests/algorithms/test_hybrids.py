"""QCS and Reinformer against values known in closed form."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import TINY

import offrl
from offrl.algorithms import configure
from offrl.data.segments import Batch


def one_step_episodes(actions, rewards):
    ones = np.ones(len(actions))
    return offrl.Dataset.from_arrays(
        observations=ones, actions=actions, rewards=rewards, terminals=ones
    )


def test_the_published_aid_is_the_slope_of_q_over_its_mean():
    def critic(observations, actions):
        return jnp.stack([4 + actions @ jnp.array([1.0, -2.0]), 9 + 0 * actions[:, 0]])

    chosen, real = jnp.zeros((1, 1, 2)), jnp.ones((1, 1), bool)
    windows = Batch(chosen, chosen + 0.5, None, None, real)
    move, _ = configure("qcs", "paper").uphill(critic, windows, chosen, None)

    def published(actions):
        return jnp.square(actions - 0.5).mean() - 100 * critic(None, actions[0]).min() / 4

    moved = jax.grad(lambda actions: jnp.square(actions - windows.actions - move).mean())
    np.testing.assert_allclose(moved(chosen), jax.grad(published)(chosen), rtol=1e-5)


def test_a_noisy_critic_is_followed_less():
    def critic(observations, actions):
        return jnp.stack([4 * actions[:, 0]] * 2)

    chosen = jnp.zeros((1, 1, 1))
    windows = Batch(chosen, chosen + 0.75, None, None, jnp.ones((1, 1), bool))
    qcs = configure("qcs", settings={"caution": 1.0})
    for noise, trust in ((0.0, 1), (4.0, 9 / 25)):  # beside an effect of 4 × 0.75
        found = qcs.uphill(critic, windows, chosen, jnp.array([noise]))
        assert [each.item() for each in found] == pytest.approx([0.75 * trust, trust])


@pytest.mark.parametrize(
    ("factor", "offset", "aid", "expectile", "action"),
    [(1e-3, -0.05, 0.9, 0.5, 0.45 / math.sqrt(3 * (1 - 0.45**2))), (-1, 0, 0.0, 0.9, -0.5)],
)
def test_promoted_actions_follow_the_critic_in_any_unit(factor, offset, aid, expectile, action):
    """With the aid alone, a = aid · mean shortfall · √(variance + a²); without, the expectile."""
    actions = np.linspace(-1, 1, 400)
    data = one_step_episodes(actions, factor * actions + offset)
    settings = {"promoted_share": 0.999, "aid": aid, "expectile": expectile, "batch_size": 128}
    policy = offrl.train("qcs", data, steps=2000, settings=TINY["qcs"] | settings | {"held_out": 0})
    assert policy.start().act([1.0]) == pytest.approx(action, abs=0.03)


def test_reinformer_aims_for_the_expectile_and_ignores_rewards():
    """Actions 20 and 80 pay 1 and 2 equally often, so the expectile is 1 + itself."""
    data = one_step_episodes(np.tile([20.0, 80.0], 100), np.tile([1.0, 2.0], 100))
    for expectile, action in ((0.7, None), (0.99, 80)):
        settings = TINY["reinformer"] | {"expectile": expectile, "held_out": 0}
        policy = offrl.train("reinformer", data, steps=1500, settings=settings)
        episode = policy.start()
        first = episode.act([1.0])
        assert episode.predicted_return == pytest.approx(1 + expectile, abs=0.03)
        assert action is None or first == pytest.approx(action, abs=4)
    other = policy.start()
    other.act([1.0])
    assert episode.act([1.0], 1e6) == other.act([1.0])
    with pytest.raises(offrl.OffrlError, match="takes no target return"):
        policy.start(target_return=2)
