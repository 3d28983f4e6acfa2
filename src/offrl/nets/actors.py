"""The one family of action distributions, for whole policies and for a sequence model's head.

Calling one gives its deterministic action in [-1, 1], or a score for each discrete action. `error`
is its cloning loss for each example, and `noise` is always standard normal.
"""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.nets.frames import Inputs, Network, network

LOWEST_LOG_STD, HIGHEST_LOG_STD = -5.0, 2.0

Features = Float[Array, "*step feature"]
Actions = Float[Array, "*step action"]
PerStep = Float[Array, " *step"]
Hidden = Sequence[int]


def normal_log_prob(standard: Array, log_std: Array) -> Array:
    return -0.5 * jnp.square(standard) - log_std - 0.5 * math.log(2 * math.pi)


def squashed(mean: Array, log_std: Array, noise: Array) -> tuple[Actions, PerStep]:
    """tanh(mean + std · noise) and its log density. `noise` may have a first axis of draws."""
    mean, log_std = (jnp.broadcast_to(each, noise.shape) for each in (mean, log_std))
    raw = mean + jnp.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    return jnp.tanh(raw), (normal_log_prob(noise, log_std) - log_slope).sum(-1)


def squashed_log_prob(mean: Array, log_std: Array, actions: Actions) -> PerStep:
    raw = jnp.arctanh(actions.clip(-1 + 1e-5, 1 - 1e-5))
    return squashed(mean, log_std, (raw - mean) * jnp.exp(-log_std))[1]


def gaussian_loss(values: Array, mean: Array, log_std: Array) -> Array:
    """The negative log density times the standard deviation (β-NLL, Seitzer et al., 2022).

    The plain likelihood gives up on what is hard to predict, and that is where it matters.
    """
    surprise = jnp.square((values - mean) * jnp.exp(-log_std)) / 2 + log_std
    return surprise * jax.lax.stop_gradient(jnp.exp(log_std))


class CategoricalActor(eqx.Module):
    """A distribution over discrete actions. Calling it gives their logits."""

    net: Network

    def __init__(self, inputs: Inputs, hidden: Hidden, actions: int, *, key: PRNGKeyArray) -> None:
        self.net = network(inputs, hidden, actions, key=key)

    def __call__(self, features: Features) -> Actions:
        return self.net(features)

    def error(self, features: Features, actions: Actions) -> PerStep:
        """The cross-entropy of each example."""
        return -(jax.nn.log_softmax(self(features)) * actions).sum(-1)

    def entropy(self, features: Features, noise: Actions) -> PerStep:
        return self.error(features, jax.nn.softmax(self(features)))

    def explore(self, features: Features, noise: Actions) -> Actions:
        """Scores whose highest is a sampled action."""
        return self(features) - jnp.log(-jax.scipy.special.log_ndtr(noise))


class DeterministicActor(eqx.Module):
    """An MLP with a tanh. Calling it gives the actions."""

    net: Network

    def __init__(self, inputs: Inputs, hidden: Hidden, actions: int, *, key: PRNGKeyArray) -> None:
        self.net = network(inputs, hidden, actions, key=key)

    def __call__(self, features: Features) -> Actions:
        return jnp.tanh(self.net(features))

    def error(self, features: Features, actions: Actions) -> PerStep:
        """The mean squared error of each example."""
        return jnp.square(self(features) - actions).mean(-1)


class GaussianActor(eqx.Module):
    """A Gaussian around a tanh mean, whose standard deviation does not depend on the state.

    Calling it gives the mean action.
    """

    mean: DeterministicActor
    log_std: Float[Array, " action"]

    def __init__(self, inputs: Inputs, hidden: Hidden, actions: int, *, key: PRNGKeyArray) -> None:
        self.mean = DeterministicActor(inputs, hidden, actions, key=key)
        self.log_std = jnp.zeros(actions)

    def __call__(self, features: Features) -> Actions:
        return self.mean(features)

    def error(self, features: Features, actions: Actions) -> PerStep:
        """The negative log density of each example's action."""
        log_std = self._log_std(actions)
        return -normal_log_prob((actions - self(features)) * jnp.exp(-log_std), log_std).sum(-1)

    def entropy(self, features: Features, noise: Actions) -> PerStep:
        return -normal_log_prob(jnp.ones(()), self._log_std(noise)).sum(-1)

    def explore(self, features: Features, noise: Actions) -> Actions:
        """A draw, from standard normal `noise` of the actions' shape, clipped to [-1, 1]."""
        return (self(features) + jnp.exp(self._log_std(noise)) * noise).clip(-1, 1)

    def _log_std(self, like: Actions) -> Actions:
        return jnp.broadcast_to(self.log_std.clip(LOWEST_LOG_STD, HIGHEST_LOG_STD), like.shape)


class HeteroscedasticActor(eqx.Module):
    """A Gaussian around a tanh mean, whose standard deviation depends on the state."""

    net: Network

    def __init__(self, inputs: Inputs, hidden: Hidden, actions: int, *, key: PRNGKeyArray) -> None:
        self.net = network(inputs, hidden, 2 * actions, key=key)

    def __call__(self, features: Features) -> Actions:
        return self.gaussian(features)[0]

    def gaussian(self, features: Features) -> tuple[Actions, Actions]:
        """The mean, and the log standard deviation, which lies between −4 and 0."""
        mean, raw = jnp.split(self.net(features), 2, axis=-1)
        return jnp.tanh(mean), 4 * jax.nn.sigmoid(raw + 1) - 4

    def error(self, features: Features, actions: Actions) -> PerStep:
        return gaussian_loss(actions, *self.gaussian(features)).mean(-1)


class SquashedActor(eqx.Module):
    """The tanh of a Gaussian whose mean and standard deviation both depend on the state.

    Calling it gives the tanh of the mean.
    """

    net: Network
    smooth: bool = eqx.field(static=True)
    """Bound the log standard deviation with a tanh, as Online DT does, and not by clipping."""

    def __init__(
        self,
        inputs: Inputs,
        hidden: Hidden,
        actions: int,
        *,
        key: PRNGKeyArray,
        smooth: bool = False,
    ) -> None:
        self.net, self.smooth = network(inputs, hidden, 2 * actions, key=key), smooth

    def __call__(self, features: Features) -> Actions:
        return jnp.tanh(self.gaussian(features)[0])

    def gaussian(self, features: Features) -> tuple[Actions, Actions]:
        """The mean and the log standard deviation before the tanh."""
        mean, raw = jnp.split(self.net(features), 2, axis=-1)
        if not self.smooth:
            return mean, raw.clip(-20, HIGHEST_LOG_STD)
        return mean, LOWEST_LOG_STD + (HIGHEST_LOG_STD - LOWEST_LOG_STD) * (jnp.tanh(raw) + 1) / 2

    def sample(self, features: Features, noise: Array) -> tuple[Actions, PerStep]:
        """Actions and their log densities, from standard normal `noise`."""
        return squashed(*self.gaussian(features), noise)

    def error(self, features: Features, actions: Actions) -> PerStep:
        """The negative log density of each example's action."""
        return -squashed_log_prob(*self.gaussian(features), actions)

    def entropy(self, features: Features, noise: Actions) -> PerStep:
        """Estimated from one sample."""
        return -self.sample(features, noise)[1]

    def explore(self, features: Features, noise: Actions) -> Actions:
        return self.sample(features, noise)[0]


Actor = CategoricalActor | DeterministicActor | GaussianActor | HeteroscedasticActor | SquashedActor
