"""Run folders: resuming, refusing, and what they record."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from toys import TINY, command, run_command, tank_arrays

import offrl
from offrl.algorithms import algorithm_names
from offrl.runs.folder import RunFolder
from offrl.runtime.files import exclusive
from offrl.runtime.storage import read_arrays, write_arrays
from offrl.training import trainer as fitting


def train(data, out, name="bc", **options):
    options = {"steps": 100, "settings": TINY[name]} | options
    return offrl.train(name, data, out=out, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same_training(first, second):
    for name in ("policy.safetensors", "metrics.jsonl"):
        assert (first / name).read_bytes() == (second / name).read_bytes()
    states = [read_arrays(each / "checkpoint.safetensors")[0] for each in (first, second)]
    np.testing.assert_equal(*states)


def test_a_killed_run_resumes_to_the_same_bits(tank_file, tmp_path):
    def arguments(out):
        options = ["--steps", 50_000, "--set", "hidden=48,48", "--env", "toys:Tank-v0"]
        return "train", "bc", tank_file, "--out", tmp_path / out, *options

    killed = RunFolder(tmp_path / "killed")
    with subprocess.Popen(command(*arguments("killed")), stderr=subprocess.DEVNULL) as process:
        while not killed.checkpoint_file.exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert not killed.is_done
    with pytest.raises(offrl.OffrlError, match="not finished"):
        offrl.load_policy(killed.path)
    assert "Resuming" in run_command(*arguments("killed")).stderr
    assert run_command(*arguments("unbroken")).returncode == 0
    assert_same_training(killed.path, tmp_path / "unbroken")
    assert killed.result()["returns"] == RunFolder(tmp_path / "unbroken").result()["returns"]


@pytest.mark.parametrize("name", algorithm_names())
def test_every_method_survives_stopping_and_saving(name, tmp_path, monkeypatch):
    data = offrl.Dataset.from_arrays(**tank_arrays())
    settings = TINY[name] | ({"dropout": 0.02} if name == "dt" else {})
    options, waits = {"settings": settings, "steps": 500}, iter([1e9] * 17)
    write = fitting.write_arrays

    def write_and_copy(path, arrays, progress):
        write(path, arrays, progress)
        if progress["step"] == 475:
            shutil.copytree(path.parent, tmp_path / "broken")

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "checkpoint_interval", lambda seconds, runs: next(waits, 0))
        patch.setattr(fitting, "write_arrays", write_and_copy)
        outcome = offrl.evaluate(train(data, tmp_path / "unbroken", name, **options), "Tank-v0")
    loaded = offrl.load_policy(tmp_path / "unbroken")
    assert offrl.evaluate(loaded, "Tank-v0").returns == outcome.returns
    assert read_arrays(tmp_path / "broken" / "checkpoint.safetensors")[1]["step"] == 475
    train(data, tmp_path / "broken", name, **options)
    assert_same_training(tmp_path / "broken", tmp_path / "unbroken")


def test_evaluating_does_not_change_training_and_seeds_do(tank_file):
    plain, evaluated, other = (
        train(tank_file, None, **options).start().act([5010, 7])
        for options in ({}, {"env": "Tank-v0"}, {"seed": 1})
    )
    assert plain == evaluated != other


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is 0 there, 1 here"),
        ({"steps": 200}, "steps is 100 there, 200 here"),
        ({"reward": "delayed"}, "reward is 'dense' there"),
        ({"name": "iql"}, "algorithm is 'bc' there"),
        ({"data": offrl.Dataset.from_arrays(**tank_arrays(noise=7.0))}, "other data"),
    ],
)
def test_another_run_never_overwrites_a_folder(tank_file, tmp_path, change, message):
    train(tank_file, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(offrl.OffrlError, match=message):
        train(**{"data": tank_file, "out": tmp_path} | change)
    train(offrl.Dataset.from_arrays(**tank_arrays()), tmp_path)  # the same data by another name
    assert contents(tmp_path) == before


def test_a_folder_with_other_files_or_another_process_is_refused(tank_file, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(offrl.OffrlError, match="holds other files"):
        train(tank_file, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    with exclusive(tmp_path / "run"):
        finished = run_command("train", "bc", tank_file, "--out", tmp_path / "run")
    assert finished.returncode == 1
    assert "in use by another process" in finished.stderr


def test_a_non_finite_loss_stops_the_run_and_saves_no_policy(tank_file, tmp_path):
    with pytest.raises(offrl.OffrlError, match=r"step \d+: \w+ is (nan|inf).*learning rate"):
        train(tank_file, tmp_path, "iql", settings=TINY["iql"] | {"critic_rate": 1e20})
    assert RunFolder(tmp_path).result()["status"] == "failed"
    with pytest.raises(offrl.OffrlError, match=r"has no policy\. Training stopped"):
        offrl.load_policy(tmp_path)


def test_arrays_are_stored_whatever_their_order_in_memory(tmp_path):
    arrays = {"turned": np.arange(6).reshape(2, 3).T, "reversed": np.arange(3)[::-1]}
    write_arrays(tmp_path / "file", arrays, {})
    np.testing.assert_equal(read_arrays(tmp_path / "file")[0], arrays)


def test_damage_is_noticed(tank_file, tmp_path):
    train(tank_file, tmp_path)
    folder = RunFolder(tmp_path)
    good = folder.policy_file.read_bytes()
    for bad in (good[:-40], good[:-1] + bytes([good[-1] ^ 1])):
        folder.policy_file.write_bytes(bad)
        with pytest.raises(offrl.OffrlError, match="damaged"):
            offrl.load_policy(tmp_path)
    folder.result_file.unlink()
    folder.checkpoint_file.write_bytes(b"cut")
    train(tank_file, tmp_path)
    assert folder.policy_file.read_bytes() == good
    log = folder.metrics()
    folder.result_file.unlink()
    folder.write_metrics(log[:1])
    train(tank_file, tmp_path)
    assert folder.metrics() == log


def test_the_policy_file_alone_gives_the_same_actions_in_a_fresh_process(tank_file, tmp_path):
    policy = train(tank_file, None, "dt")
    policy.save(tmp_path / "copy.safetensors")
    acting = "e = policy.start(); actions = [e.act([5000 + t, 7], -t).item() for t in range(6)]"
    script = f"import offrl, sys; policy = offrl.load_policy(sys.argv[1]); {acting}; print(actions)"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "copy.safetensors"])
    episode = policy.start()
    assert json.loads(output) == [episode.act([5000 + t, 7], -t).item() for t in range(6)]


def test_a_run_records_where_its_result_came_from(tank_file, tmp_path):
    policy = train(tank_file, tmp_path, env="Tank-v0", eval_episodes=3)
    record, result = RunFolder(tmp_path).record(), RunFolder(tmp_path).result()
    assert record["format"] == 2
    assert record["data"]["hash"] == offrl.load_dataset(tank_file).content_hash
    assert record["data"]["cut_short_rule"]
    assert record["settings"]["hidden"] == [32, 32]
    assert result["simulator"] == f"gymnasium {record['versions']['gymnasium']}"
    # The headline is the saved, final policy's.
    assert result["returns"] == offrl.evaluate(policy, episodes=3).returns
