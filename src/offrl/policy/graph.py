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
        self.inputs = ["observation", *["applied"] * bool(controller.plant)]
        if controller.needs_rewards if controller.plant else remembers or algorithm.conditioning:
            self.inputs.append("reward")
        self.has_state = len(self.inputs) > 1
        self.inputs += ["state"] * self.has_state

    def __call__(self, *tensors: Array) -> tuple[Array, ...]:
        """In the order of `inputs`."""
        given = dict(zip(self.inputs, tensors, strict=True))
        zeros = jnp.zeros((tensors[0].shape[0], sum(self.sizes)))
        reward, row = given.get("reward", zeros[:, 0]), given.get("state", zeros)
        return self._step(tensors[0], reward, row, given.get("applied"))[: 2 + self.has_state]

    def _step(
        self, observation: Array, reward: Array, row: Array, applied: Array | None
    ) -> tuple[Array, ...]:
        """The action, its unfamiliarity and the next row. One that is not finite starts afresh."""
        count, damage = row.shape[0], jnp.where(abs(row) < jnp.inf, 0, BROKEN).max(1)
        columns = jnp.split(jnp.where(damage[:, None] > 0, 0, row), np.cumsum(self.sizes)[:-1], 1)
        parts: list[Any] = [
            x.reshape(count, *part.shape[1:]).astype(part.dtype)
            for x, part in zip(columns, self.parts, strict=True)
        ]
        action, state = self.controller.step(
            jax.tree.unflatten(self.nesting, parts), observation, reward, None, applied
        )
        score = jnp.maximum(self.controller.unfamiliarity(state, observation, reward), damage)
        kept = zip(jax.tree.leaves(state), self.sizes, strict=True)
        flat = [x.astype(jnp.float32).reshape(count, size) for x, size in kept]
        return action, score, jnp.concatenate(flat, axis=1)
