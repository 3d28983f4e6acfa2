"""Fine-tuning a value learner: its own updates, on batches that mix the logs with new episodes.

Each round plays episodes with the method's exploration and adds them to a replay. It then makes
updates in proportion to their steps. The learning rates run their course again, over all of those.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from pydantic import Field

from offrl.algorithms.base import Count, Metrics, Positive, Share, Spec, Trainable
from offrl.algorithms.presets import Settings
from offrl.algorithms.value.base import ValueLearner
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset
from offrl.data.episode_replay import EpisodeReplay, replay_buffer, unscaled
from offrl.evaluation.rollout import MOST_AT_ONCE
from offrl.experiments.exploring import explored, longest_episode
from offrl.policy.critic import critic_arrays
from offrl.policy.episodes import controller_for
from offrl.policy.trained import Policy
from offrl.runs.records import Record
from offrl.training.loop import updates
from offrl.training.preparation import prepare
from offrl.training.trainer import Trainer


class ValuePlan(Settings):
    fast: ClassVar[Mapping[str, Any]] = {
        "steps": 100_000,
        "episodes_per_round": 4,
        "updates_per_step": 0.3,
    }

    steps: Count = 1_000_000
    """Environment steps."""
    episodes_per_round: Annotated[Count, Field(le=MOST_AT_ONCE)] = 1
    """Episodes played between updates."""
    updates_per_step: Annotated[Positive, Field(le=1000)] = 1.0
    """Gradient updates for each environment step."""
    online_share: Share = 0.5
    """The share of each batch that comes from new episodes. The rest comes from the logs."""
    rate_factor: Positive = 1.0
    """The method's learning rates are multiplied by this."""


@final
class Mixed(Trainable):
    """A method's last phase, on batches from the logs and from the replay."""

    method: ValueLearner
    online_examples: int

    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        return self.method.init(key, spec)

    def sample(self, buffer: Any, key: PRNGKeyArray) -> Any:
        sizes = self.method.batch_size - self.online_examples, self.online_examples
        parts = [
            self.method.model_copy(update={"batch_size": size}).sample(own, own_key)
            for size, own, own_key in zip(sizes, buffer, jax.random.split(key), strict=True)
            if size
        ]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    def update(self, state: Any, batch: Any, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        return self.method.phases[-1].update(state, batch, key)


@dataclass
class OnlineValues:
    offline: Policy
    plan: ValuePlan
    trainer: Trainer
    replay: EpisodeReplay
    logs: Buffer

    @classmethod
    def of(
        cls, policy: Policy, plan: ValuePlan, trainer: Trainer, logs: Callable[[], Dataset]
    ) -> "OnlineValues":
        about = policy.about
        prepared = prepare(policy.algorithm, logs(), policy.scaling, about.reward, earlier=policy)
        replay = EpisodeReplay.stored(trainer.extras) or EpisodeReplay([])
        buffer = replace(prepared.buffer, horizon=longest_episode(policy))
        return cls(policy, plan, trainer, replay, buffer)

    @property
    def policy(self) -> Policy:
        offline, state = self.offline, self.trainer.state
        critic = critic_arrays(offline.algorithm, state, offline.about.spec)
        return replace(offline, actor=state.actor, critic=critic)

    @property
    def method(self) -> ValueLearner:
        """With so many steps that the rates of its last phase end with the fine-tuning."""
        method, plan = self.offline.algorithm, self.plan
        assert isinstance(method, ValueLearner)
        earlier = max([0, *(phase.until for phase in method.phases[:-1])])
        steps = max(1, round(plan.steps * plan.updates_per_step / (1 - earlier)))
        rates = {k: x * plan.rate_factor for k, x in method if k in ("actor_rate", "critic_rate")}
        return method.online.model_copy(update=rates | {"steps": steps})

    def rounds(self) -> Iterator[tuple[int, Any, Record]]:
        """The environment steps so far, the state and the metrics, after each round."""
        trainer, plan, method = self.trainer, self.plan, self.method
        progress, before = trainer.progress, self.offline.algorithm.steps
        examples = max(1, round(plan.online_share * method.batch_size))
        mixed = Mixed(method=method, online_examples=examples, steps=2**31 - 1)
        seed = int(np.random.default_rng([self.offline.about.seed, 3]).integers(2**31))
        while not trainer.is_finished:
            acting = controller_for(replace(self.offline, actor=trainer.state.actor))
            episodes = explored(acting, plan.episodes_per_round, progress["rounds"])
            self.replay = EpisodeReplay(self.replay.episodes + episodes)
            played = trainer.done + sum(len(each.rewards) for each in episodes)
            buffers, metrics = (self.logs, self._buffer(played)), dict[str, float]()
            done, due = progress["step"] - before, min(played, plan.steps) * plan.updates_per_step
            calls = updates(mixed, trainer.state, buffers, seed, done)  # type: ignore[arg-type]
            while done < due:
                done, trainer.state, metrics = next(calls)
            progress |= {"rounds": progress["rounds"] + 1, "step": before + done}
            trainer.extras = self.replay.arrays()
            yield played, trainer.state, metrics

    def _buffer(self, played: int) -> Buffer:
        data, method, plan = self.replay.data, self.offline.algorithm, self.plan
        horizon = self.logs.horizon
        rows = data.steps - played + plan.steps + plan.episodes_per_round * horizon
        weights = method.model_copy(update={"held_out": 0}).eligible_rows(data, data.rewards)
        rewards = data.rewards / self.offline.about.reward_unit
        buffer = replay_buffer(data, rewards, weights, rows, horizon)
        return buffer.with_extras(method.extras(data, rewards, unscaled(data), weights), data.steps)
