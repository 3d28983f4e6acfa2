"""A controller as a function of plain tensors, with its state as one row of numbers."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.data.familiarity import BROKEN
from offrl.policy.controller import Controller


class Graph:
    def __init__(self, controller: Controller) -> None:
        policy, start = controller.policy, controller.start(1)
        observation = np.zeros((1, *policy.about.layout.observation_shape), np.float32)
        self.controller = replace(controller, xp=jnp)
        later = jax.eval_shape(self.controller.step, start, observation, np.zeros(1))[1]
        self.parts, self.nesting = jax.tree.flatten(later)
        self.sizes = [math.prod(part.shape) for part in self.parts]
        algorithm, has_frames = policy.algorithm, bool(policy.about.spec.frame_shape)
        remembers = later.memory is not None or has_frames or algorithm.history > 1
        self.has_state = remembers or algorithm.conditioning is not None

    def without_state(self, observation: Array) -> tuple[Array, ...]:
        zeros = jnp.zeros((observation.shape[0], sum(self.sizes)))
        return self.with_state(observation, zeros[:, 0], zeros)[:2]

    def with_state(self, observation: Array, reward: Array, row: Array) -> tuple[Array, ...]:
        """The action, its unfamiliarity and the next row. One that is not finite starts afresh."""
        count, damage = row.shape[0], jnp.where(abs(row) < jnp.inf, 0, BROKEN).max(1)
        columns = jnp.split(jnp.where(damage[:, None] > 0, 0, row), np.cumsum(self.sizes)[:-1], 1)
        parts: list[Any] = [
            x.reshape(count, *part.shape[1:]).astype(part.dtype)
            for x, part in zip(columns, self.parts, strict=True)
        ]
        action, state = self.controller.step(
            jax.tree.unflatten(self.nesting, parts), observation, reward
        )
        score = jnp.maximum(self.controller.unfamiliarity(state, observation, reward), damage)
        kept = zip(jax.tree.leaves(state), self.sizes, strict=True)
        flat = [x.astype(jnp.float32).reshape(count, size) for x, size in kept]
        return action, score, jnp.concatenate(flat, axis=1)
