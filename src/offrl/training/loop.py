"""The one training loop: many updates per call, sampled and run on the device."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from offrl.algorithms.base import Metrics, Spec, Trainable
from offrl.data.buffer import Buffer
from offrl.runtime.errors import OffrlError
from offrl.runtime.memory import make_room_for_programs

LONGEST_CALL = 25
"""Updates. Few enough that the slowest method returns to the host every few seconds."""

Numbers = dict[str, Any]
Series = dict[str, np.ndarray]


class DivergedError(OffrlError):
    """A loss stopped being a finite number."""


class Member(NamedTuple):
    """A run as the loop sees it."""

    algorithm: Trainable
    state: Any
    buffer: Buffer
    seed: int
    done: int = 0


def phase_ends(algorithm: Trainable) -> tuple[int, ...]:
    return tuple(round(phase.until * algorithm.steps) for phase in algorithm.phases)


def calls(algorithm: Trainable, done: int) -> Iterator[tuple[int, int, int]]:
    """For each call still to come: its phase, the updates before it, and how many it makes."""
    for phase, end in enumerate(phase_ends(algorithm)):
        while done < end:
            count = min(LONGEST_CALL - done % LONGEST_CALL, end - done)
            yield phase, done, count
            done += count


# It runs once, so optimising it would take longer than it saves.
@partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def initial_state(algorithm: Trainable, spec: Spec, seed: int | Array) -> Any:
    return algorithm.init(jax.random.fold_in(jax.random.key(seed), 0), spec)


@partial(jax.jit, static_argnums=(0, 1))
def update(
    form: Trainable, phase: int, numbers: Numbers, state: Any, buffer: Any, seed: int, step: int
) -> tuple[Any, Metrics]:
    """One batch and one gradient step. Its key comes from the seed and the step alone."""
    algorithm = form.model_copy(update=numbers)
    sample_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
    return algorithm.phases[phase].update(state, algorithm.sample(buffer, sample_key), update_key)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def run_updates(
    form: Trainable,
    phase: int,
    numbers: Numbers,
    state: Any,
    buffer: Any,
    seed: int,
    done: int,
    count: int,
) -> tuple[Any, Metrics]:
    """Updates `done + 1` to `done + count`, whose metrics are the first `count` of each series."""

    def body(index: Array, carried: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
        state, metrics = update(form, phase, numbers, carried[0], buffer, seed, done + 1 + index)
        return state, {name: x.at[index].set(metrics[name]) for name, x in carried[1].items()}

    shapes = update.eval_shape(form, phase, numbers, state, buffer, seed, done)[1]
    series = {name: jnp.zeros((LONGEST_CALL, *x.shape), x.dtype) for name, x in shapes.items()}
    return jax.lax.fori_loop(0, count, body, (state, series))


def partition(algorithm: Trainable, state: Any, buffer: Buffer) -> tuple[Trainable, Numbers]:
    """The method without its real-valued settings, and those, so that one program serves all.

    A method keeps them, and is compiled for each value, if it branches on one in Python or has
    cached something that may depend on one.
    """
    make_room_for_programs()
    if vars(algorithm).keys() - type(algorithm).model_fields.keys():
        return algorithm, {}
    numbers = {name: value for name, value in algorithm if isinstance(value, float)}
    form = algorithm.model_copy(update=dict.fromkeys(numbers))
    try:
        for phase in range(len(algorithm.phases)):
            update.trace(form, phase, numbers, state, buffer, 0, 0)
    except TypeError:
        return algorithm, {}
    return form, numbers


def updates(
    algorithm: Trainable, state: Any, buffer: Buffer, seed: int, done: int = 0
) -> Iterator[tuple[int, Any, dict[str, float]]]:
    """Train to the last step, yielding the step, state and mean metrics after each call.

    A yielded state is valid only until the next is asked for, since its memory is reused.
    """
    form, numbers = partition(algorithm, state, buffer)
    for phase, start, count in calls(algorithm, done):
        state, series = run_updates(form, phase, numbers, state, buffer, seed, start, count)
        yield start + count, state, checked_means(jax.device_get(series), start, count)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _run_together(form: Trainable, phase: int, axes: Buffer, *arguments: Any) -> Any:
    return jax.vmap(partial(run_updates, form, phase), (0, 0, axes, 0, None, None))(*arguments)


def updates_together(members: Sequence[Member]) -> Iterator[tuple[int, int, Any, Series]]:
    """Train runs of one form, at one step and with the same phases, under `vmap`.

    Yields each call's start and count, all states, and each update's metrics, with the run as their
    first axis. Nothing is ever combined along it, so one run's NaN cannot reach another.
    """

    def stacked(*leaves: Any) -> Array:
        return jnp.stack(leaves)

    def axis(*leaves: Array) -> int | None:
        return None if all(leaf is leaves[0] for leaf in leaves) else 0

    forms, numbers = zip(*(partition(*member[:3]) for member in members), strict=True)
    algorithms, states, buffers, seeds, done = zip(*members, strict=True)
    axes = jax.tree.map(axis, *buffers)
    buffer = jax.tree.map(lambda *x: x[0] if axis(*x) is None else stacked(*x), *buffers)
    number, state = (jax.tree.map(stacked, *each) for each in (numbers, states))
    for phase, start, count in calls(algorithms[0], done[0]):
        given = number, state, buffer, np.array(seeds, np.int32), start, count
        state, series = _run_together(forms[0], phase, axes, *given)
        yield start, count, state, jax.device_get(series)


def trained(algorithm: Trainable, spec: Spec, buffer: Buffer, seed: int) -> Any:
    """The final state, for a fit that is too short to need a run folder."""
    *_, (_, state, _) = updates(algorithm, initial_state(algorithm, spec, seed), buffer, seed)
    return state


def checked_means(metrics: Series, done: int, count: int) -> dict[str, float]:
    faults = [
        (int(finite.argmin()), name)
        for name, series in metrics.items()
        if not (finite := np.isfinite(series)).all()
    ]
    if faults:
        index, name = min(faults)
        raise DivergedError(
            f"Training stopped at step {done + index + 1}: {name} is {metrics[name][index]}, not a "
            "finite number. Lower the learning rate, or look for extreme values with "
            "`offrl inspect`, or in any loss of your own. No policy was saved."
        )
    return {name: float(series[:count].mean()) for name, series in metrics.items()}
