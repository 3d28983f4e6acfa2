"""Drawing the better episodes more often.

An episode of return G weighs exp(min(G − G*, 0) / T). G* is a high return that the data shows well,
and T grows with the spread of returns and with what luck alone can add to one. Neither a unit of
the rewards nor, where episodes have one length, an offset changes the weights.
"""

from collections.abc import Iterator

import numpy as np

from offrl.algorithms.conditioning import supported_target
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset

LUCK = 5.0
"""How much more a difference within episodes counts towards T than one between them."""
JACKPOTS = 3.0
GOOD_EPISODES_PER_GROUP = 5
LEAST_LOG_WEIGHT = -30.0
FEW_OUTCOMES, FAILURE_LOG_WEIGHT = 5, -4.0
"""With so few returns, a failure says little of its steps, and the way may lead through them."""


def return_weights(
    data: Dataset,
    rewards: np.ndarray,
    held_out: np.ndarray,
    temperature: float,
    *,
    ignore_jackpots: bool = False,
) -> np.ndarray:
    """Per row, its episode's weight. Transitions in no order all weigh the same.

    With `ignore_jackpots`, a lead that one step's reward could give counts for little.
    """
    ranked = np.flatnonzero(data.whole & ~held_out[data.last_rows])
    if data.is_loose or not ranked.size:
        return np.ones(data.steps)
    rewards = rewards.astype(np.float64)
    if data.is_bandit:  # one reward is mostly luck, and any curve in the weights would seek risk
        return (rewards - rewards.min()) / (np.ptp(rewards) or 1) + temperature
    returns, lengths = data.per_episode(rewards)[ranked], data.lengths[ranked]
    if not data.terminals.any() and np.ptp(lengths):  # then no policy decided those lengths
        returns *= np.average(lengths, weights=lengths) / lengths
    high = supported_target(returns, lengths)
    low = np.quantile(returns, 0.02, weights=lengths, method="inverted_cdf")
    luck = _variation_within_episodes(data, rewards) * np.average(lengths, weights=lengths)
    rounding = 1e-7 * np.abs(returns).max() or 1.0
    scale = temperature * (high - low + LUCK * luck) + rounding
    if ignore_jackpots:
        scale += JACKPOTS * np.ptp(rewards)
    # An episode from a hard start is held only against others from there.
    best = np.full(len(ranked), high)
    if not data.has_frames:
        size = GOOD_EPISODES_PER_GROUP / np.mean(returns >= high)
        for group in _groups(_starts(data)[ranked], np.arange(len(ranked)), size):
            best[group] = min(high, returns[group].max())
    logs = np.full(data.episodes, LEAST_LOG_WEIGHT)
    least = FAILURE_LOG_WEIGHT if len(np.unique(returns)) <= FEW_OUTCOMES else LEAST_LOG_WEIGHT
    logs[ranked] = ((returns - best) / scale).clip(least, 0)
    return data.per_row(np.exp(logs))


def mixed_with_uniform(weights: np.ndarray, usable: np.ndarray, share: float) -> np.ndarray:
    """The chance of each `usable` row, when a `share` of the draws go by `weights`."""
    weights = weights * usable
    return share * weights / (weights.sum() or 1) + (1 - share) * usable / (usable.sum() or 1)


def _variation_within_episodes(data: Dataset, rewards: np.ndarray) -> float:
    """Of the rewards, without each episode's last, which may be its whole return."""
    inner = np.ones(data.steps, bool)
    inner[data.last_rows] = False
    means = data.per_episode(rewards * inner) / np.maximum(data.lengths - 1, 1)
    return float(np.abs(rewards - data.per_row(means)).sum(where=inner) / data.steps)


def _starts(data: Dataset) -> np.ndarray:
    observations = flatten(data.observations)
    sample = thinned(observations)
    std = np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0, dtype=np.float64), np.inf)
    return observations[data.offsets[:-1]] / std


def _groups(points: np.ndarray, members: np.ndarray, size: float) -> Iterator[np.ndarray]:
    """Neighbours, by halving along the widest column while each half has at least `size`."""
    own = points[members]
    spread = own.std(axis=0) * (np.ptp(own, axis=0) > 0)
    if len(members) < 2 * size or not spread.any():
        yield members
        return
    values = own[:, spread.argmax()]
    ordered = np.sort(values)
    # Equal starts stay together, or else the order of the log would make the groups.
    cuts = np.flatnonzero(ordered[1:] > ordered[:-1]) + 1
    cut = cuts[np.abs(cuts - len(members) / 2).argmin()]
    if min(cut, len(members) - cut) < size / 2:
        yield members
        return
    for half in (values < ordered[cut], values >= ordered[cut]):
        yield from _groups(points, members[half], size)
