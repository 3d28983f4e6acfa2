"""Sequence methods whose head is a distribution, with its entropy held above a target.

π minimises −log π(a) − multiplier · entropy
the multiplier minimises multiplier · (entropy − target)
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Metrics, Positive, Spec
from offrl.algorithms.learner import Learner
from offrl.algorithms.sequence import SequenceMethod, return_losses
from offrl.data.buffer import Windows
from offrl.nets.heads import CategoricalHead
from offrl.nets.sequence import SequenceModel

FIRST_MULTIPLIER = 0.1


class State(NamedTuple):
    model: Learner[SequenceModel]
    log_multiplier: Learner[Array]

    @property
    def actor(self) -> SequenceModel:
        return self.model.net


class StochasticMethod(SequenceMethod):
    target_entropy: float = -1.0
    """The least entropy per action dimension; if discrete, the log of its share of the most."""
    multiplier_rate: Positive = 1e-4
    """The learning rate of the entropy's multiplier."""

    def least_entropy(self, head: Any, actions: int) -> Array | float:
        if isinstance(head, CategoricalHead):
            return jnp.exp(jnp.minimum(self.target_entropy, 0)) * math.log(actions)
        return self.target_entropy * actions

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        return State(
            Learner.start(self.model(key, spec), self.optimiser),
            Learner.start(
                jnp.float32(math.log(FIRST_MULTIPLIER)), optax.adam(self.multiplier_rate)
            ),
        )

    def features_and_losses(
        self, model: SequenceModel, batch: Windows, key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """What the head reads, and any losses beside the actions'."""
        return model.features(batch, key=key), return_losses(model, batch, key)

    def update(self, state: State, batch: Windows, key: PRNGKeyArray) -> tuple[State, Metrics]:
        dropout_key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, batch.actions.shape)
        multiplier = jnp.exp(state.log_multiplier.net)

        def loss(model: SequenceModel) -> tuple[Array, Metrics]:
            features, losses = self.features_and_losses(model, batch, dropout_key)
            surprise = model.head.error(features, batch.actions).mean(where=batch.real)
            entropy = model.head.entropy(features, noise).mean(where=batch.real)
            losses = {"action_loss": surprise} | losses
            total = jnp.stack(list(losses.values())).sum() - multiplier * entropy
            return total, losses | {"entropy": entropy}

        model, _, metrics = state.model.descend(loss, self.optimiser)
        excess = metrics["entropy"] - self.least_entropy(model.net.head, batch.actions.shape[-1])
        log_multiplier, _, _ = state.log_multiplier.descend(
            lambda log: (jnp.exp(log) * excess, None), optax.adam(self.multiplier_rate)
        )
        return State(model, log_multiplier), metrics | {"multiplier": multiplier}
