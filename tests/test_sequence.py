"""What must hold for every sequence model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import STEPS, tank_arrays

import offrl
from offrl.algorithms.dt import action_loss
from offrl.data.buffer import Windows, returns_to_go

CONTEXT = 4


@pytest.fixture(scope="module", params=[True, False], ids=["action-tokens", "no-action-tokens"])
def policy(request):
    settings = {"width": 16, "heads": 2, "blocks": 2, "context": CONTEXT, "dropout": 0.1}
    data = offrl.Dataset.from_arrays(**tank_arrays())
    return offrl.train("dt", data, steps=25, settings=settings | {"action_tokens": request.param})


def random_windows(seed, padding=0):
    random = np.random.default_rng(seed)
    observations, actions = random.normal(size=(2, 3, CONTEXT, 1)).astype("f")
    real = np.tile(np.arange(CONTEXT) >= padding, (3, 1))
    returns, timesteps = random.normal(size=real.shape), random.integers(STEPS, size=real.shape)
    return Windows(observations, actions, returns.astype("f"), timesteps, real)


def spliced(first, second, steps):
    return Windows(
        *(np.hstack([a[:, :steps], b[:, steps:]]) for a, b in zip(first, second, strict=True))
    )


def predict(policy, windows):
    return np.asarray(jax.jit(lambda actor, each: actor(each))(policy.actor, windows))


def test_neither_the_future_nor_its_own_action_changes_a_prediction(policy):
    windows, other = random_windows(0), random_windows(1)
    changed = spliced(windows, other, 2)._replace(actions=spliced(windows, other, 1).actions)
    before, after = predict(policy, windows), predict(policy, changed)
    np.testing.assert_array_equal(before[:, :2], after[:, :2])
    assert (before[:, 2:] != after[:, 2:]).all()


def test_padding_changes_neither_predictions_nor_the_loss(policy):
    windows = random_windows(0, padding=2)
    changed = spliced(random_windows(1, padding=2), windows, 2)
    before, after = predict(policy, windows), predict(policy, changed)
    np.testing.assert_array_equal(before[:, 2:], after[:, 2:])
    expected = np.square(before - windows.actions)[:, 2:].mean()
    assert action_loss(jnp.asarray(after), changed) == pytest.approx(expected, rel=1e-5)


def test_acting_step_by_step_equals_the_training_pass(policy):
    data, scaling = offrl.Dataset.from_arrays(**tank_arrays()), policy.scaling
    episode, steps = policy.start(target_return=data.returns[0]), 2 * CONTEXT
    actions = np.array(
        [episode.act(data.observations[t], data.rewards[t - 1]) for t in range(steps)]
    )
    whole = Windows(
        scaling.encode_observations(data.observations[:steps]),
        scaling.encode_actions(actions),
        returns_to_go(data, data.rewards)[:steps] / policy.about.reward_unit,
        np.arange(steps),
        np.ones(steps, bool),
    )
    starts = np.arange(steps - CONTEXT + 1)[:, None] + np.arange(CONTEXT)
    predicted = predict(policy, Windows(*(column[starts] for column in whole)))
    expected = np.concatenate([predicted[0], predicted[1:, -1]])
    np.testing.assert_allclose(whole.actions, expected, atol=1e-5)
