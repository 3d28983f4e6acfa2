"""Whatever stops a study, no finished run is lost, no process stays, and the next call goes on."""

import errno
import logging
import os
import signal
import subprocess

import psutil
import pytest
from toys import command, run_command, statuses, wait_until, write_study

import offrl
from offrl.runs.folder import runs_under
from offrl.runtime.files import DiskFullError, write_atomically
from offrl.runtime.storage import read_arrays
from offrl.runtime.workers import run_jobs


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_study_outlasts_one_fault_after_another(tank_file, tmp_path):
    arguments, out = write_study(tmp_path, tank_file, steps=120_000), tmp_path / "out"
    line = command(*arguments, "--workers", 1)

    def start():
        return subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def saved(seed):
        files = out.glob(f"runs/*/*/*/seed-{seed}/checkpoint.safetensors")
        return [file.stat().st_mtime_ns for file in files]

    # A worker is killed, which costs only its run. Then Ctrl-C stops the next.
    with start() as study:
        wait_until(lambda: saved(0))
        (worker,) = psutil.Process(study.pid).children()
        worker.kill()
        with pytest.raises(offrl.OffrlError, match="in use by another process"):
            offrl.run_study(tmp_path / "grid.toml", out, env="toys:Tank-v0")
        wait_until(lambda: saved(1))
        workers = psutil.Process(study.pid).children()
        study.send_signal(signal.SIGINT)
        messages = study.communicate()[1]
    assert (study.returncode, "Traceback" in messages) == (130, False)
    assert "perhaps for lack of memory" in messages
    assert all(map(is_gone, workers))

    # The study itself is killed, and takes its worker along.
    with start() as study:
        wait_until(lambda: statuses(out) == ["done"])
        workers = psutil.Process(study.pid).children()
        study.kill()
    wait_until(lambda: all(map(is_gone, workers)), seconds=10)

    finished, unfinished = runs_under(out)
    kept = finished.policy_file.stat().st_mtime_ns
    unfinished.checkpoint_file.write_bytes(unfinished.checkpoint_file.read_bytes()[:-9])
    assert "Training again from step 0" in run_command(*arguments).stderr
    assert statuses(out) == ["done", "done"]
    assert finished.policy_file.stat().st_mtime_ns == kept


def test_a_full_disk_keeps_the_last_checkpoint_and_the_next_call_goes_on(
    tank_file, tmp_path, monkeypatch
):
    def train(out):
        offrl.train("bc", tank_file, out=tmp_path / out, steps=100, settings={"hidden": (32, 32)})

    def sync(file):
        if len(list(tmp_path.glob("full/checkpoint.*"))) == 2:  # the second is being written
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("offrl.training.trainer.checkpoint_interval", lambda seconds, runs: 0)
        patch.setattr(os, "fsync", sync)
        with pytest.raises(offrl.OffrlError, match=r"no room to write .*checkpoint.*carries on"):
            train("full")
    assert not list(tmp_path.rglob("*.partial"))
    assert read_arrays(tmp_path / "full/checkpoint.safetensors")[1]["step"] == 25
    train("full"), train("roomy")
    assert len({file.read_bytes() for file in tmp_path.glob("*/policy.safetensors")}) == 1


def test_a_full_disk_stops_all_jobs_at_once(tmp_path):
    def work(job, report):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        write_atomically(tmp_path / job, bytes(2000))

    with pytest.raises(DiskFullError, match="first"):
        list(run_jobs(work, ["first", "second"], 1))
    assert not list(tmp_path.iterdir())


def test_an_import_with_no_room_says_so_and_leaves_nothing(tmp_path):
    (tmp_path / "log.csv").write_text("x,u,r\n" + "".join(f"{n},0,1\n" for n in range(5000)))
    options = "--observations", "x", "--actions", "u", "--reward", "r", "--out", "out"
    limited = ["bash", "-c", 'ulimit -f 40; "$@"', "-", *command("import", "log.csv", *options)]
    finished = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr[:25]) == (1, "Error: There is no room t")
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_a_job_cannot_read_its_workers_orders():
    (outcome,) = run_jobs(lambda job, report: os.read(0, 1), ["job"], 1)
    assert outcome.value == b""


def test_a_bug_in_a_job_keeps_its_traceback_and_a_refusal_has_none(caplog, monkeypatch):
    def mistaken(error, report):
        raise error

    monkeypatch.setattr(logging.getLogger("offrl"), "propagate", True)
    errors = [offrl.OffrlError("No."), RuntimeError("RESOURCE_EXHAUSTED"), KeyError("oops")]
    assert all(outcome.failure for outcome in run_jobs(mistaken, errors, 1))
    (message,) = set(caplog.messages)
    assert "in mistaken" in message and message.endswith("KeyError: 'oops'")
