"""Policy search in models of a process plant, by the gradient of long rollouts.

It clones the better episodes, and then plays in the models of `nets/plant.py` with the logged
disturbances and noise. With z the distance beyond a limit, in units of that column's noise:
    π minimises mean(−reward + limit_cost · (z + margin)₊² + hazard · (distance beyond the logs)²)
Each margin grows until only a share `allowed` of the steps break its limit. Only a rollout's
earlier actions get a gradient, so each is judged by its late effects too, with no value function.
"""

from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import BelowOne, Count, Inside, Metrics, NonNegative, Phase, Spec
from offrl.algorithms.improvement.base import Improver
from offrl.algorithms.learner import Learner, Optimiser, rate_schedule
from offrl.algorithms.presets import by_preset
from offrl.data import streams
from offrl.data.buffer import Buffer
from offrl.data.choices import Choices
from offrl.data.dataset import Dataset
from offrl.data.memory import taken_in
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.actors import CategoricalActor, HeteroscedasticActor
from offrl.nets.plant import MEMBERS, PlantModel, fit_plant

RESTARTS = 0.25
"""The share of rollouts that begin at a logged state. The rest carry on, so that drift shows."""
SETTLING_STEPS = 30
"""After a logged state, which may break a limit through no fault of the policy's."""
MARGIN_RATE, LARGEST_MARGIN = 0.02, 1.0
"""In widths of the noise for each update, and in standard deviations of the column."""
MARGIN_JUMP = 20
"""How many times faster a margin may grow than it shrinks."""
DRIFT_STEPS, WOBBLE_KEPT = 400, 0.9
SATURATION_COST = 1e-3
"""It keeps the network out of the flat ends of tanh, where no gradient would bring it back."""
LEAST_WIDTH, RANGE_SHARE, FURTHEST = 0.02, 0.001, 3.0
NEVER = 1e3


class World(NamedTuple):
    model: PlantModel
    usable: Int[Array, " row"]
    """The logged rows that rollouts pass through, in order."""
    follows: Bool[Array, " row"]
    """For each of those, whether the one before led to it."""
    residuals: Float[Array, "row input"]
    drifts: Float[Array, " input"]
    """How much a disturbance, or another input's residual, differs between long stretches."""
    jolts: Float[Array, " input"]
    """The usual size of a disturbance's change, beyond any steady rise. A set point's is 0."""
    ranges: Float[Array, "2 input"]
    limits: Float[Array, "2 input"]
    widths: Float[Array, " input"]
    ending: float
    """What an ending earns beside its reward."""


class Rollouts(NamedTuple):
    rows: Float[Array, "rollout width"]
    places: Int[Array, " rollout"]
    """In `World.usable`."""
    ages: Int[Array, " rollout"]
    luck: Int[Array, " rollout"]
    """How many places further on its residuals are."""
    offsets: Float[Array, "rollout input"]
    """Of its disturbances and residuals, so that it meets conditions that the logs just missed."""
    wobble: Float[Array, "rollout input"]
    """Added to its disturbances too, so that the policy cannot learn the logged ones by heart."""


class Played(NamedTuple):
    """By step and rollout."""

    described: Array
    wear: Array
    ages: Array


class Examples(NamedTuple):
    cloning: Batch
    world: World
    states: Float[Array, "state width"]

    def logged(self, places: Array, offsets: Array) -> Array:
        rows, shifts = (
            self.states[self.world.usable[places]],
            offsets * self.world.model.is_replayed[None],
        )
        return rows + jnp.pad(shifts, ((0, 0), (0, rows.shape[1] - shifts.shape[1])))


class State(NamedTuple):
    policy: Learner
    clone: Learner
    margins: Float[Array, "2 input"]
    rollouts: Rollouts
    choices: Choices

    @property
    def actor(self) -> CategoricalActor | HeteroscedasticActor:
        return self.policy.net


@final
class PlantSearch(Improver):
    """Policy search in models of a process plant, with its dead time, disturbances and limits."""

    takes: ClassVar = ("discrete",)
    keeps_limits: ClassVar = True
    presets: ClassVar = {"steps": by_preset(8000), "lookback": by_preset("auto")}

    actor_hidden: shared.ActorHidden = (48, 48)
    cloning_rate: shared.CloningRate = 3e-3
    actor_rate: shared.ActorRate = 5e-3
    cloning_share: shared.OwnCloningShare = 0.2
    return_temperature: shared.ReturnTemperature = 0.05
    rollouts: Count = 16
    """Rollouts per update."""
    rollout_length: Count = 64
    """The steps of a rollout whose actions get a gradient."""
    tail_length: Count = 176
    """Further steps that show what those led to; at least 3 times the actions' lookback."""
    allowed: Inside = 2e-5
    """The share of steps in the models that may break a limit."""
    reserve: BelowOne = 0.35
    """The share of each margin that is kept for the models' errors, and so counts as beyond."""
    limit_cost: NonNegative = 0.2
    """What a step costs one width of the noise beyond a margin, in deviations of the reward."""
    drift: NonNegative = 1.0
    """A rollout's disturbances and hidden loads are offset by this many times their drift."""
    wobble: NonNegative = 0.6
    """Noise in its disturbances, in units of their usual change."""
    weight_decay: shared.WeightDecay = 0.2
    gain_error: NonNegative = 0.2
    """The policy must cope with actions whose effects are this much larger or smaller."""
    move_cost: NonNegative = 0.015
    """What the largest move costs, in standard deviations of the reward."""
    hazard: NonNegative = 10.0
    """What a step costs, in that unit, one standard deviation beyond a column's logged range."""

    @property
    def needs_episodes(self) -> bool:
        return True

    @property
    def phases(self) -> list[Phase]:
        return [Phase(self.clone, self.cloning_share), Phase(self.update)]

    @property
    def optimiser(self) -> Optimiser:
        steps = (1 - self.cloning_share) * self.steps
        schedule = rate_schedule(self.actor_rate, "cosine", steps, self.steps // 100)
        return optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.adamw(schedule, b2=0.99, weight_decay=self.weight_decay),
        )

    def extras(
        self, data: Dataset, rewards: np.ndarray, scaling: Scaling, weights: np.ndarray
    ) -> World:
        memory, usable = data.memory, ~self.held_out_rows(data)
        assert memory is not None
        taken = taken_in(data, scaling)
        centre, unit = rewards[usable].mean(), rewards[usable].std() or 1.0
        model, residuals, noise = fit_plant(data, taken, (rewards - centre) / unit, usable, 0)
        seen = data.observations[usable, : memory.inputs]
        limits = np.outer([-NEVER, NEVER], np.ones(memory.inputs))
        for each in data.origin.declared.limits:
            limits[:, each.column] = limits[:, each.column].clip(*each.range)
        rows = np.flatnonzero(usable)
        # An ending forfeits the steps to come, and a rollout goes on elsewhere after it.
        forfeit = data.can_end_early * data.lengths.max() / 2 * centre / unit
        slow = np.where(model.is_replayed, seen, residuals[rows, :-1])
        means = [
            x.mean(0)
            for x in np.array_split(slow, min(max(len(rows) // DRIFT_STEPS, 4), len(rows)))
        ]
        arrays = (
            rows,
            streams.follows(data)[rows] & (np.diff(rows, prepend=-2) == 1),
            residuals[rows, :-1],
            np.std(means, 0) * np.greater(memory.paces[: memory.inputs], 0),
            model.is_replayed
            * scipy.stats.median_abs_deviation(np.diff(seen, axis=0), scale="normal"),
            np.quantile(seen, [RANGE_SHARE, 1 - RANGE_SHARE], axis=0),
            limits,
            np.maximum(noise[:-1], LEAST_WIDTH),
        )
        placed: Any = map(jnp.asarray, arrays)
        return World._make([model.with_gain_errors(self.gain_error), *placed, float(-forfeit)])

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        assert spec.memory is not None
        clone, never = self.cloning.init(key, spec).policy, jnp.zeros(self.rollouts, int)
        rows, inputs = jnp.zeros((self.rollouts, spec.observation_size)), spec.memory.inputs
        rollouts = Rollouts(rows, never, never, never, rows[:, :inputs], 0 * rows[:, :inputs])
        policy = Learner.start(clone.net, self.optimiser)
        return State(policy, clone, jnp.zeros((2, inputs)), rollouts, spec.choices)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        return Examples(buffer.transitions(self.batch_size, key=key), buffer.extras, buffer.states)

    def played(
        self, actor: Any, choices: Choices, batch: Examples, starts: Rollouts, noise: Array
    ) -> tuple[Rollouts, Played]:
        """One step for each row of standard normal `noise`."""
        world, model, memory = batch.world, batch.world.model, batch.world.model.memory
        members = model.weights[jnp.arange(self.rollouts) % MEMBERS]
        bounds, reach = (
            world.ranges + jnp.array([[-FURTHEST], [FURTHEST]]),
            np.array([memory.reach]),
        )

        def step(now: Rollouts, noise: Array) -> tuple[Rollouts, Played]:
            raw = actor.net(now.rows)[:, : reach.size]
            outputs = jax.nn.softmax(raw) if choices.is_sole else jnp.tanh(raw)
            if choices.parts:  # the models know only real choices, and the gradient passes straight
                outputs += jax.lax.stop_gradient(choices.hardened(outputs, now.rows) - outputs)
            wanted = memory.taken(now.rows, outputs, jnp)
            taken = jnp.where(abs(wanted) <= 1, wanted, jnp.sign(wanted))
            change = (model.terms(now.rows, taken)[:, :, None] * members).sum(1)
            places = (now.places + 1) % len(world.usable)
            wobble = WOBBLE_KEPT * now.wobble + self.wobble * world.jolts[None] * noise
            logged, follows = batch.logged(places, now.offsets + wobble), world.follows[places]
            residuals = world.residuals[(now.places + now.luck) % len(world.usable)] + now.offsets
            rows = model.advanced(
                now.rows, taken, change + residuals, logged[:, : memory.inputs], bounds
            )
            rows, ages = jnp.where(follows[:, None], rows, logged), follows * (now.ages + 1)
            costs = self.move_cost * (reach > 0) * outputs**2 + SATURATION_COST * raw**2
            later = now._replace(rows=rows, places=places, ages=ages, wobble=wobble)
            return later, Played(model.described(now.rows, taken, change), costs.sum(1), now.ages)

        return jax.lax.scan(step, starts, noise)

    def actor_loss(
        self, actor: Any, state: State, batch: Examples, starts: Rollouts, key: PRNGKeyArray
    ) -> tuple[Array, Any]:
        world, model, length = batch.world, batch.world.model, self.rollout_length
        tail = max(self.tail_length, 3 * model.memory.action_steps)
        noise = jax.random.normal(key, (length + tail, *starts.wobble.shape))
        reached, first = self.played(actor, state.choices, batch, starts, noise[:length])
        second = self.played(
            jax.lax.stop_gradient(actor), state.choices, batch, reached, noise[length:]
        )[1]
        described, wear, ages = (jnp.concatenate(each) for each in zip(first, second, strict=True))
        described, wear, ages = described.reshape(wear.size, -1), wear.ravel(), ages.ravel()
        rewards, endings = model.outcomes(described)

        def beyond(ends: Array) -> Array:
            """By step, side and input. No policy answers for a disturbance."""
            gaps = (described[:, None, : model.memory.inputs] - ends[None]) * np.array(
                [[[-1], [1]]]
            )
            return jnp.where(model.is_replayed[None, None], -NEVER, gaps)

        excess = beyond(world.limits) / world.widths[None, None]
        costs = (
            2
            * self.limit_cost
            * optax.huber_loss(jax.nn.relu(excess + state.margins[None]), delta=10)
        )
        costs += self.hazard * jnp.square(jax.nn.relu(beyond(world.ranges)))
        earned = rewards + world.ending * jax.nn.sigmoid(endings) - wear
        is_settled = ages >= jnp.minimum(SETTLING_STEPS, ages.max() // 4)
        broken = jax.nn.sigmoid(4 * (excess + self.reserve * state.margins[None]))
        broken = broken.mean(0, where=is_settled[:, None, None])
        return (costs.sum((1, 2)) - earned).mean(), (reached, broken, rewards.mean())

    def starts(self, earlier: Rollouts, batch: Examples, key: PRNGKeyArray) -> Rollouts:
        (place_key, offset_key, key), world = jax.random.split(key, 3), batch.world
        places, luck = jax.random.randint(place_key, (2, self.rollouts), 0, len(world.usable))
        offsets = (
            self.drift * world.drifts[None] * jax.random.normal(offset_key, earlier.offsets.shape)
        )
        fresh = Rollouts(
            batch.logged(places, offsets), places, 0 * places, luck, offsets, 0 * offsets
        )
        goes_on = (jax.random.uniform(key, places.shape) > RESTARTS) & (earlier.ages > 0)
        return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(goes_on, x, y), earlier, fresh)

    def update(self, state: State, batch: Examples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        start_key, key = jax.random.split(key)
        given = state, batch, self.starts(state.rollouts, batch, start_key), key
        policy, _, (reached, broken, reward) = state.policy.descend(
            self.actor_loss, self.optimiser, *given
        )
        margins = state.margins + MARGIN_RATE * (broken / self.allowed - 1).clip(max=MARGIN_JUMP)
        margins = margins.clip(0, LARGEST_MARGIN / batch.world.widths[None])
        state = state._replace(policy=policy, margins=margins, rollouts=reached)
        return state, {"model_reward": reward, "violations": broken.sum(), "margin": margins.max()}
