"""Every method learns with the settings that a user gets. Nothing here may override one."""

import numpy as np
import pytest
from toys import ledge_arrays, tank_arrays

import offrl
from offrl.algorithms import algorithm_names, algorithm_type

LEARN_VALUES = [x for x in algorithm_names() if "discount" in algorithm_type(x).model_fields]


@pytest.mark.parametrize("name", [name for name in algorithm_names() if name != "bc"])
def test_it_holds_a_level_that_most_logs_miss(name):
    data = offrl.Dataset.from_arrays(**tank_arrays())
    assert data.returns.mean() < -1000
    assert offrl.evaluate(offrl.train(name, data), "Tank-v0").return_mean > -250


def test_cloning_holds_the_level_that_good_logs_do():
    data = offrl.Dataset.from_arrays(**tank_arrays(good_share=1.0))
    assert offrl.evaluate(offrl.train("bc", data), "Tank-v0").return_mean > data.returns.mean()


@pytest.mark.parametrize("name", [*LEARN_VALUES, "weighted-bc"])
def test_it_stays_alive_where_falling_pays_more_at_first(name, caplog):
    data = offrl.Dataset.from_arrays(**ledge_arrays())
    assert data.lengths.mean() < 20
    outcome = offrl.evaluate(offrl.train(name, data), "Ledge-v0")
    assert np.mean(outcome.lengths) > 90
    assert outcome.return_mean > 85
    assert "The critic has" not in caplog.text
