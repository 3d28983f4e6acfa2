"""The part of a training state that gives Q, which a policy keeps, and Q's units."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from offrl.algorithms.base import Algorithm, HasCritic, Spec
from offrl.runtime.storage import Arrays, named_arrays, restore


@partial(jax.jit, static_argnums=0)
def compiled_q(critic: HasCritic, state: Any, observations: Any, actions: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):  # as in acting, so that devices agree
        return critic.q(state, observations, actions)


def critic_arrays(algorithm: Algorithm, state: Any, spec: Spec) -> Arrays:
    """Those that Q reads. None if it needs past steps, or is a V that ignores the action."""
    critic, part = algorithm.critic_of(state)
    if critic is None or spec.memory or spec.frame_shape:
        return {}
    rows = (jax.ShapeDtypeStruct((1, n), "f") for n in (spec.observation_size, spec.action_size))
    *is_read, _, reads_action = dce_jaxpr(compiled_q.trace(critic, part, *rows).jaxpr.jaxpr, True)[
        1
    ]
    read = {id(leaf) for leaf, is_so in zip(jax.tree.leaves(part), is_read, strict=True) if is_so}
    kept = jax.tree.map(lambda leaf: leaf if reads_action and id(leaf) in read else None, state)
    return {name: array.copy() for name, array in named_arrays(kept, "critic").items()}


def restored_critic(algorithm: Algorithm, arrays: Arrays, spec: Spec) -> tuple[Any, Any]:
    """As `critic_of`. What Q never reads is filled with ones."""
    shapes = jax.eval_shape(lambda: algorithm.init(jax.random.key(0), spec))
    filled = named_arrays(jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes), "critic")
    return algorithm.critic_of(restore(shapes, filled | arrays, "critic"))


def logged_units(
    critic: HasCritic, unit: float, can_end: bool, ends_at_goal: bool
) -> tuple[float, float] | None:
    """The factor and the offset that turn Q into a discounted sum of the rewards as logged.

    A shift of the rewards adds to Q for as long as the episode lasts. That is known if it never
    ends, or if its one reward is the ending itself.
    """
    for_ever = float(critic.shaped(0.0)) / (1 - critic.discount)
    if for_ever and can_end and not ends_at_goal:
        return None
    factor = 1 / (critic.reward_factor / unit - can_end * critic.discount * for_ever)
    return factor, -factor * for_ever
