"""Many runs as one program, and one program for many runs."""

from functools import cached_property
from typing import ClassVar

import jax
import numpy as np
import optax
import pytest
from toys import TINY, planned, statuses, tank_arrays, write_study

import offrl
from offrl.algorithms import configure
from offrl.algorithms.cloning.bc import BC
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.runs.folder import RunFolder, runs_under
from offrl.runtime.devices import each_gpu
from offrl.runtime.storage import read_arrays
from offrl.study.forecast import Forecast, Need
from offrl.study.local import LocalPlan
from offrl.study.placement import grouped, room_for
from offrl.training.loop import Member, initial_state, updates, updates_together
from offrl.training.preparation import prepare


def member(method, reward="dense", seed=0, episodes=150):
    data = offrl.Dataset.from_arrays(**tank_arrays(episodes))
    prepared = prepare(method, data, Scaling.fit(data), RewardScheme.fit(reward, data))
    return Member(method, initial_state(method, prepared.spec, seed), prepared.buffer, seed)


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("dt", "weight_decay"),
        ("cql", "penalty_weight"),
        ("qcs", "expectile"),
        ("trust-ac", "step_size"),
        ("model-ac", "tolerance"),
    ],
)
def test_runs_under_vmap_agree_with_separate_runs(name, axis):
    members = [
        member(configure(name, settings=TINY[name] | {axis: value}, steps=5), reward, seed)
        for value, reward, seed in ((0.3, "dense", 0), (0.6, "delayed", 1))
    ]
    together = list(updates_together(members))
    for place, each in enumerate(members):
        for (_, count, _, series), (_, _, alone) in zip(together, updates(*each), strict=True):
            means = {name: x[place, :count].mean() for name, x in series.items()}
            assert means == pytest.approx(alone, rel=1e-3)


def test_a_grouped_study_leaves_the_same_folders_and_survives_a_diverging_run(tank_file, tmp_path):
    write_study(tmp_path, tank_file, steps=125, more="settings.bc.learning_rate = [0.001, 1e38]")
    seen, options = [], {"env": "toys:Tank-v0", "group_size": 4}
    offrl.run_study(tmp_path / "grid.toml", tmp_path / "out", callback=seen.append, **options)
    assert statuses(tmp_path / "out") == ["done", "done", "failed", "failed"]
    for seed, together in enumerate(runs_under(tmp_path / "out")[:2]):
        apart, settings = RunFolder(tmp_path / str(seed)), together.record()["settings"]
        options = {"seed": seed, "settings": settings, "env": "Tank-v0", "eval_episodes": 2}
        offrl.train("bc", tank_file, out=apart.path, **options)
        assert {x.name for x in apart.path.iterdir()} == {x.name for x in together.path.iterdir()}
        assert apart.record() == together.record()
        ours, theirs = (read_arrays(run.policy_file)[0] for run in (apart, together))
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)
        curves = [[line.get("return_mean", 0) for line in x.metrics()] for x in (apart, together)]
        assert all(curves[1][:4]) and curves[1] == pytest.approx(curves[0], rel=1e-3)
        final = together.result()["return_mean"]
        assert final == pytest.approx(apart.result()["return_mean"], rel=1e-3)
        own = [each for each in seen if each["run"].endswith(f"0.001, tank, dense, seed {seed}")]
        assert [x["return_mean"] for x in own if "return_mean" in x] == [*curves[1][:4], final]


def test_phases_end_on_their_step_and_any_number_of_steps_is_made():
    method = configure("qcs", settings=TINY["qcs"] | {"critic_share": 0.3}, steps=101)
    logged = [(step, *metrics) for step, _, metrics in updates(*member(method))]
    assert logged[:2] == [(25, "critic_loss"), (30, "critic_loss")]
    assert logged[2:] == [(step, "action_loss") for step in (50, 75, 100, 101)]


def test_a_group_trains_runs_whose_phases_differ(tank_file, tmp_path):
    (tmp_path / "grid.toml").write_text(
        f'algorithms = ["qcs"]\ndatasets = ["{tank_file}"]\nseeds = 1\nsteps = 10\n'
        "eval_episodes = 1\n[settings.qcs]\nwidth = 8\nblocks = 1\ncritic_share = [0.3, 0.6]"
    )
    offrl.run_study(tmp_path / "grid.toml", tmp_path / "out", env="toys:Tank-v0", group_size=2)
    steps = [[line["step"] for line in run.metrics()] for run in runs_under(tmp_path / "out")]
    assert steps == [[3, 10], [6, 10]]


def test_groups_hold_one_kind_of_run_fit_the_memory_and_keep_every_gpu_busy(tank_file, tmp_path):
    more = 'rewards = ["dense", "sparse"]\nsettings.bc.learning_rate = [0.1, 0.2]\n'
    write_study(tmp_path, tank_file, seeds=3, more=more + "settings.bc.batch_size = [8, 16]")
    jobs = planned(tmp_path / "grid.toml")

    def sizes(*arguments):
        groups = grouped(jobs, *arguments)
        assert sorted(job.label for each in groups for job in each) == sorted(j.label for j in jobs)
        assert all(len({job.run.algorithm.batch_size for job in each}) == 1 for each in groups)
        return [len(each) for each in groups]

    assert sizes(lambda job: 64) == [12, 12]
    assert sizes(lambda job: room_for(job, 10**9, 10**10)) == [4] * 6
    assert sizes(lambda job: 64, 4) == [6] * 4
    with pytest.raises(offrl.OffrlError, match=r"needs about 20\.0 GB .* 10\.0 GB is free"):
        room_for(jobs[0], 2 * 10**10, 10**10)


def test_each_trainer_sees_one_of_the_gpus_that_the_user_allowed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    assert each_gpu(2) == [{"CUDA_VISIBLE_DEVICES": n} for n in "35"]


class Counted(BC):
    traces: ClassVar[list] = []

    def update(self, *arguments):
        self.traces.append(None)
        return super().update(*arguments)


class Branching(BC):
    def update(self, state, batch, key):
        state, metrics = super().update(state, batch, key)
        return state, metrics | {"is_quick": jax.numpy.float32(1 if self.learning_rate > 1 else 0)}


def test_one_program_serves_all_seeds_rewards_rates_and_datasets_of_about_one_size():
    for rate, reward, seed, episodes in ((0.1, "dense", 0, 150), (0.2, "sparse", 1, 148)):
        method = Counted(hidden=(4,), steps=1, learning_rate=rate)
        assert next(updates(*member(method, reward, seed, episodes)))[0] == 1
    assert len(Counted.traces) == 1


def test_a_method_may_still_branch_on_a_setting():
    method = Branching(hidden=(4,), steps=1, learning_rate=2.0)
    assert next(updates(*member(method)))[2]["is_quick"] == 1


class Caching(BC):
    @cached_property
    def optimiser(self):
        return optax.sgd(self.learning_rate)


def test_what_a_method_has_cached_never_reaches_a_run_with_other_settings():
    methods = [Caching(hidden=(4,), steps=25, learning_rate=rate) for rate in (0.5, 1e-9)]
    quick, still = (next(updates(*member(each)))[2]["action_loss"] for each in methods)
    assert quick < still


@pytest.mark.parametrize("memory", [None, 10**10])
def test_gpus_train_the_groups_and_workers_are_fitted_to_memory(
    memory, tank_file, tmp_path, monkeypatch
):
    write_study(tmp_path, tank_file, seeds=8)
    jobs = planned(tmp_path / "grid.toml")
    found = Forecast("a GPU", 2, memory, [Need(1, 1, 10**6)] * 8)
    monkeypatch.setattr("offrl.study.local.forecast", lambda runs: found)
    monkeypatch.setattr("offrl.study.placement.free_bytes", lambda: 2 * 10**9)
    chosen = LocalPlan.of(jobs, None, None, cores=16)
    assert ([len(each) for each in chosen.groups], chosen.workers) == ([4, 4], 3)
