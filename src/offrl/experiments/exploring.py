"""Playing the episodes that fine-tuning learns from."""

import numpy as np

from offrl.data.dataset import Episode
from offrl.envs.task import registered_spec
from offrl.evaluation.tracing import trace
from offrl.policy.controller import Controller
from offrl.policy.episodes import Episodes
from offrl.policy.trained import Policy


def explored(controller: Controller, count: int, round_number: int) -> list[Episode]:
    """In the networks' units, with rewards under the policy's scheme."""
    about = controller.policy.about
    assert about.task is not None
    random = np.random.default_rng([about.seed, 2, round_number])
    starts, noises = random.integers(2**31, size=(2, count)).tolist()
    traces = trace(Episodes(controller, noises, explores=True), about.task, starts)
    return [
        Episode(x.observations, x.actions, x.earned, x.terminated, not x.terminated) for x in traces
    ]


def longest_episode(policy: Policy) -> int:
    """That its logs have, or its environment allows."""
    task = policy.about.task
    assert task is not None
    limit = task.max_episode_steps or registered_spec(task.env).max_episode_steps
    return max(limit or 0, policy.about.spec.horizon)
