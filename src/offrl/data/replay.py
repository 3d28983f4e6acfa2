"""An online agent's recent experience: a ring on the device, with a column per environment."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from offrl.data.segments import Batch


class Experience(NamedTuple):
    """Arrays of shape (time, environment, ...). `ends` marks every kind of episode end."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminals: Any
    ends: Any


class Replay(NamedTuple):
    ring: Experience
    written: Int[Array, ""]
    """Time steps added so far."""
    mean: Float[Array, " observation"]
    std: Float[Array, " observation"]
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

    @property
    def held_out(self) -> None:
        return None

    def draw(self, size: int, key: PRNGKeyArray) -> Int[Array, " batch"]:
        """A row counts along one environment's column, from the oldest step that is kept."""
        (capacity, environments), (time_key, key) = self.ring.rewards.shape, jax.random.split(key)
        ages = jax.random.randint(time_key, (size,), 0, jnp.minimum(self.written, capacity))
        return capacity * jax.random.randint(key, (size,), 0, environments) + ages

    def bounds(self, rows: Array) -> tuple[Array, Array]:
        """Up to the newest step. Episodes' ends show in `continues`."""
        capacity = len(self.ring.rewards)
        return rows, rows // capacity * capacity + jnp.minimum(self.written, capacity) - 1

    def at(self, rows: Array) -> Batch:
        ring, capacity = self.ring, len(self.ring.rewards)
        places = (rows + jnp.maximum(self.written - capacity, 0)) % capacity, rows // capacity
        return Batch(
            observations=self._standard(ring.observations[places]),
            actions=ring.actions[places],
            rewards=ring.rewards[places] / self.reward_unit,
            terminals=ring.terminals[places].astype(jnp.float32),
            next_observations=self._standard(ring.next_observations[places]),
            continues=1 - ring.ends[places].astype(jnp.float32),
        )

    def _standard(self, observations: Array) -> Array:
        mean, std = (jnp.broadcast_to(x, observations.shape) for x in (self.mean, self.std))
        return (observations - mean) / std
