"""An ensemble of learned models of the plant, and what they leave unexplained in the logs."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Metrics, Sizes, Spec, Trainable
from offrl.algorithms.learner import Learner, adam
from offrl.data.buffer import Buffer
from offrl.data.columns import thinned
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.dynamics import Model, SeparateHeads, model_loss
from offrl.nets.layers import MLP
from offrl.training.loop import initial_state, updates

MEMBERS = 4
CHECKED_ROWS, ROWS_AT_ONCE = 4096, 1024
NOISE_RATIO, NOISE_RATIO_ROWS = 0.022, 30
"""Members that differ by under this share of their squared error, plus that many rows' worth, have
learned what there is to learn. The rest is the plant's noise."""


class ModelFit(Trainable):
    """After the action comes a mark for `Horizon.closing_rows`.

    Without it, a model would take a time limit for a steady risk of ending.
    """

    hidden: Sizes = (96, 96, 96)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), adam(4e-3, "cosine", self.steps))

    def init(self, key: PRNGKeyArray, spec: Spec) -> Learner[Model]:
        seen, taken = spec.observation_size, spec.action_size + 1
        net: Any = SeparateHeads(seen, self.hidden, taken, key=key)
        if spec.label_groups:  # a linear path would grow with the square of the labels
            net = MLP((seen + taken, *self.hidden, 2 * seen + 3), key=key, activation="silu")
        return Learner.start(Model(net, spec.label_groups), self.optimiser)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> tuple[Batch, Array, Array]:
        batch, (units, closes, leads_on) = (
            buffer.transitions(self.batch_size, key=key),
            buffer.extras,
        )
        actions = jnp.column_stack([batch.actions, closes[batch.rows]])
        return batch._replace(actions=actions), units, leads_on[batch.rows].astype(jnp.float32)

    def update(
        self, state: Learner[Model], batch: tuple[Batch, Array, Array], key: PRNGKeyArray
    ) -> tuple[Learner[Model], Metrics]:
        state, error, _ = state.descend(model_loss, self.optimiser, *batch)
        return state, {"model_loss": error}


@jax.jit
def predicted(model: Model, observations: Array, actions: Array) -> tuple[Array, Array, Array]:
    """The mean and standard deviation of each change and of the reward, and an ending's chance."""
    mean, log_std, ending = model(observations, actions)
    return mean, jnp.exp(log_std), jax.nn.sigmoid(ending)


def marked(actions: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    return np.column_stack([actions, is_last]).astype(np.float32)


def _on_rows(model: Model, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Means and standard deviations."""
    parts = []
    for start in range(0, len(states), ROWS_AT_ONCE):
        rows = np.arange(start, start + ROWS_AT_ONCE) % len(states)  # one shape, one program
        parts.append(np.stack(predicted(model, states[rows], actions[rows])[:2]))
    return np.concatenate(parts, 1)[:, : len(states)]


def _means(models: list[Model], states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.array([_on_rows(model, states, actions)[0] for model in models])


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Its columns are each input's change, in `change_units`, and then the standardised reward."""

    models: list[Model]
    change_units: np.ndarray
    folds: np.ndarray
    """Per logged row, the member that never saw it."""
    residuals: np.ndarray
    """That member's errors."""
    spreads: np.ndarray
    """The standard deviations that this member gave there."""
    noise_shares: np.ndarray
    """Per column, how far the residuals are the plant's own noise, and not the models' error."""

    @classmethod
    def fit(
        cls, data: Dataset, scaling: Scaling, closes: np.ndarray, steps: int, threads: Executor
    ) -> "Ensemble":
        leads_on, folds = ~data.leads_nowhere, _folds(data)
        moves, is_label = leads_on & ~data.terminals, np.append(scaling.is_label, False)
        states = scaling.encode_observations(data.states)
        actions = marked(scaling.encode_actions(data.actions), closes)
        changes = states[data.next_rows] - states[: data.steps]
        units = np.maximum(thinned(changes[moves]).std(0) if moves.any() else states[0] * 0, 1e-3)
        rewards = (data.rewards - data.rewards.mean()) / (data.rewards.std() or 1)
        outcomes = np.column_stack([changes / units, rewards]).astype(np.float32)
        outcomes[:, is_label] = states[data.next_rows][:, is_label[:-1]] > 0
        is_known = moves[:, None] | (np.arange(len(is_label)) == len(units))

        def errors(model: Model, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            mean, std = _on_rows(model, states[rows], actions[rows])
            return (outcomes[rows] - mean) * is_known[rows], std

        def stages(member: int) -> list[tuple[Model, np.ndarray]]:
            """The model after each doubling of its updates, with its errors on the fold."""
            weights, fit = (folds != member) | (data.steps == 1), ModelFit(steps=steps)
            buffer = Buffer.build(data, scaling, rewards, weights)
            buffer = buffer.with_extras((jnp.asarray(units), closes, leads_on), data.steps)
            start = initial_state(fit, Spec.of(scaling, buffer.horizon), member)
            rows = thinned(np.flatnonzero(folds == member % (folds.max() + 1)), CHECKED_ROWS)
            kept: list[tuple[Model, np.ndarray]] = []
            for step, state, _ in updates(fit, start, buffer, member):
                if step == steps or 100 * 2 ** len(kept) <= step:
                    model = jax.tree.map(np.array, state.net)
                    kept.append((model, np.square(errors(model, rows)[0]).mean(0)))
            return kept

        fitted = list(threads.map(stages, range(MEMBERS)))
        # Stopping early keeps a small, noisy log from being learned by heart.
        losses = np.mean([[error for _, error in each] for each in fitted], 0)
        best = np.log(losses + 1e-3).sum(1).argmin()
        models = [jax.device_put(each[best][0]) for each in fitted]
        residuals, spreads = np.zeros_like(outcomes), np.ones_like(outcomes)
        for member in np.unique(folds):
            rows = np.flatnonzero(folds == member)
            residuals[rows], spreads[rows] = errors(models[member], rows)
        rows = thinned(np.flatnonzero(moves | ~moves.any()), 8 * CHECKED_ROWS)
        means = _means(models, states[rows], actions[rows])
        shares = _noise_shares(means.var(0, ddof=1), np.square(residuals[rows]))
        return cls(models, units, folds, residuals, spreads, shares)

    def out_of_fold(self, rows: np.ndarray, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The means at these inputs, each by the member that never saw its logged row."""
        return _means(self.models, states, actions)[self.folds[rows], np.arange(len(rows))]

    def disagreement(self, states: np.ndarray, actions: np.ndarray) -> float:
        """The members' usual standard deviation, in the column where it is largest."""
        means = _means(self.models, states, marked(actions, np.zeros(len(actions))))
        return float(np.median(np.std(means, 0, ddof=1), 0).max())


def _folds(data: Dataset) -> np.ndarray:
    """Episodes stay whole where there are enough."""
    if data.episodes < MEMBERS:
        return np.arange(data.steps) * min(MEMBERS, data.steps) // data.steps
    return data.per_row(np.random.default_rng(0).permutation(data.episodes) % MEMBERS)


def _noise_shares(disagreements: np.ndarray, squared_errors: np.ndarray) -> np.ndarray:
    # The means find rare jumps, and the medians find noise beside a few badly learned states.
    ratios = [f(disagreements, 0) / (f(squared_errors, 0) + 1e-12) for f in (np.mean, np.median)]
    limit = NOISE_RATIO + NOISE_RATIO_ROWS / len(squared_errors)
    excess = np.minimum(ratios[0], ratios[1] / 5).clip(max=1e3) / limit
    return (1 / (1 + excess**4)).astype(np.float32)
