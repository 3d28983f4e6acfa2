"""The one batch type, and the one sampler of consecutive steps that fills it."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

ABSENT: Any = None


class Batch(NamedTuple):
    """Single steps, or segments with time as the second axis. What is not read is never gathered.

    A policy's history has the first six fields.
    """

    observations: Float[Array, "*step observation"]
    """Standardised."""
    actions: Float[Array, "*step action"]
    """In [-1, 1], or one-hot rows if they are discrete."""
    returns_to_go: Float[Array, " *step"] = ABSENT
    """The undiscounted sum of the rewards from this step to its episode's end."""
    timesteps: Int[Array, " *step"] = ABSENT
    """The step's place in its episode."""
    mask: Bool[Array, " *step"] = ABSENT
    """False for padding, which is zeros."""
    conditions: Float[Array, "*step condition"] = ABSENT
    """In place of a return: a goal, or a statistic of each step's future."""
    rewards: Float[Array, " *step"] = ABSENT
    """Under the run's reward scheme, divided by the method's `reward_unit`."""
    terminals: Float[Array, " *step"] = ABSENT
    """1 at a true ending, and never at a time limit."""
    next_observations: Float[Array, "*step observation"] = ABSENT
    """Where the step led. They are known only in the rows that `has_target` gives."""
    next_actions: Float[Array, "*step action"] = ABSENT
    """The logged action of the following step."""
    continues: Float[Array, " *step"] = ABSENT
    """1 where the episode has another step to learn from, and so `next_actions` means something."""
    rows: Int[Array, " *step"] = ABSENT
    """The step's row in the dataset, by which to index the buffer's `extras`."""


class Store(Protocol):
    """Logged steps, or an online agent's replay."""

    @property
    def held_out(self) -> Array | None:
        """Per row, where single steps are kept from training."""

    def at(self, rows: Array) -> Batch: ...

    def bounds(self, rows: Array) -> tuple[Array, Array]:
        """The first and the last row that a segment through each may reach."""


def segments(store: Store, anchors: Array, offsets: Array, *, forward: bool = False) -> Batch:
    """The steps at ascending `offsets` from each anchor, which may differ by anchor.

    Steps outside the anchor's episode, or beyond a held-out row, are padding. With `forward`, so
    are those before the anchor.
    """
    offsets, (first, last) = jnp.atleast_2d(offsets), store.bounds(anchors)
    wanted = anchors[:, None] + offsets
    rows = wanted.clip((anchors if forward else first)[:, None], last[:, None])
    mask = rows == wanted
    if store.held_out is not None:
        held = store.held_out[rows]
        mask &= ~held & (held.cumsum(1) == (held & (offsets <= 0)).sum(1, keepdims=True))

    def padded(values: Array) -> Array:
        return masked(mask, values)

    return jax.tree.map(padded, store.at(rows))._replace(mask=mask)


def n_step(segment: Batch, discount: float) -> Batch:
    """Each segment as one transition, up to its first ending, with its rewards summed.

    An ending may be a chance. `terminals` takes in the further discounts, so the usual
    one-step backup is the n-step one.
    """
    stops = (segment.continues * (1 - segment.terminals) == 0).astype(jnp.int32)
    taken = segment.mask & (stops.cumsum(1) == stops)
    kept = jnp.cumprod(discount * (1 - segment.terminals[:, :-1]), axis=1)
    discounts = jnp.where(taken, jnp.pad(kept, ((0, 0), (1, 0)), constant_values=1), 0)
    last = jnp.arange(len(taken)), taken.sum(1) - 1
    return jax.tree.map(lambda values: values[last], segment)._replace(
        observations=segment.observations[:, 0],
        actions=segment.actions[:, 0],
        rewards=(discounts * segment.rewards).sum(1),
        terminals=1 - discounts[last] * (1 - segment.terminals[last]),
    )


def masked(kept: Array, values: Array) -> Array:
    return jnp.where(jnp.expand_dims(kept, range(kept.ndim, values.ndim)), values, 0)
