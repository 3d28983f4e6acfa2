"""The doubly robust estimate on a bandit log with discrete actions (Dudík, Langford and Li, 2011).

With q a fitted reward and p the logged controller's fitted probabilities, each context gives
    q(s, π(s)) + 1[a = π(s)] · (r − q(s, a)) / p(a | s)
Its mean is right if either fit is. Each half of the log is scored by networks fitted to the other.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.algorithms.base import Spec
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.evaluation.estimation.behaviour import PerActionFit
from offrl.nets.layers import MLP
from offrl.training.loop import trained

LEAST_PROBABILITY = 0.01
MOST_EPOCHS = 30
"""Longer fits learn the noise, and then give probabilities that are too sure."""


def _predicted(net: MLP, observations: Array) -> tuple[Array, Array]:
    """For each action, its reward and its log probability."""
    rewards, logits = jnp.split(net(observations), 2, axis=1)
    return rewards, jax.nn.log_softmax(logits)


def _bandit_loss(net: MLP, batch: Batch) -> tuple[Array, None]:
    rewards, log_probs = _predicted(net, batch.observations)
    errors = jnp.square(rewards - batch.rewards[:, None]) - log_probs
    return (errors * batch.actions).sum(1).mean(), None


def doubly_robust_values(
    data: Dataset, scaling: Scaling, own_actions: np.ndarray, steps: int
) -> np.ndarray:
    """One for each context. `own_actions` are the policy's."""
    centre, unit = data.rewards.mean(), data.rewards.std() or 1.0
    rewards, values = (data.rewards - centre) / unit, np.zeros(data.steps)
    sides = np.random.default_rng(0).permutation(data.steps) % 2 == 0
    fit = PerActionFit(steps=min(steps, 100 + MOST_EPOCHS * data.steps // 512), loss=_bandit_loss)
    own, agrees = np.searchsorted(scaling.choices, own_actions), own_actions == data.actions
    for side in (sides, ~sides):
        buffer, rows = Buffer.build(data, scaling, rewards, ~side), np.flatnonzero(side)
        net = trained(fit, Spec.of(scaling, 1), buffer, 0).net
        predicted = jax.jit(_predicted)(net, buffer.states[: data.steps])
        q, log_p = (np.asarray(each)[rows, own[rows]] for each in predicted)
        weights = agrees[rows] / np.maximum(np.exp(log_p), LEAST_PROBABILITY)
        values[rows] = q + weights * (rewards[rows] - q)
    return centre + unit * values
