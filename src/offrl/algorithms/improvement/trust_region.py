"""A policy's neighbourhood of its clone, for continuous actions and for discrete ones.

Each says what a critic is shown, which way it points, and how the policy follows a step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms.base import Values
from offrl.data.choices import Choices
from offrl.nets.actors import Actions, CategoricalActor, HeteroscedasticActor
from offrl.nets.frames import Network

BACKUP_NOISE = 0.5
"""In units of the logs' action noise."""
INPUT_SIZE, LARGEST_DEVIATION = 0.15, 4.0
SUPPORTED = 0.05
"""The critics count in full for a discrete action that the clone takes this often."""
LOGITS_PER_UNIT = 2.0


class ContinuousRegion(NamedTuple):
    observations: Float[Array, "batch observation"]
    mean: Actions
    std: Actions
    choices: Choices

    def q(self, critic: Network, actions: Actions) -> Values:
        # A critic shown the action itself would credit it with the state that it was taken in.
        noise = (actions - self.mean) / self.std
        bounded = INPUT_SIZE * noise * jax.lax.rsqrt(1 + jnp.square(noise / LARGEST_DEVIATION))
        return critic(jnp.hstack([self.observations, self.mean, bounded]))[:, 0]

    def backup_actions(self, policy: Any, key: PRNGKeyArray) -> Actions:
        noise = BACKUP_NOISE * self.std * jax.random.normal(key, self.mean.shape)
        actions = (policy(self.observations) + noise).clip(-1, 1)
        return self.choices.hardened(actions, self.observations)

    def slope(self, critic: Network, policy: Any) -> Actions:
        return self.std * jax.grad(lambda a: self.q(critic, a).sum())(policy(self.observations))

    def loss(self, policy: Any, step: Actions) -> tuple[Array, Array]:
        """Also how far the policy is from the clone."""
        deviation = (policy(self.observations) - self.mean) / self.std
        loss = (self.std * jnp.square(deviation - step)).mean() / self.std.mean() ** 2
        return loss, jnp.sqrt(jnp.square(deviation).mean())


class DiscreteRegion(NamedTuple):
    observations: Float[Array, "batch observation"]
    log_probs: Actions
    choices: Choices

    def logits(self, policy: Any) -> Actions:
        return self.choices.restricted(policy(self.observations), self.observations)

    def q(self, critic: Network, actions: Actions) -> Values:
        return (critic(self.observations) * actions).sum(-1)

    def backup_actions(self, policy: Any, key: PRNGKeyArray) -> Actions:
        return jax.nn.softmax(self.logits(policy))

    def slope(self, critic: Network, policy: Any) -> Actions:
        probs = jnp.exp(self.log_probs)
        advantages = critic(self.observations) - self.q(critic, probs)[:, None]
        return jnp.minimum(probs / SUPPORTED, 1) * advantages

    def loss(self, policy: Any, step: Actions) -> tuple[Array, Array]:
        """Also how far the policy is from the clone, as the root of twice the KL divergence."""
        wanted = jax.nn.softmax(self.log_probs + LOGITS_PER_UNIT * step)
        own = jax.nn.log_softmax(self.logits(policy))
        divergence = (jnp.exp(own) * (own - self.log_probs)).sum(-1).mean()
        return -(wanted * own).sum(-1).mean(), jnp.sqrt(2 * jnp.abs(divergence))


def region_around(
    clone: CategoricalActor | HeteroscedasticActor, observations: Array, choices: Choices
) -> ContinuousRegion | DiscreteRegion:
    if isinstance(clone, CategoricalActor):
        logits = choices.restricted(clone(observations), observations)
        return DiscreteRegion(observations, jax.nn.log_softmax(logits), choices)
    mean, log_std = clone.gaussian(observations)
    return ContinuousRegion(observations, mean, jnp.exp(log_std), choices)
