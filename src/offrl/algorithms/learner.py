"""Parameters together with their optimiser state, and the optimisers that methods share."""

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from offrl.algorithms.base import Positive, Trainable

Net = TypeVar("Net")
Schedule = Literal["constant", "cosine"]


class Learner(eqx.Module, Generic[Net]):
    net: Net
    optimiser_state: optax.OptState

    @classmethod
    def start(cls, net: Net, optimiser: optax.GradientTransformation) -> "Learner[Net]":
        return cls(net, optimiser.init(net))

    def descend(
        self, loss: Callable[[Net], tuple[Array, Any]], optimiser: optax.GradientTransformation
    ) -> "tuple[Learner[Net], Array, Any]":
        """One step down `loss`: the new learner, the loss, and whatever else `loss` returned."""
        (value, extra), gradients = jax.value_and_grad(loss, has_aux=True)(self.net)
        changes, optimiser_state = optimiser.update(gradients, self.optimiser_state, self.net)
        return Learner(optax.apply_updates(self.net, changes), optimiser_state), value, extra


def rate_schedule(rate: float, schedule: Schedule, steps: float, warmup: int = 0) -> optax.Schedule:
    """A linear warm-up, multiplied by a constant or by a cosine that ends at 0."""

    def at(step: Any) -> Array:
        cosine = 0.5 * (1 + jnp.cos(jnp.pi * jnp.minimum(step, steps) / steps))
        rising = jnp.minimum((step + 1) / max(warmup, 1), 1.0)
        return rate * (cosine if schedule == "cosine" else 1.0) * rising

    return at


def adam(rate: float, schedule: Schedule, steps: float) -> optax.GradientTransformation:
    return optax.adam(rate_schedule(rate, schedule, steps))


class WithAdam(Trainable):
    """A method whose networks all share one learning rate."""

    learning_rate: Positive = 3e-4
    """Adam's learning rate."""
    schedule: Schedule = "constant"
    """The learning rate's course: constant, or cosine to 0."""

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return adam(self.learning_rate, self.schedule, self.steps)
