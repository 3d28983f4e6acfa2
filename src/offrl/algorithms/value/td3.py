"""What TD3+BC and ReBRAC take from TD3 (Fujimoto, van Hoof and Meger, 2018).

The backup's action ã′ is the target actor's at s′, plus clipped noise. The actor and all targets
move every second update.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Metrics, Spec, Values
from offrl.algorithms.learner import Learner, adam, polyak
from offrl.algorithms.value.base import Batches, ValueLearner, fit_critic
from offrl.data.segments import Batch
from offrl.nets.actors import Actions, DeterministicActor
from offrl.nets.critics import TwinCritic

ACTOR_PERIOD = 2
LARGEST_NOISE = 0.5


def relative(q: Values) -> Values:
    """Q in units of its mean size, so that one weight suits rewards of any scale."""
    return q / jax.lax.stop_gradient(jnp.abs(q).mean() + 1e-8)


class State(NamedTuple):
    policy: Learner[DeterministicActor]
    critic: Learner[TwinCritic]
    target: TwinCritic
    target_actor: DeterministicActor
    updates: Array
    actor_loss: Array

    @property
    def actor(self) -> DeterministicActor:
        return self.policy.net


class TD3(ValueLearner):
    if TYPE_CHECKING:
        actor_hidden: tuple[int, ...]
        actor_rate: float
        critic_rate: float
        target_rate: float
        target_noise: float

    @abstractmethod
    def actor_loss(
        self, actor: DeterministicActor, critic: TwinCritic, batch: Batch
    ) -> tuple[Array, None]: ...

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        sizes = spec.observation_size, self.actor_hidden, spec.action_size
        policy = Learner.start(
            DeterministicActor(*sizes, key=actor_key), self.adam(self.actor_rate)
        )
        critic = Learner.start(self.new_critic(spec, critic_key), self.adam(self.critic_rate))
        return State(policy, critic, critic.net, policy.net, jnp.int32(0), jnp.float32(0))

    def next_actions(self, state: State, batch: Batch, key: PRNGKeyArray) -> Actions:
        noise = self.target_noise * jax.random.normal(key, batch.actions.shape)
        actions = state.target_actor(batch.next_observations)
        return (actions + noise.clip(-LARGEST_NOISE, LARGEST_NOISE)).clip(-1, 1)

    def update(self, state: State, batches: Batches, key: PRNGKeyArray) -> tuple[State, Metrics]:
        batch, weighted = batches
        backup = self.backup(batch, self.next_value(state, batch, key))
        critic, metrics = fit_critic(state.critic, self.adam(self.critic_rate), batch, backup)

        def update_actor(state: State) -> State:
            optimiser = adam(self.actor_rate, self.schedule, -(-self.steps // ACTOR_PERIOD))
            policy, loss, _ = state.policy.descend(self.actor_loss, optimiser, critic.net, weighted)
            targets = (state.target, state.target_actor), (critic.net, policy.net)
            return State(policy, critic, *polyak(*targets, self.target_rate), state.updates, loss)

        is_due = state.updates % ACTOR_PERIOD == 0
        state = state._replace(critic=critic, updates=state.updates + 1)
        state = jax.lax.cond(is_due, update_actor, lambda same: same, state)
        return state, metrics | {"actor_loss": state.actor_loss}
