"""What must hold for every sequence model, whatever its mixer; and each part's own arithmetic."""

import math
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import LEVEL, STEPS, TINY, tank_arrays

import offrl
from offrl.algorithms import configure
from offrl.algorithms.base import Spec
from offrl.data.buffer import returns_to_go
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor
from offrl.nets.mixers import Attention, Convolution
from offrl.nets.state_space import StateSpace
from offrl.training.loop import initial_state

CONTEXT = 4
MODELS = [
    ("dt", {"heads": 2}),
    ("dt", {"action_tokens": False}),
    ("dc", {}),
    ("dc", {"action_tokens": False}),
    ("dc-hybrid", {}),
    ("dt-learned-attention", {}),
    ("ds4", {}),
    ("odt", {}),
    ("odc", {}),
]


@pytest.fixture(scope="module")
def trained():
    data = offrl.Dataset.from_arrays(**tank_arrays())
    return offrl.train("dt", data, steps=1, settings=TINY["dt"])


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: "-".join([model[0], *model[1]]))
def policy(request, trained):
    """Random weights throughout, so that no part can hide behind a zero."""
    name, own = request.param
    shared = {"width": 16, "blocks": 2, "context": CONTEXT, "action_tokens": True, "dropout": 0.1}
    algorithm = configure(name, settings=shared | own | {"return_head": True})
    shapes = jax.eval_shape(lambda: algorithm.model(jax.random.key(0), trained.about.spec))
    random = np.random.default_rng(0)
    actor = jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.3, x.shape), x.dtype), shapes)
    about = replace(trained.about, algorithm=name, settings=algorithm.model_dump())
    return replace(trained, algorithm=algorithm, actor=actor, about=about)


def random_windows(seed, padding=0):
    random = np.random.default_rng(seed)
    observations, actions = random.normal(size=(2, 3, CONTEXT, 1)).astype("f")
    real = np.tile(np.arange(CONTEXT) >= padding, (3, 1))
    returns, timesteps = random.normal(size=real.shape), random.integers(STEPS, size=real.shape)
    return Batch(observations, actions, returns.astype("f"), timesteps, real)


def spliced(first, second, steps):
    return jax.tree.map(lambda a, b: np.hstack([a[:, :steps], b[:, steps:]]), first, second)


@jax.jit
def predict(model, windows):
    return model(windows)


def test_neither_the_future_nor_its_own_action_changes_a_prediction(policy):
    windows, other = random_windows(0), random_windows(1)
    changed = spliced(windows, other, 2)._replace(actions=spliced(windows, other, 1).actions)
    before, after = predict(policy.actor, windows), predict(policy.actor, changed)
    np.testing.assert_allclose(before[:, :2], after[:, :2], atol=1e-5)
    assert (before[:, 2:] != after[:, 2:]).all()


def test_the_past_does_change_a_prediction(policy):
    windows = random_windows(0)
    changed = spliced(random_windows(1), windows, CONTEXT - 1)
    assert (predict(policy.actor, windows) != predict(policy.actor, changed))[:, -1].all()


def test_padding_changes_neither_predictions_nor_the_loss(policy):
    windows = random_windows(0, padding=2)
    changed = spliced(random_windows(1, padding=2), windows, 2)
    before, after = predict(policy.actor, windows), predict(policy.actor, changed)
    np.testing.assert_array_equal(before[:, 2:], after[:, 2:])
    method, key = policy.algorithm, jax.random.key(0)
    state = initial_state(method, policy.about.spec, 0)
    losses = jax.jit(lambda batch: jax.tree.leaves(method.update(state, batch, key)[1]))
    np.testing.assert_allclose(losses(windows), losses(changed), rtol=1e-5)


def test_acting_step_by_step_equals_the_training_pass_also_after_loading(policy, tmp_path):
    data, scaling, steps = offrl.Dataset.from_arrays(**tank_arrays()), policy.scaling, 2 * CONTEXT

    def play(player):
        episode = player.start(target_return=data.returns[0])
        return [episode.act(data.observations[t], data.rewards[t - 1]) for t in range(steps)]

    actions = np.array(play(policy))
    whole = Batch(
        scaling.encode_observations(data.observations[:steps]),
        scaling.encode_actions(actions),
        returns_to_go(data, data.rewards)[:steps] / policy.about.reward_unit,
        np.arange(steps),
        np.ones(steps, bool),
    )
    rows = np.arange(steps)[:, None] + np.arange(1 - CONTEXT, 1)
    first = rows[:, -1:] // CONTEXT * CONTEXT if policy.about.algorithm == "ds4" else 0
    windows = jax.tree.map(lambda column: column[rows], whole)._replace(mask=rows >= first)
    np.testing.assert_allclose(whole.actions, predict(policy.actor, windows)[:, -1], atol=2e-5)
    policy.save(tmp_path / "policy.safetensors")
    np.testing.assert_array_equal(play(offrl.load_policy(tmp_path / "policy.safetensors")), actions)


def test_the_convolution_is_its_definition():
    mixer = Convolution(width=2, kinds=3, window=6, key=jax.random.key(0))
    x = np.random.default_rng(0).normal(size=(9, 2)).astype("f")
    filters, bias = np.array(mixer.filters), np.array(mixer.bias)
    expected = [
        bias[p % 3] + sum(filters[lag, p % 3] * x[p - lag] for lag in range(min(6, p + 1)))
        for p in range(9)
    ]
    for outputs in (slice(None), slice(1, None, 3)):
        mixed = mixer(x[None], np.ones((1, 9), bool), outputs, key=None)
        np.testing.assert_allclose(mixed[0], expected[outputs], atol=1e-6)


def test_the_state_space_kernel_is_its_definition():
    mixer = StateSpace(width=3, state_size=8, key=jax.random.key(0))
    poles = -0.5 + 1j * math.pi * np.arange(4)
    decay = np.exp(np.exp(np.array(mixer.log_step, float))[:, None] * poles)
    readout = np.array(mixer.readout[0]) + 1j * np.array(mixer.readout[1])
    expected = np.array(
        [2 * (readout * (decay - 1) / poles * decay**t).real.sum(1) for t in range(50)]
    )
    expected[0] += mixer.skip
    np.testing.assert_allclose(mixer.kernel(50).T, expected, atol=1e-5)


def test_each_method_has_the_parts_that_its_name_says():
    def mixers(name):
        model = jax.eval_shape(
            lambda: configure(name, "paper").model(jax.random.key(0), Spec(2, 1))
        )
        return [block.mixer for block in model.blocks]

    assert [type(each) for each in mixers("dc-hybrid")] == [Convolution, Convolution, Attention]
    assert mixers("dc")[0].filters.shape == (6, 3, 256)
    assert mixers("dt-learned-attention")[0].scores.table.shape == (60, 60)


def test_the_gaussian_heads_density_sums_to_one():
    head = SquashedActor(1, (), 1, key=jax.random.key(0), smooth=True)
    head = eqx.tree_at(lambda each: each.net.bias, head, jnp.array([0.4, 0.2]))
    actions = jnp.linspace(-1, 1, 4001)[1:-1, None]
    density = jnp.exp(-head.error(jnp.zeros_like(actions), actions))
    assert float(density.sum() / 2000) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("target_entropy", "direction"), [(5.0, 1), (-50.0, -1)])
def test_the_entropy_multiplier_grows_only_while_entropy_is_too_low(target_entropy, direction):
    odc = configure("odc", settings=TINY["odc"] | {"target_entropy": target_entropy})
    state, _ = jax.jit(odc.update)(
        initial_state(odc, Spec(1, 1), 0), random_windows(0), jax.random.key(0)
    )
    assert state.log_multiplier.net == pytest.approx(math.log(0.1) + direction * 1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("reward", "expected"), [("dense", [2.25, 1.25]), ("sparse-final", [0.25] * 2)]
)
def test_the_return_head_learns_the_mean_return_to_go_and_cannot_peek(reward, expected):
    """Two steps that pay 1, of which the second pays 2 in a quarter of the episodes."""
    data = offrl.Dataset.from_arrays(
        observations=np.tile([0.0, 1.0], 400),
        actions=np.random.default_rng(0).normal(size=800),
        rewards=np.tile([1, 1, 1, 1, 1, 1, 1, 2], 100),
        terminals=np.tile([0, 1], 400),
    )
    settings = TINY["dc"] | {"return_head": True, "action_tokens": False, "batch_size": 128}
    policy = offrl.train("dc", data, reward=reward, steps=600, settings=settings)
    assert policy.actor.return_head.binary == (reward == "sparse-final")
    for target in (0, 3):
        episode, predicted = policy.start(target_return=target), []
        for observation in ([0.0], [1.0]):
            episode.act(observation, 1.0)
            predicted.append(episode.predicted_return)
        assert predicted == pytest.approx(expected, abs=0.06)


def test_rvs_keeps_asking_for_the_same_reward_per_step():
    policy = offrl.train(
        "rvs", offrl.Dataset.from_arrays(**tank_arrays()), steps=25, settings=TINY["rvs"]
    )
    episode = policy.start(target_return=-300)
    assert len({episode.act([LEVEL, 7], -50.0).item() for _ in range(5)}) == 1
    late = random_windows(0)._replace(returns_to_go=np.full((3, CONTEXT), 2.0))
    expected = 2 * STEPS / (STEPS - late.timesteps[:, -1:])
    np.testing.assert_allclose(policy.actor.outcome(late), expected, rtol=1e-6)


def test_rvs_reaches_the_goal_that_it_is_given():
    data = offrl.Dataset.from_arrays(**tank_arrays())
    settings = TINY["rvs"] | {"condition": "goal", "goal_columns": "0"}
    policy = offrl.train("rvs", data, steps=2000, settings=settings)
    for goal in (LEVEL, LEVEL + 80):
        episode, level = policy.start(target=[[0, 7], [goal, 7]]), LEVEL - 60
        for _ in range(STEPS):
            level += episode.act([level, 7]).item() - 50
        assert level == pytest.approx(goal, abs=10)
    with pytest.raises(offrl.OffrlError, match="takes no target return"):
        policy.start(target_return=1)
    with pytest.raises(offrl.OffrlError, match="no column 1 that varies"):
        offrl.train("rvs", data, settings=settings | {"goal_columns": 1})


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("dc", {"heads": 2}),
        ("dt", {"window": 4}),
        ("dc", {"window": 30}),
        ("dt-learned-attention", {"heads": 2}),
        ("ds4", {"window": 4}),
        ("dt", {"target_entropy": 0}),
        ("rvs", {"context": 4}),
        ("rvs", {"goal_columns": 1}),
        ("dc-hybrid", {"blocks": 1}),
        ("odt", {"acting_context": 50}),
    ],
)
def test_a_setting_that_does_not_apply_is_an_error(name, setting):
    with pytest.raises(offrl.OffrlError, match=next(iter(setting))):
        configure(name, settings=setting)
