"""Meta-BC: an LSTM makes z of a demonstration's states, and π(s, z) clones that episode."""

from typing import Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Algorithm, Count, Metrics, Spec
from offrl.algorithms.conditioning import Statistic
from offrl.algorithms.learner import Learner, Optimiser, PolicyState, adam
from offrl.algorithms.presets import by_preset
from offrl.data.buffer import Buffer, spread_rows
from offrl.data.segments import Batch
from offrl.nets.actors import CategoricalActor, DeterministicActor
from offrl.nets.layers import beside
from offrl.nets.summaries import LSTM


class Imitator(eqx.Module):
    reader: LSTM
    net: DeterministicActor | CategoricalActor


class Examples(NamedTuple):
    demonstrations: Float[Array, "episode step observation"]
    steps: Batch
    """With the episode as the second axis."""


def action_loss(actor: Imitator, batch: Examples) -> tuple[Array, None]:
    inputs = beside(actor.reader(batch.demonstrations), batch.steps.observations)
    return actor.net.error(inputs, batch.steps.actions).mean(), None


@final
class MetaBC(Algorithm):
    """Meta-BC: clone an episode, given a recurrent summary of its states."""

    takes: ClassVar = ("discrete",)
    presets: ClassVar = {"steps": by_preset(100_000, fast=10_000)}

    hidden: shared.Hidden = (256, 256)
    learning_rate: shared.LearningRate = by_preset(3e-4, fast=2e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    summary_size: shared.SummarySize = 16
    episodes: shared.Episodes = 32
    demonstration_steps: Count = by_preset(200, fast=16)
    """States of a demonstration that are read, spread evenly over it."""
    reader_width: Count = by_preset(128, fast=32)
    """The size of the LSTM's state."""

    @property
    def optimiser(self) -> Optimiser:
        return adam(self.learning_rate, self.schedule, self.steps)

    @property
    def conditioning(self) -> Statistic:
        return Statistic()

    def init(self, key: PRNGKeyArray, spec: Spec) -> PolicyState:
        reader_key, key = jax.random.split(key)
        reader = LSTM(spec.condition_size, self.reader_width, self.summary_size, key=reader_key)
        kind = CategoricalActor if spec.discrete else DeterministicActor
        inputs = spec.observation_size + self.summary_size
        net = kind(inputs, self.hidden, spec.action_size, key=key)
        return PolicyState(Learner.start(Imitator(reader, net), self.optimiser))

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        episode_key, shown_key, cloned_key = jax.random.split(key, 3)
        span = buffer.bounds(buffer.draw(self.episodes, episode_key))
        shown = spread_rows(*span, self.demonstration_steps, shown_key)
        cloned = spread_rows(*span, max(1, self.batch_size // self.episodes), cloned_key).T
        return Examples(buffer.at(shown).conditions, buffer.at(cloned))

    def update(
        self, state: PolicyState, batch: Examples, key: PRNGKeyArray
    ) -> tuple[PolicyState, Metrics]:
        policy, loss, _ = state.policy.descend(action_loss, self.optimiser, batch)
        return PolicyState(policy), {"action_loss": loss}

    def summarise(self, actor: Imitator, statistic: Array) -> Array:
        first, last = jnp.array([[0], [len(statistic) - 1]])
        return actor.reader(statistic[spread_rows(first, last, self.demonstration_steps, None)])

    def act(self, actor: Imitator, history: Batch, memory: Any) -> tuple[Array, Any]:
        return actor.net(beside(history.conditions[:, -1], history.observations[:, -1])), memory
