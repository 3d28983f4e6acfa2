"""From a dataset in the user's units to what one method trains on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.algorithms.base import Algorithm, HasCritic, Spec
from offrl.algorithms.conditioning import Statistic, supported_target
from offrl.algorithms.value.base import reward_std
from offrl.data.buffer import Buffer, on_device, sole_rewards
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.familiarity import Familiarity
from offrl.data.hindsight import Hindsight
from offrl.data.holdout import seen_fingerprints
from offrl.data.identification import Identification
from offrl.data.limits import penalised
from offrl.data.memory import taken_in
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.data.steps import Steps
from offrl.nets.frames import Frames
from offrl.policy.trained import Policy
from offrl.runtime.errors import OffrlError
from offrl.training.conditions import logged_conditions
from offrl.training.value_checks import HeldOutCheck


class Prepared(NamedTuple):
    buffer: Buffer
    spec: Spec
    reward_unit: float
    target_return: float | None
    """For methods that aim for a return, under the reward scheme."""
    return_range: tuple[float, float]
    to_go_range: tuple[float, float]
    goal: list[float] | None
    """For methods that aim for a goal: where the best episode ended."""
    held_out: list[int]
    """The episodes that training never sees."""
    check: HeldOutCheck | None
    hindsight: Hindsight | None
    seen: np.ndarray
    """The fingerprints of the other episodes."""
    familiarity: Familiarity | None
    """For a policy that looks back. Others share their problem's."""
    reward_range: tuple[float, float]
    """Under the reward scheme."""
    ends_at_goal: bool
    """Under that scheme, the only reward is a 1 that ends the episode."""
    inherited: np.ndarray = np.zeros(0, np.int64)


def require_learnable(name: str, algorithm: Algorithm, data: Dataset) -> None:
    if algorithm.needs_rewards:
        data.require_rewards(name)
    if algorithm.remembers(data) and (
        data.has_frames or data.is_bandit or algorithm.conditioning not in (None, "return")
    ):
        raise OffrlError(
            f"Limits, disturbances and lookback do not go with {name} on this data. They are for "
            "observation columns, several steps in a row, and methods that follow no example."
        )
    if algorithm.needs_episodes or algorithm.remembers(data):
        data.require_episodes(name)
    elif algorithm.needs_order:
        data.require_order()


def prepare(
    algorithm: Algorithm,
    data: Dataset,
    scaling: Scaling,
    scheme: RewardScheme,
    steps: Steps | None = None,
    earlier: Policy | None = None,
) -> Prepared:
    """`steps` are on the device, where other runs share them.

    Networks that go on from an `earlier` policy keep its inputs and its unit of reward.
    """
    held = algorithm.held_out_rows(data)
    held_episodes = held[data.last_rows]
    seen = seen_fingerprints(data, scaling, held_episodes)  # first, while memory is free
    rewards, memory = scheme.relabel(data), None
    paid = float(rewards.min()), float(rewards.max())
    if earlier:
        memory = earlier.about.spec.memory
    elif algorithm.remembers(data):
        depth = None if isinstance(algorithm.lookback, str) else algorithm.lookback
        memory = Identification.of(data, scaling).memory(data, depth)
    spec = Spec.of(scaling, int(data.lengths.max()), memory)
    familiarity = None
    if memory and memory.steps:
        familiarity = Familiarity.fit(data, scaling).of_process(data, scaling)
    if memory:
        if scheme.is_dense and not algorithm.keeps_limits:
            rewards = penalised(replace(data, rewards=rewards))
        (data, scaling), steps = memory.view(data, scaling), None
    usable = algorithm.eligible_rows(data, rewards)
    if memory and algorithm.needs_order:  # a move beyond the largest is no action of the policy's
        usable = usable * (
            abs(memory.outputs(data.observations, taken_in(data, scaling))) < 1.01
        ).all(1)
    weights = usable * ~held
    if not weights.any():
        raise OffrlError(
            f"{data.origin.name}: no step has a known next observation, so there is nothing to "
            "learn from. Add 'next_observations', or use bc."
        )
    unit = (
        earlier.about.reward_unit
        if earlier
        else algorithm.reward_unit(data, rewards, scheme.is_binary)
    )
    trained_on = np.flatnonzero(data.whole & ~held_episodes)
    returns = data.per_episode(rewards)[trained_on]
    best = int(trained_on[returns.argmax()])
    spec = replace(
        spec,
        reward_mean=float(rewards.mean() / unit),
        reward_std=reward_std(rewards) / unit,
        return_range=(float(returns.min() / unit), float(returns.max() / unit)),
        terminal_share=float((data.terminals | sole_rewards(data, rewards)).mean()),
    )
    conditioning = algorithm.conditioning
    conditions = hindsight = check = None
    if isinstance(conditioning, Statistic):
        kept = earlier.hindsight if earlier else None
        conditions, hindsight = logged_conditions(conditioning, data, rewards, scaling, best, kept)
        spec = replace(spec, condition_size=conditions.shape[1])
    inputs = algorithm.inputs(spec)
    stack = inputs.stack if isinstance(inputs, Frames) else 1
    steps = steps or on_device(Steps.for_training(data, scaling))
    single = held if held.any() and not held_episodes.any() else None
    buffer = Buffer.build(data, scaling, rewards / unit, weights, stack, conditions, steps, single)
    buffer = buffer.with_extras(
        algorithm.extras(data, rewards / unit, scaling, weights), data.steps
    )
    to_go = np.asarray(buffer.returns_to_go)[: data.steps]
    is_binary = (np.isclose(to_go, 0) | np.isclose(to_go, 1 / unit)).all()
    spec = replace(spec, binary_returns=bool(is_binary))
    if earlier:  # it decides the networks' shapes
        spec = replace(spec, horizon=earlier.about.spec.horizon)
    if isinstance(algorithm, HasCritic) and (rows := np.flatnonzero(usable * held)).size:
        check = HeldOutCheck.of(algorithm, data, buffer, rows, unit)

    last = data.last_rows[best]
    ending = data.states[last if data.next_rows[last] == UNKNOWN else data.next_rows[last]]
    target = None
    if conditioning == "return":
        is_best = algorithm.supports_best_return
        target = (
            float(returns.max()) if is_best else supported_target(returns, data.lengths[trained_on])
        )
    return Prepared(
        buffer=buffer,
        spec=spec,
        reward_unit=unit,
        target_return=target,
        return_range=(float(returns.min()), float(returns.max())),
        to_go_range=(float(to_go.min()) * unit, float(to_go.max()) * unit),
        goal=ending.ravel().tolist() if conditioning == "goal" else None,
        held_out=np.flatnonzero(held_episodes).tolist(),
        check=check,
        hindsight=hindsight,
        seen=seen,
        familiarity=familiarity,
        reward_range=paid,
        ends_at_goal=np.array_equal(rewards, data.terminals),
    )
