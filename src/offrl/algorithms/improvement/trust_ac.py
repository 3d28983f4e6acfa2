"""Trust-region actor-critic: critics move the weighted clone, as far as the evidence goes.

Two critics learn the policy's Q, each from its own half of the logs. With μ and σ the clone's mean
and noise, and g the critics' mean of σ · ∂Q/∂a in units of its typical size:
    π regresses on μ + σ · step_size · max(agreement − 0.06, 0) · g
The agreement is E[g₁·g₂] / E|g|², the share of g that is not noise. Arriving far from the states of
other episodes ends an episode by chance, at the worst value, so g points back at the data's edge.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Metrics, NonNegative, Phase, Spec
from offrl.algorithms.improvement.base import Improver, Stakes, halves
from offrl.algorithms.improvement.trust_region import (
    ContinuousRegion,
    DiscreteRegion,
    region_around,
)
from offrl.algorithms.learner import Learner, Optimiser, adam, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import bellman_target
from offrl.algorithms.weighting import mixed_with_uniform
from offrl.data.buffer import Buffer, cumulative, draw_by
from offrl.data.choices import Choices
from offrl.data.dataset import Dataset
from offrl.data.neighbours import References
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch, n_step, segments
from offrl.nets.actors import Actions
from offrl.nets.frames import Network, network

REFERENCES, FAMILIAR_SHARE = 4096, 0.95
VALUE_SIZE = 10.0
"""What good steps are worth above the worst, to the critics."""
WEIGHTED_SHARE = 0.985
LONGEST_STEP = 2.5
"""In one state, in units of the typical step."""
AGREEMENT_RATE = 0.0025
CHANCE_AGREEMENT = 0.06
"""The critics share their targets, and so agree a little even on noise."""
RAMP = (0.1, 0.4)
"""The part of the critics' updates over which the step grows from nothing."""


class Extras(NamedTuple):
    """Per row, what the critics learn from."""

    rewards: Float[Array, " row"]
    endings: Float[Array, " row"]
    halves: tuple[Any, ...]
    lookahead: Any
    """The offsets of the steps whose rewards are summed. They must span a plant's dead time."""


class Examples(NamedTuple):
    cloning: Batch
    halves: list[Batch]


class State(NamedTuple):
    policy: Learner
    clone: Learner
    critics: Learner[list[Network]]
    targets: list[Network]
    agreement: Array
    updates: Array
    choices: Choices

    @property
    def actor(self) -> Any:
        return self.policy.net

    def region(self, observations: Array) -> ContinuousRegion | DiscreteRegion:
        return region_around(self.clone.net, observations, self.choices)


def agreed_direction(first: Actions, second: Actions) -> tuple[Actions, Array]:
    """The mean of two slopes in units of its typical size, and the share of it that is signal."""
    mean = (first + second) / 2
    sizes = jnp.sqrt(jnp.square(mean).mean(-1, keepdims=True) + 1e-16)
    typical = jnp.exp(jnp.log(sizes).mean())
    # A few states, such as those before a fall, have slopes far steeper than all the others.
    weights = 1 / ((first**2 + second**2).mean(-1, keepdims=True) / 2 + typical**2)
    agreement = (weights * first * second).mean() / (weights * jnp.square(sizes)).mean()
    return mean / jnp.maximum(typical, sizes / LONGEST_STEP), agreement.clip(-1, 1)


def weights_of_others(weights: np.ndarray, cells: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Per row, the mean weight of other episodes' rows in its cell.

    Drawing by an episode's own return would show the critics its lucky steps more often.
    """
    own = np.unique(episodes * (cells.max() + 1) + cells, return_inverse=True)[1]
    total, count = (
        np.bincount(cells, x)[cells] - np.bincount(own, x)[own] for x in (weights, weights > 0)
    )
    return np.where(count > 0, total.clip(0) / np.maximum(count, 1), weights.mean())


@final
class TrustAC(Improver):
    """Trust-region actor-critic: move the weighted clone where two critics agree that it pays."""

    takes: ClassVar = ("discrete",)
    presets: ClassVar = {"steps": by_preset(32_000)}

    actor_hidden: shared.ActorHidden = (128, 128)
    critic_hidden: shared.CriticHidden = (64, 64)
    cloning_rate: shared.CloningRate = 3e-3
    actor_rate: shared.ActorRate = 7e-4
    critic_rate: shared.CriticRate = 2e-3
    cloning_share: shared.OwnCloningShare = 0.5
    return_temperature: shared.ReturnTemperature = 0.05
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = 0.04
    hazard: shared.Hazard = 5.0
    lookahead: Count = 2
    """Rewards summed before the target critics take over. A plant's lookback may raise it."""
    step_size: NonNegative = 2.0
    """How far actions move, in units of the logs' action noise, if the critics fully agree."""

    @property
    def phases(self) -> list[Phase]:
        return [Phase(self.clone, self.cloning_share), Phase(self.update)]

    @property
    def critic_steps(self) -> float:
        return (1 - self.cloning_share) * self.steps

    def adam(self, rate: float) -> Optimiser:
        return adam(rate, "cosine", self.critic_steps)

    def extras(
        self, data: Dataset, rewards: np.ndarray, scaling: Scaling, weights: np.ndarray
    ) -> Extras:
        usable, chances = weights > 0, weights / weights.sum()
        stakes = Stakes.of(data, rewards, chances, self.discount)
        spread = mixed_with_uniform(weights, usable, 0.75)
        references = References.drawn(data, scaling, spread, REFERENCES)
        cells, distances = references.nearest_to_logged(data, scaling, np.arange(len(data.states)))
        radius = references.radius(data, scaling, chances, FAMILIAR_SHARE)
        excess = (distances[data.next_rows] / radius - 1).clip(0, 2)
        lost = (self.hazard * (1 - self.discount) * excess).clip(0, 1) * ~stakes.ends
        earned = (1 - self.discount) * (stakes.rewards + stakes.ending * stakes.ends)
        earned, endings = earned + lost * stakes.worst, lost + stakes.ends
        episodes = data.per_row(np.arange(data.episodes))
        alike = weights_of_others(weights, cells[: data.steps], episodes)
        drawn = mixed_with_uniform(alike, usable, WEIGHTED_SHARE)
        # Values are counted from their mean, which is where a new network starts.
        lapsing = 1 - self.discount * (1 - endings)
        centred = VALUE_SIZE * (earned - lapsing * (drawn @ earned) / (drawn @ lapsing))
        steps = max(self.lookahead, int(2.5 * data.memory.action_steps) if data.memory else 0)
        return Extras(centred, endings, tuple(map(cumulative, halves(drawn))), jnp.arange(steps))

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        clone = self.cloning.init(key, spec).policy
        seen, taken = spec.observation_size, spec.action_size
        inputs, outputs = (seen, taken) if spec.discrete else (seen + 2 * taken, 1)
        critics = [
            network(inputs, self.critic_hidden, outputs, key=own, normalised=True, start=0.0)
            for own in jax.random.split(jax.random.fold_in(key, 1))
        ]
        learner = Learner.start(critics, self.adam(self.critic_rate))
        return State(clone, clone, learner, critics, jnp.float32(0), jnp.int32(0), spec.choices)

    def resumed_from(self, state: State, other: Any) -> tuple[State, int]:
        return self.with_clone(state, other.policy), 1

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        own: Extras = buffer.extras
        store = replace(buffer, rewards=own.rewards, terminals=own.endings)

        def transitions(half: Array, key: PRNGKeyArray) -> Batch:
            steps = segments(store, draw_by(half, self.batch_size, key), own.lookahead)
            usable = steps.mask & buffer.is_eligible[steps.rows]
            return n_step(steps._replace(mask=usable), self.discount)

        batches = [*map(transitions, own.halves, jax.random.split(key))]
        return Examples(buffer.transitions(self.batch_size, key=key), batches)

    def critic_loss(
        self, critics: list[Network], state: State, batches: list[Batch], key: PRNGKeyArray
    ) -> tuple[Array, None]:
        reached = jnp.concatenate([batch.next_observations for batch in batches])
        there = state.region(reached)
        actions = there.backup_actions(state.actor, key)
        values = jnp.minimum(*(there.q(target, actions) for target in state.targets))
        loss = jnp.float32(0)
        for critic, batch, value in zip(critics, batches, jnp.split(values, 2), strict=True):
            q = state.region(batch.observations).q(critic, batch.actions)
            loss += jnp.square(
                q - bellman_target(batch.rewards, batch, value, self.discount)
            ).mean()
        return loss, None

    def update(self, state: State, batch: Examples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        critics, critic_loss, _ = state.critics.descend(
            self.critic_loss, self.adam(self.critic_rate), state, batch.halves, key
        )
        few = -(-self.batch_size // 4)
        observations = jnp.concatenate([half.observations[:few] for half in batch.halves])
        here = state.region(observations)
        direction, agreed = agreed_direction(*(here.slope(net, state.actor) for net in critics.net))
        agreement = state.agreement + AGREEMENT_RATE * (agreed - state.agreement)
        ramp = jnp.interp(state.updates / self.critic_steps, jnp.array(RAMP), jnp.arange(2.0))
        step = ramp * self.step_size * (agreement - CHANCE_AGREEMENT).clip(0) * direction
        policy, _, deviation = state.policy.descend(here.loss, self.adam(self.actor_rate), step)
        targets = polyak(state.targets, critics.net, self.target_rate)
        metrics = {"critic_loss": critic_loss, "agreement": agreement, "deviation": deviation}
        learned = policy, state.clone, critics, targets, agreement
        return State(*learned, state.updates + 1, state.choices), metrics
