"""A model of a process plant: a sparse regression on its past, and a network for the reward.

A step's change is mostly noise, in which a network would lose the small, late effect of an action.
So it is linear in the row of inputs and in the action (an ARX model), plus the products of a few
levels. Terms that the logs give no evidence for are shrunk away (MacKay, 1992), but never those of
the actions and of what they move, whose doubt must show. The members are fits to the logs with
their stretches reweighted, as in a bootstrap.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from offrl.data import streams
from offrl.data.columns import thinned
from offrl.data.dataset import Dataset
from offrl.data.memory import Memory
from offrl.nets.layers import MLP

MEMBERS, BLOCKS, MOST_ROWS = 16, 24, 100_000
MOST_LEVELS = 14
"""With more, only their squares are used."""
ACTION_PRECISION, ROUNDS = 10.0, 25
UPDATES, BATCH, HIDDEN = 5000, 256, (48, 48)


class PlantModel(eqx.Module):
    """All in the networks' units. Actions are those taken, and not moves."""

    memory: Memory = eqx.field(static=True)
    is_replayed: Float[Array, " input"]
    factors: Float[Array, "2 linear product"]
    weights: Float[Array, "member term input"]
    outcome: MLP

    def terms(self, rows: Array, taken: Array) -> Array:
        linear = _linear(self.memory, rows, taken, jnp)
        return jnp.hstack([linear, (linear @ self.factors[0]) * (linear @ self.factors[1])])

    def mean_change(self, rows: Array, taken: Array) -> Array:
        return self.terms(rows, taken) @ self.weights.mean(0)

    def with_gain_errors(self, largest: float) -> "PlantModel":
        """In each member, each action's effect on each input is off by up to this share."""
        memory, signals = self.memory, np.pad(_signals(self.memory), (0, self.factors.shape[2]))
        levels = np.linspace(-largest, largest, MEMBERS)[:, None, None]
        errors = np.random.default_rng(0).permuted(
            levels * np.ones((len(memory.paces), memory.inputs)), axis=0
        )
        factors = 1 + errors[:, signals] * (signals >= memory.inputs)[:, None]
        return eqx.tree_at(lambda x: x.weights, self, self.weights * factors.astype("f"))

    def advanced(
        self, rows: Array, taken: Array, change: Array, logged: Array, bounds: Array
    ) -> Array:
        """The next rows. `logged` are the inputs that the logs had next."""
        seen = (rows[:, : self.memory.inputs] + change).clip(bounds[:1], bounds[1:])
        seen = jnp.where(self.is_replayed[None], logged, seen)
        return self.memory.advanced(rows, seen, taken, jnp)

    def described(self, rows: Array, taken: Array, change: Array) -> Array:
        """What the reward and an ending go by. `change` is the expected one."""
        memory, paces = self.memory, np.maximum([self.memory.paces], 1e-4).astype("f")
        changes = jnp.hstack([change, taken - memory.last(rows)]) / paces
        return jnp.hstack([rows[:, : memory.inputs], taken, changes / 4])

    def outcomes(self, described: Array) -> tuple[Array, Array]:
        """The standardised reward, and the log odds of an ending."""
        found = self.outcome(described)
        return found[..., 0], found[..., 1] - 5


class Fitted(NamedTuple):
    model: PlantModel
    residuals: np.ndarray
    """Per row, of each input's change and then of the reward. An unknown one is 0."""
    noise: np.ndarray
    """Their standard deviations."""


def _linear(memory: Memory, rows: Any, taken: Any, xp: Any = np) -> Any:
    return xp.hstack([rows, taken - memory.last(rows), 1 + 0 * rows[:, :1]])


def _signals(memory: Memory) -> np.ndarray:
    """Of each linear term. The constant's is -1."""
    return np.concatenate([memory.signals, np.arange(memory.inputs, len(memory.paces)), [-1]])


def fit_plant(
    view: Dataset, taken: np.ndarray, rewards: np.ndarray, usable: np.ndarray, seed: int
) -> Fitted:
    """To the `usable` rows of a memory's view. `rewards` should be standardised."""
    memory, states = view.memory, view.observations
    assert memory is not None
    leads_on, inputs = ~view.leads_nowhere & ~view.terminals, np.arange(memory.inputs)
    has_past = usable & leads_on & (streams.ages(view) >= memory.action_steps)
    rows = np.flatnonzero(has_past if has_past.sum() > usable.sum() / 3 else usable & leads_on)
    rows = np.unique(thinned(rows, MOST_ROWS))
    changes = (view.states[view.next_rows, : memory.inputs] - states[:, inputs]) * leads_on[:, None]
    is_replayed = memory.is_replayed(view)
    linear = _linear(memory, states[rows], taken[rows]).astype(float)
    factors, weights = _regressed(memory, linear, changes[rows], is_replayed, seed)
    net = MLP((2 * len(memory.paces), *HIDDEN, 2), key=jax.random.key(seed))
    model = PlantModel(memory, jnp.array(is_replayed), jnp.array(factors), jnp.array(weights), net)
    expected, described = _expected(model, states, taken)
    targets = np.column_stack([rewards, view.terminals]).astype("f")
    net = _trained(model, described[usable], targets[usable], seed)
    model = eqx.tree_at(lambda x: x.outcome, model, net)
    errors = (
        (changes - expected) * leads_on[:, None],
        rewards - jax.jit(PlantModel.outcomes)(model, described)[0],
    )
    residuals = np.column_stack(errors).astype("f")
    if view.origin.endless:  # after a gap, they would be the error of a guessed past
        residuals[streams.ages(view) < memory.steps, :-1] = 0
    return Fitted(model, residuals, residuals[rows if rows.size else usable].std(0))


@jax.jit
def _expected(model: PlantModel, rows: Array, taken: Array) -> tuple[Array, Array]:
    change = model.mean_change(rows, taken)
    return change, model.described(rows, taken, change)


@jax.jit
def _trained(model: PlantModel, described: Array, targets: Array, seed: int) -> MLP:
    optimiser = optax.adam(optax.cosine_decay_schedule(8e-3, UPDATES))

    def loss(net: MLP, rows: Array) -> Array:
        reward, ending = eqx.tree_at(lambda x: x.outcome, model, net).outcomes(described[rows])
        ends = optax.sigmoid_binary_cross_entropy(ending, targets[rows, 1])
        return (jnp.square(reward - targets[rows, 0]) + ends).mean()

    def update(carried: tuple[MLP, optax.OptState], rows: Array) -> tuple[Any, None]:
        changes, state = optimiser.update(jax.grad(loss)(carried[0], rows), carried[1])
        return (optax.apply_updates(carried[0], changes), state), None

    batches = jax.random.randint(jax.random.key(seed), (UPDATES, BATCH), 0, len(targets))
    return jax.lax.scan(update, (model.outcome, optimiser.init(model.outcome)), batches)[0][0]


def _regressed(
    memory: Memory, linear: np.ndarray, changes: np.ndarray, is_replayed: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The model's `factors` and `weights`."""
    count, modelled = len(memory.paces), np.flatnonzero(~is_replayed)
    signals = _signals(memory)
    is_action, is_used = signals >= memory.inputs, ~np.isin(signals, memory.set_points)
    groups = np.where(np.arange(len(signals)) < count, signals, count + signals)

    def members(terms: np.ndarray, groups: np.ndarray) -> np.ndarray:
        weights, extra = (
            np.zeros((MEMBERS, terms.shape[1], memory.inputs)),
            terms.shape[1] - len(signals),
        )
        used = np.flatnonzero(np.pad(is_used, (0, extra), constant_values=True))
        is_kept = np.pad(is_action | (signals < 0), (0, extra))
        is_kept[modelled] = True
        if len(terms) > 1:
            found = _sparse_fits(
                terms[:, used], changes[:, modelled], groups[used], is_kept[used], seed
            )
            weights[np.ix_(np.arange(MEMBERS), used, modelled)] = found
        return weights

    # What the actions do to an input is a level too, so that products see the actions' dead time.
    drives = members(linear, groups).mean(0)[:, modelled] * is_action[:, None]
    present = np.eye(len(signals))[:, np.flatnonzero(is_used[: memory.inputs])]
    levels = np.hstack([present, drives / ((linear @ drives).std(0) + 1e-9)])
    levels[-1] -= (linear @ levels).sum(0) / max(len(linear), 1)
    size = levels.shape[1]
    pairs = np.triu_indices(size) if size <= MOST_LEVELS else np.diag_indices(size)
    factors = np.array([levels[:, each] for each in pairs])
    terms = np.hstack([linear, (linear @ factors[0]) * (linear @ factors[1])])
    return factors, members(terms, np.append(groups, 2 * count + np.arange(len(pairs[0]))))


def _sparse_fits(
    terms: np.ndarray, targets: np.ndarray, groups: np.ndarray, is_kept: np.ndarray, seed: int
) -> np.ndarray:
    """By member, term and target."""
    table = np.hstack([terms, targets])
    sizes = np.sqrt(np.square(table).mean(0)) + 1e-9
    moments = np.array([x.T @ x for x in np.array_split(table / sizes, BLOCKS)])
    draws = np.random.default_rng(seed).choice([0.05, 1.95], (MEMBERS, BLOCKS))
    reweighted = np.tensordot(draws, moments, 1)
    whole, count, found = moments.sum(0), terms.shape[1], []
    groups = np.unique(groups, return_inverse=True)[1]
    for target in range(count, len(whole)):
        gram, cross, precisions, noise = (
            whole[:count, :count],
            whole[:count, target],
            np.ones(count),
            0.1,
        )
        for _ in range(ROUNDS):
            inverse = np.linalg.inv(gram + np.diag(noise * precisions))
            weights = inverse @ cross
            determined = 1 - noise * precisions * inverse.diagonal()
            ratios = np.bincount(groups, determined) / (np.bincount(groups, weights**2) + 1e-30)
            precisions = ratios[groups].clip(1e-3, np.where(is_kept, ACTION_PRECISION, 1e10))
            left = whole[target, target] - 2 * weights @ cross + weights @ gram @ weights
            noise = max(left / max(len(table) - determined.sum(), 1), 1e-6)
        ridged = reweighted[:, :count, :count] + np.diag(noise * precisions)
        members = np.linalg.solve(ridged, reweighted[:, :count, target, None])[..., 0]
        found.append(weights + members - members.mean(0))
    return (
        np.reshape(found, (-1, MEMBERS, count)).transpose(1, 2, 0)
        * sizes[count:]
        / sizes[:count, None]
    )
