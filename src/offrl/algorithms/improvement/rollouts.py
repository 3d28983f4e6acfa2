"""Short rollouts in two learned models, through which a policy's gradient flows."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from offrl.algorithms.improvement.base import Stakes
from offrl.data import streams
from offrl.data.choices import Choices
from offrl.data.columns import thinned
from offrl.data.dataset import Dataset
from offrl.data.memory import Memory
from offrl.data.neighbours import References
from offrl.data.scaling import Scaling
from offrl.nets.actors import HeteroscedasticActor
from offrl.nets.dynamics import Model

REFERENCES, FAMILIAR_SHARE = 1024, 0.9
ACTION_NOISE, MODEL_NOISE = 0.1, 0.5
"""In units of the clone's and the model's own. The model's is partly its error, not the plant's."""
CLIFF_SLOPE = 10.0

PerStep = Float[Array, "step rollout"]


class Replay(eqx.Module):
    """Of a plant, a model predicts only what the actions move. The rest is known."""

    memory: Memory = eqx.field(static=True)
    is_replayed: Bool[Array, " input"]
    following: Int[Array, " row"]
    """The next row that may be learned from, or else the row itself."""
    logged: Float[Array, "row input"]

    @classmethod
    def of(cls, view: Dataset, memory: Memory, usable: np.ndarray) -> "Replay":
        following = np.arange(view.steps) + np.roll(streams.follows(view) & usable, -1)
        arrays = memory.is_replayed(view), following, view.observations[:, : memory.inputs]
        return cls(memory, *(jnp.asarray(each) for each in arrays))

    def __call__(
        self, here: Array, actions: Array, there: Array, rows: Array
    ) -> tuple[Array, Array]:
        memory, rows = self.memory, self.following[rows]
        seen = jnp.where(self.is_replayed[None], self.logged[rows], there[:, : memory.inputs])
        return memory.advanced(here, seen, memory.taken(here, actions, jnp).clip(-1, 1), jnp), rows


class World(NamedTuple):
    """What the models need to know of the logs. Rewards are in the unit of `Stakes`."""

    change_units: Float[Array, " observation"]
    state_range: Float[Array, "2 observation"]
    reward_mean: float
    reward_std: float
    reward_range: tuple[float, float]
    can_end: float
    ending: float
    mean_value: float
    references: References
    radius: float
    replay: Replay | None

    @classmethod
    def of(
        cls, data: Dataset, scaling: Scaling, stakes: Stakes, chances: np.ndarray, discount: float
    ) -> "World":
        rows = thinned(np.flatnonzero(chances))
        reached = np.where(stakes.ends[rows], rows, data.next_rows[rows])  # no model learns these
        here, there = (scaling.encode_observations(data.states[x]) for x in (rows, reached))
        references = References.drawn(data, scaling, chances, REFERENCES)
        rewards, ends = stakes.rewards[chances > 0], chances @ stakes.ends
        earned = chances @ stakes.rewards + ends * stakes.ending
        return cls(
            change_units=jnp.asarray((there - here).std(0) + 1e-3),
            state_range=jnp.stack([here.min(0) - 1, here.max(0) + 1]),
            reward_mean=float(rewards.mean()),
            reward_std=float(rewards.std() + 1e-6),
            reward_range=(float(rewards.min()), float(rewards.max())),
            can_end=float(stakes.ends.any()),
            ending=stakes.ending,
            mean_value=float(earned / (1 - discount * (1 - ends))),
            references=references,
            radius=references.radius(data, scaling, chances, FAMILIAR_SHARE),
            replay=Replay.of(data, data.memory, chances > 0) if data.memory else None,
        )


class Imagined(NamedTuple):
    observations: Float[Array, "step rollout observation"]
    rewards: PerStep
    survival: PerStep
    """The chance that the episode goes on."""
    disagreement: PerStep
    """Between the models' changes of state, in units of the logged changes' standard deviation."""
    squared_deviation: PerStep
    """Of the action from the clone's, in units of its noise."""


def imagine(
    actor: HeteroscedasticActor,
    clone: HeteroscedasticActor,
    choices: Choices,
    models: list[Model],
    world: World,
    starts: tuple[Array, Array],
    keys: Array,
    hazard: float,
    tolerance: float,
    reward_margin: float,
) -> tuple[tuple[Array, Array], Imagined]:
    """One step for each key, from states and their logged rows: where they end, and their steps."""

    def step(now: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], Imagined]:
        (here, rows), (action_key, model_key) = now, jax.random.split(key)
        mean, log_std = clone.gaussian(jax.lax.stop_gradient(here))
        noise = ACTION_NOISE * jnp.exp(log_std) * jax.random.normal(action_key, mean.shape)
        actions = (actor(here) + noise).clip(-1, 1)
        if choices.parts:  # the models know only real choices, and the gradient passes straight
            actions += jax.lax.stop_gradient(choices.hardened(actions, here) - actions)
        first, second = (model(here, actions) for model in models)
        outcome, spread, ending = ((x + y) / 2 for x, y in zip(first, second, strict=True))
        gaps = jax.lax.stop_gradient(first[0] - second[0])[:, :-1]
        disagreement = jnp.sqrt(jnp.square(gaps).sum(-1) / max(gaps.shape[1], 1) + 1e-12)
        spread = MODEL_NOISE * jnp.exp(jax.lax.stop_gradient(spread))
        change = (outcome + spread * jax.random.normal(model_key, spread.shape))[:, :-1]
        there = (here + world.change_units[None] * change).clip(*world.state_range[:, None])
        there = models[0].with_labels_drawn(there, outcome, model_key)
        if world.replay:
            there, rows = world.replay(here, actions, there, rows)

        predicted = world.reward_mean + world.reward_std * outcome[:, -1]
        ceiling = world.reward_range[1] - reward_margin * world.reward_std
        cliff = (reward_margin > 0) * CLIFF_SLOPE * jax.nn.relu(predicted - ceiling)
        reward = predicted.clip(*world.reward_range) - cliff
        ends = world.can_end * jax.nn.sigmoid(ending)
        excess = (world.references.nearest(there)[1] / world.radius - 1).clip(0, 2)
        doubt = jnp.minimum(jnp.square(3 * disagreement / tolerance), 1)
        reward += ends * world.ending - (1 - ends) * hazard * doubt * excess
        deviation = (actor(jax.lax.stop_gradient(here)) - mean) * jnp.exp(-log_std)
        return (there, rows), Imagined(
            here, reward, 1 - ends, disagreement, jnp.square(deviation).mean(-1)
        )

    return jax.lax.scan(step, starts, keys)


def discounted(steps: Imagined, final_values: Array, discount: float) -> PerStep:
    """The return from each step on."""

    def earlier(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        here = step[0] + discount * step[1] * later
        return here, here

    return jax.lax.scan(earlier, final_values, (steps.rewards, steps.survival), reverse=True)[1]
