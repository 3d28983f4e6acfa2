"""How often logs break the limits that were declared for them."""

import numpy as np

from offrl.data.columns import flatten
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.declaring import column_names
from offrl.data.streams import last_actions

LIMIT_PENALTY, APPROACH = 10.0, 1.0
"""In standard deviations of the reward, and of the limited column."""


def penalised(data: Dataset) -> np.ndarray:
    """The rewards, less a penalty that grows as a step leads up to a declared limit.

    It begins before the limit, since logs that seldom break one would teach nothing of it.
    """
    reached, costs = np.where(data.next_rows == UNKNOWN, np.arange(data.steps), data.next_rows), 0.0
    for limit in data.origin.declared.limits:
        values, (low, high) = flatten(data.states)[reached, limit.column], limit.range
        width = min(APPROACH * values.std() or np.inf, (high - low) / 4)
        costs += np.square((1 + np.maximum(low - values, values - high) / width).clip(0, 2))
    return data.rewards - LIMIT_PENALTY * (data.rewards.std() or 1) * costs


def logged_excesses(data: Dataset) -> dict[str, float]:
    """For each declared largest move, the share of the steps that exceed it."""
    if not data.origin.declared.max_moves:  # every run asks, and the moves are a copy of the log
        return {}
    moves, names = abs(flatten(data.actions) - last_actions(data)), column_names(data, "action")
    return {
        f"{names[n]} moves by at most {most:g}": float((moves[:, n] > 1.001 * most).mean())
        for n, most in data.origin.declared.max_moves
    }


def logged_violations(data: Dataset) -> dict[str, float]:
    """For each declared limit, the share of the steps that break it."""
    seen, limits = flatten(data.observations), data.origin.declared.limits
    return {each.text: float(each.is_broken(seen[:, each.column]).mean()) for each in limits}
