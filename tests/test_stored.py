"""What users stored in format 1 opens unchanged. Never rewrite tests/stored: add to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import offrl
from offrl.runs import RunFolder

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
    assert [each.status for each in offrl.write_report(tmp_path).runs] == ["done"]
    run.result_file.unlink()
    policy = offrl.train(name, data, out=run.path, settings=run.record()["settings"])
    assert "Training again" not in caplog.text
    assert policy.start().act(data.observations[0]) == pytest.approx(EXPECTED["actions"][name][0])
