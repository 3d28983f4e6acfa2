"""Model-based actor-critic: gradients through short rollouts of two learned models.

It clones the better episodes, fits each model to its own half of the logs, and then, with G a
rollout's discounted rewards plus V̄ at its end:
    π minimises −G + weight · ((π − μ) / σ)², and V regresses on G
The weight grows with the cube of the models' disagreement along the rollouts, so a poor model
leaves the clone as it is. Where they disagree, a rollout also pays for leaving the logged states.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import model_validator

from offrl.algorithms import shared
from offrl.algorithms.base import Count, Inside, Metrics, NonNegative, Phase, Positive, Sizes, Spec
from offrl.algorithms.improvement.base import Improver, Stakes, halves
from offrl.algorithms.improvement.rollouts import World, discounted, imagine
from offrl.algorithms.learner import Learner, Optimiser, polyak, rate_schedule
from offrl.algorithms.presets import by_preset
from offrl.algorithms.weighting import mixed_with_uniform
from offrl.data.buffer import Buffer, cumulative, draw_by
from offrl.data.choices import Choices
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.actors import HeteroscedasticActor
from offrl.nets.dynamics import Model, SeparateHeads, model_loss
from offrl.nets.frames import Network, network

RESTARTS = 0.15
"""The share of rollouts that begin at a logged state. The rest carry on, so that drift shows."""
WEIGHT_RANGE, WEIGHT_RATE = (1e-4, 100.0), 0.01
VALUE_SIZE = 10.0


class Extras(NamedTuple):
    rewards: Float[Array, " row"]
    """Standardised."""
    halves: tuple[Any, ...]
    world: World


class Examples(NamedTuple):
    cloning: Batch
    halves: list[Batch]
    starts: Batch
    world: World


class State(NamedTuple):
    policy: Learner[HeteroscedasticActor]
    clone: Learner[HeteroscedasticActor]
    models: list[Learner[Model]]
    value: Learner[Network]
    target: Network
    log_weight: Array
    reached: Float[Array, "rollout observation"]
    rows: Int[Array, " rollout"]
    goes_on: Bool[Array, " rollout"]
    choices: Choices

    @property
    def actor(self) -> HeteroscedasticActor:
        return self.policy.net


def values(net: Network, observations: Array, world: World) -> Array:
    return world.mean_value + VALUE_SIZE * net(observations)[..., 0]


def value_loss(net: Network, steps: Any, returns: Array, world: World) -> tuple[Array, None]:
    alive = jnp.cumprod(steps.survival, 0) / steps.survival.clip(1e-3)
    errors = values(net, steps.observations[::2], world) - returns[::2]
    return (alive[::2] * jnp.square(errors)).mean(), None


@final
class ModelAC(Improver):
    """Model-based actor-critic: improve the weighted clone in a learned model, if that is good."""

    presets: ClassVar = {"steps": by_preset(32_000)}

    actor_hidden: shared.ActorHidden = (128, 128)
    critic_hidden: shared.CriticHidden = (96, 96)
    cloning_rate: shared.CloningRate = 3e-3
    actor_rate: shared.ActorRate = 1.5e-3
    critic_rate: shared.CriticRate = 3e-3
    cloning_share: shared.OwnCloningShare = 0.5
    return_temperature: shared.ReturnTemperature = 0.05
    discount: shared.Discount = 0.99
    target_rate: shared.TargetRate = 0.1
    hazard: shared.Hazard = 5.0
    model_hidden: Sizes = (128, 128, 128)
    """The models' hidden layer sizes."""
    model_rate: Positive = 4e-3
    """The models' learning rate."""
    model_share: Inside = 0.4
    """The share of the updates that fit the models."""
    rollouts: Count = 64
    """Rollouts per update."""
    rollout_length: Count = 8
    """Steps in a rollout."""
    tolerance: Positive = 0.008
    """The disagreement at which leaving the clone by its noise costs a good step's reward."""
    reward_margin: NonNegative = 0.0
    """Keeps rewards this many standard deviations below the highest logged, in case of a cliff."""

    @model_validator(mode="after")
    def _leaves_updates_for_the_actor(self) -> "ModelAC":
        if self.cloning_share + self.model_share >= 1:
            raise ValueError("cloning_share and model_share must add up to less than 1")
        return self

    @property
    def phases(self) -> list[Phase]:
        fitting = Phase(self.fit_models, self.cloning_share + self.model_share)
        return [Phase(self.clone, self.cloning_share), fitting, Phase(self.update)]

    @property
    def actor_share(self) -> float:
        return 1 - self.cloning_share - self.model_share

    def adam(self, rate: float, share: float, warmup: int = 0) -> Optimiser:
        schedule = rate_schedule(rate, "cosine", share * self.steps, warmup)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @property
    def actor_optimiser(self) -> Optimiser:
        return self.adam(self.actor_rate, self.actor_share, warmup=self.steps // 50)

    def extras(
        self, data: Dataset, rewards: np.ndarray, scaling: Scaling, weights: np.ndarray
    ) -> Extras:
        chances = weights / weights.sum()
        stakes = Stakes.of(data, rewards, chances, self.discount)
        world = World.of(data, scaling, stakes, chances, self.discount)
        drawn = halves(mixed_with_uniform(weights, weights > 0, 0.5))
        standard = (stakes.rewards - world.reward_mean) / world.reward_std
        return Extras(standard, tuple(map(cumulative, drawn)), world)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        clone, seen = self.cloning.init(key, spec).policy, spec.observation_size
        value_key, *model_keys = jax.random.split(jax.random.fold_in(key, 1), 3)
        nets = [SeparateHeads(seen, self.model_hidden, spec.action_size, key=k) for k in model_keys]
        value = network(seen, self.critic_hidden, 1, key=value_key, normalised=True, start=0.0)
        optimiser = self.adam(self.model_rate, self.model_share)
        return State(
            policy=Learner.start(clone.net, self.actor_optimiser),
            clone=clone,
            models=[Learner.start(Model(net, spec.label_groups), optimiser) for net in nets],
            value=Learner.start(value, self.adam(self.critic_rate, self.actor_share)),
            target=value,
            log_weight=jnp.float32(0),
            reached=jnp.zeros((self.rollouts, seen)),
            rows=jnp.zeros(self.rollouts, int),
            goes_on=jnp.zeros(self.rollouts, bool),
            choices=spec.choices,
        )

    def resumed_from(self, state: State, other: Any) -> tuple[State, int]:
        if not isinstance(other, State):
            return self.with_clone(state, other.policy), 1
        return self.with_clone(state, other.clone)._replace(models=other.models), 2

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Examples:
        own: Extras = buffer.extras
        store = replace(buffer, rewards=own.rewards)
        draws = zip(own.halves, jax.random.split(key), strict=True)
        return Examples(
            buffer.transitions(self.batch_size, key=key),
            [store.at(draw_by(half, self.batch_size, own_key)) for half, own_key in draws],
            buffer.transitions(self.rollouts, key=key),
            own.world,
        )

    def fit_models(self, state: State, batch: Examples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        optimiser = self.adam(self.model_rate, self.model_share)
        (first, loss, _), (second, other_loss, _) = (
            model.descend(model_loss, optimiser, half, batch.world.change_units)
            for model, half in zip(state.models, batch.halves, strict=True)
        )
        return state._replace(models=[first, second]), {"model_loss": (loss + other_loss) / 2}

    def actor_loss(
        self, actor: HeteroscedasticActor, state: State, starts: Any, world: World, key: Array
    ) -> tuple[Array, Any]:
        models, keys = (
            [each.net for each in state.models],
            jax.random.split(key, self.rollout_length),
        )
        given = actor, state.clone.net, state.choices, models, world, starts, keys
        reached, steps = imagine(*given, self.hazard, self.tolerance, self.reward_margin)
        returns = discounted(steps, values(state.target, reached[0], world), self.discount)
        weight, deviation = jnp.exp(state.log_weight), steps.squared_deviation.mean()
        loss = (weight * deviation - returns[0].mean() / self.rollout_length) / (1 + weight)
        return loss, (reached, steps, returns)

    def update(self, state: State, batch: Examples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        restart_key, key = jax.random.split(key)
        carries_on = state.goes_on & (jax.random.uniform(restart_key, (self.rollouts,)) > RESTARTS)
        starts = (
            jnp.where(carries_on[:, None], state.reached, batch.starts.observations),
            jnp.where(carries_on, state.rows, batch.starts.rows),
        )
        policy, _, (reached, steps, returns) = state.policy.descend(
            self.actor_loss, self.actor_optimiser, state, starts, batch.world, key
        )
        value, error, _ = state.value.descend(
            value_loss, self.adam(self.critic_rate, self.actor_share), steps, returns, batch.world
        )
        logs = jnp.log(steps.disagreement)
        wanted = (3 * (logs.mean() - jnp.log(self.tolerance))).clip(*np.log(WEIGHT_RANGE).tolist())
        state = state._replace(
            policy=policy,
            value=value,
            target=polyak(state.target, value.net, self.target_rate),
            log_weight=state.log_weight + WEIGHT_RATE * (wanted - state.log_weight),
            reached=reached[0],
            rows=reached[1],
            goes_on=(steps.survival.prod(0) > 0.5) & (logs[-1] < logs.mean() + 2),
        )
        deviation = jnp.sqrt(steps.squared_deviation.mean())
        measured = {"disagreement": jnp.exp(logs.mean()), "deviation": deviation}
        return state, measured | {"value_loss": error}
