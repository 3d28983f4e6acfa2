"""Whether a policy's actions are ones that the logged controller might have taken."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Metrics, Spec, Trainable
from offrl.algorithms.learner import Learner, adam
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.layers import MLP
from offrl.training.loop import trained

LEAST_LOG_STD = -4.0
USUAL_SHARE = 0.99


def _gaussian(net: MLP, observations: Array) -> tuple[Array, Array]:
    mean, raw = jnp.split(net(observations), 2, axis=1)
    return mean, jnp.logaddexp(raw, LEAST_LOG_STD)


def _behaviour_loss(net: MLP, batch: Batch) -> tuple[Array, None]:
    mean, log_std = _gaussian(net, batch.observations)
    standard = (batch.actions - mean) * jnp.exp(-log_std)
    return (jnp.square(standard) / 2 + log_std).mean(), None


class PerActionFit(Trainable):
    """A small network that gives two numbers for each action, from the observation."""

    loss: Callable[[MLP, Batch], tuple[Array, None]]

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return adam(3e-3, "cosine", self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Learner[MLP]:
        net = MLP((spec.observation_size, 64, 64, 2 * spec.action_size), key=key)
        return Learner.start(net, self.optimiser)

    def update(
        self, state: Learner[MLP], batch: Batch, key: PRNGKeyArray
    ) -> tuple[Learner[MLP], Metrics]:
        state, error, _ = state.descend(self.loss, self.optimiser, batch)
        return state, {self.loss.__name__.lstrip("_"): error}


@dataclass(frozen=True, eq=False)
class Behaviour:
    """A Gaussian over the logged action at each row."""

    net: MLP
    mean: np.ndarray
    std: np.ndarray
    logged: np.ndarray

    @classmethod
    def fit(cls, data: Dataset, scaling: Scaling, steps: int) -> "Behaviour":
        buffer = Buffer.build(data, scaling, data.rewards, np.ones(data.steps, bool))
        fit = PerActionFit(steps=steps, loss=_behaviour_loss)
        net = trained(fit, Spec.of(scaling, buffer.horizon), buffer, 0).net
        mean, log_std = (
            np.asarray(x)[: data.steps] for x in jax.jit(_gaussian)(net, buffer.states)
        )
        return cls(net, mean, np.exp(log_std), np.asarray(buffer.actions))

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.logged - self.mean

    @property
    def variety(self) -> float:
        """Of the actions' standard deviation, the least share that the state leaves unexplained."""
        spread = self.logged.std(0)
        return float((self.residuals.std(0)[spread > 0] / spread[spread > 0]).min(initial=1))

    def divergence(self, actions: np.ndarray) -> float:
        """How far `actions` are from the logged ones, in units of those's unexplained part.

        The half stands for their lack of noise, whose removal may be the whole gain.
        """
        noise = np.maximum(self.residuals.std(0), np.exp(LEAST_LOG_STD))
        return float(np.sqrt(np.square((actions - self.mean) / noise).sum(1).mean() + 0.5))

    def unusual_share(self, states: np.ndarray, actions: np.ndarray) -> float:
        """Of `actions`, those further out than 99% of the logged ones, and than 2 deviations."""
        mean, log_std = map(np.asarray, jax.jit(_gaussian)(self.net, states))
        own, logged = np.abs(actions - mean) / np.exp(log_std), np.abs(self.residuals) / self.std
        return float(np.mean(own.max(1) > max(np.quantile(logged.max(1), USUAL_SHARE), 2)))
