"""Bringing the runs, policies and checkpoints of an earlier format up to today's, in memory."""

import math
import re
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

_RENAMED_IN_2 = {
    r"\b(head(\.mean)?)\.linear\b": r"\1.net",
    r"\b(raw|log)_deviation$": "log_std",
    r"(?<=[._])deviation$": "std",
    r"\bjudge\b": "discriminator",
    r"^state\.log_multiplier$": "state.log_multiplier.net",
}
_SETTINGS_SINCE_2 = {
    **dict.fromkeys(("iql", "td3-bc", "rebrac", "awr", "bcq", "bear", "brac"), ("weighted_share",)),
    "cql": ("weighted_share", "cloning_share"),
}


def from_format_1(arrays: Arrays, about: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    for name in list(arrays):
        renamed = name
        for old, new in _RENAMED_IN_2.items():
            renamed = re.sub(old, new, renamed)
        # A user's own network may have a field of the old name.
        is_net = name.startswith(("actor.", "state."))
        arrays[renamed] = arrays[name] if is_net else arrays.pop(name)
    if "spec" in about:
        return arrays | _familiarity(arrays, about["layout"]), _policy(about)
    return arrays, about | about.pop("progress", {})


def with_later_settings(record: dict[str, Any]) -> dict[str, Any]:
    """A run's record, with each setting that it predates at the value that changes nothing."""
    settings = record["settings"]
    later = _SETTINGS_SINCE_2.get(record["algorithm"], ())
    added = dict.fromkeys(later, 0.0) | {"lookback": "declared"}
    return record | {"settings": settings | {k: x for k, x in added.items() if k not in settings}}


def _policy(about: dict[str, Any]) -> dict[str, Any]:
    """It kept no range of rewards or returns-to-go, so they get wide bounds from what it did."""
    spec, (low, high) = about["spec"], about["return_range"]
    spec["reward_std"] = spec.pop("reward_deviation")
    size = (abs(spec["reward_mean"]) + spec["reward_std"]) * about["reward_unit"]
    largest = 100 * size if about["reward"]["name"] == "dense" else 0  # which sets no limit
    ranges = {"to_go_range": (min(0, low) - 3 * size, max(0, high) + 3 * size)}
    # Fine-tuning raised the best return, and did not say how long its episodes were.
    is_tuned = not math.isclose(high, spec["return_range"][1] * about["reward_unit"])
    is_open = is_tuned and not about["layout"]["origin"]["endless"]
    about["longest_episode"] = 2**24 if is_open else spec["horizon"]
    return about | ranges | {"reward_range": (-largest, largest), "data_hash": None}


def _familiarity(arrays: Arrays, layout: dict[str, Any]) -> Arrays:
    """It kept only the observations' mean and deviation, so they count as one cluster."""
    columns = math.prod(layout["observation_shape"])
    size, raw = len(arrays["scaling.columns"]), np.zeros(columns)
    if layout["has_frames"]:
        size, raw = len(range(0, columns, columns // 1000 * 2 + 1)), np.zeros(0)
    parts = {"centres": np.zeros((1, size), "f"), "radius": np.array(1.5 * math.sqrt(size) + 2)}
    return {f"familiarity.{k}": x for k, x in (parts | {"usual": raw, "sensitivity": raw}).items()}
