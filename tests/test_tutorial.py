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
    assert "200: 0 terminated, 200 truncated" in said["inspect"]
    assert re.search(r"Chose weighted-bc.*verdict +better", said["improve"], re.S), said["improve"]
    assert "Better: the policy" in (tmp_path / "best" / "report.html").read_text()
    assert re.search(r"verdict +better", said["estimate"]), said["estimate"]
    assert "level, inflow" in said["export"]
    assert float(said["python"]) == pytest.approx(50, abs=3)
