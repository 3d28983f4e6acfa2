"""CQL's penalties, and the checks of critics against real returns."""

import csv
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import TINY

import offrl
from offrl.algorithms.value.cql import quantile_loss
from offrl.algorithms.value.penalties import PENALTIES, standard
from offrl.data.holdout import spread_episodes
from offrl.runs.folder import RunFolder
from offrl.training.value_checks import discounted_to_go


def gap(name, drawn, logged, log_density=0.0):
    drawn = jnp.array(drawn, float)[:, None]
    return float(PENALTIES[name](drawn, jnp.full_like(drawn, log_density), jnp.array([logged]))[0])


def test_the_standard_gap_estimates_the_log_integral_of_exp_q():
    found = gap("standard", 2 * np.linspace(-1, 1, 3001), 0.25, math.log(0.5))
    assert found == pytest.approx(math.log(math.sinh(2) * 3001) - 0.25, abs=1e-3)


def test_the_variants_against_values_worked_by_hand():
    assert gap("square", [1, -2], 0.5) == pytest.approx(np.logaddexp(1, 4) - 0.5)
    assert gap("root", [9, -4], 0.5) == pytest.approx(np.logaddexp(3, -2) - 0.5, abs=1e-4)
    assert gap("mse", [3, -4], 1.0) == 2
    stretched = np.logaddexp(4, 0) - math.log(2)  # f(2) = 4
    expected = math.sqrt(1 + 2 * stretched) - 1 + math.log(2)
    assert gap("square-balanced", [2, 0], 0.0) == pytest.approx(expected, 1e-5)
    stretched = np.logaddexp(2, 0) - math.log(2)  # f(3) = 2
    expected = stretched + stretched**2 / 4 + math.log(2)
    assert gap("root-balanced", [3, 0], 0.0) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("name", ["square-balanced", "root-balanced"])
@pytest.mark.parametrize("q", [-300.0, 0.0, 7.0])
def test_a_balanced_form_is_the_standard_one_where_all_actions_are_equal(name, q):
    assert gap(name, [q] * 4, q, -1) == pytest.approx(gap("standard", [q] * 4, q, -1), abs=1e-3)


@pytest.mark.parametrize("name", PENALTIES)
def test_values_and_gradients_are_finite_for_any_q(name):
    sizes = np.array([0, 1e-20, 1e-3, 1, 90, 1e4])
    first, second, logged = (x.ravel() for x in np.meshgrid(*[np.r_[sizes, -sizes]] * 3))
    drawn = jnp.array([first, second])

    def total(drawn, logged):
        return PENALTIES[name](drawn, jnp.full_like(drawn, -2), logged).sum()

    found = jax.value_and_grad(total, (0, 1))(drawn, jnp.array(logged))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


def test_quantiles_of_the_return_minimise_their_loss():
    returns, best = jnp.linspace(0, 100, 101)[None], jnp.array([[25.0, 75.0]])
    assert all(quantile_loss(best, returns) < quantile_loss(best + d, returns) for d in (-3, 3))


def test_a_users_own_penalty_trains_loads_and_is_told_from_another(tank_file, tmp_path):
    def train(penalty, out=None, **settings):
        settings = TINY["cql"] | {"penalty": penalty} | settings
        return offrl.train("cql", tank_file, steps=25, settings=settings, out=out)

    def times(factor):
        return lambda drawn, densities, logged: factor * standard(drawn, densities, logged)

    train(times(2), tmp_path, penalty_weight=4)
    doubled = train("standard", penalty_weight=8).start().act([5010, 7])
    assert offrl.load_policy(tmp_path).start().act([5010, 7]) == pytest.approx(doubled, abs=1e-3)
    with pytest.raises(offrl.OffrlError, match="holds another run: penalty"):
        train(times(3), tmp_path, penalty_weight=4)
    with pytest.raises(offrl.OffrlError, match="one gap per example"):
        train(lambda drawn, densities, logged: drawn)
    with pytest.raises(offrl.OffrlError, match="Did you mean 'square'"):
        train("sqare")


def test_discounted_returns_stop_at_an_ending_and_go_on_past_a_time_limit():
    np.testing.assert_allclose(discounted_to_go(np.array([2.0, 0, 4]), 0.5, True), [3, 2, 4])
    np.testing.assert_allclose(discounted_to_go(np.ones(3), 0.9, False), [10] * 3)


def test_held_out_episodes_cannot_change_the_policy():
    def trained(change):
        rewards = np.repeat(np.arange(40.0), 5)
        arrays = {"observations": np.tile(np.arange(5.0), 40), "rewards": rewards}
        arrays |= {"actions": np.tile([-1.0, 1], 100), "terminals": np.arange(200) % 5 == 4}
        data = offrl.Dataset.from_arrays(**arrays)
        held = data.per_row(spread_episodes(data, 0.05))
        assert held.sum() == 10
        arrays["actions"][held] *= change
        data = offrl.Dataset.from_arrays(**arrays)
        settings = TINY["iql"] | {"held_out": 0.05}
        return offrl.train("iql", data, steps=25, settings=settings).start().act([2.0])

    assert trained(1) == trained(-1)


def test_the_report_holds_q_against_the_real_return_in_the_rewards_own_units(tmp_path):
    """CartPole pays 1 a step, so no discounted return can exceed 1 / (1 − discount)."""
    settings = TINY["iql"] | {"discount": 0.5, "reward_factor": 10}
    offrl.train("iql", "cartpole-mixed:5k", steps=1000, settings=settings, out=tmp_path / "run")
    run = RunFolder(tmp_path / "run")
    result = run.result()
    for key in ("held_out_q", "held_out_return", "rollout_q", "rollout_return"):
        assert result[key] == pytest.approx(1.95, abs=0.12)
    assert 0 < result["td_error"] < 0.3
    assert all("td_error" in line for line in run.metrics())
    offrl.write_report(tmp_path)
    assert "Overestimation" in (tmp_path / "report.html").read_text()
    with (tmp_path / "results.csv").open() as file:
        assert float(next(csv.DictReader(file))["td_error"]) == result["td_error"]
