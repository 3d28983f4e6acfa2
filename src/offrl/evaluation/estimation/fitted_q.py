"""Fitted Q evaluation: Q_h(s, a) regresses on r + Q_{h−1}(s′, π(s′)), for each h.

A network cannot take a thousand backups in turn without drifting. So it learns a discounted Q
only for the features in its last layer, on which each backup is then an exact linear regression.
The gain over a logged episode is the sum of Q(s, π(s)) − Q(s, a) along it (Kakade and Langford,
2002), in which most of Q's own error cancels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Metrics, Sizes, Spec, Trainable
from offrl.algorithms.learner import Learner, adam, polyak
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.evaluation.estimation.horizons import Horizon
from offrl.nets.layers import MLP
from offrl.training.loop import trained

DISCOUNTS = (0.0, 0.9, 0.97, 0.99)
"""The network learns Q for each, so that its features serve short horizons and long ones."""
RESAMPLES = 20
BLOCKS = 40
"""Episodes are resampled in this many groups."""
RIDGES = (1e-4, 1e-3, 1e-2)
LARGEST_GROWTH = 1.02
"""Per backup. The weakest ridge that keeps below this is used, and with none it has failed."""


class State(NamedTuple):
    critic: Learner[MLP]
    target: MLP


class FeatureFit(Trainable):
    """The buffer's `conditions` hold the policy's action at each state."""

    hidden: Sizes = (128, 128)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return adam(3e-3, "cosine", self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        sizes = (spec.observation_size + spec.action_size, *self.hidden, 2 * len(DISCOUNTS))
        net = MLP(sizes, key=key, normalised=True)
        return State(Learner.start(net, self.optimiser), net)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        assert buffer.conditions is not None
        rows = buffer.draw(self.batch_size, key)
        own = buffer.conditions[buffer.next_rows[rows]]
        return buffer.at(rows)._replace(next_actions=own)

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        # Both of the reward and of staying alive, each as a rate per step.
        discounts = jnp.array([DISCOUNTS * 2])
        paid = jnp.repeat(jnp.column_stack([batch.rewards, 1 - batch.terminals]), len(DISCOUNTS), 1)
        later = state.target(jnp.hstack([batch.next_observations, batch.next_actions]))
        target = (1 - discounts) * paid + discounts * (1 - batch.terminals[:, None]) * later

        def loss(net: MLP) -> tuple[Array, None]:
            errors = net(jnp.hstack([batch.observations, batch.actions])) - target
            return (jnp.square(errors) / (1 - discounts)).mean(), None

        critic, error, _ = state.critic.descend(loss, self.optimiser)
        target_net = polyak(state.target, critic.net, 0.1)
        return State(critic, target_net), {"critic_loss": error}


@jax.jit
def _features(net: MLP, observations: Array, actions: Array) -> Array:
    x = jnp.hstack([observations, actions])
    for layer in net.layers[:-1]:
        x = net.activated(layer(x))
    return jnp.column_stack([x, jnp.ones(len(x))])


def fitted_gains(
    data: Dataset,
    scaling: Scaling,
    own_actions: np.ndarray,
    horizon: Horizon,
    steps: int,
) -> np.ndarray | None:
    """The policy's mean gain over the whole episodes: for the data, then for each resampling.

    `own_actions` are the policy's at the data's `states`. None means that it did not converge.
    """
    usable, own = ~data.leads_nowhere, scaling.encode_actions(own_actions)
    unit = float(np.sqrt(np.square(data.rewards).mean())) or 1.0
    buffer = Buffer.build(data, scaling, data.rewards / unit, usable, conditions=own)
    net = trained(FeatureFit(steps=steps), Spec.of(scaling, buffer.horizon), buffer, 0).critic.net
    chosen = np.asarray(_features(net, buffer.states, own))
    logged = np.asarray(_features(net, buffer.states[: data.steps], buffer.actions))
    next_rows, carry = np.asarray(buffer.next_rows), ~data.terminals

    def moments(rows: np.ndarray) -> np.ndarray:
        here, there = logged[rows].astype(float), chosen[next_rows[rows]] * carry[rows, None]
        return here.T @ np.column_stack([here, there, data.rewards[rows]])

    random = np.random.default_rng(0)
    blocks = data.per_row(random.permutation(data.episodes) % BLOCKS)
    weights = np.vstack([np.ones(BLOCKS), random.exponential(size=(RESAMPLES, BLOCKS))])

    def resampled(rows: np.ndarray) -> np.ndarray:
        parts = [moments(rows & (blocks == block)) for block in range(BLOCKS)]
        return np.tensordot(weights, parts, 1) / rows.sum()

    is_last = horizon.closing_rows(data)  # they say nothing of the steps before them
    if (solved := _stable_backups(resampled(usable & ~is_last))) is None:
        return None
    backup, paid = solved[..., :-1], solved[..., -1:]
    coefficients = _regressed(resampled(is_last), RIDGES[-1])[..., -1:] if is_last.any() else paid
    rows = np.flatnonzero(data.per_row(data.whole))
    left = (data.per_row(horizon.per_episode(data)) - data.timesteps)[rows]
    by_steps_left = scipy.sparse.csr_array(
        (np.ones(len(rows)), (left, rows)), (left.max() + 1, data.steps)
    )
    gains = np.zeros(len(solved))
    for difference in (by_steps_left @ (chosen[: data.steps] - logged))[1:]:
        gains += coefficients[..., 0] @ difference
        coefficients = paid + backup @ coefficients
    return gains / data.whole.sum()


def _regressed(moments: np.ndarray, ridge: float) -> np.ndarray:
    """Each regression's linear map, from the next coefficients and 1 to its own."""
    size = moments.shape[1]
    penalty = ridge * np.diag(np.arange(size) < size - 1)  # the constant is free
    return np.linalg.solve(moments[..., :size] + penalty, moments[..., size:])


def _stable_backups(moments: np.ndarray) -> np.ndarray | None:
    for ridge in RIDGES:
        solved = _regressed(moments, ridge)
        growths = [_stop_growth(each[:, :-1]) for each in solved]
        if growths[0] < LARGEST_GROWTH:
            return solved
    return None


def _stop_growth(backup: np.ndarray) -> float:
    """Clip eigenvalues to size 1 in place, as a true backup's are, and return the largest."""
    values, left, right = scipy.linalg.eig(backup, left=True)
    grows = np.abs(values) > 1
    excess, left, right = (
        (values - values / np.maximum(np.abs(values), 1))[grows],
        left[:, grows].conj(),
        right[:, grows],
    )
    backup -= ((right * excess / (left * right).sum(axis=0)) @ left.T).real
    return float(np.abs(values).max())
