"""Flow Q-Learning (Park, Li and Levine, 2025).

A flow clones the logs, and a one-step actor μ(s, z) raises Q while it stays near that flow. With z
and x₀ standard normal, t uniform in [0, 1], and F(s, z) where the flow carries z:
    the velocity v(s, (1 − t)·x₀ + t·a, t) regresses on a − x₀
    μ minimises distillation_weight · mean((μ(s, z) − F(s, z))²) − Q(s, μ(s, z))
    Q regresses on r + discount · Q̄(s′, μ(s′, z′))

The paper acts on a fresh z. Here an observation always gets the same action: of μ's actions for a
few fixed z, the one that lies most among the others. Exploration draws z afresh.
"""

from typing import ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import BelowOne, Count, Metrics, NonNegative, Phase, Spec, Values
from offrl.algorithms.learner import Learner, Optimiser, adam, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.algorithms.value.td3 import relative
from offrl.data.segments import Batch
from offrl.nets.actors import Actions
from offrl.nets.critics import TwinCritic
from offrl.nets.layers import MLP, beside

ACTING_LATENTS = 16


def flow_loss(velocity: MLP, batch: Batch, key: PRNGKeyArray) -> tuple[Array, None]:
    start_key, time_key = jax.random.split(key)
    start = jax.random.normal(start_key, batch.actions.shape)
    time = jax.random.uniform(time_key, (len(start), 1))
    place = (1 - time) * start + time * batch.actions
    predicted = velocity(jnp.hstack([batch.observations, place, time]))
    return jnp.square(predicted - (batch.actions - start)).mean(), None


def flowed(velocity: MLP, observations: Array, latents: Actions, steps: int) -> Actions:
    """By Euler's method."""
    place = latents
    for step in range(steps):
        time = jnp.full((len(place), 1), step / steps)
        place += velocity(jnp.hstack([observations, place, time])) / steps
    return place.clip(-1, 1)


def densest(candidates: Float[Array, "draw batch action"]) -> Actions:
    """Distances count by their root, so that a mode wins over a point between two modes."""
    distances = jnp.square(candidates[:, None] - candidates[None]).sum(-1)
    chosen = jnp.sqrt(jnp.sqrt(distances)).sum(0).argmin(0)
    return (jax.nn.one_hot(chosen, len(candidates)).T[..., None] * candidates).sum(0)


class OneStepActor(eqx.Module):
    net: MLP
    latents: Float[Array, "draw action"]
    """Those that it acts on. No loss reaches them, so they stay as they were drawn."""

    def __init__(self, inputs: int, hidden: tuple[int, ...], actions: int, *, key: Array) -> None:
        net_key, key = jax.random.split(key)
        self.net = MLP((inputs + actions, *hidden, actions), key=net_key)
        self.latents = jax.random.normal(key, (ACTING_LATENTS, actions)).at[0].set(0)

    def __call__(self, observations: Array) -> Actions:
        draws, size = self.latents.shape
        latents = jnp.broadcast_to(self.latents[:, None], (draws, observations.shape[0], size))
        return densest(self.explore(observations, latents))

    def explore(self, observations: Array, latents: Array) -> Actions:
        return self.net(beside(observations, latents)).clip(-1, 1)


class State(NamedTuple):
    policy: Learner[OneStepActor]
    flow: Learner[MLP]
    critic: Learner[TwinCritic]
    target: TwinCritic

    @property
    def actor(self) -> OneStepActor:
        return self.policy.net


@final
class FQL(ValueLearner):
    """Flow Q-Learning: raise Q while staying close to a flow that clones the logs' every mode."""

    picks_among_candidates: ClassVar = True
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=28_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((512, 512, 512, 512), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((512, 512, 512, 512), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(3e-4, fast=3e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="deviation", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = True
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    distillation_weight: NonNegative = by_preset(10.0, fast=0.5)
    """α: how much the actor pays for leaving the flow's action."""
    relative_q: bool = by_preset(False, fast=True)
    """Divide the actor's Q by its mean size, so that one weight suits rewards of any scale."""
    lowest_backup: bool = by_preset(False, fast=True)
    """Back up the lower of the two critics, and not their mean."""
    flow_steps: Count = by_preset(10, fast=5)
    """Euler steps from the latent to the action."""
    cloning_share: BelowOne = by_preset(0.0, fast=0.5)
    """The share of the updates that fit only the flow, first."""

    @property
    def phases(self) -> list[Phase]:
        return [Phase(self.clone, self.cloning_share), Phase(self.update)]

    def after_cloning(self, rate: float) -> Optimiser:
        return adam(rate, self.schedule, (1 - self.cloning_share) * self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, flow_key, critic_key = jax.random.split(key, 3)
        seen, taken, optimiser = spec.observation_size, spec.action_size, self.adam(self.actor_rate)
        actor = OneStepActor(seen, self.actor_hidden, taken, key=actor_key)
        flow = MLP((seen + taken + 1, *self.actor_hidden, taken), key=flow_key)
        critic = Learner.start(self.new_critic(spec, critic_key), self.adam(self.critic_rate))
        policy = Learner.start(actor, optimiser)
        return State(policy, Learner.start(flow, optimiser), critic, critic.net)

    def next_value(self, state: State, batch: Batch, key: PRNGKeyArray) -> Values:
        latents = jax.random.normal(key, batch.actions.shape)
        actions = state.actor.explore(batch.next_observations, latents)
        q = state.target(batch.next_observations, actions)
        return q.min(0) if self.lowest_backup else q.mean(0)

    def actor_loss(
        self, actor: OneStepActor, state: State, observations: Array, latents: Array
    ) -> tuple[Array, Array]:
        actions = actor.net(beside(observations, latents))
        taught = flowed(state.flow.net, observations, latents, self.flow_steps)
        distillation = jnp.square(actions - taught).mean()
        q = state.critic.net(observations, actions.clip(-1, 1)).mean(0)
        gain = (relative(q) if self.relative_q else q).mean()
        return self.distillation_weight * distillation - gain, distillation

    def clone(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        optimiser = self.adam(self.actor_rate)
        flow, loss, _ = state.flow.descend(flow_loss, optimiser, batches.weighted, key)
        return state._replace(flow=flow), {"flow_loss": loss}

    def update(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        (batch, weighted), (flow_key, backup_key, key) = batches, jax.random.split(key, 3)
        backup = self.backup(batch, self.next_value(state, batch, backup_key))
        critic, metrics = fit_critic(
            state.critic, self.after_cloning(self.critic_rate), batch, backup
        )
        given = state, weighted.observations, jax.random.normal(key, weighted.actions.shape)
        policy, loss, distillation = state.policy.descend(
            self.actor_loss, self.after_cloning(self.actor_rate), *given
        )
        cloned, flow_metrics = self.clone(state, batches, flow_key)
        metrics |= flow_metrics | {"actor_loss": loss, "distillation": distillation}
        target = polyak(state.target, critic.net, self.target_rate)
        return State(policy, cloned.flow, critic, target), metrics
