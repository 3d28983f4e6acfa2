"""Value networks."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.data.choices import Choices
from offrl.nets.frames import FrameEncoder, Frames, Inputs, Network, network
from offrl.nets.layers import beside

EPSILON = 0.05


class TwinCritic(eqx.Module):
    """Two estimates of Q, which share nothing but the encoder that frames need.

    `critic(observations, actions)` has shape (2, batch). Actions may have a first axis of draws.
    """

    encoder: FrameEncoder | None
    nets: list[Any]

    def __init__(
        self,
        observation: Inputs,
        hidden: Sequence[int],
        action: int,
        *,
        key: PRNGKeyArray,
        normalised: bool = False,
        start: float = 0.0,
    ) -> None:
        self.encoder = None
        if isinstance(observation, Frames):
            self.encoder = FrameEncoder(observation, hidden[0], key=jax.random.fold_in(key, 2))
            observation = hidden[0]
        self.nets = [
            network(observation + action, hidden, 1, key=k, normalised=normalised, start=start)
            for k in jax.random.split(key)
        ]

    def __call__(
        self, observations: Array, actions: Float[Array, "*draw batch action"]
    ) -> Float[Array, "2 *draw batch"]:
        if self.encoder:
            observations = jnp.tanh(self.encoder(observations))  # as large as the actions
        inputs = beside(observations, actions)
        if actions.ndim == 2:
            return jnp.stack([net(inputs)[:, 0] for net in self.nets])
        columns = inputs.reshape(-1, inputs.shape[-1]).T
        return jnp.stack([net.on_columns(columns).reshape(actions.shape[:-1]) for net in self.nets])


class EnsembleCritic(eqx.Module):
    """Any number of independent estimates of Q, for observation columns.

    `critic(observations, actions)` has shape (count, batch).
    """

    nets: Any
    """One MLP whose arrays have the critic as their first axis."""

    def __init__(
        self,
        observation: int,
        hidden: Sequence[int],
        action: int,
        count: int,
        *,
        key: PRNGKeyArray,
        normalised: bool = False,
        start: float = 0.0,
    ) -> None:
        def one(key: PRNGKeyArray) -> Network:
            inputs = observation + action
            return network(inputs, hidden, 1, key=key, normalised=normalised, start=start)

        self.nets = jax.vmap(one)(jax.random.split(key, count))

    def __call__(self, observations: Array, actions: Array) -> Float[Array, "critic batch"]:
        return self.with_slopes(observations, actions)[0]

    def with_slopes(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Each critic's Q, and its gradient with respect to each action."""

        def one(net: Network) -> tuple[Array, Array]:
            q, pull = jax.vjp(lambda taken: net(beside(observations, taken))[:, 0], actions)
            return q, pull(jnp.ones_like(q))[0]

        return jax.vmap(one)(self.nets)


class DiscreteQ(eqx.Module):
    """Q for every discrete action at once, as the mean of one or more quantiles of the return.

    `net` has `size` × quantiles outputs, where `size` is the number of actions.
    """

    net: Network
    size: int = eqx.field(static=True)
    choices: Choices = eqx.field(static=True, default=Choices())

    def __call__(self, observations: Array) -> Float[Array, "batch action"]:
        return self.quantiles(observations).mean(-1)

    def explore(self, observations: Array, noise: Array) -> Float[Array, "batch action"]:
        """ε-greedy, from standard normal `noise`."""
        is_forced = jax.scipy.special.ndtr(noise) < EPSILON / self.size
        return self(observations) + 1e6 * is_forced

    def best(self, observations: Array) -> Array:
        """The allowed action with the highest Q."""
        return self.choices.restricted(self(observations), observations).argmax(-1)

    def quantiles(self, observations: Array) -> Float[Array, "batch action quantile"]:
        return self.net(observations).reshape(observations.shape[0], self.size, -1)
