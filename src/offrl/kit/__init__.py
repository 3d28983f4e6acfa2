"""Everything that a new method is made of, and `check_algorithm` to test it."""

from offrl.algorithms.base import (
    Algorithm,
    BelowOne,
    Count,
    Inside,
    NonNegative,
    Phase,
    Positive,
    Share,
    Sizes,
    Spec,
)
from offrl.algorithms.learner import Learner, PolicyState, adam, dual_ascent, polyak
from offrl.algorithms.presets import by_preset
from offrl.algorithms.value.actor_critic import ActorCritic
from offrl.algorithms.value.base import (
    ActorCriticState,
    Batches,
    bellman_target,
    fit_critic,
    td_loss,
)
from offrl.algorithms.value.iql import advantage_weight, expectile_loss, weighted_cloning_loss
from offrl.algorithms.value.td3 import relative
from offrl.algorithms.weighting import return_weights
from offrl.data.buffer import Buffer, discounted_returns, has_target, largest_return
from offrl.data.segments import Batch, n_step, segments
from offrl.kit.checks import check_algorithm
from offrl.nets.actors import CategoricalActor, DeterministicActor, GaussianActor, SquashedActor
from offrl.nets.critics import DiscreteQ, EnsembleCritic, TwinCritic
from offrl.nets.frames import network
from offrl.nets.layers import MLP, LayerNorm, Linear

__all__ = [
    "MLP",
    "ActorCritic",
    "ActorCriticState",
    "Algorithm",
    "Batch",
    "Batches",
    "BelowOne",
    "Buffer",
    "CategoricalActor",
    "Count",
    "DeterministicActor",
    "DiscreteQ",
    "EnsembleCritic",
    "GaussianActor",
    "Inside",
    "LayerNorm",
    "Learner",
    "Linear",
    "NonNegative",
    "Phase",
    "PolicyState",
    "Positive",
    "Share",
    "Sizes",
    "Spec",
    "SquashedActor",
    "TwinCritic",
    "adam",
    "advantage_weight",
    "bellman_target",
    "by_preset",
    "check_algorithm",
    "discounted_returns",
    "dual_ascent",
    "expectile_loss",
    "fit_critic",
    "has_target",
    "largest_return",
    "n_step",
    "network",
    "polyak",
    "relative",
    "return_weights",
    "segments",
    "td_loss",
    "weighted_cloning_loss",
]
