"""Parameters together with their optimiser state, and the optimisers that methods share."""

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import equinox as eqx
import jax
import optax
from jaxtyping import Array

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


def rate_schedule(rate: float, schedule: Schedule, steps: int, warmup: int = 0) -> optax.Schedule:
    """A linear warm-up, multiplied by a constant or by a cosine that ends at 0."""
    decay = optax.cosine_decay_schedule(rate, steps, alpha=float(schedule == "constant"))
    return lambda step: decay(step) * jax.numpy.minimum((step + 1) / max(warmup, 1), 1.0)


def adam(rate: float, schedule: Schedule, steps: int) -> optax.GradientTransformation:
    return optax.adam(rate_schedule(rate, schedule, steps))
