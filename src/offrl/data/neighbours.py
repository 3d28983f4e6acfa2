"""How near each logged state is to those of other moments, by a sample of reference states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling

SAME_MOMENT = 100
"""Steps of one episode this close in time are no evidence that a state is familiar."""
ROWS_AT_ONCE = 256
LEAST_RADIUS = 0.1
"""In standard deviations. Where states repeat exactly, the usual distance is 0."""


class References(NamedTuple):
    rows: Int[Array, " reference"]
    states: Float[Array, "reference observation"]

    @classmethod
    def drawn(
        cls, data: Dataset, scaling: Scaling, chances: np.ndarray, count: int
    ) -> "References":
        levels = (np.arange(count) + np.random.default_rng(0).random(count)) / count
        rows = np.searchsorted(chances.cumsum(), levels * chances.sum()).clip(0, data.steps - 1)
        return cls(jnp.asarray(rows), jnp.asarray(scaling.encode_observations(data.states[rows])))

    def nearest(self, states: Array, excluded: Array | bool = False) -> tuple[Array, Array]:
        """For each state, which reference is nearest, and how far. The distance has a gradient."""
        squares = jnp.square(self.states).sum(1)[None] - 2 * states @ self.states.T
        which = jnp.where(excluded, jnp.inf, squares).argmin(1)
        return which, jnp.sqrt(jnp.square(states - self.states[which]).sum(1) + 1e-12)

    def nearest_to_logged(
        self, data: Dataset, scaling: Scaling, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for the `wanted` rows of `data.states`, among references of other moments."""
        moments = np.arange(len(data.states))
        leads_on = data.next_rows >= data.steps
        moments[data.next_rows[leads_on]] = np.flatnonzero(leads_on)
        moments = moments[wanted].clip(0, data.steps - 1)
        first = moments - np.minimum(data.timesteps[moments], SAME_MOMENT)
        last = np.minimum(data.per_row(data.last_rows)[moments], moments + SAME_MOMENT)
        found = []
        for start in range(0, len(wanted), ROWS_AT_ONCE):
            part = np.arange(start, start + ROWS_AT_ONCE) % len(wanted)  # one shape, one program
            states = scaling.encode_observations(data.states[wanted[part]])
            found.append(jax.device_get(_nearest_outside(self, states, first[part], last[part])))
        which, distances = (np.concatenate(x)[: len(wanted)] for x in zip(*found, strict=True))
        return which, distances

    def radius(self, data: Dataset, scaling: Scaling, chances: np.ndarray, share: float) -> float:
        """The distance within which this `share` of the states lie, when drawn by `chances`."""
        rows = np.asarray(self.drawn(data, scaling, chances, 8191).rows)
        distances = self.nearest_to_logged(data, scaling, rows)[1]
        return max(float(np.quantile(distances, share)), LEAST_RADIUS)


@jax.jit
def _nearest_outside(
    references: References, states: Array, first: Array, last: Array
) -> tuple[Array, Array]:
    rows = references.rows[None]
    return references.nearest(states, (first[:, None] <= rows) & (rows <= last[:, None]))
