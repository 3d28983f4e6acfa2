"""Hindsight statistics, the methods that follow examples, and the distance to their targets."""

import json
import tracemalloc
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import wasserstein_distance
from toys import LEVEL, STEPS, TINY, run_command

import offrl
from offrl.algorithms import configure
from offrl.algorithms.hindsight.focal import distance_loss, dual_divergence
from offrl.algorithms.hindsight.learned_features import future_sums
from offrl.data.hindsight import Extent
from offrl.data.holdout import target_episodes
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch, segments
from offrl.policy.episodes import controller_for
from offrl.runtime.storage import named_arrays
from offrl.study.verdicts import verdicts_of
from offrl.training.loop import initial_state, trained
from offrl.training.preparation import prepare


@cache
def levels(episodes=120):
    """Each episode holds the tank at a level of its own."""
    random = np.random.default_rng(0)
    aims, level = LEVEL + random.uniform(-80, 80, (2, episodes))
    seen, taken = [], []
    for _ in range(STEPS):
        valve = np.clip(50 + aims - level + random.normal(0, 5, episodes), 0, 100)
        seen.append(level), taken.append(valve)
        level = level + valve - 50
    seen, taken = (np.transpose(each).ravel() for each in (seen, taken))
    return {
        "observations": np.column_stack([seen, np.full_like(seen, 7)]),
        "actions": taken,
        "rewards": -np.abs(seen + taken - 50 - LEVEL),
        "terminals": np.zeros_like(seen),
        "timeouts": np.arange(len(seen)) % STEPS == STEPS - 1,
    }


def train(name, steps=1500, out=None, **settings):
    data = offrl.Dataset.from_arrays(**levels())
    settings = TINY[name] | {"held_out": "targets"} | settings
    return offrl.train(name, data, steps=steps, settings=settings, out=out)


def held(episode, level=LEVEL):
    """The level after each step."""
    path = []
    for _ in range(STEPS):
        level += episode.act([level, 7]).item() - 50
        path.append(level - LEVEL)
    return np.array(path)


def steady(offset):
    return np.tile([LEVEL + offset, 7], (STEPS, 1))


@pytest.fixture(scope="module")
def cdt():
    return train("cdt", feature="obs:0", histogram_discount=0.5)


def test_future_histograms_by_hand():
    extent, features = Extent(np.zeros(2), np.ones(2)), np.array([[0, 9], [1, 0], [0.2, 0]])
    found = extent.future_histograms(features, 2, discount=0.5)
    expected = [[5 / 7, 2 / 7, 3 / 7, 4 / 7], [1 / 3, 2 / 3, 1, 0], [1, 0, 1, 0]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert extent.future_histograms(features, 2, 1.0, counts=True)[0].tolist() == [2, 1, 2, 1]


def test_histograms_of_one_long_episode_need_little_more_than_their_own_memory():
    features = np.random.default_rng(0).random((1_000_000, 1))
    tracemalloc.start()
    found = Extent(np.zeros(1), np.ones(1)).future_histograms(features, 30, 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * found.nbytes
    np.testing.assert_allclose(found[0], 1 / 30, atol=1e-3)


def test_the_distance_agrees_with_scipy():
    random, extent = np.random.default_rng(0), Extent(np.array([-6.0, 0]), np.array([6.0, 1]))
    first, second = (np.c_[random.normal(n, 1, 500), random.random(500) ** 2**n] for n in (0, 1))
    histograms = [extent.histogram(each) for each in (first, second)]
    centres = [np.linspace(low, high, 61)[1::2] for low, high in ((-6, 6), (0, 1))]
    binned = sum(map(wasserstein_distance, centres, centres, *histograms))
    assert extent.wasserstein(*histograms) == pytest.approx(binned)
    assert binned == pytest.approx(sum(map(wasserstein_distance, first.T, second.T)), abs=0.03)


def test_summed_reward_is_exactly_dt():
    def paid(observations, actions, rewards):
        return rewards

    def total(features):
        return features[::-1].cumsum(axis=0)[::-1]

    dt, summed = train("dt", 25), train("cdt", 25, aggregator="sum")
    own = train("cdt", 25, feature=paid, aggregator=total)
    weights = [named_arrays(each.actor, "") for each in (dt, summed, own)]
    np.testing.assert_equal(weights[0], weights[1])
    example = offrl.Dataset.from_arrays(**levels()).episode(3)
    paths = [held(each.start(target=example)) for each in (dt, own)]
    np.testing.assert_allclose(*paths, atol=0.05)


def test_a_final_state_is_a_goal_and_own_functions_are_given_again_to_load(tmp_path):
    def level(observations, actions, rewards):
        return observations[:, 0]

    train("dt", out=tmp_path, feature=level, aggregator="last")
    with pytest.raises(offrl.OffrlError, match="function of your own"):
        offrl.load_policy(tmp_path).start(target=steady(0))
    policy = offrl.load_policy(tmp_path, functions={"feature": level})
    for goal in (-50, 40):
        assert held(policy.start(target=[LEVEL + goal, 7]))[-1] == pytest.approx(goal, abs=10)


def test_cdt_holds_the_values_or_the_mix_that_it_is_asked_for(cdt):
    assert held(cdt.start(values=LEVEL + 40))[3:].mean() == pytest.approx(40, abs=8)
    mix = held(cdt.start(values=[LEVEL - 40, LEVEL + 40]))
    assert [mix[2:7].mean(), mix[13:].mean()] == pytest.approx([-40, 40], abs=10)


@pytest.mark.parametrize("name", ["bdt", "dt-e2e", "meta-bc"])
def test_follows_one_example(name):
    policy = train(name)
    for offset in (-50, 50):
        assert held(policy.start(target=steady(offset)))[3:12].mean() == pytest.approx(
            offset, abs=15
        )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"target": np.zeros((20, 3))}, r"shape \(3,\), but this policy was trained on \(2,\)"),
        ({"target": steady(900)}, "outside the data's range: it has obs:0 at 5900"),
        ({"target": steady(np.nan)}, "NaN"),
        ({"target": np.zeros((0, 2))}, "must have values"),
        ({"target": {"observations": steady(0), "rewards": [1, 2]}}, "unequal lengths"),
        ({"values": 0}, "outside the data's range"),
        ({"values": [[1, 2]]}, "each of 1 number"),
        ({"values": LEVEL, "target": steady(0)}, "only one of"),
        ({"target_return": 1}, "takes no target return"),
    ],
)
def test_a_bad_target_gets_a_clear_message(cdt, asked, message):
    with pytest.raises(offrl.OffrlError, match=message):
        cdt.start(**asked)


def prepared_for(name, **settings):
    algorithm = configure(name, settings=TINY[name] | settings)
    data = offrl.Dataset.from_arrays(**levels())
    return algorithm, data, prepare(algorithm, data, Scaling.fit(data), RewardScheme())


def test_training_never_draws_the_five_best_or_median_episodes():
    _, data, prepared = prepared_for("bdt")
    ranks = np.argsort(np.argsort(-data.returns))
    assert sorted(ranks[prepared.held_out]) == [0, 1, 2, 3, 4, 57, 58, 59, 60, 61]
    assert not np.isin(
        prepared.buffer.eligible[: prepared.buffer.eligible_count] // STEPS, target_episodes(data)
    ).any()


def test_bdt_sees_only_the_future_and_the_same_steps_of_it_when_acting():
    policy = train("bdt", 1, jitter=0)
    _, data, prepared = prepared_for("bdt")

    def around(step):
        offsets = jnp.arange(-2, policy.algorithm.ahead + 1)
        return segments(prepared.buffer, jnp.array([step]), offsets).conditions

    controller = controller_for(policy, target=data.episode(0))
    for step in range(STEPS):
        np.testing.assert_allclose(
            controller._conditions(controller.guide, np.array([step])), around(step)
        )
    windows = prepared.buffer.windows_at(jnp.array([2]), 3)
    told = around(4)
    before, after = (
        policy.actor.conditioning(windows._replace(conditions=each), None)[0]
        for each in (told, told.at[0, 1, 0].add(1))
    )
    assert (before != after).any(axis=1).tolist() == [True, True, False]


def test_sampled_sums_of_a_learned_feature_are_unbiased():
    algorithm, _, prepared = prepared_for("dt-ae", batch_size=400, later_samples=4)
    batch = algorithm.sample(prepared.buffer, jax.random.key(0))
    counted = future_sums(lambda x: jnp.ones_like(x), batch)[:, -1, 0]
    np.testing.assert_allclose(counted, STEPS - batch.windows.timesteps[:, -1])


@pytest.mark.parametrize("coupling", ["apart", "frozen"])
def test_only_the_joint_form_lets_actions_move_the_encoder(coupling):
    settings = {"steps": 10, "coupling": coupling, "gradient_norm": 1e9, "pretraining_share": 0}
    algorithm, _, prepared = prepared_for("dt-ae", **settings)
    other = type(prepared.buffer)(**vars(prepared.buffer) | {"actions": -prepared.buffer.actions})
    first, second = (
        trained(algorithm, prepared.spec, each, 0) for each in (prepared.buffer, other)
    )
    states = first, second, initial_state(algorithm, prepared.spec, 0)
    first, second, start = (each.actor.conditioning.encoder.layers[0].weight for each in states)
    np.testing.assert_array_equal(first, second)
    assert (first == start).all() == (coupling == "frozen")


def test_focals_terms_by_hand():
    z = jnp.array([[0.0], [1.0]])
    assert distance_loss(z, z) == pytest.approx(10 * (1e-3**0.5 + 1 / 1.1))
    # With the ratio of densities as x, the dual form is the KL itself.
    own, logged = np.array([0.8, 0.2]), np.array([0.5, 0.5])
    outputs = jnp.log(jnp.expm1(own / logged))
    taken, shown = jnp.indices((2, 2)).reshape(2, 4, 1).astype(float)
    steps = Batch(0 * shown, shown)
    terms = dual_divergence(lambda pairs: outputs[pairs[..., -1:].astype(int)], steps, taken)
    found = own @ terms.reshape(2, 2) @ logged
    assert found == pytest.approx(own @ np.log(own / logged), abs=1e-4)


def test_match_needs_targets_that_a_follower_never_saw(cdt):
    data = offrl.Dataset.from_arrays(**levels())
    found = offrl.match(cdt, data, "Tank-v0", episodes=2)
    assert found.held_out
    assert [each["episode"] for each in found.targets] == target_episodes(data)
    assert found.to_dict()["episode_length"] == STEPS
    blind = offrl.match(train("bc"), data, "Tank-v0", feature="obs:0", episodes=2)
    assert found.wasserstein < blind.wasserstein / 2
    with pytest.raises(offrl.OffrlError, match="held_out=targets"):
        offrl.match(train("dt", 25, held_out=0), data, "Tank-v0")


def test_a_study_and_the_command_take_the_distance_as_lower_is_better(tmp_path):
    np.savez(tmp_path / "levels.npz", **levels())
    (tmp_path / "grid.toml").write_text(
        'algorithms = ["bc", "cdt"]\ndatasets = ["levels.npz"]\nmatch = "obs:0"\nseeds = 1\n'
        "steps = 1000\neval_episodes = 1\nsettings.bc.hidden = [16]\n"
        "settings.cdt = { width = 16, blocks = 1, batch_size = 32 }"
    )
    study = offrl.run_study(tmp_path / "grid.toml", tmp_path, env="Tank-v0", workers=1).comparison
    assert verdicts_of(study)[0].contenders[0] == "cdt"
    assert "Target and achieved histograms" in (tmp_path / "report.html").read_text()
    run = study.runs[-1]
    options = ("--env", "toys:Tank-v0", "--episodes", 1, "--json")
    finished = run_command("match", run.folder.path, *options)
    assert json.loads(finished.stdout)["wasserstein"] == run.value
    assert (run.folder.path / "match.html").exists()


@pytest.mark.parametrize("name", ["cheetah-speeds:2k", "cheetah-runs-and-flips:2k"])
def test_the_cheetah_data_sets_its_own_targets_aside(name):
    data = offrl.load_dataset(name)
    targets = [data.episode(n).observations for n in data.origin.targets]
    assert configure("bc").held_out_rows(data)[data.last_rows].tolist()[-4:] == [0, 1, 1, 1]
    if "speeds" in name:
        speeds = [each[50:, 8].mean() for each in targets]
        assert speeds == pytest.approx([0.5, 1.5, 2.5], abs=0.3)
    else:
        assert targets[0][50:200, 8].mean() > 3
        backflips = [-each[:, 10].sum() * 0.05 / (2 * np.pi) for each in targets]
        assert max(backflips) > 1
