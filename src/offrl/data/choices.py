"""The discrete parts of an action as networks see them, and which of their values are allowed.

A sole discrete action is a one-hot row. Beside other actions, a switch is one number, −1 or 1, and
a choice of more values has such a number for each. Any continuous method can then learn them, and
acting takes the allowed value with the highest score.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FORBIDDEN = -1e9
ALWAYS = -1


@dataclass(frozen=True)
class Choice:
    start: int
    stop: int
    masks: tuple[int, ...]
    """For each value, the observation column that is above 0 where it is allowed, or `ALWAYS`."""

    @property
    def is_masked(self) -> bool:
        return max(self.masks) != ALWAYS

    def allowed(self, observations: Any, xp: Any = np) -> Any:
        columns = np.array(self.masks)
        return xp.where((columns == ALWAYS)[None], 1.0, observations[:, columns.clip(0)]) > 0

    def scores(self, actions: Any, observations: Any, xp: Any) -> Any:
        own = actions[:, self.start : self.stop]
        own = own if own.shape[1] == len(self.masks) else xp.concatenate([-own, own], 1)
        return xp.where(self.allowed(observations, xp), own, FORBIDDEN) if self.is_masked else own


@jax.tree_util.register_static
@dataclass(frozen=True)
class Choices:
    parts: tuple[Choice, ...] = ()
    is_sole: bool = False

    def hardened(self, actions: Any, observations: Any, xp: Any = jnp) -> Any:
        """`actions` with each discrete part at its best allowed value."""
        pieces, done = [], 0
        for part in self.parts:
            rows = np.eye(len(part.masks), dtype="f")[:, part.start - part.stop :]
            best = part.scores(actions, observations, xp).argmax(1)
            pieces += [actions[:, done : part.start]] if part.start > done else []
            pieces.append(xp.asarray(rows if self.is_sole else 2 * rows - 1)[best])
            done = part.stop
        pieces += [actions[:, done:]] if done < actions.shape[1] else []
        return xp.concatenate(pieces, 1) if len(pieces) > 1 else pieces[0]

    def restricted(self, scores: Any, observations: Any) -> Any:
        """A sole discrete action's scores, with those that are not allowed out of the running."""
        return self.parts[0].scores(scores, observations, jnp) if self.parts else scores
