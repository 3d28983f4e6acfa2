"""How long a policy's episode may last, which logs often leave unsaid."""

from typing import NamedTuple

import numpy as np

from offrl.data.dataset import Dataset

LONGEST_EPISODE = 10_000
AT_LIMIT_SHARE = 0.02


class Horizon(NamedTuple):
    steps: int
    """For episodes that had a true ending. The others keep their own lengths."""
    is_open: bool
    """No episode met a time limit, so a policy might last longer than any of them."""
    flagged_step: int
    """Where a time limit is logged as a true ending, the index of that last step, and else -1."""

    @classmethod
    def of(cls, data: Dataset) -> "Horizon":
        longest = int(data.lengths[data.whole].max())
        at_longest = data.lengths == longest
        is_limit = at_longest.sum() >= max(2, AT_LIMIT_SHARE * data.episodes)
        if is_limit and data.terminated[at_longest].all():
            return cls(longest, False, longest - 1 if longest > 1 else -1)
        if not data.terminated[at_longest].all():
            return cls(longest, False, -1)
        declared = data.origin.max_episode_steps
        return cls(max(longest, min(declared or 0, LONGEST_EPISODE)), not declared, -1)

    def per_episode(self, data: Dataset) -> np.ndarray:
        return np.where(data.terminated, np.maximum(self.steps, data.lengths), data.lengths)
