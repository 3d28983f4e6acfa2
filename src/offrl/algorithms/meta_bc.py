"""Meta-BC: an LSTM makes z of a demonstration's states, and π(s, z) clones that episode."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms.base import Count, Metrics, Sizes, Spec
from offrl.algorithms.following import Follower
from offrl.algorithms.learner import Learner, WithAdam
from offrl.data.buffer import Buffer, Windows, spread_rows
from offrl.nets.actors import CategoricalActor, DeterministicActor
from offrl.nets.layers import beside
from offrl.nets.summaries import LSTM


class Imitator(eqx.Module):
    reader: LSTM
    net: DeterministicActor | CategoricalActor


class Batch(NamedTuple):
    demonstrations: Float[Array, "episode step observation"]
    observations: Float[Array, "step episode observation"]
    actions: Float[Array, "step episode action"]


class State(NamedTuple):
    policy: Learner[Imitator]

    @property
    def actor(self) -> Imitator:
        return self.policy.net


class MetaBC(Follower, WithAdam):
    """Meta-BC: clone an episode, given a recurrent summary of its states."""

    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 10_000,
        "learning_rate": 2e-3,
        "schedule": "cosine",
        "reader_width": 32,
        "demonstration_steps": 16,
    }

    steps: Count = 100_000
    """Gradient updates."""
    episodes: Count = 32
    """Demonstrations that share a batch."""
    demonstration_steps: Count = 200
    """States of a demonstration that are read, spread evenly over it."""
    reader_width: Count = 128
    """The size of the LSTM's state."""
    summary_size: Count = 16
    """Numbers in a summary."""
    hidden: Sizes = (256, 256)
    """The policy's hidden layer sizes."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        reader_key, key = jax.random.split(key)
        reader = LSTM(spec.condition_size, self.reader_width, self.summary_size, key=reader_key)
        kind = CategoricalActor if spec.discrete else DeterministicActor
        inputs = spec.observation_size + self.summary_size
        net = kind(inputs, self.hidden, spec.action_size, key=key)
        return State(Learner.start(Imitator(reader, net), self.optimiser))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Batch:
        assert buffer.conditions is not None
        episode_key, shown_key, cloned_key = jax.random.split(key, 3)
        rows = buffer.draw(self.episodes, episode_key)
        span = buffer.first_rows(rows), buffer.last_rows[rows]
        shown = spread_rows(*span, self.demonstration_steps, shown_key)
        cloned = spread_rows(*span, max(1, self.batch_size // self.episodes), cloned_key).T
        return Batch(
            buffer.conditions[shown], buffer.observations(cloned), buffer.actions_at(cloned)
        )

    def update(self, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def loss(actor: Imitator) -> tuple[Array, None]:
            inputs = beside(actor.reader(batch.demonstrations), batch.observations)
            return actor.net.error(inputs, batch.actions), None

        policy, error, _ = state.policy.descend(loss, self.optimiser)
        return State(policy), {"action_loss": error}

    def conditions(self, actor: Imitator, statistic: Array) -> Array:
        first, last = jnp.array([[0], [len(statistic) - 1]])
        return actor.reader(statistic[spread_rows(first, last, self.demonstration_steps, None)])

    def act(self, actor: Imitator, windows: Windows, memory: Any) -> tuple[Array, Any]:
        assert windows.conditions is not None
        return actor.net(beside(windows.conditions[:, -1], windows.observations[:, -1])), memory
