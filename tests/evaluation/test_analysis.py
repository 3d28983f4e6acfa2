import numpy as np
import pytest
from toys import TINY

import offrl
from offrl.evaluation.analysis.measuring import measure
from offrl.evaluation.rollout import task_for


@pytest.fixture(scope="module")
def run(tank_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("hybrid")
    settings = TINY["dc-hybrid"] | {"return_head": True}
    offrl.train("dc-hybrid", tank_file, out=out, env="Tank-v0", steps=1500, settings=settings)
    return out


def test_the_measurements_show_what_the_policy_needs(run):
    policy = offrl.load_policy(run)
    analysis = measure(policy, task_for(policy, None), None, episodes=10)
    results = {removal.name: removal for removal in analysis.removals}
    assert list(results) == ["nothing", "returns", "states", "actions"]
    assert results["nothing"].values == offrl.evaluate(policy).returns
    assert results["states"].change.interval[1] < -100
    asked, achieved = analysis.steering.mean(axis=2)
    in_range = asked <= policy.about.return_range[1]
    assert np.corrcoef(asked[in_range], achieved[in_range])[0, 1] > 0.8
    assert (list(analysis.filters), list(analysis.attention)) == ([0], [1])
    weights = analysis.attention[1][0]
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)
    assert not np.triu(weights, 1).any()


def test_logged_episodes_serve_where_there_is_no_environment(run, tank_file):
    analysis = measure(offrl.load_policy(run), None, offrl.load_dataset(tank_file), episodes=10)
    assert not analysis.removals
    assert analysis.attention
    assert analysis.explained > 0.8


def test_the_page_has_every_section(run):
    page = offrl.analyze(run).read_text()
    for heading in ("input zeroed", "against requested", "Attention", "Filters", "against true"):
        assert heading in page
    assert page.count('src="data:image/svg') == page.count("src=") == 6


@pytest.mark.parametrize(
    ("name", "figures"), [("ds4", 3), ("rvs", 2), ("reinformer", 4), ("bc", None)]
)
def test_other_methods_get_the_sections_that_apply(name, figures, tank_file, tmp_path):
    offrl.train(name, tank_file, out=tmp_path, steps=1, settings=TINY[name])
    if figures:
        page = offrl.analyze(tmp_path, "Tank-v0").read_text()
        assert page.count("<img") == figures
        assert ("actions from the return rows" in page) == (name == "reinformer")
    else:
        with pytest.raises(offrl.OffrlError, match="nothing to analyze"):
            offrl.analyze(tmp_path)
