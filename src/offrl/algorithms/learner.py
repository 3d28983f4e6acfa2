"""Parameters together with their optimiser state, and the optimisers that methods share."""

import math
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

Net = TypeVar("Net")
Optimiser: TypeAlias = optax.GradientTransformation
Schedule = Literal["constant", "cosine"]


class Learner(eqx.Module, Generic[Net]):
    """A network, `net`, together with the state of its optimiser."""

    net: Net
    optimiser_state: optax.OptState

    @classmethod
    def start(cls, net: Net, optimiser: Optimiser) -> "Learner[Net]":
        """A learner that has taken no step. `optimiser` is any of Optax's."""
        return cls(net, optimiser.init(net))

    def descend(
        self, loss: Callable[..., tuple[Array, Any]], optimiser: Optimiser, *arguments: Any
    ) -> "tuple[Learner[Net], Array, Any]":
        """One step down `loss(net, *arguments)`, which returns a number and anything else.

        It gives the new learner, and both of those.
        """
        (value, extra), gradients = jax.value_and_grad(loss, has_aux=True)(self.net, *arguments)
        changes, optimiser_state = optimiser.update(gradients, self.optimiser_state, self.net)
        return Learner(optax.apply_updates(self.net, changes), optimiser_state), value, extra


class PolicyState(NamedTuple):
    """The state of a method that trains one network."""

    policy: Learner

    @property
    def actor(self) -> Any:
        return self.policy.net


def rate_schedule(rate: float, schedule: Schedule, steps: float, warmup: int = 0) -> optax.Schedule:
    """A linear warm-up, multiplied by a constant or by a cosine that ends at 0."""

    def at(step: Any) -> Array:
        cosine = 0.5 * (1 + jnp.cos(jnp.pi * jnp.minimum(step, steps) / steps))
        rising = jnp.minimum((step + 1) / max(warmup, 1), 1.0)
        return rate * (cosine if schedule == "cosine" else 1.0) * rising

    return at


def adam(rate: float, schedule: Schedule, steps: float) -> Optimiser:
    """Adam, at a rate that is "constant" or falls along a "cosine" to 0 over `steps`."""
    return optax.adam(rate_schedule(rate, schedule, steps))


def with_fresh_schedules(state: Any) -> Any:
    """Each learning rate starts its course again. The optimisers keep their moments."""

    def is_schedule(node: Any) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    def fresh(node: Any) -> Any:
        return node._replace(count=jnp.zeros_like(node.count)) if is_schedule(node) else node

    return jax.tree.map(fresh, state, is_leaf=is_schedule)


def dual_ascent(
    log_multiplier: Learner[Array],
    violation: Array,
    optimiser: Optimiser,
    *,
    in_log: bool = True,
    limits: tuple[float, float] = (-math.inf, math.inf),
) -> Learner[Array]:
    """A Lagrange multiplier grows while its constraint is violated, and shrinks otherwise.

    Papers differ in whether the violation pulls on the multiplier or, `in_log`, on its logarithm.
    """
    moved, _, _ = log_multiplier.descend(
        lambda log: (-(log if in_log else jnp.exp(log)) * violation, None), optimiser
    )
    return Learner(moved.net.clip(*limits), moved.optimiser_state)


def polyak(target: Net, trained: Net, rate: float | Array) -> Net:
    """The target network, moved a share `rate` of the way to the trained one."""
    return optax.incremental_update(trained, target, rate)
