"""Running a controller in Python: what it is asked for, and the state between its steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.algorithms.conditioning import Statistic
from offrl.data.hindsight import sums
from offrl.data.transitions import Transitions
from offrl.policy.controller import Controller
from offrl.policy.inputs import (
    as_example,
    checked_action,
    checked_observation,
    checked_reward,
    require_known_labels,
)
from offrl.policy.outputs import as_given
from offrl.runtime.errors import OffrlError

if TYPE_CHECKING:
    from offrl.policy.trained import Policy


def controller_for(
    policy: "Policy", target_return: Any = None, target: Any = None, values: ArrayLike | None = None
) -> Controller:
    """The arguments are those of `Policy.start`."""
    about = policy.about
    if sum(each is not None for each in (target_return, target, values)) > 1:
        raise OffrlError("Give only one of a target return, a target and values.")
    guide = _guide(policy, target, values)
    if target_return is None:
        return Controller(policy, about.target_return or 0.0, guide)
    if about.target_return is None:
        raise OffrlError(f"This {about.algorithm} policy takes no target return.")
    asked = np.asarray(target_return)
    if asked.dtype.kind not in "iuf" or not (abs(asked) < 1e9 * about.reward_unit).all():
        raise OffrlError(
            f"The target return must be finite, and of the logs' size, not {target_return!r}."
        )
    return Controller(policy, target_return, guide)


def _guide(policy: "Policy", target: Any, values: ArrayLike | None) -> np.ndarray | None:
    about, statistic, hindsight = policy.about, policy.algorithm.conditioning, policy.hindsight
    features = None if values is None else policy.holding(values)
    if target is not None and statistic is None:
        raise OffrlError(f"This {about.algorithm} policy takes no target; cdt and bdt do.")
    example = None if target is None else as_example(target, about.layout)
    if example and example.rewards is not None:
        example = example._replace(rewards=about.reward.over_episode(example.rewards))
    if about.goal is not None:
        goal = example.observations[-1] if example else np.array(about.goal)
        return policy.scaling.encode_observations(goal[None])
    if hindsight is None or not isinstance(statistic, Statistic):
        return sums(example.part("rewards")) if example else None
    if example:
        features = statistic.features(example)
        if features.shape[1] != len(hindsight.low):
            raise OffrlError("The feature has other columns than the policy was trained on.")
        hindsight.require_within(features, str(getattr(policy.algorithm, "feature", "its steps")))
    followed = hindsight.best if features is None else features
    rows = statistic.per_step(followed, hindsight, policy.scaling) / hindsight.unit
    return np.asarray(policy.call("summarise", rows.astype(np.float32)))


class Episodes:
    """Several episodes in step with each other, so that one network call serves them all."""

    def __init__(self, controller: Controller, seeds: Sequence[int | None], **changes: Any) -> None:
        self.controller, self.policy = replace(controller, **changes), controller.policy
        self.state = controller.start(len(seeds))
        algorithm, self.step = self.policy.algorithm, 0
        samples = self.policy.about.spec.discrete and getattr(algorithm, "sample_actions", False)
        is_random = samples or self.controller.explores
        self.generators = [np.random.default_rng(seed) for seed in seeds if is_random]
        self.predicted_returns = np.full(len(seeds), np.nan)
        self.observations = self.actions = np.zeros(0)
        self._predicts = getattr(algorithm, "return_head", False)
        self._predictor_memory = self.state.memory

    def act(
        self, observations: np.ndarray, rewards: np.ndarray, applied: np.ndarray | None = None
    ) -> np.ndarray:
        """One action per episode. `rewards` and the flat `applied` are of the step before."""
        if applied is not None and self.step and not self.controller.plant:
            scaling, own = self.policy.scaling, self.actions.reshape(applied.shape)
            taken = np.where(np.isnan(applied), own, applied)
            self.take(scaling.encode_actions(taken[:, 0] if scaling.discrete else taken))
        if self.policy.about.reward.code and self.controller.needs_rewards:
            observations = observations.copy()  # the next step's reward is worked out from them
            rewards = self._by_function(observations, rewards, applied) if self.step else rewards
        self.observations, self.rewards, self.step = observations, rewards, self.step + 1
        given = self.state, observations, rewards, self._noise() if self.generators else None
        self.actions, self.state = self.controller.step(*given, applied)
        if self._predicts:
            predicted, self._predictor_memory = self.policy.call(
                "predict_return", self.state.history, self._predictor_memory
            )
            self.predicted_returns = np.asarray(predicted, float) * self.policy.about.reward_unit
        return self.actions

    def take(self, actions: np.ndarray) -> None:
        """Go on as if the last actions had been these, which are in the networks' units."""
        history = self.controller.having_taken(self.state.history, actions)
        self.state = self.state._replace(history=history)

    def unfamiliarity(self) -> np.ndarray:
        return self.controller.unfamiliarity(self.state, self.observations, self.rewards)

    def _by_function(self, reached: np.ndarray, rewards: np.ndarray, applied: Any) -> np.ndarray:
        about, taken = self.policy.about, self.actions
        if applied is not None:
            applied = applied.reshape(taken.shape)
            taken = np.where(np.isnan(applied), taken, applied).astype(taken.dtype)
        shape, ended = (len(taken), *about.layout.observation_shape), np.zeros(len(taken), bool)
        seen, reached = self.observations.reshape(shape), reached.reshape(shape)
        steps = Transitions.played(seen, taken, rewards, ended, reached)
        return about.reward.by_function(steps, finite=False)  # the controller counts that a glitch

    def _noise(self) -> np.ndarray:
        size = self.policy.about.spec.action_size
        if self.controller.explores:
            return np.array([each.standard_normal(size, "f") for each in self.generators])
        return np.array([each.gumbel(size=size) for each in self.generators], "f")


class Episode:
    """One episode of a policy. It keeps whatever history the method needs."""

    def __init__(self, episodes: Episodes, allow_unseen: bool = False) -> None:
        self._episodes, self._allow_unseen = episodes, allow_unseen

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        applied: Any = None,
        allowed: Any = None,
    ) -> Any:
        """The action for `observation`, whose columns are read by name if they have names.

        `reward` is the environment's own for the previous action, whatever scheme the policy was
        trained on. A policy that counts down a target return needs it from its second step on.
        `applied` is the action that was really taken last; by default the policy's own.
        `allowed` is this step's mask, if the logs had one apart from the observation.
        """
        episodes, about = self._episodes, self._episodes.policy.about
        if reward is None and episodes.step and episodes.controller.needs_rewards:
            raise OffrlError(
                f"This {about.algorithm} policy counts down its target return, so it needs the "
                "last action's reward: episode.act(observation, reward). For a new episode, call "
                "policy.start() again."
            )
        values = checked_observation(
            observation, about.layout, allowed, may_lack=bool(about.spec.memory)
        )
        taken = None if applied is None else checked_action(applied, about.layout)[None]
        if not self._allow_unseen:
            require_known_labels(observation, values, about.layout, episodes.policy.scaling)
        if about.layout.schema.masks and episodes.controller.is_stuck(values.reshape(1, -1))[0]:
            raise OffrlError("The mask allows none of the actions that the logs have.")
        actions = episodes.act(values[None].copy(), checked_reward(reward), taken)
        return as_given(actions[0], about.layout)

    @property
    def faults(self) -> list[str]:
        """The readings that were missing or absurd at the last step, which then held its action."""
        episodes, plant = self._episodes, self._episodes.controller.plant
        if not (
            plant and episodes.step and episodes.state.past and episodes.state.past.has_fault[0]
        ):
            return []
        names = episodes.policy.about.layout.origin.observation_names
        columns = np.flatnonzero(plant.faults(episodes.observations.reshape(1, -1)))
        return [names[n] if names else f"observations[{n}]" for n in columns] or ["applied"]

    @property
    def unfamiliarity(self) -> float | None:
        """How far all that the last action went by is from the logs. Above 1, do not trust it."""
        return float(self._episodes.unfamiliarity()[0]) if self._episodes.step else None

    @property
    def return_to_go(self) -> float | None:
        """What a policy that aims for a return still lacked at its last action."""
        controller, state = self._episodes.controller, self._episodes.state
        if controller.policy.about.target_return is None:
            return None
        return float(controller.return_to_go(state.steps - 1, state.paid)[0])

    @property
    def predicted_return(self) -> float | None:
        """With a return head: the return-to-go that it expects from the last observation."""
        predicted = float(self._episodes.predicted_returns[0])
        return None if np.isnan(predicted) else predicted
