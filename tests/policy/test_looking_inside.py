"""`predict`, `q_values` and probes."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from toys import TINY, tank_arrays

import offrl
from offrl import Dataset, OffrlError
from offrl.policy.critic import logged_units
from offrl.runs.folder import RunFolder

STATES = np.eye(4)


def chain(rewards, ending="terminals", episodes=200):
    """Three steps, whose actions change nothing."""
    flags = {"terminals": np.zeros(3 * episodes), ending: np.tile([0, 0, 1], episodes)}
    return Dataset.from_arrays(
        observations=np.tile(STATES[:3], (episodes, 1)),
        next_observations=np.tile(STATES[[1, 2, 3 if ending == "terminals" else 2]], (episodes, 1)),
        actions=np.random.default_rng(0).uniform(20, 80, (3 * episodes, 1)),
        rewards=np.tile(rewards, episodes),
        **flags,
    )


@pytest.mark.parametrize(
    ("name", "data", "settings", "expected"),
    [
        ("iql", chain([0, 0, 800.0]), {"reward_factor": 3}, [200, 400, 800]),
        ("iql", chain([0, 0, 1.0]), {"reward_shift": -1}, [0.25, 0.5, 1]),
        ("iql", chain([0, 0, 4.0], "timeouts"), {"reward_shift": 2}, [2, 4, 8]),
        ("qcs", chain([0, 0, 800.0]), {}, [200, 400, 800]),
    ],
)
def test_q_values_are_in_the_logged_units_and_in_the_policy_file(
    name, data, settings, expected, tmp_path
):
    settings = TINY[name] | settings | {"discount": 0.5, "target_rate": 0.1}
    policy = offrl.train(name, data, steps=1200, settings=settings)
    q = policy.q_values(STATES[:3], np.full((3, 1), 50))
    assert q == pytest.approx(expected, abs=0.03 * max(expected))
    policy.save(tmp_path / "policy")
    assert offrl.load_policy(tmp_path / "policy").q_values(STATES[:3], [50] * 3).tolist() == [*q]
    assert not any("optimiser" in key or "target" in key for key in policy.critic)


def test_a_shift_cannot_be_taken_out_of_episodes_whose_length_is_unknown():
    critic = SimpleNamespace(shaped=lambda x: x - 1, discount=0.9, reward_factor=1.0)
    assert logged_units(critic, 1.0, can_end=True, ends_at_goal=False) is None


@pytest.fixture(scope="module")
def tank():
    data = Dataset.from_arrays(**tank_arrays())
    return data, offrl.train("iql", data, steps=50, settings=TINY["iql"])


def test_predict_gives_what_acting_does(tank):
    data, policy = tank
    seen = np.tile(data.observations, (2, 1))
    acted = [policy.start().act(row) for row in seen[::500]]
    np.testing.assert_allclose(policy.predict(seen)[::500], acted, rtol=1e-5)
    np.testing.assert_allclose(policy.predict(seen[::500].tolist()), acted, rtol=1e-5)
    square = pl.DataFrame(seen[:2], orient="row")
    assert policy.predict(square).tolist() == policy.predict(seen[:2]).tolist()
    own = policy.q_values(seen[:9], policy.predict(seen[:9]))
    np.testing.assert_allclose(policy.q_values(seen[:9]), own)
    beyond, further = policy.q_values(seen[[0, 0]], [200, 300])
    assert beyond != further


def test_a_table_is_read_by_its_names_and_answered_in_its_words():
    random = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"x": random.normal(size=400), "day": random.choice(["wet", "dry"], 400)}
    ).with_columns(coat=random.choice(["thick", "thin"], 400), trip=np.arange(400))
    frame = frame.with_columns(paid=((pl.col("day") == "wet") == (pl.col("coat") == "thick")) * 5)
    data = offrl.import_table(
        frame, observations="x,day", actions="coat", reward="paid", episode="trip"
    )
    policy = offrl.train("iql", data, steps=600, settings=TINY["iql"])
    asked = pl.DataFrame({"day": ["wet", "dry"], "x": [0.0, 0.0]})
    assert policy.predict(asked).tolist() == ["thick", "thin"]
    assert policy.q_values(asked, ["thin", "thin"]) == pytest.approx([0, 5], abs=0.3)
    with pytest.raises(OffrlError, match=r"Row 1: The label 'hot'"):
        policy.predict([{"x": 0, "day": "wet"}, {"x": 0, "day": "hot"}])
    with pytest.raises(OffrlError, match="row 0"):
        policy.q_values(asked, ["none", "thin"])


def test_questions_that_a_policy_cannot_answer_are_refused(tank):
    data, policy = tank
    dt, awr = (offrl.train(x, data, steps=1, settings=TINY[x]) for x in ("dt", "awr"))
    seen = data.observations[:3]
    for ask, message in [
        (lambda: dt.predict(seen), r"policy\.start\(\)"),
        (lambda: dt.q_values(seen, data.actions[:3]), "holds no Q"),
        (lambda: awr.q_values(seen), "holds no Q"),
        (lambda: policy.predict(seen[0]), "one observation"),
        (lambda: policy.predict(seen * [[1], [np.nan], [1]]), "Row 1: .*not finite"),
        (lambda: policy.predict(seen[:, :1]), r"trained on \(2,\)"),
        (lambda: policy.q_values(seen, data.actions[:2]), r"shape \(3, 1\)"),
    ]:
        with pytest.raises(OffrlError, match=message):
            ask()


def test_a_probe_sees_each_policy_and_changes_none(tank, tmp_path):
    (data, unprobed), kept = tank, {}
    seen = data.observations[:4]

    def probe(step, policy):
        kept[step] = policy
        return {"mean_q": policy.q_values(seen).mean(), "broken": np.nan}

    policy = offrl.train("iql", data, steps=50, settings=TINY["iql"], out=tmp_path, probe=probe)
    assert policy.predict(seen).tolist() == unprobed.predict(seen).tolist()
    assert kept[25].predict(seen).tolist() != kept[50].predict(seen).tolist()
    logged = {x["step"]: (x["mean_q"], x["broken"]) for x in RunFolder(tmp_path).metrics()}
    assert logged == {step: (each.q_values(seen).mean(), None) for step, each in kept.items()}
