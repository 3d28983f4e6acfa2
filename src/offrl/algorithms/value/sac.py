"""Soft Actor-Critic (Haarnoja et al., 2018): the online agent that `offrl collect` trains.

    Q regresses on an n-step return + discount^n · (Q̄(s′, a′) − temperature · log π(a′ | s′))
    π maximises Q − temperature · log π, and the temperature holds the entropy at a target

It is set for the most return per CPU second, where a simulator step costs less than an update.
"""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Metrics, Spec, Trainable
from offrl.algorithms.learner import Learner, Optimiser, dual_ascent, polyak
from offrl.algorithms.value.base import bellman_target, fit_critic
from offrl.data.buffer import Buffer
from offrl.data.segments import Batch, n_step, segments
from offrl.nets.actors import SquashedActor
from offrl.nets.critics import TwinCritic


def actor_loss(
    actor: SquashedActor, critic: TwinCritic, observations: Array, noise: Array, temperature: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Of the first draw. Also gives all the draws, and their log densities."""
    actions, log_probs = actor.sample(observations, noise)
    q = critic(observations, actions[0]).min(0)
    return (temperature * log_probs[0] - q).mean(), (actions, log_probs)


class State(NamedTuple):
    policy: Learner[SquashedActor]
    critic: Learner[TwinCritic]
    target: TwinCritic
    log_temperature: Learner[Array]

    @property
    def actor(self) -> SquashedActor:
        return self.policy.net


@final
class SAC(Trainable):
    """Soft Actor-Critic, for online training."""

    steps: Count = 1_000_000
    """Environment steps."""
    actor_hidden: shared.ActorHidden = (128, 128)
    critic_hidden: shared.CriticHidden = (192, 192)
    learning_rate: shared.LearningRate = 1e-3
    discount: shared.Discount = 0.99
    lookahead: Count = 3
    """Rewards summed before the target critics take over."""
    target_rate: shared.TargetRate = 0.01
    entropy: float = -1.0
    """The entropy to hold, per action dimension."""

    @property
    def optimiser(self) -> Optimiser:
        return optax.adam(self.learning_rate)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        observation, action = spec.observation_size, spec.action_size
        actor = SquashedActor(observation, self.actor_hidden, action, key=actor_key)
        critic = TwinCritic(
            observation, self.critic_hidden, action, key=critic_key, normalised=True
        )
        return State(
            policy=Learner.start(actor, self.optimiser),
            critic=Learner.start(critic, self.optimiser),
            target=critic,
            log_temperature=Learner.start(jnp.log(jnp.float32(0.1)), self.optimiser),
        )

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        starts = buffer.draw(self.batch_size, key)
        return n_step(segments(buffer, starts, jnp.arange(self.lookahead)), self.discount)

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        noise, next_noise = jax.random.normal(key, (2, 1, *batch.actions.shape))
        temperature = jnp.exp(state.log_temperature.net)
        there, log_prob = state.actor.sample(batch.next_observations, next_noise[0])
        next_value = state.target(batch.next_observations, there).min(0) - temperature * log_prob
        backup = bellman_target(batch.rewards, batch, next_value, self.discount)
        critic, metrics = fit_critic(state.critic, self.optimiser, batch, backup)
        policy, _, (_, log_probs) = state.policy.descend(
            actor_loss, self.optimiser, critic.net, batch.observations, noise, temperature
        )
        shortfall = self.entropy * batch.actions.shape[-1] + log_probs.mean()
        log_temperature = dual_ascent(state.log_temperature, shortfall, self.optimiser)
        target = polyak(state.target, critic.net, self.target_rate)
        metrics |= {"entropy": -log_probs.mean(), "temperature": temperature}
        return State(policy, critic, target, log_temperature), metrics
