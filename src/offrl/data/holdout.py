"""Choosing what training never sees. It depends on the data alone, so all runs share it."""

import numpy as np

from offrl.data.blocks import by_blocks
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.runtime.errors import OffrlError

FEWEST_EPISODES = 15
"""With fewer, none can be spared."""
TARGETS_OF_EACH_KIND, EPISODES_PER_TARGET_PAIR = 5, 10
FINGERPRINTED_STEPS, FINGERPRINTED_COLUMNS = 12, 16
LEVELS_PER_DEVIATION = 40
MOST_COPIES = 3
LOGS_SHARE = 0.2
"""Kept for estimating a policy's return, where there is no environment to play in."""


def spread_episodes(data: Dataset, share: float) -> np.ndarray:
    """Per episode, whether it is among a `share` spread evenly from low returns to high.

    The best is never among them, since it may be the only success.
    """
    held, whole = np.zeros(data.episodes, bool), np.flatnonzero(data.whole & ~data.is_copy)
    if share > 0 and len(whole) >= FEWEST_EPISODES:
        # Ties must not follow the log's order.
        shuffled = np.random.default_rng(0).permutation(whole)
        ranked = shuffled[np.argsort(data.returns[shuffled], kind="stable")][:-1]
        count = min(max(1, round(share * len(whole))), len(ranked))
        held[ranked[((np.arange(count) + 0.5) * len(ranked) / count).astype(int)]] = True
    return held


def scattered_rows(data: Dataset, share: float) -> np.ndarray:
    """Per row, whether it is among a random `share`. An episode's last step never is."""
    held = np.random.default_rng(0).random(data.steps) < share
    held[data.last_rows] = False
    return held


def target_episodes(data: Dataset) -> list[int]:
    """Those that the data sets aside, or else the five best and five at the median."""
    if data.origin.targets:
        return list(data.origin.targets)
    whole = np.flatnonzero(data.whole & ~data.is_copy)
    if len(whole) < EPISODES_PER_TARGET_PAIR:
        raise OffrlError(
            f"{data.origin.name} has {len(whole)} whole episodes, and holding out targets takes "
            f"{EPISODES_PER_TARGET_PAIR}. To train on all of them, add --set held_out=0."
        )
    ranked = whole[np.argsort(-data.returns[whole], kind="stable")]
    count = min(TARGETS_OF_EACH_KIND, len(whole) // EPISODES_PER_TARGET_PAIR)
    return [*ranked[:count].tolist(), *ranked[(len(whole) - count) // 2 :][:count].tolist()]


def with_copies(data: Dataset, held: np.ndarray) -> np.ndarray:
    """`held`, and their copies. Where a log has many, that is a task that repeats itself."""
    held = np.isin(data.originals, data.originals[held])
    if data.lengths.max() < FINGERPRINTED_STEPS:
        return held
    sums = (data.per_episode(flatten(x)[:, 0]) for x in (data.observations, data.actions))
    keys = np.column_stack([data.lengths, data.returns, *sums])
    _, kinds, copies = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    is_suspect = (copies[kinds] <= MOST_COPIES) & (data.lengths >= FINGERPRINTED_STEPS)
    return held | (is_suspect & np.isin(kinds, kinds[held]))


def fingerprints(data: Dataset, scaling: Scaling) -> np.ndarray:
    """Per row, a hash of the steps from there on. It is coarse, so that it survives rounding."""
    prime = np.uint64(0x9E3779B97F4A7C15)

    def hashed(seen: np.ndarray, taken: np.ndarray) -> np.ndarray:
        hashes, columns = np.zeros(len(seen), np.uint64), [*scaling.encode_actions(taken).T]
        if data.has_frames:
            columns += [seen.sum(axis=1, dtype=np.uint32)]
        else:
            first = np.unique(scaling.columns, return_index=True)[1][:FINGERPRINTED_COLUMNS]
            varying = zip(
                scaling.columns[first], scaling.mean[first], scaling.std[first], strict=True
            )
            columns += [((seen[:, n] - mean) / unit).clip(-1e9, 1e9) for n, mean, unit in varying]
        for column in columns:
            # The offset keeps round values away from the edge of a level.
            levels = np.floor(LEVELS_PER_DEVIATION * column + 0.382).astype(np.int64)
            hashes = hashes * prime + levels.view(np.uint64)
        return hashes ^ hashes >> np.uint64(29)

    hashes = by_blocks(hashed, flatten(data.observations), data.actions)
    found, goes_on, is_last = hashes.copy(), np.ones(data.steps, bool), np.zeros(data.steps, bool)
    is_last[data.last_rows] = True
    for lag in range(1, FINGERPRINTED_STEPS):
        goes_on &= ~np.roll(is_last, 1 - lag)
        found *= prime
        np.add(found[:-lag], hashes[lag:], out=found[:-lag], where=goes_on[:-lag])
    return found.view(np.int64)


def seen_fingerprints(data: Dataset, scaling: Scaling, held: np.ndarray) -> np.ndarray:
    """Enough to cover each episode that is not `held`."""
    prints, times = fingerprints(data, scaling), data.timesteps
    latest = data.per_row(np.maximum(data.lengths - FINGERPRINTED_STEPS, 0))
    kept = (times == latest) | ((times < latest) & (times % FINGERPRINTED_STEPS == 0))
    return np.setdiff1d(prints[kept], prints[data.per_row(held)])
