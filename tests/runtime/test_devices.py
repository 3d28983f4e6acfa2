"""What differs on a GPU, read from the programs, and the compiled programs that are kept."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from toys import TINY, tank_arrays

import offrl
from offrl.algorithms import configure
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.policy import trained as acting
from offrl.policy.critic import compiled_q
from offrl.policy.episodes import controller_for
from offrl.training import value_checks
from offrl.training.preparation import prepare


@pytest.fixture(scope="module")
def tank():
    return offrl.Dataset.from_arrays(**tank_arrays())


def begun(name, data):
    algorithm = configure(name, "fast", TINY[name])
    prepared = prepare(algorithm, data, Scaling.fit(data), RewardScheme.fit("dense", data))
    return algorithm, prepared, algorithm.init(jax.random.key(0), prepared.spec)


def assert_full_precision(lowered):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
    assert products
    assert [line for line in products if line.count("HIGHEST") != 2] == []


def test_acting_asks_for_full_precision(tank):
    policy = offrl.train("dt", tank, steps=1, settings=TINY["dt"])
    windows = controller_for(policy).start(1).history
    assert_full_precision(
        acting._compiled.lower(policy._form, "act", policy._leaves, windows, None)
    )


def test_value_checks_ask_for_full_precision(tank):
    algorithm, prepared, state = begun("iql", tank)
    batch = prepared.check.batch
    assert_full_precision(value_checks._on_transitions.lower(algorithm, state, batch))
    assert_full_precision(compiled_q.lower(algorithm, state, batch.observations, batch.actions))


@pytest.mark.parametrize("name", ["dt", "bdt"])
def test_a_gpu_learns_the_same_timestep_embedding_without_a_scatter(tank, name, monkeypatch):
    algorithm, prepared, state = begun(name, tank)
    key = jax.random.key(1)
    batch = algorithm.sample(prepared.buffer, key)

    def gradient_on(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        slope = jax.grad(lambda model: model(batch, key=key).sum())
        traced = jax.jit(slope).trace(state.actor)
        return "scatter" in str(traced.jaxpr), traced.lower().compile()(state.actor)

    (cpu_scatters, on_cpu), (gpu_scatters, on_gpu) = gradient_on("cpu"), gradient_on("gpu")
    assert (cpu_scatters, gpu_scatters) == (True, False)
    for found, expected in zip(*map(jax.tree.leaves, (on_gpu, on_cpu)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**29))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return tmp_path / "compiled"


COMMAND = "app.default(work); main([])"
WORKER = "list(workers.run_jobs(lambda job, report: work(), [0], 1))"


def compiling(*functions, inside=COMMAND):
    """What a new process says while it compiles these of NumPy's functions."""
    code = f"""
from offrl.runtime import workers
from offrl.cli.app import app, main

def work():
    import jax, numpy, warnings
    for name in {functions}:
        jax.jit(getattr(jax.numpy, name))(numpy.float32(1))
    warnings.warn("another matter")

{inside}
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "UserWarning: another matter" in said
    return said


@pytest.mark.parametrize("inside", [COMMAND, WORKER], ids=["command", "worker"])
def test_a_program_that_was_cut_short_is_replaced(compiled, inside):
    compiling("sin", "cos")
    half, empty = compiled.glob("*-cache")
    size = half.stat().st_size // 2
    os.truncate(half, size)
    os.truncate(empty, 0)
    assert "cache" not in compiling("sin", "cos", inside=inside)
    assert min(half.stat().st_size, empty.stat().st_size) > size


def test_programs_are_still_stored_after_one_lost_its_time_of_use(compiled):
    compiling("sin")
    next(compiled.glob("*-atime")).unlink()
    assert "cache" not in compiling("cos", "tan")
    assert len(list(compiled.glob("*tan-*-cache"))) == 1
