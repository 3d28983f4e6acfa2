"""What users stored in format 1 opens unchanged. Never rewrite tests/stored: add to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from toys import worked_example

import offrl
from offrl import algorithms
from offrl.runs.folder import RunFolder, runs_under
from offrl.runtime.storage import read_arrays

STORED = Path(__file__).with_name("stored") / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(scope="module")
def data():
    return offrl.load_dataset(STORED / "dataset")


def test_the_dataset_is_whole(data):
    assert data.content_hash == EXPECTED["hash"]
    assert data.origin.observation_names == ("level", "inflow")


@pytest.mark.parametrize("name", EXPECTED["actions"])
def test_a_policy_acts_as_it_did(name, data):
    episode, (observations, _, rewards) = offrl.load_policy(STORED / name).start(), data.episode(0)
    actions = list(map(episode.act, observations, [None, *rewards]))
    np.testing.assert_allclose(np.ravel(actions), EXPECTED["actions"][name], rtol=1e-4)


@pytest.mark.parametrize("name", EXPECTED["actions"])
def test_a_run_is_reported_and_resumes_from_its_checkpoint(name, data, tmp_path, caplog):
    run = RunFolder(shutil.copytree(STORED / name, tmp_path / name))
    assert [each.status for each in offrl.write_report(tmp_path).comparison.runs] == ["done"]
    run.result_file.unlink()
    policy = offrl.train(name, data, out=run.path, settings=run.record()["settings"])
    assert "Training again" not in caplog.text
    assert policy.start().act(data.observations[0]) == pytest.approx(EXPECTED["actions"][name][0])


FAMILIES = STORED.with_name("format-1-families")
CASES = json.loads((FAMILIES / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Tiny runs of every method, made by the release that wrote format 1."""
    monkeypatch.setattr(algorithms, "_REGISTRY", dict(algorithms._REGISTRY))
    exec(worked_example(), {"__name__": __name__})
    monkeypatch.chdir(shutil.copytree(FAMILIES, tmp_path / "stored"))


def assert_acts_as_stored(policy, name, tolerance, target_return=None):
    observations, _, rewards = offrl.load_dataset(CASES[name]["data"]).episode(0)
    episode = policy.start(target_return, seed=0)
    actions = list(map(episode.act, observations[:6], [None, *rewards]))
    np.testing.assert_allclose(actions, CASES[name]["actions"], atol=tolerance)
    assert 0 <= episode.unfamiliarity < 2


@pytest.mark.parametrize("name", CASES)
def test_a_policy_of_every_method_acts_as_it_did(name, stored):
    assert_acts_as_stored(offrl.load_policy(f"policies/{name}.safetensors"), name, 1e-3)


@pytest.mark.parametrize("name", sorted(each.name for each in FAMILIES.glob("unfinished/*")))
def test_an_unfinished_run_ends_where_it_would_have(name, stored, caplog):
    case, out = CASES[name], f"unfinished/{name}"
    options = {"settings": case["settings"], "out": out}
    if name == "tuned":  # which explores with other noise
        policy, tolerance = offrl.finetune("offline", steps=400, **options), 0.05
    else:
        policy, tolerance = offrl.train(case["algorithm"], case["data"], steps=50, **options), 5e-3
    assert "Training again" not in caplog.text
    aimed = offrl.load_policy(f"policies/{name}.safetensors").about.target_return
    assert_acts_as_stored(policy, name, tolerance, aimed)


def test_a_study_keeps_its_runs_and_finishes_the_rest(stored):
    done, unfinished = runs_under(Path("study"))
    kept, result = done.policy_file.read_bytes(), unfinished.result()
    unfinished.result_file.unlink()
    assert [each.status for each in offrl.run_study("grid.toml", "study").comparison.runs] == [
        "done"
    ] * 2
    assert done.policy_file.read_bytes() == kept
    assert unfinished.result()["return_mean"] == pytest.approx(result["return_mean"], rel=1e-3)


def test_a_behaviour_agent_trains_on(stored):
    small = {"actor_hidden": (4,), "critic_hidden": (4,), "batch_size": 16}
    offrl.collect("Pendulum-v1", "collection", steps=4800, size=200, settings=small)
    files = "collection/agent/snapshot-00002.safetensors", "next-snapshot.safetensors"
    found, expected = (read_arrays(Path(each))[0] for each in files)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=0.05)


def test_a_stored_policy_is_exported_with_its_own_data_only(stored):
    policy, data = offrl.load_policy("policies/dt.safetensors"), offrl.load_dataset("steps.npz")
    assert offrl.export(policy, "dt.onnx", data)["largest_difference"] < 1e-4
    with pytest.raises(offrl.OffrlError, match="not the data"):
        offrl.export(policy, "dt.onnx", data.only(np.arange(data.episodes) < 5))


def test_a_method_written_for_that_release_finds_its_parts():
    from offrl.algorithms.base import Algorithm, BelowOne, Positive, Sizes
    from offrl.algorithms.learner import Learner, adam
    from offrl.data.buffer import has_target, largest_return
    from offrl.nets.actors import DeterministicActor
    from offrl.nets.layers import MLP

    parts = Algorithm, BelowOne, Positive, Sizes, Learner, adam, has_target, largest_return
    public = [getattr(offrl.kit, name) for name in offrl.kit.__all__]
    assert all(each in public for each in (*parts, DeterministicActor, MLP))
