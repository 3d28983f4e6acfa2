"""An online agent's recent experience: a ring on the device, with a column per environment."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


class Experience(NamedTuple):
    """Arrays of shape (time, environment, ...). `ends` marks every kind of episode end."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminals: Any
    ends: Any


class Leaps(NamedTuple):
    """Transitions over several steps of one episode."""

    observations: Float[Array, "batch observation"]
    actions: Float[Array, "batch action"]
    rewards: Float[Array, " batch"]
    """The discounted sum along the way."""
    discounts: Float[Array, " batch"]
    """What the value of `next_observations` counts for; 0 after a true ending."""
    next_observations: Float[Array, "batch observation"]


class Replay(NamedTuple):
    ring: Experience
    written: Int[Array, ""]
    """Time steps added so far."""
    mean: Float[Array, " observation"]
    deviation: Float[Array, " observation"]
    reward_unit: Float[Array, ""]

    @classmethod
    def empty(cls, capacity: int, example: Experience) -> "Replay":
        ring = Experience(*(jnp.zeros((capacity, *x.shape[1:]), x.dtype) for x in example))
        size = example.observations.shape[-1]
        return cls(ring, jnp.int32(0), jnp.zeros(size), jnp.ones(size), jnp.float32(1))

    @partial(jax.jit, donate_argnums=0)
    def add(self, new: Experience) -> "Replay":
        times = (self.written + jnp.arange(len(new.rewards))) % len(self.ring.rewards)
        ring = Experience(*(old.at[times].set(x) for old, x in zip(self.ring, new, strict=True)))
        return self._replace(ring=ring, written=self.written + len(new.rewards))

    def leaps(self, size: int, length: int, discount: float, *, key: PRNGKeyArray) -> Leaps:
        """Up to `length` steps each, stopping at an episode's end or the newest step."""
        ring, (capacity, environments) = self.ring, self.ring.rewards.shape
        time_key, column_key = jax.random.split(key)
        oldest = jnp.maximum(self.written - capacity, 0)
        starts = jax.random.randint(time_key, (size,), oldest, self.written)
        columns = jax.random.randint(column_key, (size,), 0, environments)
        times = starts[:, None] + jnp.arange(length)[None]
        along = times % capacity, columns[:, None]
        stops = (ring.ends[along] | (times == self.written - 1)).astype(jnp.int32)
        taken = jnp.cumsum(stops, axis=1) == stops
        count = taken.sum(axis=1)
        first, last = (starts % capacity, columns), ((starts + count - 1) % capacity, columns)
        weights = jnp.where(taken, discount ** jnp.arange(length, dtype=jnp.float32)[None], 0)
        return Leaps(
            observations=self._standard(ring.observations[first]),
            actions=ring.actions[first],
            rewards=(weights * ring.rewards[along]).sum(axis=1) / self.reward_unit,
            discounts=jnp.where(ring.terminals[last], 0, discount ** count.astype(jnp.float32)),
            next_observations=self._standard(ring.next_observations[last]),
        )

    def _standard(self, observations: Array) -> Array:
        return (observations - self.mean[None]) / self.deviation[None]
