"""A replay of whole episodes in the networks' units, oldest first."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset, Episode
from offrl.data.scaling import Scaling

Steps = tuple[np.ndarray, np.ndarray, np.ndarray]
"""An episode's observations, actions and rewards."""
COLUMNS = ("replay.observations", "replay.actions", "replay.rewards")


@dataclass(frozen=True)
class EpisodeReplay:
    episodes: list[Steps]

    def newest(self, count: int) -> "EpisodeReplay":
        return EpisodeReplay(self.episodes[-count:])

    def adding(self, episodes: list[Steps], capacity: int) -> "EpisodeReplay":
        return EpisodeReplay(self.episodes + episodes).newest(capacity)

    def buffer(self, capacity: int, horizon: int, reward_unit: float) -> Buffer:
        """Returns-to-go are summed from the rewards received, whatever had been asked for."""
        data = Dataset.from_episodes([Episode(*each, False, True) for each in self.episodes])
        observation, action = data.observations.shape[1], np.ones(data.actions.shape[1])
        same = Scaling(
            np.arange(observation), np.zeros(observation), np.ones(observation), -action, action
        )
        buffer = Buffer.build(data, same, data.rewards / reward_unit, np.ones(data.steps, bool))
        return buffer.padded(capacity * horizon, horizon)

    def arrays(self) -> dict[str, np.ndarray]:
        joined = map(np.concatenate, zip(*self.episodes, strict=True))
        lengths = np.array([len(rewards) for _, _, rewards in self.episodes])
        return dict(zip(COLUMNS, joined, strict=True)) | {"replay.lengths": lengths}

    @classmethod
    def stored(cls, arrays: Mapping[str, np.ndarray]) -> "EpisodeReplay | None":
        if "replay.lengths" not in arrays:
            return None
        cuts = arrays["replay.lengths"].cumsum()[:-1]
        observations, actions, rewards = (np.split(arrays[name], cuts) for name in COLUMNS)
        return cls(list(zip(observations, actions, rewards, strict=True)))
