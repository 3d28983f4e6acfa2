"""Study files, workers, and a whole study through the command line."""

import csv
import os
import shutil
import signal
import subprocess
import sys

import pytest
from toys import planned, run_command

import offrl
from offrl.runtime.workers import run_jobs
from offrl.study.definition import builtin_studies, read_study

STUDY = """
algorithms = ["bc"]
datasets = ["logs/tank.hdf5"]
rewards = ["dense", "delayed"]
seeds = 2
steps = 50
eval_episodes = 2

[settings.bc]
hidden = [16, 16]
learning_rate = [0.001, 1e38]
"""


@pytest.fixture
def study_file(tank_file, tmp_path):
    (tmp_path / "logs").mkdir()
    shutil.copy(tank_file, tmp_path / "logs")
    path = tmp_path / "grid.toml"
    path.write_text(STUDY, "utf-8-sig", newline="\r\n")  # as Notepad saves it
    return path


def results(out):
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_study_survives_failures_skips_what_is_done_and_reports(study_file, tmp_path):
    out = tmp_path / "out"
    arguments = ("study", study_file, "--out", out, "--env", "toys:Tank-v0")
    first = run_command(*arguments)
    assert first.returncode == 0, first.stderr
    assert "2 failed" in first.stdout
    assert "Expect about" in first.stderr
    rows = results(out)
    assert [(row["variant"], row["status"]) for row in rows[:4]] == [
        *[("bc learning_rate=0.001", "done")] * 2,
        *[("bc learning_rate=1e+38", "failed")] * 2,
    ]
    assert "4 runs failed" in (out / "report.html").read_text()

    # One run is lost, and done again by a different number of workers.
    policies = {path: path.stat().st_mtime_ns for path in out.rglob("policy.safetensors")}
    lost, _ = policies.popitem()
    weights = lost.read_bytes()
    shutil.rmtree(lost.parent)
    assert "5 to do" in run_command(*arguments, "--workers", 1).stderr
    assert lost.read_bytes() == weights
    assert all(path.stat().st_mtime_ns == written for path, written in policies.items())
    assert [row["return_mean"] for row in results(out)] == [row["return_mean"] for row in rows]

    page = (out / "report.html").read_bytes()
    study_file.write_text(STUDY.replace("[0.001, 1e38]", "0.001"))
    assert "0 to do" in run_command(*arguments).stderr
    assert [row["status"] for row in results(out)] == ["done"] * 4

    (out / "report.html").unlink()
    shutil.rmtree(tmp_path / "logs")
    offrl.write_report(out)
    assert (out / "report.html").read_bytes() == page


def test_a_list_is_an_axis_except_where_the_setting_is_a_list(study_file, tmp_path):
    study_file.write_text(STUDY.replace("[16, 16]", "[[16, 16], [8]]"))
    jobs = planned(study_file)
    assert len({job.folder for job in jobs}) == 2 * 2 * 2 * 2
    assert {job.run.algorithm.hidden for job in jobs} == {(16, 16), (8,)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("algorithms =", "algoritms =", "Unknown key 'algoritms'. Did you mean 'algorithms'"),
        ('["bc"]', '["bc", "iq"]', "Did you mean 'iql'"),
        ('["bc"]', '["bc", "bc"]', "'bc' is listed twice"),
        ("hidden", "hiden", "Did you mean 'hidden'"),
        ("settings.bc", "settings.dt", "not listed"),
        ('"delayed"', '"spars"', "Did you mean 'sparse'"),
        ("seeds = 2", "seeds = 0", "seeds = 0"),
        ("seeds = 2", "seeds = 2_000_000_000", "the limit is 10,000"),
        ("seeds = 2", 'env = "os:Tank-v0"', "would import a module"),
        ("seeds = 2", 'env = "Pendulum-v1"', "does not fit"),
        ("seeds = 2", "seeds = ", "line 5"),
        ("0.001, 1e38", "0.001, 1e-3", "lists one value twice"),
        pytest.param("seeds = 2", "seeds = " + "[" * 10**5, "nested too deeply", id="lists"),
        pytest.param("seeds = 2", "a." * 10**5 + "a = 1", "nested too deeply", id="keys"),
        ("tank.hdf5", "tanks.hdf5", "does not exist"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(study_file, tmp_path, old, new, message):
    study_file.write_text(STUDY.replace(old, new))
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.run_study(study_file, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_users_own_results_are_not_replaced(study_file, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(offrl.OffrlError, match="not written by offrl"):
        offrl.run_study(study_file, tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_long_labels_that_begin_alike_get_a_folder_each(study_file, tmp_path):
    wide = [[*[1000] * 40, last] for last in (1, 2, 3)]
    study_file.write_text(STUDY.replace("[16, 16]", str(wide)))
    jobs = planned(study_file)
    assert len({job.folder for job in jobs}) == 3 * 2 * 2 * 2


def fragile(job, report):
    if job == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "raises":
        raise KeyError("oops")


def test_a_dead_worker_fails_only_its_own_job():
    reasons = {
        outcome.job: outcome.failure
        for outcome in run_jobs(fragile, ["first", "killed", "raises", "last"], 1)
    }
    assert reasons["first"] is reasons["last"] is None
    assert "exit code -9" in reasons["killed"]
    assert reasons["raises"] == "KeyError: 'oops'"


SCRIPT = """
import gymnasium, offrl, toys
from offrl.algorithms.cloning.bc import BC

class Mine(BC):
    fast = {"hidden": (4,)}

class MyTank(toys.Tank):
    pass

offrl.register_algorithm("mine", Mine)
gymnasium.register("MyTank-v0", MyTank, max_episode_steps=20)
print(offrl.run_study("grid.toml", "out", env="MyTank-v0").comparison.runs[0].result["env"])
"""


def test_a_script_needs_no_main_guard_and_may_define_its_own_parts(study_file, tmp_path):
    study_file.write_text('algorithms=["mine"]\ndatasets=["logs/tank.hdf5"]\nseeds=1\nsteps=5')
    (tmp_path / "script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path) == b"MyTank-v0\n"


def test_the_builtin_studies_are_valid_and_name_known_datasets():
    from offrl.catalog import builtin, downloads

    studies = {name: read_study(path) for name, path in builtin_studies().items()}
    assert set(studies.pop("ant-paper").datasets) <= set(downloads.D4RL_FILES)
    assert all(map(downloads.is_minari_id, studies.pop("antmaze").datasets))
    assert {"ant", "ant-quick", "convformer", "context-length"} <= set(studies)
    assert all(builtin.recognises(name) for study in studies.values() for name in study.datasets)
