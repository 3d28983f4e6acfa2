"""The kit's test suite passes sound methods, and names the faults of others."""

import os
import subprocess
import sys

import jax.numpy as jnp
import pytest
from toys import TINY, command, examples_in, tank_arrays

import offrl
from offrl import algorithms, kit


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(algorithms, "_REGISTRY", dict(algorithms._REGISTRY))


def cloning(loss):
    class Cloning(kit.Algorithm):
        def init(self, key, spec):
            actor = kit.DeterministicActor(spec.observation_size, (8,), spec.action_size, key=key)
            return kit.PolicyState(kit.Learner.start(actor, kit.adam(1e-2, "constant", 1)))

        def update(self, state, batch, key):
            policy, error, _ = state.policy.descend(
                lambda net: (loss(net(batch.observations), batch.actions), None),
                kit.adam(1e-2, "constant", 1),
            )
            return kit.PolicyState(policy), {"loss": error}

    return Cloning


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda own, logged: jnp.square(own[:, :1] - logged[None, :, 0]).mean(), "broadcast"),
        (lambda own, logged: logged.mean(), "No update changes the actor"),
        (lambda own, logged: jnp.square(own - logged).mean(), "It does not learn"),
    ],
)
def test_a_fault_is_named(loss, message):
    with pytest.raises(AssertionError, match=message):
        kit.check_algorithm(cloning(loss), {"steps": 200})


def test_another_package_adds_a_method_through_its_entry_point(tmp_path, tank_file):
    (about := tmp_path / "extra-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[offrl.algorithms]\ntheirs = extra:Theirs\n")
    (tmp_path / "extra.py").write_text(
        "from offrl import kit\n\nclass Theirs(kit.ActorCritic):\n"
        "    def actor_loss(self, actor, critic, batch, key):\n        return 1 / 0\n"
    )
    arguments = command("train", "theirs", tank_file, "--out", tmp_path / "run")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    said = subprocess.run(arguments, env=environment, capture_output=True, text=True).stderr
    assert 'extra.py", line 5, in actor_loss' in said


@pytest.mark.parametrize("name", ["OnlyBetter", "Extreme"])
def test_the_manuals_methods_pass(name):
    (code,) = (x for x in examples_in("adding-an-algorithm.md") if f"class {name}" in x)
    exec(code.partition("print(")[0], defined := {"__name__": __name__})
    small = TINY["iql"] | {"steps": 1000}
    assert kit.check_algorithm(defined[name], small)["policy"] > -3


def test_a_metric_cannot_pass_for_a_score():
    class Scoring(cloning(lambda own, logged: own.mean())):
        def update(self, state, batch, key):
            return state, {"score": batch.rewards.mean()}

    with pytest.raises(offrl.OffrlError, match="logs 'score' itself"):
        offrl.train(Scoring, offrl.Dataset.from_arrays(**tank_arrays()), steps=1)
