"""Conservative Q-Learning (Kumar, Zhou, Tucker and Levine, 2020).

A Bellman error plus a penalty on each critic's gap, by default
    g = logsumexp_j(Q(s, a_j) − log p(a_j)) − Q(s, a)
The penalty is penalty_weight · g. With `lagrange` it is
    multiplier · penalty_weight · (g − target_gap)

With continuous actions it is SAC without entropy in the backup, and the a_j are drawn uniformly,
from π(s) and from π(s′), and all scored at s. With discrete ones it is Double DQN, and the a_j are
all the allowed actions.

The actor can begin as a clone, as in the authors' code. It later learns through the critics alone,
and small ones cannot form the peak at the logged action that the penalty asks for. So they can
also be shown each action's distance from that clone.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import ValidationInfo, model_validator

from offrl.algorithms import shared
from offrl.algorithms.base import BelowOne, Count, Metrics, NonNegative, Phase, Spec, Values, one_of
from offrl.algorithms.custom import Custom, named_or_custom
from offrl.algorithms.learner import Learner, Optimiser, adam, dual_ascent, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value import sac
from offrl.algorithms.value.base import Batches, ValueLearner, td_loss
from offrl.algorithms.value.penalties import PENALTIES
from offrl.data.segments import Batch
from offrl.nets.actors import SquashedActor, gaussian_loss
from offrl.nets.critics import DiscreteQ, TwinCritic
from offrl.nets.frames import network
from offrl.runtime.errors import OffrlError

LOG_MULTIPLIER_RANGE = (-math.inf, math.log(1e6))
LEAST_STD = 0.03

Quantiles = Float[Array, "batch quantile"]


def quantile_loss(estimates: Quantiles, targets: Quantiles) -> Array:
    """QR-DQN's loss. A single estimate is a mean, and has the squared error."""
    errors, count = targets[:, None] - estimates[:, :, None], estimates.shape[1]
    if count == 1:
        return jnp.square(errors).mean()
    levels = ((jnp.arange(count, dtype=jnp.float32) + 0.5) / count)[None, :, None]
    huber = jnp.where(jnp.abs(errors) < 1, jnp.square(errors) / 2, jnp.abs(errors) - 0.5)
    return (jnp.where(errors < 0, 1 - levels, levels) * huber).mean(2).sum(1).mean()


def action_gaussian(clone: SquashedActor, observations: Array) -> tuple[Array, Array]:
    """The mean and log standard deviation of its actions, to first order."""
    mean, log_std = clone.gaussian(observations)
    slope = jax.lax.stop_gradient(1 - jnp.square(jnp.tanh(mean)))
    return jnp.tanh(mean), jnp.log(jnp.exp(log_std) * slope + LEAST_STD)


def cloning_loss(clone: SquashedActor, batch: Batch) -> tuple[Array, None]:
    return gaussian_loss(batch.actions, *action_gaussian(clone, batch.observations)).mean(), None


def beside_clone(
    critic: TwinCritic, clone: SquashedActor, observations: Array, actions: Array
) -> Array:
    """Q, from critics that are also shown how far each action is from the clone's."""
    gaussian = action_gaussian(clone, observations)
    mean, log_std = (jnp.broadcast_to(each, actions.shape) for each in gaussian)
    squared = jnp.square((actions - mean) * jnp.exp(-log_std)).mean(-1, keepdims=True)
    return critic(observations, jnp.concatenate([actions - mean, jnp.log1p(squared)], -1))


def require_lagrange_for_gap(lagrange: bool, info: ValidationInfo) -> None:
    chosen = info.context or {}
    if "target_gap" in chosen and "lagrange" not in chosen and not lagrange:
        raise ValueError("target_gap has no effect without lagrange=true")


class State(NamedTuple):
    policy: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    target: TwinCritic
    log_temperature: Learner[Array]
    log_multiplier: Learner[Array]
    clone: Learner[SquashedActor] | None

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net

    def shown_clone(self, critic: TwinCritic) -> Any:
        return critic if self.clone is None else partial(beside_clone, critic, self.clone.net)


class DiscreteState(NamedTuple):
    critic: Learner[DiscreteQ]
    target: DiscreteQ
    log_multiplier: Learner[Array]
    updates: Array

    @property
    def actor(self) -> DiscreteQ:
        return self.critic.net

    def next_quantiles(self, batch: Batch) -> Quantiles:
        best = self.actor.best(batch.next_observations)
        return self.target.quantiles(batch.next_observations)[jnp.arange(len(best)), best]


@final
class CQL(ValueLearner):
    """Conservative Q-Learning: push down the value of actions that the data does not show."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=20_000, fast_discrete=14_000, fast_frames=6000),
        "batch_size": by_preset(256, paper_discrete=32, fast_frames=64),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset(
        (256, 256, 256),
        fast=(64, 64),
        paper_discrete=(256, 256),
        paper_maze=(256, 256, 256, 256, 256),
        paper_discrete_frames=(512,),
    )
    actor_rate: shared.ActorRate = by_preset(
        3e-5, fast=3e-4, fast_frames=1e-3, fast_maze=1e-3, paper_maze=1e-4
    )
    critic_rate: shared.CriticRate = by_preset(
        3e-4, fast=3e-3, fast_discrete=2e-3, paper_discrete=6.25e-5, paper_discrete_frames=5e-5
    )
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02, paper_discrete=1.0)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = by_preset(1.0, fast=3.0, discrete=1.0, maze=10.0)
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-5.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.99, discrete=0.0, frames=0.0)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))
    penalty: Annotated[str | Custom, *named_or_custom(one_of(PENALTIES))] = "standard"
    """standard, square, root, mse, square-balanced, root-balanced or, from Python, a function."""
    penalty_weight: NonNegative = by_preset(
        10.0,
        fast=150.0,
        fast_discrete=1.0,
        paper_discrete=1.0,
        fast_maze=1.0,
        paper_maze=5.0,
        paper_discrete_frames=4.0,
    )
    """How strongly unseen actions are pushed down."""
    lowest_gap: float | None = by_preset(None, paper_maze=-200.0)
    """Gaps below this count as this."""
    lagrange: bool = by_preset(False, paper_maze=True)
    """Tune the penalty's weight so that the gap stays at `target_gap`."""
    target_gap: float = by_preset(10.0, paper_maze=0.8)
    """The gap that `lagrange` allows."""
    action_samples: Count = by_preset(10, fast=2)
    """Continuous actions: how many are drawn from each of the penalty's three sources."""
    best_backup: bool = by_preset(False, maze=True)
    """Continuous actions: back up the best of those drawn at the next state, not just one."""
    cloning_share: BelowOne = by_preset(0.0, fast=0.5, discrete=0.0, frames=0.0)
    """Continuous actions: the share of the updates that fit a clone, first. 0 uses none."""
    target_entropy: float = by_preset(-1.0, fast=-1.3)
    """Continuous actions: the entropy that the actor is held at, per dimension."""
    quantiles: Count = by_preset(1, paper_discrete_frames=200)
    """Discrete actions: quantiles of the return to learn; 1 learns its mean."""
    target_period: Count = by_preset(1, paper_discrete=8000, paper_discrete_frames=2000)
    """Discrete actions: updates between moves of the target critic."""

    @model_validator(mode="after")
    def _lagrange_fits(self, info: ValidationInfo) -> Self:
        require_lagrange_for_gap(self.lagrange, info)
        if self.lagrange and self.penalty == "mse":
            raise ValueError("the mse penalty has a fixed weight, so set lagrange=false")
        return self

    @property
    def phases(self) -> list[Phase]:
        return [Phase(self.clone, self.cloning_share), Phase(self.update)]

    def adam(self, rate: float) -> Optimiser:
        return adam(rate, self.schedule, (1 - self.cloning_share) * self.steps)

    @property
    def cloning_optimiser(self) -> Optimiser:
        return adam(3e-3, "cosine", self.cloning_share * self.steps + 1e-9)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State | DiscreteState:
        actor_key, key = jax.random.split(key)
        inputs, actions, optimiser = (
            self.inputs(spec),
            spec.action_size,
            self.adam(self.critic_rate),
        )
        log_multiplier = Learner.start(jnp.ones(()), optimiser)
        if spec.discrete and self.cloning_share:
            raise OffrlError(
                "With discrete actions cql has no actor to clone: set cloning_share=0."
            )
        if spec.discrete:
            sizes = inputs, self.critic_hidden, actions * self.quantiles
            net = DiscreteQ(
                network(*sizes, key=key, **self.value_options(spec)), actions, spec.choices
            )
            return DiscreteState(Learner.start(net, optimiser), net, log_multiplier, jnp.int32(0))
        actor = SquashedActor(inputs, self.actor_hidden, actions, key=actor_key)
        clone = Learner.start(actor, self.cloning_optimiser) if self.cloning_share else None
        shown = replace(spec, action_size=actions + (clone is not None))
        critic = Learner.start(self.new_critic(shown, key), optimiser)
        policy = Learner.start(actor, self.adam(self.actor_rate))
        log_temperature = Learner.start(jnp.zeros(()), self.adam(self.actor_rate))
        return State(policy, critic, critic.net, log_temperature, log_multiplier, clone)

    def q(self, state: Any, observations: Array, actions: Array) -> Values:
        if isinstance(state, DiscreteState):
            return (state.actor(observations) * actions).sum(-1)
        return state.shown_clone(state.critic.net)(observations, actions).mean(0)

    def next_value(self, state: Any, batch: Batch, key: PRNGKeyArray) -> Values:
        if isinstance(state, DiscreteState):
            return state.next_quantiles(batch).mean(-1)
        noise = jax.random.normal(key, (1 + self.action_samples, *batch.actions.shape))
        drawn, _ = state.actor.sample(batch.next_observations, noise)
        return self._value_among(state, batch, drawn)

    def clone(self, state: Any, batches: Batches, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        if isinstance(state, DiscreteState) or state.clone is None:
            return self.update(state, batches, key)
        clone, loss, _ = state.clone.descend(cloning_loss, self.cloning_optimiser, batches.weighted)
        policy = Learner(clone.net, state.policy.optimiser_state)
        return state._replace(policy=policy, clone=clone), {"action_loss": loss}

    def update(
        self, state: Any, batches: Batches, key: PRNGKeyArray, floor: Values | None = None
    ) -> tuple[Any, Metrics]:
        """`floor` is Cal-QL's: the least that the policy's own actions count for in the gap."""
        weight = self.penalty_weight * (jnp.exp(state.log_multiplier.net) if self.lagrange else 1)
        if isinstance(state, DiscreteState):
            state, metrics = self._update_discrete(state, batches, weight)
        else:
            state, metrics = self._update_continuous(state, batches, weight, floor, key)
        if self.lagrange:
            excess = self.penalty_weight * (metrics["gap"] - self.target_gap)
            given = state.log_multiplier, excess, self.adam(self.critic_rate)
            state = state._replace(
                log_multiplier=dual_ascent(*given, in_log=False, limits=LOG_MULTIPLIER_RANGE)
            )
            metrics["multiplier"] = jnp.exp(state.log_multiplier.net)
        return state, metrics

    def critic_loss(
        self,
        net: TwinCritic,
        state: State,
        batches: Batches,
        backup: Values,
        drawn: tuple[Array, Array],
        weight: Any,
        floor: Values | None,
    ) -> tuple[Array, Metrics]:
        (actions, log_probs), (batch, weighted), critic = drawn, batches, state.shown_clone(net)
        q = critic(weighted.observations, jnp.concatenate([weighted.actions[None], actions]))
        logged = q[:, 0] if batch is weighted else critic(batch.observations, batch.actions)
        error = td_loss(logged, backup)
        if floor is not None:  # the logged and the uniform actions come first
            kept, own = jnp.split(q, [1 + self.action_samples], axis=1)
            q = jnp.concatenate([kept, jnp.maximum(own, floor[None, None])], axis=1)
        gaps = jax.vmap(lambda own: self._gap(own[1:], log_probs, own[0]))(q)
        metrics = {"critic_loss": error, "gap": gaps.mean(), "q": logged.mean()}
        return error + weight * gaps.sum(), metrics

    def discrete_loss(
        self, critic: DiscreteQ, batches: Batches, backups: Quantiles, weight: Any
    ) -> tuple[Array, Metrics]:
        batch, weighted = batches
        quantiles = critic.quantiles(batch.observations)
        logged = (quantiles * batch.actions[..., None]).sum(1)
        q = quantiles.mean(-1) if batch is weighted else critic(weighted.observations)
        error = quantile_loss(logged, backups)
        logged_q = (q * weighted.actions).sum(-1)
        # An action that is not allowed is as if never drawn, and level with the logged one.
        log_densities = -critic.choices.restricted(jnp.zeros_like(q), weighted.observations)
        drawn_q = jnp.where(log_densities > 0, logged_q[:, None], q)
        gap = self._gap(drawn_q.T, log_densities.T, logged_q)
        return error + weight * gap, {"critic_loss": error, "gap": gap, "q": logged.mean()}

    def _gap(self, drawn_q: Array, log_densities: Array, logged_q: Array) -> Array:
        penalty = PENALTIES[self.penalty] if isinstance(self.penalty, str) else self.penalty
        gaps = penalty(drawn_q, log_densities, logged_q)
        if jnp.shape(gaps) != logged_q.shape:
            raise OffrlError(
                f"A penalty gives one gap per example, of shape {logged_q.shape}, "
                f"but {self.penalty} gave {jnp.shape(gaps)}."
            )
        return (gaps if self.lowest_gap is None else jnp.maximum(gaps, self.lowest_gap)).mean()

    def _value_among(self, state: State, batch: Batch, drawn: Array) -> Values:
        target = partial(state.shown_clone(state.target), batch.next_observations)
        return target(drawn[1:]).min(0).max(0) if self.best_backup else target(drawn[0]).min(0)

    def _update_continuous(
        self, state: State, batches: Batches, weight: Any, floor: Values | None, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        (batch, weighted), (normal_key, uniform_key) = batches, jax.random.split(key)
        draws, action_size = self.action_samples, batch.actions.shape[-1]
        # The first draw at s trains the actor, the first at s′ the backup; the rest the penalty.
        noise, next_noise = jax.random.normal(normal_key, (2, 1 + draws, *batch.actions.shape))
        uniform = jax.random.uniform(uniform_key, noise[1:].shape, minval=-1, maxval=1)
        optimiser, temperature = self.adam(self.actor_rate), jnp.exp(state.log_temperature.net)
        judge = state.shown_clone(state.critic.net)
        policy, loss, (here, here_log_probs) = state.policy.descend(
            sac.actor_loss, optimiser, judge, weighted.observations, noise, temperature
        )
        entropy = -here_log_probs[0].mean()
        shortfall = self.target_entropy * action_size - entropy
        log_temperature = dual_ascent(state.log_temperature, shortfall, optimiser)

        next_actions, _ = state.actor.sample(batch.next_observations, next_noise)
        backup = self.backup(batch, self._value_among(state, batch, next_actions))
        there, there_log_probs = state.actor.sample(weighted.next_observations, next_noise)
        uniform_log_probs = jnp.full(uniform.shape[:2], -action_size * math.log(2))
        actions = jnp.concatenate([uniform, here[1:], there[1:]])
        log_probs = jnp.concatenate([uniform_log_probs, here_log_probs[1:], there_log_probs[1:]])
        critic, _, metrics = state.critic.descend(
            self.critic_loss,
            self.adam(self.critic_rate),
            state,
            batches,
            backup,
            (actions, log_probs),
            weight,
            floor,
        )
        target = polyak(state.target, critic.net, self.target_rate)
        metrics |= {
            "actor_loss": loss,
            "entropy": entropy,
            "temperature": jnp.exp(log_temperature.net),
        }
        return State(
            policy, critic, target, log_temperature, state.log_multiplier, state.clone
        ), metrics

    def _update_discrete(
        self, state: DiscreteState, batches: Batches, weight: Array | float
    ) -> tuple[DiscreteState, Metrics]:
        batch = batches.uniform
        backups = jax.vmap(self.backup, (None, 1), 1)(batch, state.next_quantiles(batch))
        critic, _, metrics = state.critic.descend(
            self.discrete_loss, self.adam(self.critic_rate), batches, backups, weight
        )
        is_due = (state.updates + 1) % self.target_period == 0
        target = polyak(state.target, critic.net, is_due * self.target_rate)
        return DiscreteState(critic, target, state.log_multiplier, state.updates + 1), metrics
