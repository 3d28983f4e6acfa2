"""A run knows what made it, and tells nothing of the machine's folders."""

import os
import shutil
import subprocess
import sys
from types import ModuleType

import gymnasium
import pytest
from toys import TINY, run_command, write_study

import offrl
from offrl import algorithms
from offrl.catalog import data_of_run
from offrl.experiments.run import method_code
from offrl.runs.code_hash import SHIPPED_METHODS, code_hash, source_hash
from offrl.runs.folder import RunFolder, runs_under
from offrl.runtime.files import write_json

METHOD = """
import jax, helpers
from offrl.algorithms.cloning.bc import BC
from offrl.algorithms.learner import PolicyState

SIGN, CALLS = 1.0, []

class Mine(BC):
    fast = {"hidden": (8,)}

    @property
    def power(self):
        return 2

    def update(self, state, batch, key):
        CALLS.append(1)

        def loss(actor):
            gap = actor(batch.observations) - SIGN * batch.actions
            return helpers.size(gap ** self.power), None

        policy, error, _ = state.policy.descend(loss, self.optimiser)
        return PolicyState(policy), {"loss": error}
"""
HELPERS = "import jax\n@jax.jit\ndef size(x, weight=1.0):\n    return weight * x.mean()\n"
EDITS = [
    ("SIGN, CALLS = 1.0", "SIGN, CALLS = -1.0"),
    ("return 2", "return 4"),
    ("- SIGN", "+ SIGN"),
]


@pytest.fixture
def define(monkeypatch):
    """As a notebook's cell does."""
    monkeypatch.setattr(algorithms, "_REGISTRY", dict(algorithms._REGISTRY))

    def define(old="", new=""):
        monkeypatch.setitem(sys.modules, "helpers", helpers := ModuleType("helpers"))
        exec(HELPERS.replace(old, new), vars(helpers))
        exec(METHOD.replace(old, new), cell := {"__name__": "__main__"})
        offrl.register_algorithm("mine", cell["Mine"])
        return cell

    return define


def train(data, out, name="bc", **options):
    return offrl.train(name, data, out=out, steps=25, settings=TINY["bc"], **options)


def edit_record(run, **changes):
    write_json(run.record_file, run.record() | changes)


def test_the_shipped_methods_are_known_as_such():
    assert source_hash() == SHIPPED_METHODS, (
        "A file in algorithms/ or nets/ has changed. Raise the `revision` of each method whose "
        f"results that changes, then set SHIPPED_METHODS to {source_hash()!r}."
    )
    assert {method_code(algorithms.algorithm_type(x)) for x in algorithms.algorithm_names()} == {
        None
    }


def test_each_edit_changes_the_hash_and_nothing_else_does(define):
    edits = [*EDITS, ("weight=1.0", "weight=2.0"), ("x.mean()", "x.sum()")]
    assert len({code_hash(define(*edit)["Mine"]) for edit in [("", ""), *edits]}) == 6
    first, moved = define(), define("class Mine", "\n# A remark.\nclass Mine")
    moved["CALLS"].append(1)
    assert code_hash(first["Mine"]) == code_hash(moved["Mine"])


def test_an_edited_method_never_gets_its_old_results(define, tank_file, tmp_path):
    cell = define()
    first = train(tank_file, tmp_path / "a", "mine").start().act([5050, 7])
    assert train(tank_file, tmp_path / "a", "mine").start().act([5050, 7]) == first
    cell["SIGN"] = -1.0  # the class is the same one, which JAX has compiled
    with pytest.raises(offrl.OffrlError, match="the method's code has changed"):
        train(tank_file, tmp_path / "a", "mine")
    assert train(tank_file, tmp_path / "b", "mine").start().act([5050, 7]) != first


def test_an_edited_built_in_method_is_other_code(tank_file, tmp_path, monkeypatch):
    train(tank_file, tmp_path)
    monkeypatch.setattr("offrl.experiments.run.source_hash", lambda: "edited")
    with pytest.raises(offrl.OffrlError, match="the method's code has changed"):
        train(tank_file, tmp_path)


def test_an_edited_environment_is_noticed(tank_file, tmp_path, monkeypatch):
    train(tank_file, tmp_path, env="Tank-v0")
    monkeypatch.setattr("toys.LEVEL", 4000.0)
    with pytest.raises(offrl.OffrlError, match="the environment's code has changed"):
        train(tank_file, tmp_path, env="Tank-v0")


def test_a_study_keeps_outdated_runs_and_trains_beside_them(tank_file, tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    script = "import offrl, method; offrl.register_algorithm('mine', method.Mine)\n"
    script += (
        "print(offrl.run_study('grid.toml', 'out', env='toys:Tank-v0').comparison.runs[0].value)"
    )
    (tmp_path / "grid.toml").write_text(
        f'algorithms = ["mine"]\ndatasets = ["{tank_file}"]\nseeds = 1\nsteps = 200'
    )

    def study(old="", new=""):
        (tmp_path / "method.py").write_text(METHOD.replace(old, new))
        return subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path)

    first = study()
    assert study(*EDITS[0]) != first == study()
    assert (
        len(runs_under(tmp_path / "out"))
        == len(offrl.write_report(tmp_path / "out").comparison.methods)
        == 2
    )


def test_a_study_reuses_a_run_only_under_the_versions_that_matter(tank_file, tmp_path):
    arguments = write_study(tmp_path, tank_file, seeds=3)
    run_command(*arguments)
    runs = runs_under(tmp_path / "out")
    for run, name in zip(runs, ("python", "jax"), strict=False):
        edit_record(run, versions=run.record()["versions"] | {name: "0.0.1"})
    runs[2].result_file.write_text("[]")
    said = run_command(*arguments).stderr
    assert "1 earlier runs are kept but not used: jax is '0.0.1' there" in said
    assert "2 to do" in said
    assert [run.is_done for run in runs_under(tmp_path / "out")] == [True] * 4


def test_a_run_resumes_after_an_upgrade_and_says_so(tank_file, tmp_path):
    train(tank_file, tmp_path)
    run = RunFolder(tmp_path)
    versions = run.record()["versions"]
    edit_record(run, versions=versions | {"jax": "0.0.1"})
    run.result_file.unlink()
    train(tank_file, tmp_path)
    assert run.record()["resumed_with"] == {"jax": versions["jax"]}


def test_a_run_holds_no_path_and_still_finds_its_data(tank_file, tmp_path):
    (private := tmp_path / "private client").mkdir()
    run, file = RunFolder(tmp_path / "shared" / "run"), shutil.copy(tank_file, private)
    train(file, run.path)
    assert not any(b"private" in each.read_bytes() for each in run.path.iterdir())
    assert data_of_run(run, None, "").steps == 3000
    shutil.rmtree(os.environ["OFFRL_CACHE"])
    with pytest.raises(offrl.OffrlError, match="Give it with --data"):
        data_of_run(run, None, "")
    shutil.move(file, run.path.parent)
    assert data_of_run(run, None, "").steps == 3000


def test_a_failed_run_keeps_its_traceback_without_the_folders(define, tank_file, tmp_path):
    define("CALLS.append(1)", f"open({str(tmp_path / 'private client' / 'weights')!r})")
    with pytest.raises(FileNotFoundError):
        train(tank_file, tmp_path, "mine")
    kept = RunFolder(tmp_path).traceback_file.read_text()
    assert "in update" in kept
    assert "weights" in kept
    assert not any(each in kept for each in ("private", str(tmp_path), sys.prefix))
    define()
    train(tank_file, tmp_path, "mine")
    assert not RunFolder(tmp_path).traceback_file.exists()


def test_names_in_another_encoding_train_and_load(tank_file, tmp_path):
    name = os.fsdecode(b"r\xe9acteur")
    train(shutil.copy(tank_file, tmp_path / f"{name}.hdf5"), tmp_path / name)
    assert offrl.load_policy(tmp_path / name).about.layout.origin.name == "r?acteur"
    assert data_of_run(RunFolder(tmp_path / name), None, "").steps == 3000


def test_the_published_settings_hold_nothing_out():
    assert algorithms.configure("iql", "paper").held_out == 0
    assert algorithms.configure("iql", "fast").held_out == 0.05


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("optax.l2_loss", "optax.huber_loss"),
        ("jax.nn.relu", "jax.nn.tanh"),
        ("jax.numpy.float32", "jax.numpy.float16"),
        ("numpy.abs", "numpy.square"),
        ("optax.adam(0.1)", "optax.adam(0.2)"),
        ("gymnasium.spaces.Box(-1, 1)", "gymnasium.spaces.Box(-2, 2)"),
        ("{(1, 2)}", "{(1, 3)}"),
        ("range(3)", "range(4)"),
        ("Slotted(1).get", "Slotted(2).get"),
    ],
)
def test_any_value_that_the_code_uses_counts_but_for_its_own_tallies(first, second):
    def hashed(value, count=0):
        text = "import dataclasses, gymnasium, jax, numpy, optax\n"
        text += "@dataclasses.dataclass(slots=True)\nclass Slotted:\n x: int\n def get(self): ...\n"
        text += f"USED, TALLY = {value}, {{'calls': {count}}}\n"
        exec(
            text + "def own():\n TALLY['calls'] += 1\n return USED",
            cell := {"__name__": "__main__"},
        )
        return code_hash(cell["own"])

    assert hashed(first) == hashed(first, 5) != hashed(second)


def test_printing_an_environments_space_is_no_change_of_its_code():
    class Plant:
        action_space = gymnasium.spaces.Box(0, 1, (2,))

    before = code_hash(Plant)
    assert repr(Plant.action_space) and code_hash(Plant) == before
    Plant.action_space.high[0] = 2
    assert code_hash(Plant) != before
