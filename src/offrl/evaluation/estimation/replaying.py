"""What a policy would have done at each logged step, given that episode's history."""

import numpy as np

from offrl.data import streams
from offrl.data.columns import flatten
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.policy.episodes import Episodes, controller_for
from offrl.policy.functions import Function, FunctionEpisodes
from offrl.policy.trained import Policy

MOST_AT_ONCE, STEPS_AT_ONCE = 128, 8192
"""Episodes; and more of them where they are short."""


def episodes_of(
    policy: Policy | Function, data: Dataset, count: int
) -> Episodes | FunctionEpisodes:
    if isinstance(policy, Policy):
        return Episodes(controller_for(policy), range(count))
    return FunctionEpisodes(policy, data, count)


def within_moves(actions: np.ndarray, applied: np.ndarray, data: Dataset) -> np.ndarray:
    """The plant itself is taken to cut any move that is larger than declared."""
    if not data.origin.declared.max_moves:
        return actions
    most = data.origin.declared.largest_moves(applied.shape[1])
    return np.fmin(np.fmax(flatten(actions), applied - most), applied + most).reshape(actions.shape)


def actions_in_logs(policy: Policy | Function, data: Dataset) -> np.ndarray:
    """Its action in the user's units at each of the data's `states`, the final ones included."""
    kind = data.actions.dtype if data.discrete else float
    actions = np.zeros((len(data.states), *data.actions.shape[1:]), kind)
    size = min(max(MOST_AT_ONCE, STEPS_AT_ONCE // data.lengths.max()), data.episodes)
    by_length, all_lengths = np.argsort(data.lengths), data.lengths
    before = streams.last_actions(data)
    for first in range(0, data.episodes, size):
        group = np.resize(by_length[first : first + size], size)  # one shape, so one compilation
        starts, lengths = data.offsets[group], all_lengths[group]
        actors = episodes_of(policy, data, size)
        rewards, states, applied = np.zeros(size), starts, before[starts]
        for step in range(lengths.max() + 1):
            chosen = actors.act(data.states[states], rewards, applied)
            known = (step <= lengths) & (states != UNKNOWN)
            actions[states[known]] = chosen[known]
            rows = starts + np.minimum(step, lengths - 1)
            rewards, applied = data.rewards[rows], flatten(data.actions)[rows].astype(float)
            states = np.where(step + 1 < lengths, rows + 1, data.next_rows[rows])
    # A stored next observation inside an episode is the following row, measured twice.
    twice = np.setdiff1d(np.flatnonzero(data.next_rows >= data.steps), data.last_rows)
    actions[data.next_rows[twice]] = actions[twice + 1]
    return actions
