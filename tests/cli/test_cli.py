import json
import subprocess
import sys

import pytest
from toys import walk, write_hdf5

from offrl.cli import listing, main


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return stop.value.code, capsys.readouterr().out

    return call


def test_help_imports_nothing_heavy():
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); "
    script += "from offrl.cli import main; main(['--help'])"
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "study" in words
    assert not words & {"jax", "numpy", "pydantic", "gymnasium", "matplotlib"}


def test_inspect(cli, tmp_path):
    path = write_hdf5(tmp_path / "[red]log.hdf5", walk([5, 6, 7, 2], "too-"))
    code, output = cli("inspect", path, "--json")
    expected = {"episodes": 4, "steps": 20, "terminated": 1, "truncated": 2, "unfinished": 1}
    expected |= {"observation_shape": [2], "action_shape": [1], "discrete": False}
    assert not code
    assert expected.items() <= json.loads(output).items()
    shown = cli("inspect", path)[1]
    assert "[red]log" in shown
    assert "4: 1 terminated, 2 truncated, 1 unfinished" in shown


def test_train_then_evaluate(cli, tank_file, tmp_path):
    settings = ("--set", "hidden=8,8", "batch_size=4", "--set", "schedule=constant")
    assert not cli("train", "bc", tank_file, "--out", tmp_path, "--steps", 5, *settings)[0]
    stored = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (stored["hidden"], stored["batch_size"], stored["schedule"]) == ([8, 8], 4, "constant")
    options = ("--env", "Tank-v0", "--episodes", 3, "--reference-returns", -2000, 0)
    result = json.loads(cli("evaluate", tmp_path, *options, "--json")[1])
    assert len(result["returns"]) == 3
    assert result["score"] == pytest.approx(100 + result["return_mean"] / 20)
    assert "takes no target return" in cli("evaluate", tmp_path, *options, "--target-return", -5)[0]


def test_list_shows_both_presets_of_every_setting(cli):
    output = cli("list")[1]
    assert "filtered-bc" in output
    assert ["context", "3", "20"] in [line.split()[:3] for line in output.splitlines()]


def test_list_shows_one_method_and_only_the_tailoring_that_it_can_meet(cli):
    output = cli("list", "qcs")[1]
    assert "promoted_share" in output
    assert "maze:" in output
    assert "frames:" not in output
    assert "filtered-bc" not in output
    assert "Did you mean 'iql'" in cli("list", "iqll")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "expectile"], "--set takes key=value"),
        (["--preset", "papr"], "Did you mean 'paper'"),
        (["--reward", "spares"], "Did you mean 'sparse'"),
        (["--seed", "-1"], "seed must be a whole number"),
        (["--steps", "0"], "steps = 0"),
    ],
)
def test_mistakes_end_in_a_message(cli, tank_file, tmp_path, arguments, message):
    assert message in cli("train", "iql", tank_file, "--out", tmp_path / "run", *arguments)[0]
    assert not (tmp_path / "run").exists()


def test_the_shipped_listing_is_current():
    assert listing.FILE.read_text("utf-8") == listing.text(), "run python -m offrl.cli.listing"


def test_listing_and_inspecting_load_no_large_library(tank_file):
    script = "import sys, offrl.cli; offrl.cli.app.app.result_action = 'return_value'"
    script += f"; offrl.cli.main(['list']); offrl.cli.main(['inspect', {str(tank_file)!r}])"
    script += "; print({'jax', 'polars', 'gymnasium', 'scipy.stats'} & sys.modules.keys())"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert said.stdout.endswith("set()\n"), said.stdout[-100:] + said.stderr
