"""An ensemble of learned models of the plant, and a policy's episodes in them."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Metrics, Sizes, Spec, Trainable
from offrl.algorithms.learner import Learner, adam
from offrl.data.buffer import Buffer
from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.data.familiarity import Familiarity
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.dynamics import Model, model_loss
from offrl.nets.layers import MLP
from offrl.policy.episodes import Episodes, controller_for
from offrl.policy.trained import Policy
from offrl.training.loop import trained

MEMBERS = 4
NOISE_LEVELS = (0.0, 1.0)
"""What a model cannot predict may be its own error or the plant's noise, so both are played."""


class ModelFit(Trainable):
    hidden: Sizes = (128, 128, 128)
    change_units: tuple[float, ...]

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), adam(4e-3, "cosine", self.steps))

    def init(self, key: PRNGKeyArray, spec: Spec) -> Learner[Model]:
        sizes = (
            spec.observation_size + spec.action_size,
            *self.hidden,
            2 * spec.observation_size + 3,
        )
        return Learner.start(
            Model(MLP(sizes, key=key, activation="silu"), spec.label_groups), self.optimiser
        )

    def update(
        self, state: Learner[Model], batch: Batch, key: PRNGKeyArray
    ) -> tuple[Learner[Model], Metrics]:
        units = jnp.array(self.change_units)
        state, error, _ = state.descend(model_loss, self.optimiser, batch, units)
        return state, {"model_loss": error}


class Imagined(NamedTuple):
    returns: np.ndarray
    """By member, noise level and start."""
    unfamiliar_share: float
    """Of the steps, at the noise level that has fewer."""


@jax.jit
def _predictions(models: list[Model], observations: Array, actions: Array) -> tuple[Array, ...]:
    each = (model(*given) for model, *given in zip(models, observations, actions, strict=True))
    mean, log_std, ending = map(jnp.concatenate, zip(*each, strict=True))
    return mean, jnp.exp(log_std), jax.nn.sigmoid(ending)


@jax.jit
def _with_labels_drawn(model: Model, states: Array, mean: Array, step: int) -> Array:
    return model.with_labels_drawn(states, mean, jax.random.key(step))


@dataclass(frozen=True, eq=False)
class Ensemble:
    data: Dataset
    scaling: Scaling
    models: list[Model]
    change_units: np.ndarray
    familiarity: Familiarity

    @classmethod
    def fit(cls, data: Dataset, scaling: Scaling, steps: int) -> "Ensemble":
        usable = ~data.leads_nowhere
        rewards = (data.rewards - data.rewards.mean()) / (data.rewards.std() or 1)
        buffer = Buffer.build(data, scaling, rewards, usable)
        states, rows = np.asarray(buffer.states), thinned(np.flatnonzero(usable))
        units = np.maximum((states[np.asarray(buffer.next_rows)[rows]] - states[rows]).std(0), 1e-3)
        fit = ModelFit(steps=steps, change_units=tuple(units.tolist()))
        spec = Spec.of(scaling, buffer.horizon)
        models = [trained(fit, spec, buffer, seed).net for seed in range(MEMBERS)]
        return cls(data, scaling, models, units, Familiarity.fit(data, scaling))

    def play(self, policy: Policy, starts: np.ndarray, horizons: np.ndarray) -> Imagined:
        """Each member plays every start. An ending's chance weighs the later rewards down."""
        data, scaling, random = self.data, self.scaling, np.random.default_rng(0)
        shape = MEMBERS, len(NOISE_LEVELS), len(starts)
        _, levels, places = np.indices(shape).reshape(3, -1)
        raw, horizons = flatten(starts)[places].astype(float), horizons[places]
        noise = np.array(NOISE_LEVELS, np.float32)[levels, None]
        actors = Episodes(controller_for(policy), range(len(raw)))
        states = scaling.encode_observations(raw)
        logged = scaling.encode_observations(data.states)
        state_range = logged.min(axis=0), logged.max(axis=0)
        reward_range, can_end = (data.rewards.min(), data.rewards.max()), data.terminals.any()
        reward_mean, reward_unit = data.rewards.mean(), data.rewards.std()
        alive, (rewards, returns, steps, unfamiliar) = np.ones(len(raw)), np.zeros((4, len(raw)))
        indicators = np.flatnonzero(~np.isnan(scaling.levels))
        for step in range(horizons.max()):
            raw[:, scaling.columns] = scaling.mean + scaling.std * states
            rows, present = np.nonzero(states[:, indicators])
            raw[rows, scaling.columns[indicators[present]]] = scaling.levels[indicators[present]]
            actions = scaling.encode_actions(actors.act(raw, rewards))
            by_member = (np.stack(np.split(x, MEMBERS)) for x in (states, actions))
            mean, deviation, ending = map(np.asarray, _predictions(self.models, *by_member))
            rewards = (reward_mean + reward_unit * mean[:, -1]).clip(*reward_range)
            alive *= step < horizons
            returns += alive * rewards
            if step % 4 == 0:
                steps += alive
                unfamiliar += alive * (self.familiarity.distance(states) > 1)
            alive *= 1 - can_end * ending
            if alive.max() < 1e-3:
                break
            change = mean + noise * deviation * random.standard_normal(mean.shape, np.float32)
            states = (states + self.change_units * change[:, :-1]).clip(*state_range)
            if self.models[0].label_groups:
                states = np.asarray(_with_labels_drawn(self.models[0], states, mean, step))
        shares = np.bincount(levels, unfamiliar) / np.bincount(levels, steps)
        return Imagined(returns.reshape(shape), float(shares.min()))
