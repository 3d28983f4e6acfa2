"""Behaviour cloning: minimise (π(s) − a)², or the cross-entropy of discrete actions."""

from typing import ClassVar, final

from jaxtyping import Array, PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Algorithm, Metrics, Spec
from offrl.algorithms.learner import Learner, Optimiser, PolicyState, adam
from offrl.algorithms.presets import by_preset
from offrl.data.segments import Batch
from offrl.nets.actors import Actor, CategoricalActor, DeterministicActor


def action_loss(actor: Actor, batch: Batch) -> tuple[Array, None]:
    return actor.error(batch.observations, batch.actions).mean(), None


@final
class BC(Algorithm):
    """Behaviour cloning: copy the logged actions."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(1_000_000, fast=10_000, fast_frames=6000),
        "batch_size": by_preset(256, fast_frames=64),
    }

    hidden: shared.Hidden = (256, 256)
    learning_rate: shared.LearningRate = by_preset(3e-4, fast=2e-3, fast_frames=1e-3)
    schedule: shared.Schedule = by_preset("constant", fast="cosine")
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = by_preset((32, 64, 64), fast_frames=(16, 32, 32))

    @property
    def optimiser(self) -> Optimiser:
        return adam(self.learning_rate, self.schedule, self.steps)

    @property
    def needs_rewards(self) -> bool:
        return False

    def init(self, key: PRNGKeyArray, spec: Spec) -> PolicyState:
        kind = CategoricalActor if spec.discrete else DeterministicActor
        actor = kind(self.inputs(spec), self.hidden, spec.action_size, key=key)
        return PolicyState(Learner.start(actor, self.optimiser))

    def update(
        self, state: PolicyState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[PolicyState, Metrics]:
        policy, loss, _ = state.policy.descend(action_loss, self.optimiser, batch)
        return PolicyState(policy), {"action_loss": loss}
