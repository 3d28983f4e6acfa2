"""Learned models of what a step leads to, and their loss."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.data.scaling import INDICATOR
from offrl.data.segments import Batch
from offrl.nets.actors import gaussian_loss
from offrl.nets.layers import MLP


class Model(eqx.Module):
    """A Gaussian over the change of state and the reward, and the log odds of an ending.

    For a category's indicators, the mean is each label's chance of coming next.
    """

    net: Callable[[Array], Array]
    label_groups: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())

    def __call__(self, observations: Array, actions: Array) -> tuple[Array, Array, Array]:
        outputs = self.net(jnp.hstack([observations, actions]))
        mean, raw = jnp.split(outputs[:, 1:], 2, axis=1)
        for start, stop in self.label_groups:
            mean = mean.at[:, start:stop].set(jax.nn.softmax(mean[:, start:stop]))
        return mean, 7 * jax.nn.sigmoid(raw + 1) - 6, outputs[:, 0] - 5

    def with_labels_drawn(self, states: Array, mean: Array, key: PRNGKeyArray) -> Array:
        """`states` with a label drawn for each category. The gradient is that of its chances."""
        for start, stop in self.label_groups:
            chances = mean[:, start:stop]
            label = jax.random.categorical(jax.random.fold_in(key, start), jnp.log(chances + 1e-20))
            drawn = jax.nn.one_hot(label, stop - start) + (chances - jax.lax.stop_gradient(chances))
            states = states.at[:, start:stop].set(INDICATOR * drawn)
        return states


class SeparateHeads(eqx.Module):
    """A model's network, in which a reward that is hard to predict costs the state no accuracy."""

    state: MLP
    linear: Float[Array, "inputs observation"]
    outcome: MLP

    def __init__(
        self, observation: int, hidden: Sequence[int], action: int, *, key: PRNGKeyArray
    ) -> None:
        (state_key, key), inputs = jax.random.split(key), observation + action
        self.state = MLP((inputs, *hidden, 2 * observation), key=state_key, activation="silu")
        self.linear = jnp.zeros((inputs, observation))
        self.outcome = MLP((inputs, *(-(-n // 2) for n in hidden), 3), key=key, activation="silu")

    def __call__(self, inputs: Array) -> Array:
        change, change_std = jnp.split(self.state(inputs), 2, axis=1)
        ending, reward, reward_std = jnp.split(self.outcome(inputs), 3, axis=1)
        return jnp.hstack([ending, change + inputs @ self.linear, reward, change_std, reward_std])


def model_loss(
    model: Model, batch: Batch, change_units: Array, leads_on: Array | float = 1.0
) -> tuple[Array, None]:
    """Rewards should be standardised. `leads_on` is 0 for a step whose next state is unknown."""
    change = (batch.next_observations - batch.observations) / change_units[None]
    mean, log_std, ending = model(batch.observations, batch.actions)
    surprise = gaussian_loss(jnp.column_stack([change, batch.rewards]), mean, log_std)
    for start, stop in model.label_groups:
        entropy = -batch.next_observations[:, start:stop] * jnp.log(mean[:, start:stop] + 1e-20)
        surprise = surprise.at[:, start:stop].set(entropy / INDICATOR)
    states = ((leads_on * (1 - batch.terminals))[:, None] * surprise[:, :-1]).sum() / max(
        change.size, 1
    )
    ends = optax.sigmoid_binary_cross_entropy(ending, batch.terminals).mean()
    return states + surprise[:, -1].mean() / 4 + ends, None
