"""What the value learners share: settings, critics, the Bellman backup and target updates."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms.base import (
    Algorithm,
    BelowOne,
    HeldOut,
    Metrics,
    Positive,
    Share,
    Sizes,
    Spec,
    Tailoring,
)
from offrl.algorithms.learner import Learner, Schedule, adam
from offrl.data import holdout
from offrl.data.buffer import Transitions, has_target
from offrl.data.dataset import Dataset
from offrl.nets.critics import TwinCritic

Net = TypeVar("Net")
Values = Float[Array, " batch"]

FAST: Mapping[str, Any] = {
    "steps": 15_000,
    "actor_hidden": (128, 128),
    "critic_hidden": (64, 64),
    "actor_rate": 2e-3,
    "critic_rate": 3e-3,
    "schedule": "cosine",
    "layer_norm": True,
    "target_rate": 0.02,
    "reward_scaling": "deviation",
    "start_at_mean_value": True,
}


def critic_error(q: Float[Array, "2 batch"], target: Values) -> Array:
    """Each critic's mean squared error, summed."""
    return jnp.square(q - jax.lax.stop_gradient(target)[None]).mean(-1).sum()


def reward_deviation(rewards: np.ndarray) -> float:
    return _unless_flat(rewards.std(), rewards)


def _unless_flat(spread: float, rewards: np.ndarray) -> float:
    """`spread` as a unit, or the rewards' size where they do not vary."""
    size = np.abs(rewards).mean()
    return float(spread if spread > 1e-6 * size else size or 1.0)


class ValueLearner(Algorithm):
    fast: ClassVar[Mapping[str, Any]] = FAST
    tailored: ClassVar[Tailoring] = {
        "paper": {"held_out": 0.0},
        "maze": {"reward_scaling": "none", "reward_shift": -1.0},
    }

    held_out: HeldOut = 0.05
    """Kept from training, to check the critics on: a share of episodes, or targets."""
    actor_hidden: Sizes = (256, 256)
    """The actor's hidden layer sizes."""
    critic_hidden: Sizes = (256, 256)
    """The critics' hidden layer sizes."""
    actor_rate: Positive = 3e-4
    """The actor's learning rate."""
    critic_rate: Positive = 3e-4
    """The critics' learning rate."""
    schedule: Schedule = "constant"
    """The learning rates' course: constant, or cosine to 0."""
    discount: BelowOne = 0.99
    """How much a reward one step later counts."""
    target_rate: Share = 0.005
    """How far the target networks move towards the trained ones each time."""
    reward_scaling: Literal["none", "deviation", "range"] = "none"
    """Divide rewards by their deviation, or so that returns span 1000. 0/1 schemes stay raw."""
    reward_factor: Positive = 1.0
    """Rewards are then multiplied by this."""
    reward_shift: float = 0.0
    """And this is added."""
    layer_norm: bool = False
    """Standardise the hidden layers of the value networks."""
    start_at_mean_value: bool = False
    """Start the critics at the data's mean value, not at 0."""

    @abstractmethod
    def next_value(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> Values:
        """What the backup takes each next state to be worth."""

    def q(self, state: Any, observations: Array, actions: Array) -> Values:
        """The method's estimate of each action's discounted return."""
        return state.critic.net(observations, actions).mean(0)

    @property
    def actor_optimiser(self) -> optax.GradientTransformation:
        return adam(self.actor_rate, self.schedule, self.steps)

    @property
    def critic_optimiser(self) -> optax.GradientTransformation:
        return adam(self.critic_rate, self.schedule, self.steps)

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return has_target(data, rewards)

    def held_out_rows(self, data: Dataset) -> np.ndarray:
        """Single steps serve for the checks where no episode can be spared."""
        held = super().held_out_rows(data)
        return held if held.any() or self.held_out == 0 else holdout.scattered_rows(data, 0.05)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        if binary or self.reward_scaling == "none":
            return 1.0
        if self.reward_scaling == "range":
            return _unless_flat(np.ptp(data.per_episode(rewards)[data.whole]) / 1000, rewards)
        return reward_deviation(rewards)

    def shaped(self, rewards: Any) -> Any:
        return self.reward_factor * rewards + self.reward_shift

    def start_value(self, spec: Spec) -> float:
        if not self.start_at_mean_value:
            return 0.0
        return self.shaped(spec.reward_mean) / (1 - self.discount * (1 - spec.terminal_share))

    def start_critic(self, spec: Spec, key: PRNGKeyArray) -> Learner[TwinCritic]:
        sizes = self.inputs(spec), self.critic_hidden, spec.action_size
        net = TwinCritic(*sizes, key=key, normalised=self.layer_norm, start=self.start_value(spec))
        return Learner.start(net, self.critic_optimiser)

    def backup(self, batch: Transitions, next_value: Values) -> Values:
        return self.shaped(batch.rewards) + self.discount * (1 - batch.terminals) * next_value

    def fit_critic(
        self, critic: Learner[TwinCritic], batch: Transitions, next_value: Values
    ) -> tuple[Learner[TwinCritic], Metrics]:
        def loss(net: TwinCritic) -> tuple[Array, Array]:
            q = net(batch.observations, batch.actions)
            return critic_error(q, self.backup(batch, next_value)), q.mean()

        critic, error, mean_q = critic.descend(loss, self.critic_optimiser)
        return critic, {"critic_loss": error, "q": mean_q}

    def follow(self, target: Net, trained: Net) -> Net:
        return optax.incremental_update(trained, target, self.target_rate)
