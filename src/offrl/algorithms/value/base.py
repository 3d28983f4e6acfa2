"""What the value learners share: reward scaling, critics and the Bellman backup."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms.base import Algorithm, Metrics, Spec, Values
from offrl.algorithms.learner import Learner, Optimiser, Schedule, adam
from offrl.algorithms.weighting import mixed_with_uniform, return_weights
from offrl.data.buffer import Buffer, has_target
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.nets.critics import TwinCritic
from offrl.nets.frames import Network, network

RETURN_TEMPERATURE = 0.05
EXPLORATION_NOISE = 0.1


class Batches(NamedTuple):
    """A value learner's two batches: `uniform` for its critics, and `weighted` for its actor.

    Drawing by return favours lucky outcomes, so it must never reach the Bellman error.
    """

    uniform: Batch
    weighted: Batch


class ActorCriticState(NamedTuple):
    """The state of a method with an actor, two critics and their targets."""

    policy: Learner
    critic: Learner[TwinCritic]
    target: TwinCritic

    @property
    def actor(self) -> Any:
        return self.policy.net


def td_loss(q: Float[Array, "critic batch"], target: Values) -> Array:
    """Each critic's mean squared error, summed."""
    return jnp.square(q - jax.lax.stop_gradient(target)[None]).mean(-1).sum()


def fit_critic(
    critic: Learner[TwinCritic], optimiser: Optimiser, batch: Batch, target: Values
) -> tuple[Learner[TwinCritic], Metrics]:
    """One step of both critics towards `target`: the new learner, and its metrics."""

    def critic_loss(net: TwinCritic) -> tuple[Array, Array]:
        q = net(batch.observations, batch.actions)
        return td_loss(q, target), q.mean()

    critic, loss, mean_q = critic.descend(critic_loss, optimiser)
    return critic, {"critic_loss": loss, "q": mean_q}


def bellman_target(rewards: Values, batch: Batch, next_value: Values, discount: float) -> Values:
    """`rewards` plus the discounted `next_value`, which does not count after a true ending."""
    return rewards + discount * (1 - batch.terminals) * next_value


def mean_value(mean_reward: float, spec: Spec, discount: float) -> float:
    return mean_reward / (1 - discount * (1 - spec.terminal_share))


def reward_std(rewards: np.ndarray) -> float:
    return _unless_flat(rewards.std(), rewards)


def _unless_flat(spread: float, rewards: np.ndarray) -> float:
    """`spread` as a unit, or the rewards' size where they do not vary."""
    size = np.abs(rewards).mean()
    return float(spread if spread > 1e-6 * size else size or 1.0)


class ValueLearner(Algorithm):
    """It has no settings of its own. Each method declares these, with its values."""

    if TYPE_CHECKING:
        critic_hidden: tuple[int, ...]
        schedule: Schedule
        discount: float
        reward_scaling: str
        reward_factor: float
        reward_shift: float
        layer_norm: bool
        start_at_mean_value: bool
        weighted_share: float

    @abstractmethod
    def next_value(self, state: Any, batch: Batch, key: PRNGKeyArray) -> Values:
        """What the backup takes each next state to be worth."""

    def q(self, state: Any, observations: Array, actions: Array) -> Values:
        """The method's estimate of each action's discounted return."""
        return state.critic.net(observations, actions).mean(0)

    def explore(self, actor: Any, history: Batch, memory: Any, noise: Array) -> tuple[Array, Any]:
        """A draw from the actor or, if it has no distribution, its action with a little noise."""
        if hasattr(actor, "explore"):
            return actor.explore(history.observations[:, -1], noise), memory
        action, memory = self.act(actor, history, memory)
        return (action + EXPLORATION_NOISE * noise).clip(-1, 1), memory

    @property
    def online(self) -> Self:
        """The method as `finetune` continues it."""
        return self

    def adam(self, rate: float) -> Optimiser:
        """Adam at this rate, on the method's schedule."""
        return adam(rate, self.schedule, self.steps)

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        usable = has_target(data, rewards)
        if not self.weighted_share:
            return usable
        held = self.held_out_rows(data)
        weights = return_weights(data, rewards, held, RETURN_TEMPERATURE, ignore_jackpots=True)
        return mixed_with_uniform(weights, usable, self.weighted_share)

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Any:
        uniform = buffer.at(buffer.draw_uniformly(self.batch_size, key))
        if buffer.cumulative_weights is None:
            return Batches(uniform, uniform)
        return Batches(uniform, buffer.transitions(self.batch_size, key=jax.random.fold_in(key, 1)))

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        if binary or self.reward_scaling == "none":
            return 1.0
        if self.reward_scaling == "range":
            return _unless_flat(np.ptp(data.per_episode(rewards)[data.whole]) / 1000, rewards)
        if self.reward_scaling == "size" and data.can_end_early:
            # A step's whole reward is then at stake, and not only what sets it apart from others.
            return float(np.sqrt(np.square(rewards).mean()) or 1.0)
        return reward_std(rewards)

    def shaped(self, rewards: Any) -> Any:
        """Scaled rewards, after `reward_factor` and `reward_shift`."""
        return self.reward_factor * rewards + self.reward_shift

    def backup(self, batch: Batch, next_value: Values) -> Values:
        """The critics' target for each example."""
        return bellman_target(self.shaped(batch.rewards), batch, next_value, self.discount)

    def value_options(self, spec: Spec) -> dict[str, Any]:
        """For building a value network: its normalisation, and where its outputs start."""
        start = mean_value(self.shaped(spec.reward_mean), spec, self.discount)
        return {"normalised": self.layer_norm, "start": start if self.start_at_mean_value else 0.0}

    def new_value(self, spec: Spec, key: PRNGKeyArray) -> Network:
        """A network for V, of shape (batch, 1), which starts where the critics do."""
        return network(
            self.inputs(spec), self.critic_hidden, 1, key=key, **self.value_options(spec)
        )

    def new_critic(self, spec: Spec, key: PRNGKeyArray) -> TwinCritic:
        """Two critics, as the settings ask for."""
        sizes = self.inputs(spec), self.critic_hidden, spec.action_size
        return TwinCritic(*sizes, key=key, **self.value_options(spec))
