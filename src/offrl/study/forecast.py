"""What runs will take in time and memory, from their programs and this machine's measured speed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from offrl.algorithms.base import Algorithm, Spec
from offrl.algorithms.conditioning import Statistic
from offrl.data.buffer import Buffer
from offrl.data.dataset import Dataset, Episode
from offrl.data.holdout import TARGETS_OF_EACH_KIND
from offrl.data.scaling import Scaling
from offrl.evaluation.scoring import CURVE_EPISODES
from offrl.experiments.run import Run
from offrl.nets.frames import Frames
from offrl.runtime.devices import device_name
from offrl.runtime.errors import OffrlError
from offrl.runtime.workers import run_jobs
from offrl.training.cost import Cost, free_on_accelerator, update_cost
from offrl.training.trainer import CURVE_POINTS

SHARE_OF_PEAK = 0.65
UPDATE_OVERHEAD_SECONDS = 2e-4
ENV_STEP_SECONDS = 3e-4
"""Ant's; most environments are quicker."""
START_SECONDS, ESTIMATE_SECONDS = 3.0, 20.0


class Need(NamedTuple):
    training_seconds: float
    other_seconds: float
    memory: int
    """Of an update."""


@dataclass(frozen=True)
class Forecast:
    device: str
    gpus: int
    device_memory: int | None
    """Free on each accelerator; None on a CPU."""
    needs: list[Need]


def forecast(runs: list[Run]) -> Forecast:
    """Made in a worker, so that the calling process never holds a GPU."""
    (outcome,) = run_jobs(_forecast, [runs], 1)
    if outcome.failure:
        raise OffrlError(f"The study cannot start: {outcome.failure}")
    return outcome.value


def _forecast(runs: list[Run], report: Callable[[float], None]) -> Forecast:
    rate, needs = SHARE_OF_PEAK * _peak_flops(), []
    for run in runs:
        layout = run.problem.layout
        cost = _cost(run.algorithm, Spec.of(run.problem.scaling, layout.horizon))
        played = run.eval_episodes + (CURVE_POINTS - 1) * min(CURVE_EPISODES, run.eval_episodes)
        if run.objective.matched:
            played = run.eval_episodes * 2 * TARGETS_OF_EACH_KIND
        playing = played * layout.horizon * ENV_STEP_SECONDS if run.problem.task else 0
        training = run.algorithm.steps * (cost.flops / rate + UPDATE_OVERHEAD_SECONDS)
        other = START_SECONDS + run.objective.estimated * ESTIMATE_SECONDS + playing
        needs.append(Need(training, other, cost.memory))
    gpus = jax.local_device_count() if jax.default_backend() == "gpu" else 0
    return Forecast(device_name(), gpus, free_on_accelerator(), needs)


def _peak_flops() -> float:
    matrix, times = jnp.ones((1024, 1024)), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * 1024**3 / min(times)


@cache
def _cost(algorithm: Algorithm, spec: Spec) -> Cost:
    def stand_in() -> Buffer:
        row, index, inputs = jnp.zeros(1), jnp.zeros(1, jnp.int32), algorithm.inputs(spec)
        states = jnp.zeros((1, *(spec.frame_shape or (spec.observation_size,))))
        actions = jnp.zeros((1, spec.action_size))
        columns = states, index, actions, row, row > 0, row, index, index, index, index[0], row > 0
        buffer = Buffer(*columns, spec.horizon)
        if isinstance(algorithm.conditioning, Statistic):
            buffer = replace(buffer, conditions=row[None])
        if isinstance(inputs, Frames):
            buffer = replace(buffer, frame_moments=(states[0], row), stack=inputs.stack)
        return replace(buffer, extras=extras)

    try:
        extras = _stand_in_extras(algorithm, spec)
        return update_cost(algorithm, spec, jax.eval_shape(stand_in))
    except Exception:  # a user's method may be at fault, which fails its own runs and no others
        return Cost(0, 0)


def _stand_in_extras(algorithm: Algorithm, spec: Spec) -> Any:
    """Of a made-up episode, since only their shapes count."""
    if type(algorithm).extras is Algorithm.extras:
        return None
    steps, seen = np.arange(2.0), np.zeros((3, spec.observation_size + 1))
    seen[1, 1:] = 1  # the first column stays constant, so that networks may see none
    data = Dataset.from_episodes([Episode(seen, steps[:, None], steps, False, True)])
    return jax.tree.map(jnp.asarray, algorithm.extras(data, steps, Scaling.fit(data), np.ones(2)))
