"""The intervals and the verdict's test, checked by simulation."""

import numpy as np
import pytest
from scipy import stats

from offrl.evaluation.statistics import (
    clearly_above,
    improvement_interval,
    interquartile_mean,
    mean_estimate,
    performance_profile,
    probability_of_improvement,
)


def covers(estimate, truth):
    return estimate.interval[0] <= truth <= estimate.interval[1]


@pytest.mark.parametrize("seeds", [3, 4])
@pytest.mark.parametrize(
    ("scores", "least"),
    [(stats.norm(80, 10), 0.935), (stats.uniform(40, 50), 0.9), (stats.beta(5, 2, 0, 100), 0.92)],
    ids=["normal", "uniform", "skewed"],
)
def test_the_interval_keeps_its_coverage_with_few_seeds(seeds, scores, least):
    studies, truth = scores.rvs((2000, seeds), random_state=0), scores.mean()
    assert least < np.mean([covers(mean_estimate(study), truth) for study in studies]) < 0.97


@pytest.mark.parametrize("seeds", [3, 4])
@pytest.mark.parametrize("means", [[70], [50, 70, 75, 110]])
def test_the_interquartile_interval_keeps_its_coverage(seeds, means):
    random = np.random.default_rng(0)
    truth = stats.trim_mean(random.normal(means, 10, (100_000, len(means))).ravel(), 0.25)
    studies = ({str(m): random.normal(m, 10, seeds) for m in means} for _ in range(400))
    assert np.mean([covers(interquartile_mean(study), truth) for study in studies]) > 0.92


def test_equal_methods_rarely_get_a_winner_and_a_real_lead_usually_does():
    random = np.random.default_rng(0)

    def leader_beats_last(means):
        rows = sorted(random.normal(means, [2, 4, 4, 4, 8], (3, 5)).T, key=np.mean)
        return clearly_above(rows[-1], rows[0], methods=5)

    assert np.mean([leader_beats_last([50] * 5) for _ in range(200)]) < 0.07
    assert np.mean([leader_beats_last([90, 50, 70, 70, 70]) for _ in range(30)]) > 0.7


def test_one_seed_gives_no_interval_and_no_winner():
    assert mean_estimate([5.0]).interval is None
    assert interquartile_mean({"a": [1.0], "b": [2.0, 3.0]}).interval is None
    assert not clearly_above([100.0], [0.0, 0.1], methods=2)


def test_seeds_are_resampled_and_not_datasets():
    assert interquartile_mean({"a": [0, 50, 100], "b": [0, 50, 100]}).margin > 50
    assert interquartile_mean({"a": [0, 0, 0], "b": [100, 100, 100]}).margin < 1e-9


def test_aggregates_against_known_values():
    scores = np.random.default_rng(0).normal(size=(3, 4))
    by_dataset = dict(zip("abc", scores, strict=True))
    assert interquartile_mean(by_dataset).value == pytest.approx(
        stats.trim_mean(scores.ravel(), 0.25)
    )
    first, second = {"a": [1, 3], "b": [5, 5, 5, 5]}, {"a": [2, 3], "b": [0]}
    assert interquartile_mean(first).value == pytest.approx(4)
    assert probability_of_improvement(first, second) == (1.5 / 4 + 1) / 2
    assert performance_profile(first, np.array([0, 2, 5])).tolist() == [1, 0.75, 0]


@pytest.mark.parametrize(("lead", "datasets"), [(0, 1), (1, 1), (3, 1), (1, 4)])
def test_the_interval_for_the_probability_of_improvement_covers_it(lead, datasets):
    random, truth, covered = np.random.default_rng(0), stats.norm.cdf(lead / 2**0.5), []
    for _ in range(200):
        first, second = (dict(enumerate(random.normal(x, 1, (datasets, 3)))) for x in (lead, 0))
        low, high = improvement_interval(first, second)
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.9


def test_the_bounds_that_spare_the_integral_never_change_a_verdict():
    for lead in np.linspace(0.5, 6, 23):
        exact = stats.studentized_range.cdf(lead / (1 / 3) ** 0.5, 5, 4) > 0.95
        assert clearly_above(np.arange(3) + lead, np.arange(3), 5) == exact
