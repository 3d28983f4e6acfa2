"""A critic that cannot be right is named wherever its run is shown."""

import jax
import numpy as np
import pytest
from toys import TINY, ledge_arrays, run_command, walk, write_hdf5

import offrl
from offrl.algorithms import configure
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.training.loop import initial_state, trained
from offrl.training.preparation import prepare
from offrl.training.value_checks import critic_warning


@pytest.mark.parametrize("name", ["iql", "qcs"])
def test_only_values_far_from_the_logged_returns_are_a_fault(name):
    data, algorithm = (
        offrl.Dataset.from_arrays(**ledge_arrays()),
        configure(name, "fast", TINY[name] | {"discount": 0.8}, 1500),
    )
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme())
    state = trained(algorithm, prepared.spec, prepared.buffer, 0)

    def warning(factor):
        def scaled(path, x):
            return (
                x * factor
                if "critic.net.nets" in (at := jax.tree_util.keystr(path)) and "layers[2]" in at
                else x
            )

        changed = jax.tree.map_with_path(scaled, state)
        return critic_warning(algorithm, changed, data, prepared.buffer, prepared.reward_unit)

    assert warning(1) is None
    assert "collapsed" in warning(0.05)
    assert "diverged" in warning(50)
    assert "diverged" in warning(-50)


def test_the_console_and_the_report_say_so(tmp_path):
    file = write_hdf5(tmp_path / "ledge.hdf5", ledge_arrays())
    options = ["--preset", "paper", "--steps", 5, "--out", tmp_path / "runs" / "iql"]
    assert "critic has collapsed" in run_command("train", "iql", file, *options).stderr
    assert "critic has collapsed" in run_command("report", tmp_path / "runs").stdout
    for name in ("report.html", "results.csv"):
        assert "critic has collapsed" in (tmp_path / "runs" / name).read_text()


def first_warning(arrays, **settings):
    """Of a critic that is still the data's mean value."""
    data, algorithm = offrl.Dataset.from_arrays(**arrays), configure("iql", "fast", settings)
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme())
    state = initial_state(algorithm, prepared.spec, 0)
    return critic_warning(algorithm, state, data, prepared.buffer, prepared.reward_unit)


def test_a_time_limit_that_hides_later_endings_raises_no_alarm():
    arrays = walk([20, 10] * 20, "ot" * 20, with_next=True) | {"rewards": np.ones(600)}
    assert first_warning(arrays) is None
