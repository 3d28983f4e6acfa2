"""Estimates without a simulator, on tasks whose values are known."""

import numpy as np
import pytest
from toys import TINY, tank_arrays

import offrl
from offrl.algorithms import configure
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.estimating import Reading, judged
from offrl.evaluation.estimation.fitted_q import fitted_values
from offrl.evaluation.estimation.replaying import actions_in_logs


@pytest.fixture(scope="module")
def logs():
    return offrl.Dataset.from_arrays(**tank_arrays(400, good_share=0.5, noise=15.0))


@pytest.mark.parametrize("discount", [0.5, 0.9, 1.0])
def test_fitted_q_on_a_chain_is_the_discounted_reward_of_the_policy_not_the_logs(discount):
    """The last of three steps pays 2 for action 1, which the logs take half of the time."""
    actions, place = np.random.default_rng(0).integers(2, size=600), np.arange(600) % 3
    data = offrl.Dataset.from_arrays(
        observations=place,
        actions=actions,
        rewards=1 + 2 * (place == 2) * actions,
        terminals=place == 2,
        discrete=True,
    )
    always, horizons = np.ones(600, int), np.tile([3, 2], 100)
    values = fitted_values(data, Scaling.fit(data), always, horizons, 200, discount)
    expected = [1 + discount + 3 * discount**2, 1 + discount]
    assert values[0, :2] == pytest.approx(expected, abs=0.01)


def test_a_sequence_policy_is_replayed_with_each_episodes_own_history(logs):
    policy, few = (
        offrl.train("dt", logs, steps=1, settings=TINY["dt"] | {"action_tokens": False}),
        logs.only(np.arange(400) < 3),
    )
    found, episode, reward = actions_in_logs(policy, few), policy.start(), None
    for row in range(20, 40):
        assert episode.act(few.states[row], reward) == pytest.approx(found[row], abs=1e-3)
        reward = few.rewards[row]
    final = few.next_rows[39]
    assert episode.act(few.states[final], reward) == pytest.approx(found[final], abs=1e-3)


def test_good_and_bad_policies_get_their_verdicts_from_episodes_they_never_saw(logs):
    arrays = tank_arrays(400, good_share=0.5, noise=15.0)
    upside_down = offrl.Dataset.from_arrays(**arrays | {"rewards": -arrays["rewards"]})
    for verdict, name, data in (("better", "dc", logs), ("worse", "filtered-bc", upside_down)):
        policy = offrl.train(name, data, steps=2000, settings=TINY[name])
        unseen = logs.only(~policy.has_seen(logs))
        found = offrl.estimate(policy, logs)
        truth = offrl.evaluate(policy, "Tank-v0", episodes=200).return_mean
        assert (found.verdict, found.episodes, unseen.episodes) == (verdict, 80, 80), found
        assert found.behaviour == logs.returns.mean()
        assert found.low <= truth <= found.high
        assert found.high - found.low < abs(truth - found.behaviour)


def test_a_policy_that_leaves_the_data_or_saw_it_all_is_unclear(logs):
    arrays = tank_arrays(400, good_share=0.5, noise=15.0)
    contrary = offrl.Dataset.from_arrays(**arrays | {"actions": 100 - arrays["actions"]})
    policy = offrl.train("bc", contrary, steps=500, settings=TINY["bc"])
    found = offrl.estimate(policy, logs.only(np.arange(400) < 80))
    assert (found.verdict, "leaves the data" in found.reasons[0]) == ("unclear", True)
    few = logs.only(np.arange(400) < 80)
    policy = offrl.train("bc", few, steps=500, settings=TINY["bc"] | {"held_out": 0})
    found = offrl.estimate(policy, few)
    assert (found.verdict, found.held_out) == ("unclear", False)
    assert "trained on these episodes" in found.reasons[0]


@pytest.mark.parametrize(
    ("models", "fitted", "verdict", "reason"),
    [
        ((50, 48), 52, "better", ""),
        ((-50, -48), -52, "worse", ""),
        ((50, 48), 10, "unclear", "disagree"),
        ((50, -5), 52, "unclear", "disagree"),
        ((50, 48), None, "unclear", "did not converge"),
        ((2, 2), 2, "unclear", "within the uncertainty"),
    ],
)
def test_the_verdict(models, fitted, verdict, reason):
    readings = [Reading(value, 1, 1) for value in models]
    _, found, reasons = judged(readings, fitted and Reading(fitted, 1, 1), 0, 1, [])
    assert (found, reason in " ".join(reasons)) == (verdict, True)


def test_episodes_are_known_again_in_a_log_that_is_cut_elsewhere():
    random = np.random.default_rng(0)
    log = dict(zip("xur", random.normal(size=(3, 3000)), strict=True))

    def part(first, last, digits=9, steps=100):
        columns = {name: values[first:last].round(digits) for name, values in log.items()}
        names = {"observations": "x", "actions": "u", "reward": "r"}
        return offrl.import_table(columns, episode_steps=steps, **names)

    policy = offrl.train("bc", part(0, 1000), steps=1, settings=TINY["bc"])
    assert policy.has_seen(part(530, 3000)).tolist() == [True] * 5 + [False] * 20
    assert policy.has_seen(part(0, 2000, 4, 50)).tolist() == [True] * 20 + [False] * 20


def test_an_episode_and_its_copy_are_held_out_together():
    twice = {name: np.concatenate([x, x]) for name, x in tank_arrays(40).items()}
    data = offrl.Dataset.from_arrays(**twice)
    held = configure("bc", traits=["logs"]).held_out_rows(data)[data.last_rows]
    assert held.any()
    np.testing.assert_array_equal(held[:40], held[40:])


def test_other_columns_are_refused(logs):
    policy = offrl.train("bc", logs, steps=1, settings=TINY["bc"])
    other = offrl.Dataset.from_arrays(observations=[1, 2], actions=[1, 2], rewards=[1, 2])
    with pytest.raises(offrl.OffrlError, match=r"shape \(1,\), but the policy was trained on"):
        offrl.estimate(policy, other)
