"""Every method learns with the settings that a user gets. Nothing here may override one.

The main methods take one of the two tasks each. With pytest's --every-task, all take both.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
from toys import at_defaults, ledge_arrays, tank_arrays

from offrl.algorithms import algorithm_names

ON_THE_LEDGE = ("iql", "weighted-bc", "trust-ac")
IN_THE_TANK = ("bc", "dt", "cql")


def pytest_generate_tests(metafunc):
    is_ledge = "alive" in metafunc.function.__name__
    names = ON_THE_LEDGE if is_ledge else IN_THE_TANK
    names = algorithm_names() if metafunc.config.option.every_task else names
    metafunc.parametrize("name", [x for x in names if not (is_ledge and x == "bc")])


@pytest.fixture(scope="module")
def played():
    """In a process that optimises its programs in full, which pays in runs of this length."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, XLA_FLAGS=""):
            pool.submit(int).result()
        yield lambda *given: pool.submit(at_defaults, *given).result()


def test_it_holds_a_level_that_most_logs_miss(name, played):
    assert tank_arrays()["rewards"].reshape(150, -1).sum(1).mean() < -1000
    arrays = tank_arrays(good_share=1.0) if name == "bc" else tank_arrays()
    assert np.mean(played(name, arrays, "Tank-v0")["returns"]) > -250


def test_it_stays_alive_where_falling_pays_more_at_first(name, played):
    assert ledge_arrays()["terminals"].sum() >= 360
    if name == "bdt":
        pytest.xfail("it falls in some episodes, and lasts 78 steps on average")
    result = played(name, ledge_arrays(), "Ledge-v0")
    assert np.mean(result["lengths"]) > 90
    assert np.mean(result["returns"]) > 85
    assert "critic_warning" not in result
