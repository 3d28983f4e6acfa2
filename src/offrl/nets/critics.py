"""Value networks."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.nets.layers import MLP


def value_net(
    inputs: int, hidden: Sequence[int], start: float, *, key: PRNGKeyArray, normalised: bool = False
) -> MLP:
    """An MLP with one output, which begins near `start`."""
    net = MLP((inputs, *hidden, 1), key=key, normalised=normalised)
    return eqx.tree_at(lambda each: each.layers[-1].bias, net, jnp.full(1, start, jnp.float32))


class TwinCritic(eqx.Module):
    """Two independent estimates of Q."""

    nets: list[MLP]

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        start: float = 0.0,
        *,
        key: PRNGKeyArray,
        normalised: bool = False,
    ) -> None:
        self.nets = [
            value_net(inputs, hidden, start, key=k, normalised=normalised)
            for k in jax.random.split(key)
        ]

    def __call__(
        self,
        observations: Float[Array, "batch observation"],
        actions: Float[Array, "*draw batch action"],
    ) -> Float[Array, "2 *draw batch"]:
        repeated = jnp.broadcast_to(observations, (*actions.shape[:-1], observations.shape[-1]))
        inputs = jnp.concatenate([repeated, actions], axis=-1)
        if actions.ndim == 2:
            return jnp.stack([net(inputs)[:, 0] for net in self.nets])
        columns = inputs.reshape(-1, inputs.shape[-1]).T
        return jnp.stack([net.on_columns(columns).reshape(actions.shape[:-1]) for net in self.nets])
