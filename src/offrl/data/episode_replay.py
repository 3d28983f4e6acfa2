"""A replay of whole episodes in the networks' units, oldest first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np

from offrl.data.buffer import Buffer, on_device
from offrl.data.dataset import Dataset, Episode
from offrl.data.scaling import Scaling
from offrl.data.steps import Steps, padded

COLUMNS = ("replay.observations", "replay.actions", "replay.rewards")


@dataclass(frozen=True)
class EpisodeReplay:
    episodes: list[Episode]

    def newest(self, count: int) -> "EpisodeReplay":
        return EpisodeReplay(self.episodes[-count:])

    def adding(self, episodes: list[Episode], capacity: int) -> "EpisodeReplay":
        return EpisodeReplay(self.episodes + episodes).newest(capacity)

    @property
    def data(self) -> Dataset:
        return Dataset.from_episodes(self.episodes)

    def arrays(self) -> dict[str, np.ndarray]:
        columns = zip(*((x.observations, x.actions, x.rewards) for x in self.episodes), strict=True)
        return dict(zip(COLUMNS, map(np.concatenate, columns), strict=True)) | {
            "replay.lengths": np.array([len(each.rewards) for each in self.episodes]),
            "replay.terminated": np.array([each.terminated for each in self.episodes]),
        }

    @classmethod
    def stored(cls, arrays: Mapping[str, np.ndarray]) -> "EpisodeReplay | None":
        if "replay.lengths" not in arrays:
            return None
        cuts = arrays["replay.lengths"].cumsum()[:-1]
        ended = arrays.get("replay.terminated", np.zeros(len(cuts) + 1, bool)).tolist()
        parts = zip(*(np.split(arrays[name], cuts) for name in COLUMNS), ended, strict=True)
        return cls([Episode(x, y, paid, ends, not ends) for x, y, paid, ends in parts])


def unscaled(data: Dataset) -> Scaling:
    """For data that is in the networks' units already."""
    seen, limits = data.observations.shape[1], np.ones(data.actions.shape[1])
    return Scaling(np.arange(seen), np.zeros(seen), np.ones(seen), -limits, limits)


def replay_buffer(
    data: Dataset, rewards: np.ndarray, weights: np.ndarray, rows: int, horizon: int
) -> Buffer:
    """At a fixed size, so that new episodes need no compiling again."""
    steps = jax.tree.map(lambda array: padded(array, rows), Steps.scaled(data, unscaled(data)))
    buffer = Buffer.build(data, unscaled(data), rewards, weights, steps=on_device(steps))
    return replace(buffer, horizon=horizon)
