"""Runs docs/your-logs.md as it is written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from toys import run_command

PAGE = Path(__file__).parents[1] / "docs" / "your-logs.md"


def test_from_a_csv_to_a_running_policy(tmp_path):
    said = {}
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if kind == "python":
            if saved := re.match(r"# (\w+\.py)", text):
                (tmp_path / saved[1]).write_text(text)
            said[kind] = subprocess.check_output([sys.executable, "-c", text], cwd=tmp_path)
        else:
            for line in text.replace("\\\n", "").splitlines():
                _, command, *arguments = shlex.split(line)
                arguments += ["--minutes", "0.1"] * (command == "improve")  # only for the clone
                finished = run_command(command, *arguments, cwd=tmp_path)
                assert finished.returncode == 0, finished.stderr
                said[command] = finished.stdout
    assert re.search(r"independent variation +valve \d\d%", said["inspect"])
    assert re.search(r"Chose weighted-bc.*per step.*temp <= 85", said["improve"], re.S)
    assert "valve moves by at most 5" in (tmp_path / "best" / "report.html").read_text()
    assert re.search(r"verdict +better", said["estimate"]), said["estimate"]
    assert "observation, applied, state" in said["export"]
    shadow, on = map(float, re.findall(r"profit ([\d.]+)", said["python"].decode()))
    assert (shadow, on) == pytest.approx((3.9, 3.9), abs=0.6)
