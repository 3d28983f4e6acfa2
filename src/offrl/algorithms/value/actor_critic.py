"""A value learner that lacks only its actor's loss."""

from typing import TYPE_CHECKING, Any, ClassVar

import jax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Metrics, Spec, Values
from offrl.algorithms.learner import Learner, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.base import ActorCriticState, Batches, ValueLearner, fit_critic
from offrl.data.segments import Batch
from offrl.nets.actors import GaussianActor
from offrl.nets.critics import TwinCritic


class TwinActorCritic(ValueLearner):
    if TYPE_CHECKING:
        actor_hidden: tuple[int, ...]
        actor_rate: float
        critic_rate: float
        target_rate: float

    def actor_loss(self, actor: GaussianActor, critic: TwinCritic, batch: Batch, key: Array) -> Any:
        """One number, or a pair of that and a dict of metrics. Only the actor learns from it."""
        raise NotImplementedError(f"{type(self).__name__} must define `actor_loss` or `update`.")

    def next_value(self, state: Any, batch: Batch, key: PRNGKeyArray) -> Values:
        """What the backup takes each next state to be worth.

        By default it is the lower target critic's Q of the actor's mean action.
        """
        return state.target(batch.next_observations, state.actor(batch.next_observations)).min(0)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        actor_key, critic_key = jax.random.split(key)
        sizes = spec.observation_size, self.actor_hidden, spec.action_size
        policy = Learner.start(GaussianActor(*sizes, key=actor_key), self.adam(self.actor_rate))
        critic = Learner.start(self.new_critic(spec, critic_key), self.adam(self.critic_rate))
        return ActorCriticState(policy, critic, critic.net)

    def update(self, state: Any, batches: Batches, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """One update of the critics, then one of the actor."""
        (batch, weighted), (backup_key, key) = batches, jax.random.split(key)
        backup = self.backup(batch, self.next_value(state, batch, backup_key))
        critic, metrics = fit_critic(state.critic, self.adam(self.critic_rate), batch, backup)

        def with_metrics(actor: GaussianActor) -> tuple[Array, Metrics]:
            found = self.actor_loss(actor, critic.net, weighted, key)
            return found if isinstance(found, tuple) else (found, {})

        policy, loss, own = state.policy.descend(with_metrics, self.adam(self.actor_rate))
        target = polyak(state.target, critic.net, self.target_rate)
        return ActorCriticState(policy, critic, target), metrics | {"actor_loss": loss} | (
            own or {}
        )


class ActorCritic(TwinActorCritic):
    """The base for a method with an actor and two critics. Give it an `actor_loss`.

    It has the usual settings of a value learner with both presets, reward scaling, target critics,
    the checks of its critics, `q_values` and `finetune`. Each update fits the critics to the
    Bellman backup of `next_value`, and then takes a step down `actor_loss`. For other networks or
    another update, define `init` and `update` instead. `update` is given `Batches`.
    """

    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=24_000),
        "held_out": by_preset(0.0, fast=0.05, fast_logs=0.2),
    }

    actor_hidden: shared.ActorHidden = by_preset((256, 256), fast=(128, 128))
    critic_hidden: shared.CriticHidden = by_preset((256, 256), fast=(64, 64))
    actor_rate: shared.ActorRate = by_preset(3e-4, fast=2e-3)
    critic_rate: shared.CriticRate = by_preset(3e-4, fast=3e-3)
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = by_preset(5e-3, fast=0.02)
    reward_scaling: shared.RewardScaling = by_preset("none", fast="size", maze="none")
    reward_factor: shared.RewardFactor = 1.0
    reward_shift: shared.RewardShift = by_preset(0.0, maze=-1.0)
    layer_norm: shared.LayerNorm = by_preset(False, fast=True)
    start_at_mean_value: shared.StartAtMeanValue = by_preset(False, fast=True)
    weighted_share: shared.WeightedShare = by_preset(0.0, fast=0.97)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
