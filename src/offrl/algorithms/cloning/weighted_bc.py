"""Weighted behaviour cloning: a clone that draws the better episodes more often.

`algorithms/weighting.py` gives the weights. With continuous actions it fits a Gaussian, whose
standard deviation σ(s) is the logs' own action noise:
    minimise stop_gradient(σ) · ((a − μ)² / 2σ² + log σ)
"""

from typing import ClassVar, final

import numpy as np
from jaxtyping import PRNGKeyArray

from offrl.algorithms import shared
from offrl.algorithms.base import Algorithm, Metrics, Spec
from offrl.algorithms.cloning.bc import action_loss
from offrl.algorithms.learner import Learner, Optimiser, PolicyState, adam
from offrl.algorithms.presets import by_preset
from offrl.algorithms.weighting import return_weights
from offrl.data.dataset import Dataset
from offrl.data.segments import Batch
from offrl.nets.actors import CategoricalActor, HeteroscedasticActor


@final
class WeightedBC(Algorithm):
    """Weighted behaviour cloning: copy the better episodes more often than the others."""

    takes: ClassVar = ("discrete", "frames")
    presets: ClassVar = {
        "steps": by_preset(16_000, frames=6000),
        "batch_size": by_preset(256, frames=64),
    }

    hidden: shared.Hidden = (128, 128)
    learning_rate: shared.LearningRate = by_preset(3e-3, frames=1e-3)
    frame_stack: shared.FrameStack = 4
    channels: shared.Channels = (16, 32, 32)
    return_temperature: shared.ReturnTemperature = 0.05

    @property
    def needs_episodes(self) -> bool:
        return True

    @property
    def optimiser(self) -> Optimiser:
        return adam(self.learning_rate, "cosine", self.steps)

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        return return_weights(data, rewards, self.held_out_rows(data), self.return_temperature)

    def init(self, key: PRNGKeyArray, spec: Spec) -> PolicyState:
        kind = CategoricalActor if spec.discrete else HeteroscedasticActor
        actor = kind(self.inputs(spec), self.hidden, spec.action_size, key=key)
        return PolicyState(Learner.start(actor, self.optimiser))

    def update(
        self, state: PolicyState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[PolicyState, Metrics]:
        policy, loss, _ = state.policy.descend(action_loss, self.optimiser, batch)
        return PolicyState(policy), {"action_loss": loss}
