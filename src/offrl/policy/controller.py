"""Acting, as one pure function in the user's units. Python, rollouts and ONNX all run it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from offrl.algorithms.conditioning import Statistic
from offrl.data.choices import Choices
from offrl.data.familiarity import BROKEN
from offrl.data.scaling import INDICATOR
from offrl.data.segments import Batch
from offrl.data.steps import Rescaling
from offrl.nets.frames import Frames
from offrl.policy.remembering import Past, Remembering

if TYPE_CHECKING:
    from offrl.policy.trained import Policy

ABSURD_WIDTHS = 10
"""A reward this many widths of the logged range beyond it is a glitch, and counts as 0."""
FAMILIAR_WIDTHS = 0.25
"""A return-to-go may lie this far beyond the logged ones, in widths of their range."""


class State(NamedTuple):
    """What episodes carry from step to step, with one row each. They start as zeros."""

    history: Batch
    """In the networks' units, up to the last action."""
    steps: Any
    earned: Any
    """The sum of the environment's rewards."""
    paid: Any
    """The sum of the rewards under the policy's scheme."""
    memory: Any
    past: Past | None = None


@dataclass(frozen=True, eq=False)
class Controller:
    """A policy, and what it is asked to achieve."""

    policy: "Policy"
    target_return: Any = 0.0
    guide: np.ndarray | None = None
    """What each step is conditioned on, where that does not depend on how the episode goes."""
    xp: Any = np
    """NumPy, which keeps the user's numbers as doubles, or JAX's copy of it, for a graph."""
    explores: bool = False
    zeroed: str | None = None
    """A field of the history that the network is not shown, for an analysis."""

    def start(self, count: int) -> State:
        algorithm, spec = self.policy.algorithm, self.policy.about.spec
        shape, seen = (count, algorithm.history), algorithm.inputs(spec)
        seen_shape = (seen.stack, *seen.shape) if isinstance(seen, Frames) else (seen,)
        kinds = (seen_shape, "f"), ((spec.action_size,), "f"), ((), "f"), ((), "i"), ((), "?")
        history = Batch(*(np.zeros((*shape, *size), kind) for size, kind in kinds))  # type: ignore[arg-type]
        memory = algorithm.fresh_memory(self.policy.actor, count)
        past = self.plant.start(count) if self.plant else None
        return State(history, np.zeros(count, "i"), np.zeros(count), np.zeros(count), memory, past)

    @cached_property
    def plant(self) -> Remembering | None:
        about = self.policy.about
        given = self.policy.scaling, about.layout.origin, self.xp
        return Remembering(about.spec.memory, *given) if about.spec.memory else None

    def step(
        self, state: State, observation: Any, reward: Any, noise: Any = None, applied: Any = None
    ) -> Any:
        """The actions, and the next state. `reward` is the environment's, for the last action.

        `noise` is all that is random: standard normal to explore, or Gumbel to sample a choice.
        `applied` are the flat actions that were really taken last, with NaN for the policy's own.
        Only a policy with a lookback goes by them.
        """
        policy, about, xp = self.policy, self.policy.about, self.xp
        seen, past, plant = self._standard(observation), state.past, self.plant
        if plant and past:
            applied = np.nan * past.action if applied is None else applied
            past = plant.observed(past, self._flat(observation), seen, applied)
            seen = past.rows
            if policy.algorithm.history > 1:
                moved = plant.memory.outputs(state.past.rows, plant.memory.last(seen), xp)  # type: ignore[union-attr]
                moved = moved.clip(-1, 1).astype("f") * (state.steps > 0)[:, None]
                state = state._replace(history=self.having_taken(state.history, moved))
        history, steps, earned, paid, memory, _ = self._restarted(state._replace(past=None))
        to_go = history.returns_to_go[:, -1]
        if self.needs_rewards:
            reward, follows = about.reward.as_logged(reward), steps > 0
            reward = xp.where(follows & (abs(reward) < self._largest_reward), reward, 0)
            earned = earned + reward
            paid = paid + follows * about.reward.pay(reward, earned, False, xp)
        if about.target_return is not None:
            to_go = self.return_to_go(steps, paid) / about.reward_unit
        if about.spec.frame_shape:
            seen = self._shifted(history.observations[:, -1], seen)
        newest = seen, 0 * history.actions[:, -1], to_go, steps, steps >= 0
        history = shown = Batch(*map(self._shifted, history, newest))

        if self.guide is not None and about.target_return is None:
            shown = shown._replace(conditions=self._conditions(self.guide, steps))
        if self.zeroed:
            shown = shown._replace(**{self.zeroed: 0 * getattr(shown, self.zeroed)})
        if self.explores:
            action, memory = policy.call("explore", shown, memory, noise, xp=xp)
        else:
            action, memory = policy.call("act", shown, memory, xp=xp)
            action = action if noise is None else action + noise
        action = xp.asarray(action)
        if self._choices.parts:
            action = self._choices.hardened(action, self._flat(observation), xp)
        history = self.having_taken(history, action)
        raw = self._raw(plant.memory.taken(seen, action, xp) if plant else action)
        if plant and past:
            limited = plant.limited(past, raw.reshape(past.action.shape))
            raw, past = limited.reshape(raw.shape).astype(raw.dtype), past._replace(action=limited)
        return raw, State(history, steps + 1, earned, paid, memory, past)

    def having_taken(self, history: Batch, action: Any) -> Batch:
        """With `action`, in the networks' units, as its last."""
        earlier, actions = history.actions[:, :-1], action[:, None]
        actions = self.xp.concatenate([earlier, actions], 1) if earlier.shape[1] else actions
        return Batch(history.observations, actions, *history[2:])

    def unfamiliarity(self, state: State, observation: Any, reward: Any) -> Any:
        """How far all that the last step went by is from the logs. Above 1 is unfamiliar.

        `state` is the one that `step` gave for this observation and reward.
        """
        about, familiarity, xp = self.policy.about, self.policy.familiarity, self.xp
        history, (count, length) = state.history, state.history.mask.shape
        seen = history.observations[:, :, -1] if about.spec.frame_shape else history.observations
        if self.plant:
            seen = seen[..., : self.plant.memory.inputs]
        distances = familiarity.distance(seen.reshape(count * length, *seen.shape[2:]))
        scores = [distances.reshape(count, length) * history.mask]
        if not about.spec.frame_shape:
            scores.append(familiarity.moved(self._flat(observation)))
        if self.policy.scaling.levels.size:
            is_label = self.policy.scaling.is_label
            known = (seen * is_label.astype("f")[None, None]).sum(2) / INDICATOR
            is_unseen = known + 0.5 < len(set(self.policy.scaling.columns[is_label]))
            scores.append(xp.where(is_unseen, 2.0, 0.0) * history.mask)
        if about.layout.schema.masks:
            scores.append(xp.where(self.is_stuck(self._flat(observation)), BROKEN, 0.0)[:, None])
        if about.target_return is not None:
            low, high = np.divide(about.to_go_range, about.reward_unit).tolist()
            excess = xp.maximum(low - history.returns_to_go, history.returns_to_go - high)
            scores.append(excess * history.mask / (FAMILIAR_WIDTHS * (high - low) or 1))
        if about.goal is not None and self.guide is not None:
            columns = list(getattr(self.policy.actor, "goal_columns", range(self.guide.shape[1])))
            gap = np.linalg.norm((familiarity.centres - self.guide)[:, columns], axis=1).min()
            scores.append(0 * state.steps[:, None] + float(gap / familiarity.radius))
        if self.needs_rewards:
            is_heeded = abs(about.reward.as_logged(reward)) < self._largest_reward
            scores.append(xp.where(is_heeded | (state.steps == 1), 0.0, BROKEN)[:, None])
        if self.plant and state.past:
            is_move = np.greater([self.plant.memory.reach], 0).astype("f")
            scores.append(0.98 * abs(self.plant.memory.last(state.past.rows)) * is_move)
            scores.append(xp.where(state.past.has_fault, BROKEN, 0.0)[:, None])
        if length > 1:
            scores.append(xp.where(abs(history.actions) < 2, 0.0, BROKEN).max(2))
            scores.append(xp.where(state.steps > about.longest_episode, 2.0, 0.0)[:, None])
        every = xp.concatenate([each.astype("f") for each in scores], 1)
        return xp.where(every < BROKEN, every, BROKEN).max(1)  # NaN would pass a test of `> 1`

    def is_stuck(self, rows: Any) -> Any:
        """Whether the observation's mask leaves some discrete action no logged value."""
        xp, masked = self.xp, (part for part in self._choices.parts if part.is_masked)
        lacking = (xp.where(part.allowed(rows, xp), 0.0, 1.0).min(1) for part in masked)
        return sum(lacking, 0 * rows[:, 0]) > 0

    def return_to_go(self, steps: Any, paid: Any) -> Any:
        if self.guide is None:
            return self.target_return - paid
        return self.xp.asarray(self.guide)[steps.clip(0, len(self.guide) - 1)]

    @cached_property
    def counts_down(self) -> bool:
        return self.policy.about.target_return is not None and self.guide is None

    @cached_property
    def needs_rewards(self) -> bool:
        policy = self.policy
        return (
            self.counts_down and policy.about.reward.pays_early and policy.algorithm.heeds_rewards
        )

    def _restarted(self, state: State) -> State:
        """No log shows what follows the longest one, so a target is set anew there."""
        about, xp = self.policy.about, self.xp
        if not ((self.counts_down and not self.explores) or about.layout.origin.endless):
            return state
        if xp is np and about.longest_episode not in state.steps.tolist():
            return state
        goes_on = state.steps != about.longest_episode

        def kept(x: Any) -> Any:
            return x * goes_on.reshape(x.shape[0], *[1] * (x.ndim - 1)).astype(x.dtype)

        return jax.tree.map(kept, state)

    @cached_property
    def _largest_reward(self) -> float:
        low, high = self.policy.about.reward_range
        return max(-low, high) + ABSURD_WIDTHS * (max(high - low, -low, high) or np.inf)

    def _shifted(self, history: Any, newest: Any) -> Any:
        if history.shape[1] == 1:
            return newest.astype(history.dtype)[:, None]
        return self.xp.concatenate((history[:, 1:], newest[:, None]), 1, dtype=history.dtype)

    def _conditions(self, guide: np.ndarray, steps: Any) -> Any:
        algorithm, now = self.policy.algorithm, steps[:, None]
        statistic = algorithm.conditioning
        ahead = statistic.ahead if isinstance(statistic, Statistic) else 0
        shown = now + np.arange(1 - algorithm.history, ahead + 1, dtype="i")[None]
        # After the example's end, its last step stands for each of the policy's own.
        is_known = (shown >= 0) & ((shown < len(guide)) | (shown <= now))
        rows = self.xp.asarray(guide)[shown.clip(0, len(guide) - 1)]
        return self.xp.where(is_known[..., None], rows, 0)

    @cached_property
    def _precision(self) -> Any:
        return np.float64 if self.xp is np else np.float32

    @cached_property
    def _rescaling(self) -> Rescaling:
        return Rescaling.of_observations(self.policy.scaling, self._precision)

    @cached_property
    def _choices(self) -> Choices:
        return self.policy.scaling.action_choices(by_input=False)

    def _flat(self, observation: Any) -> Any:
        size = math.prod(self.policy.about.layout.observation_shape)
        return observation.reshape(observation.shape[0], size)

    def _standard(self, observation: Any) -> Any:
        scaling, usual = self.policy.scaling, self.policy.familiarity.usual
        if scaling.frame_shape:
            return (observation.astype(np.float32) - scaling.mean[None]) / scaling.std[0]
        flat = self._flat(observation)
        if self.xp is not np or self.plant:  # neither may refuse its input
            flat = self.xp.where(abs(flat) < np.inf, flat, usual.astype("f")[None])
        return self._rescaling(flat)

    @cached_property
    def _limits(self) -> tuple[np.ndarray, ...]:
        """In this precision, but never beyond the exact ones. Also their middle and reach."""
        low, high = self.policy.scaling.action_low[None], self.policy.scaling.action_high[None]
        near_low, near_high = low.astype(self._precision), high.astype(self._precision)
        low = np.where(near_low < low, np.nextafter(near_low, near_high), near_low)
        high = np.where(near_high > high, np.nextafter(near_high, near_low), near_high)
        return low, high, (low + high) / 2, (high - low) / 2

    @cached_property
    def _wide_choices(self) -> tuple[np.ndarray, ...]:
        """Per action column, its first output, whether it has several, and their codes."""
        columns, codes = self.policy.scaling.outputs
        own, firsts, counts = np.unique(columns, return_index=True, return_counts=True)
        table = (columns[:, None] == own) * np.nan_to_num(codes)[:, None]
        return firsts, counts[None] > 1, table.astype(self._precision)

    def _raw(self, action: Any) -> Any:
        about, scaling, xp = self.policy.about, self.policy.scaling, self.xp
        if scaling.discrete:
            return xp.asarray(scaling.choices)[action.argmax(1)]
        low, high, middle, reach = self._limits
        if action.shape[1] == low.size:  # a switch's two values are its limits
            raw = middle + reach * action
        else:
            firsts, is_wide, codes = self._wide_choices
            raw = xp.where(is_wide, (action + 1) / 2 @ codes, middle + reach * action[:, firsts])
        raw = xp.minimum(xp.maximum(raw, low), high)
        kind: Any = scaling.action_low.dtype
        if about.task and about.task.whole_actions:
            raw, kind = xp.floor(raw + 0.5), np.int64
        raw = raw.reshape(action.shape[0], *about.layout.action_shape)
        return raw.astype(kind) if xp is np else raw
