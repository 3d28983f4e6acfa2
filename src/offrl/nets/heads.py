"""What a sequence model makes of each step's features. Calling an action head gives its action."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from offrl.nets.actors import choice_log_density, normal_log_density, squashed, squashed_log_density
from offrl.nets.layers import Linear

LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION = -5.0, 2.0

Features = Float[Array, "*step width"]
Actions = Float[Array, "*step action"]


class DeterministicHead(eqx.Module):
    linear: Linear

    def __call__(self, features: Features) -> Actions:
        return jnp.tanh(self.linear(features))

    def error(self, features: Features, actions: Actions) -> Float[Array, " *step"]:
        return jnp.square(self(features) - actions).mean(-1)


class CategoricalHead(eqx.Module):
    """Gives each discrete action a score, its log probability up to a constant."""

    linear: Linear

    def __call__(self, features: Features) -> Actions:
        return self.linear(features)

    def error(self, features: Features, actions: Actions) -> Float[Array, " *step"]:
        return -choice_log_density(self(features), actions)

    def sample(self, features: Features, noise: Actions) -> Actions:
        """Scores whose highest is a sampled action, from standard normal `noise`."""
        return self(features) - jnp.log(-jax.scipy.special.log_ndtr(noise))

    def entropy(self, features: Features, noise: Actions) -> Float[Array, " *step"]:
        return self.error(features, jax.nn.softmax(self(features)))


class GaussianHead(eqx.Module):
    """The tanh of a Gaussian. Its linear map has two outputs per action."""

    linear: Linear

    def __call__(self, features: Features) -> Actions:
        return jnp.tanh(self.gaussian(features)[0])

    def gaussian(self, features: Features) -> tuple[Actions, Actions]:
        mean, raw = jnp.split(self.linear(features), 2, axis=-1)
        span = HIGHEST_LOG_DEVIATION - LOWEST_LOG_DEVIATION
        return mean, LOWEST_LOG_DEVIATION + span * (jnp.tanh(raw) + 1) / 2

    def error(self, features: Features, actions: Actions) -> Float[Array, " *step"]:
        return -squashed_log_density(*self.gaussian(features), actions)

    def sample(self, features: Features, noise: Actions) -> Actions:
        """From standard normal `noise`."""
        return squashed(*self.gaussian(features), noise)[0]

    def entropy(self, features: Features, noise: Actions) -> Float[Array, " *step"]:
        """Estimated from one sample."""
        return -squashed(*self.gaussian(features), noise)[1]


class SteadyGaussianHead(eqx.Module):
    """A Gaussian around a tanh mean, with a deviation that does not depend on the features."""

    mean: DeterministicHead
    raw_deviation: Float[Array, " action"]

    def __call__(self, features: Features) -> Actions:
        return self.mean(features)

    @property
    def log_deviation(self) -> Array:
        return self.raw_deviation.clip(LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION)

    def error(self, features: Features, actions: Actions) -> Float[Array, " *step"]:
        log_deviation = jnp.broadcast_to(self.log_deviation, actions.shape)
        standard = (actions - self(features)) * jnp.exp(-log_deviation)
        return -normal_log_density(standard, log_deviation).sum(-1)

    def entropy(self, features: Features, noise: Actions) -> Float[Array, " *step"]:
        return jnp.full(
            noise.shape[:-1], -normal_log_density(jnp.ones(()), self.log_deviation).sum()
        )


class ReturnHead(eqx.Module):
    """Predicts the return-to-go; as a probability, if that is always 0 or 1."""

    linear: Linear
    binary: bool = eqx.field(static=True)

    def __call__(self, features: Features) -> Float[Array, " *step"]:
        output = self.linear(features)[..., 0]
        return jax.nn.sigmoid(output) if self.binary else output

    def loss(self, features: Features, returns_to_go: Array) -> Float[Array, " *step"]:
        output = self.linear(features)[..., 0]
        if self.binary:
            return optax.sigmoid_binary_cross_entropy(output, returns_to_go)
        return jnp.square(output - returns_to_go)
