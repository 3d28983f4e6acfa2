"""Metrics for other tools."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from toys import TINY

import offrl
from offrl.runs.folder import RunFolder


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
