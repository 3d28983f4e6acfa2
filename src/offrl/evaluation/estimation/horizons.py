"""How long a policy's episode may last, which logs often leave unsaid."""

from typing import NamedTuple

import numpy as np

from offrl.data.dataset import Dataset

LONGEST_EPISODE = 10_000
AT_LIMIT_SHARE = 0.02


class Horizon(NamedTuple):
    steps: int
    """The most."""
    is_open: bool
    """No episode met a time limit, so a policy might last longer than any of them."""
    flagged_step: int
    """Where a time limit is logged as a true ending, the index of that last step, and else -1."""
    unlimited: np.ndarray
    """For each number of steps, the chance that no time limit has come by then."""

    @classmethod
    def of(cls, data: Dataset) -> "Horizon":
        lengths, terminated = data.lengths[data.whole], data.terminated[data.whole]
        longest = int(lengths.max())
        # Kaplan and Meier's estimate: an episode that ended shows only that its limit came later.
        limits = np.bincount(lengths[~terminated], minlength=longest + 1)
        later = len(lengths) - np.bincount(lengths).cumsum()
        unlimited = np.cumprod(1 - limits / np.maximum(limits + later, 1))
        if not terminated[lengths == longest].all():
            return cls(longest, False, -1, unlimited)
        if (lengths == longest).sum() >= max(2, AT_LIMIT_SHARE * data.episodes):
            return cls(longest, False, longest - 1 if longest > 1 else -1, unlimited)
        declared = data.origin.max_episode_steps
        return cls(max(longest, min(declared or 0, LONGEST_EPISODE)), not declared, -1, unlimited)

    def per_episode(self, data: Dataset) -> np.ndarray:
        """One that had a true ending draws a limit from those of the others."""
        so_far = self.unlimited[np.minimum(data.lengths, len(self.unlimited)) - 1]
        levels = so_far * np.random.default_rng(0).random(data.episodes)
        drawn = np.searchsorted(-self.unlimited, -levels)
        limits = np.where(drawn < len(self.unlimited), drawn, self.steps)
        return np.where(data.terminated, np.maximum(limits, data.lengths), data.lengths)

    def closing_rows(self, data: Dataset) -> np.ndarray:
        """Per row, whether it meets the time limit, and is unlike other rows for that.

        It is then flagged as a true ending or shows no next state, and may hold a final payment.
        """
        is_last = np.zeros(data.steps, bool)
        is_last[data.last_rows[data.whole]] = True
        return (is_last & data.leads_nowhere) | (data.timesteps == self.flagged_step)
