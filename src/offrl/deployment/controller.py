"""A policy and all its bookkeeping as one pure function, in the user's units."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.data.buffer import Windows
from offrl.data.familiarity import Familiarity
from offrl.data.steps import Rescaling
from offrl.policy import Episodes, Policy

BROKEN = 1e9
"""The unfamiliarity of an input that is not finite. NaN would pass a test such as `> 1`."""


@dataclass(frozen=True, eq=False)
class Controller:
    """Does what `fresh` would, with its state as one row of numbers that starts as zeros."""

    fresh: Episodes
    familiarity: Familiarity
    usual: np.ndarray
    """A logged observation, which has the values of the columns that never changed."""

    @property
    def policy(self) -> Policy:
        return self.fresh.policy

    @property
    def has_state(self) -> bool:
        remembers = self.fresh.first_memory is not None
        return bool(self.policy.about.spec.frame_shape or self.policy.algorithm.aim or remembers)

    @cached_property
    def _books(self) -> tuple[list[tuple[int, ...]], Any]:
        """The shape of each part of the state, and how they nest."""
        policy, fresh = self.policy, self.fresh
        windows = jax.tree.map(
            jnp.asarray, fresh.windows._replace(conditions=self._told(np.zeros(1)))
        )
        memory = jax.eval_shape(policy.algorithm.act, policy.actor, windows, fresh.memory)[1]
        counter = np.zeros(1)
        parts, nesting = jax.tree.flatten((list(windows[:5]), counter, counter, counter, memory))
        return [part.shape[1:] for part in parts], nesting

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self._books[0]))

    def without_state(self, observation: Array) -> tuple[Array, ...]:
        zeros = jnp.zeros((observation.shape[0], self.state_size))
        return self(observation, zeros[:, 0], zeros)[:2]

    def __call__(self, observation: Array, reward: Array, state: Array) -> tuple[Array, ...]:
        policy, about, count = self.policy, self.policy.about, observation.shape[0]
        shapes, nesting = self._books
        parts = jnp.split(state, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=1)
        unpacked = [x.reshape(count, *shape) for x, shape in zip(parts, shapes, strict=True)]
        history, step, earned, paid, memory = jax.tree.unflatten(nesting, unpacked)

        seen, unfamiliarity = self._standard(observation)
        is_sound = jnp.abs(reward) < jnp.inf
        unfamiliarity = jnp.where(is_sound | (step == 0), unfamiliarity, BROKEN)
        reward = about.reward.as_logged(jnp.where(is_sound & (step > 0), reward, 0))
        earned = earned + reward
        paid = paid + jnp.where(step > 0, about.reward.pay(reward, earned, False, jnp), 0)
        if about.spec.frame_shape:
            seen = jnp.concatenate([history[0][:, -1, 1:], seen[:, None]], axis=1)
        to_go = (float(self.fresh.return_to_go[0]) - paid) / about.reward_unit
        newest = (seen, 0 * history[1][:, -1], to_go, step, step * 0 + 1)
        history = [_shifted(old, new) for old, new in zip(history, newest, strict=True)]
        times, real = history[3].astype(jnp.int32), history[4] > 0
        windows = Windows(history[0], history[1], history[2], times, real, self._told(step))

        action, memory = policy.algorithm.act(policy.actor, windows, memory)
        if about.spec.discrete:
            action = jax.nn.one_hot(action.argmax(1), action.shape[1])
        history[1] = jnp.concatenate([history[1][:, :-1], action[:, None]], axis=1)
        kept = jax.tree.leaves((history, step + 1, earned, paid, memory))
        flat = [x.reshape(count, math.prod(s)) for x, s in zip(kept, shapes, strict=True)]
        state = jnp.concatenate(flat, axis=1)
        if about.layout.origin.endless:
            state = jnp.where(step[:, None] + 1 < about.spec.horizon, state, 0)
        return self._raw(action), unfamiliarity, state

    def _standard(self, observation: Array) -> tuple[Array, Array]:
        scaling, count = self.policy.scaling, observation.shape[0]
        if scaling.frame_shape:
            seen = (observation.astype(jnp.float32) - scaling.mean[None]) / scaling.deviation[0]
            return seen, self.familiarity(coarse(seen))
        flat, usual = observation.reshape(count, len(self.usual)), self.usual.astype(np.float32)
        is_sound = jnp.abs(flat) < jnp.inf
        flat = jnp.where(is_sound, flat, usual[None])
        seen = Rescaling.of_observations(scaling)(flat)
        # A column that never changed is unfamiliar once it has moved by about 1%.
        was_constant = ~np.isin(np.arange(len(usual)), scaling.columns)
        moved = jnp.abs(flat - usual[None]) * (100 / (np.abs(usual) + 0.1) * was_constant)[None]
        distance = jnp.maximum(self.familiarity(seen), jnp.minimum(moved.max(1), BROKEN))
        return seen, jnp.maximum(distance, jnp.where(is_sound, 0, BROKEN).max(1))

    def _told(self, step: Any) -> Array | None:
        guide = self.fresh.guide
        return None if guide is None else self.fresh.told(guide, step, jnp)

    def _raw(self, action: Array) -> Array:
        scaling, shape = self.policy.scaling, self.policy.about.layout.action_shape
        if scaling.discrete:
            return jnp.asarray(scaling.choices, jnp.int32)[action.argmax(1)]
        low, high = _inwards(scaling.action_low, scaling.action_high)
        middle, reach = (low + high) / 2, (high - low) / 2
        raw = jnp.minimum(jnp.maximum(middle[None] + reach[None] * action, low[None]), high[None])
        return raw.reshape(action.shape[0], *shape)


def coarse(frames: Any) -> Any:
    """Every so many pixels, as a row."""
    size = math.prod(frames.shape[1:])
    return frames.reshape(frames.shape[0], size)[:, :: size // 1000 * 2 + 1]


def _shifted(history: Array, newest: Array) -> Array:
    if history.shape[1] == 1:
        return newest[:, None]
    return jnp.concatenate([history[:, 1:], newest[:, None]], axis=1)


def _inwards(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The limits in single precision, never beyond the exact ones."""
    near_low, near_high = low.astype(np.float32), high.astype(np.float32)
    return (
        np.where(near_low < low, np.nextafter(near_low, near_high), near_low),
        np.where(near_high > high, np.nextafter(near_high, near_low), near_high),
    )
