"""A study on a real one-node Slurm."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from toys import command, run_command, statuses, wait_until, write_study

import offrl
from offrl.runs.folder import runs_under
from offrl.runtime.storage import read_arrays

SCRIPT = Path(__file__).parents[2] / "scripts" / "one-node-slurm"


@pytest.fixture
def cluster(monkeypatch):
    if not shutil.which("slurmctld", path=os.environ["PATH"] + ":/usr/sbin"):
        pytest.skip("Slurm is not installed; see scripts/one-node-slurm")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([SCRIPT, "bash", "-c", "echo $SLURM_CONF; cat"], **pipes) as script:
        if not (settings := script.stdout.readline().strip()) and script.wait() == 77:
            pytest.skip("Slurm cannot be kept on loopback here")
        assert settings
        monkeypatch.setenv("SLURM_CONF", settings)
        yield


def slurm(*words):
    return subprocess.check_output(words, text=True).split()


def test_jobs_are_submitted_once_and_resume_after_requeuing_and_cancelling(
    cluster, tank_file, tmp_path
):
    more, out = '[slurm]\npartition = "main"\nmemory_gb = 3\nminutes = 30', tmp_path / "out"
    local = write_study(tmp_path, tank_file, steps=40_000, more=more)
    arguments, pipes = (*local, "--executor", "slurm"), {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(*arguments), **pipes) as first:
        assert any("Waiting for 2 runs" in line for line in first.stderr)
        first.send_signal(signal.SIGINT)
    jobs = sorted(slurm("squeue", "--array", "--noheader", "--format=%i"))
    assert slurm("squeue", "-h", "--job", jobs[0], "--format=%P %m %l") == ["main", "3G", "30:00"]
    with pytest.raises(offrl.OffrlError, match="Slurm is still at work"):
        offrl.run_study(tmp_path / "grid.toml", out, env="toys:Tank-v0")

    runs = runs_under(out)
    with subprocess.Popen(command(*arguments), **pipes) as second:
        assert any("Waiting for 2 runs" in line for line in second.stderr)
        stops = {runs[0]: ("scancel", "--signal=USR2", jobs[0]), runs[1]: ("scancel", jobs[1])}
        while stops:  # the first is what Slurm sends before it pre-empts a job
            ready = wait_until(lambda: [run for run in stops if run.checkpoint_file.exists()])
            slurm(*stops.pop(ready[0]))
        wait_until(lambda: slurm("squeue", "-h", "--job", jobs[0], "--format=%T") == ["PENDING"])
        slurm("scontrol", "update", f"job={jobs[0]}", "starttime=now")
        messages = second.communicate()[1]
    assert len(list(out.glob("slurm/*.json"))) == 1
    script = next(out.glob("slurm/logs/*.sh")).read_text()
    assert "--ntasks-per-node=1" in script
    assert "--cpus-per-task=1" in script.partition("srun")[2]
    assert [run.is_done for run in runs] == [True, False]
    assert "seed 1 failed" in messages
    assert 0 < read_arrays(runs[1].checkpoint_file)[1]["step"] < 40_000

    assert "Submitted an array of 1," in run_command(*arguments).stderr
    assert statuses(out) == ["done", "done"]
    logs = "".join(file.read_text() for file in out.glob("slurm/logs/*.out"))
    assert logs.count("Resuming") == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('partition = "a\\nrm -r ~"', "Bad key partition"),
        ('setup = ["rm -r ~"]', "Unknown key 'setup'"),
        ("minute = 10", "Did you mean 'minutes'"),
    ],
)
def test_a_study_file_cannot_put_commands_in_the_script(tank_file, tmp_path, table, message):
    write_study(tmp_path, tank_file, more=f"[slurm]\n{table}")
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.run_study(tmp_path / "grid.toml", tmp_path / "out")
