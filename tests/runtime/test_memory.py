"""Large data is never copied whole, and what cannot fit is refused."""

from functools import partial

import h5py
import jax
import numpy as np
import pytest
from toys import planned, tank_arrays, write_hdf5, write_study

import offrl
from offrl.data import blocks, steps
from offrl.data.buffer import Buffer, on_device
from offrl.data.holdout import fingerprints
from offrl.data.inspection import summarise
from offrl.data.scaling import Scaling
from offrl.data.sharing import Shared
from offrl.runtime import memory
from offrl.study.sources import read_inputs


@pytest.fixture
def singles(tmp_path):
    arrays = {key: array.astype("f") for key, array in tank_arrays().items()}
    return write_hdf5(tmp_path / "singles.hdf5", arrays)


def test_large_data_is_used_where_it_lies_and_gives_the_same_batches(singles, monkeypatch):
    data = offrl.load_dataset(singles)
    scaling, rows = Scaling.fit(data), np.arange(0, data.steps, 7)

    def buffer():
        shared = on_device(steps.Steps.for_training(data, scaling))
        return Buffer.build(data, scaling, data.rewards, np.ones(data.steps), steps=shared)

    small = buffer()
    monkeypatch.setattr(steps, "LARGEST_COPY", 0)
    large = buffer()
    assert large.states.unsafe_buffer_pointer() == data.states.ctypes.data
    assert large.actions.unsafe_buffer_pointer() == data.actions.ctypes.data
    gather = jax.jit(lambda each: (each.at(rows), each.windows_at(rows, 3)))
    for ours, theirs in zip(*(jax.tree.leaves(gather(x)) for x in (small, large)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_working_in_blocks_changes_nothing(singles, monkeypatch):
    def facts():
        data = offrl.load_dataset(singles)
        scaling = Scaling.fit(data)
        return summarise(data), fingerprints(data, scaling), scaling.std.round(9)

    whole = facts()
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 333)
    np.testing.assert_equal(facts(), whole)


def test_a_callers_arrays_are_copied_unless_it_allows_otherwise():
    arrays = {key: array for key, array in tank_arrays().items() if key != "next_observations"}
    for copy in (True, False):
        data = offrl.Dataset.from_arrays(**arrays, copy=copy)
        assert np.shares_memory(data.states, arrays["observations"]) != copy


def test_workers_compute_on_one_copy_in_the_shared_file(singles, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "LARGEST_COPY", 0)
    write_study(tmp_path, singles)
    job, _ = planned(tmp_path / "grid.toml")
    data, shared = Shared.of(
        *read_inputs(job.source, job.run.problem, {}), tmp_path / "shared"
    ).mapped()
    np.testing.assert_equal(data.states, offrl.load_dataset(singles).states)
    assert not data.states.flags.writeable
    assert on_device(shared).states.unsafe_buffer_pointer() == data.states.ctypes.data


def test_data_that_cannot_fit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 8 * 10**9)
    with h5py.File(tmp_path / "huge.hdf5", "w") as file:
        for key in ("observations", "next_observations"):
            file.create_dataset(key, (10**8, 10), "f")
        file["actions"] = [0.0]
    with pytest.raises(offrl.OffrlError, match=r"about 12\.0 GB of memory, and 8\.0 GB is free"):
        offrl.load_dataset(tmp_path / "huge.hdf5")


def test_a_network_or_a_grid_that_cannot_fit_is_refused(tank_file, tmp_path):
    with pytest.raises(offrl.OffrlError, match=r"An update needs about [\d,.]+ GB"):
        offrl.train("bc", tank_file, settings={"hidden": (10**6, 10**6)})
    write_study(tmp_path, tank_file, seeds=9000)
    with pytest.raises(offrl.OffrlError, match=r"9000 × 0\.5 GB .* is free. Use fewer --workers"):
        offrl.run_study(tmp_path / "grid.toml", tmp_path / "out", workers=9000)
    assert not (tmp_path / "out" / "runs").exists()


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("1000\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory.free_bytes() == 0


@pytest.mark.skipif(not memory.MOST_MAPPINGS.exists(), reason="only Linux has this limit")
def test_a_long_lived_process_gives_back_the_mappings_of_old_programs(tmp_path, monkeypatch):
    def mappings():
        return memory.OWN_MAPPINGS.read_text().count("\n")

    def train():
        offrl.train("bc", offrl.Dataset.from_arrays(**tank_arrays()), steps=1, progress=False)

    programs = [jax.jit(partial(jax.numpy.roll, shift=n)) for n in range(1, 3)]
    for program in programs:
        program(np.arange(9.0))
    train()
    assert all(program._cache_size() for program in programs)
    (tmp_path / "limit").write_text(str(mappings()))
    monkeypatch.setattr(memory, "MOST_MAPPINGS", tmp_path / "limit")
    train()
    assert not any(program._cache_size() for program in programs)
