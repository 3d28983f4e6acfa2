"""Behaviour cloning, of all episodes or of the best: minimise (π(s) − a)²."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms.base import Algorithm, Metrics, Positive, Share, Sizes, Spec
from offrl.algorithms.learner import Learner, Schedule, adam
from offrl.data.buffer import Transitions
from offrl.data.dataset import Dataset
from offrl.nets.actors import DeterministicActor


class State(NamedTuple):
    policy: Learner[DeterministicActor]

    @property
    def actor(self) -> DeterministicActor:
        return self.policy.net


class BC(Algorithm):
    """Behaviour cloning: copy the logged actions."""

    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 10_000,
        "learning_rate": 2e-3,
        "schedule": "cosine",
    }

    hidden: Sizes = (256, 256)
    """Hidden layer sizes."""
    learning_rate: Positive = 3e-4
    """Adam's learning rate."""
    schedule: Schedule = "constant"
    """The learning rate's course: constant, or cosine to 0."""

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return adam(self.learning_rate, self.schedule, self.steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor = DeterministicActor(spec.observation_size, self.hidden, spec.action_size, key=key)
        return State(Learner.start(actor, self.optimiser))

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def action_loss(actor: DeterministicActor) -> tuple[Array, None]:
            return jnp.square(actor(batch.observations) - batch.actions).mean(), None

        policy, loss, _ = state.policy.descend(action_loss, self.optimiser)
        return State(policy), {"action_loss": loss}


class FilteredBC(BC):
    """Behaviour cloning of the episodes with the highest returns."""

    fraction: Share = 0.1
    """The share of episodes to keep."""

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        returns = data.per_episode(rewards)
        ranked = np.sort(returns[data.whole])[::-1]
        cutoff = ranked[math.ceil(round(self.fraction * len(ranked), 9)) - 1]
        # Ties are kept together, unless that keeps every failure of a sparse reward.
        drop_ties = self.fraction < 1 and cutoff == ranked[-1] < ranked[0]
        return data.per_row(data.whole & (returns > cutoff if drop_ties else returns >= cutoff))
