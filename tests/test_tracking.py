"""Metrics for other tools."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from toys import TINY, write_study

import offrl
from offrl.runs import RunFolder, runs_under


def test_a_callback_and_tensorboard_get_the_whole_log_once(tank_file, tmp_path):
    for _ in ("trains", "finds it trained"):
        seen = []
        options = {"steps": 100, "settings": TINY["bc"], "env": "Tank-v0", "tensorboard": True}
        offrl.train("bc", tank_file, out=tmp_path, callback=seen.append, **options)
        folder, merged = RunFolder(tmp_path), {}
        for metrics in seen:
            merged.setdefault(metrics["step"], {}).update(metrics)
        logged = [line["action_loss"] for line in folder.metrics()]
        assert [each["action_loss"] for each in seen if "action_loss" in each] == logged
        assert merged[100]["return_mean"] == folder.result()["return_mean"]
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("action_loss")
        assert [event.step for event in events] == [25, 50, 75, 100]
        assert [make_ndarray(event.tensor_proto) for event in events] == pytest.approx(logged)


def test_a_studys_callback_runs_in_the_calling_process(tank_file, tmp_path):
    write_study(tmp_path, tank_file)
    seen = []
    offrl.run_study(tmp_path / "grid.toml", tmp_path, env="toys:Tank-v0", callback=seen.append)
    finals = {each["run"]: each["return_mean"] for each in seen if "train_seconds" in each}
    assert finals == {
        f"bc, tank, dense, seed {seed}": run.result()["return_mean"]
        for seed, run in enumerate(runs_under(tmp_path))
    }
