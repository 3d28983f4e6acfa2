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
from offrl.errors import OffrlError

LONGEST_SCAN = 25
"""Short enough that the slowest method returns to the host, to checkpoint, every few seconds."""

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


def scan_length(steps: int) -> int:
    """Updates per call. It divides `steps`, so one compiled program serves a whole run."""
    return max(length for length in range(1, LONGEST_SCAN + 1) if steps % length == 0)


# It runs once, so optimising it would take longer than it saves.
@partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def initial_state(algorithm: Trainable, spec: Spec, seed: int | Array) -> Any:
    return algorithm.init(jax.random.fold_in(jax.random.key(seed), 0), spec)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def scan_updates(
    form: Trainable, length: int, numbers: Numbers, state: Any, buffer: Buffer, seed: int, done: int
) -> tuple[Any, Metrics]:
    """Updates `done + 1` to `done + length`. Update n's key comes from the seed and n alone."""
    algorithm = form.model_copy(update=numbers)

    def update(state: Any, step: Array) -> tuple[Any, Metrics]:
        sample_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
        return algorithm.update(state, algorithm.sample(buffer, sample_key), update_key)

    return jax.lax.scan(update, state, done + 1 + jnp.arange(length))


def opened(algorithm: Trainable, state: Any, buffer: Buffer) -> tuple[Trainable, Numbers]:
    """The method without its real-valued settings, and those, so that one program serves all.

    A method keeps them, and is compiled for each value, if it branches on one in Python or has
    cached something that may depend on one.
    """
    if vars(algorithm).keys() - type(algorithm).model_fields.keys():
        return algorithm, {}
    numbers = {name: value for name, value in algorithm if isinstance(value, float)}
    form = algorithm.model_copy(update=dict.fromkeys(numbers))
    try:
        scan_updates.trace(form, scan_length(algorithm.steps), numbers, state, buffer, 0, 0)
    except TypeError:
        return algorithm, {}
    return form, numbers


def updates(
    algorithm: Trainable, state: Any, buffer: Buffer, seed: int, done: int = 0
) -> Iterator[tuple[int, Any, dict[str, float]]]:
    """Train to the last step, yielding the step, state and mean metrics after each call.

    A yielded state is valid only until the next is asked for, since its memory is reused.
    """
    length, (form, numbers) = scan_length(algorithm.steps), opened(algorithm, state, buffer)
    for start in range(done, algorithm.steps, length):
        state, metrics = scan_updates(form, length, numbers, state, buffer, seed, start)
        yield start + length, state, checked_means(jax.device_get(metrics), start)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _scan_together(form: Trainable, length: int, axes: Buffer, *arguments: Any) -> Any:
    return jax.vmap(partial(scan_updates, form, length), (0, 0, axes, 0, 0))(*arguments)


def updates_together(members: Sequence[Member], length: int) -> Iterator[tuple[Any, Series]]:
    """Train runs of one form under `vmap`, for as long as the caller asks.

    Yields all states and each update's metrics, with the run as their first axis. Nothing is ever
    combined along it, so one run's NaN cannot reach another.
    """

    def stacked(*leaves: Any) -> Array:
        return jnp.stack(leaves)

    def axis(*leaves: Array) -> int | None:
        return None if all(leaf is leaves[0] for leaf in leaves) else 0

    forms, numbers = zip(*(opened(*member[:3]) for member in members), strict=True)
    _, states, buffers, seeds, done = zip(*members, strict=True)
    axes = jax.tree.map(axis, *buffers)
    buffer = jax.tree.map(lambda *x: x[0] if axis(*x) is None else stacked(*x), *buffers)
    number, state = (jax.tree.map(stacked, *each) for each in (numbers, states))
    seed, start = jnp.array(seeds), np.array(done, np.int32)
    while True:
        state, metrics = _scan_together(forms[0], length, axes, number, state, buffer, seed, start)
        yield state, jax.device_get(metrics)
        start = start + length


def trained(algorithm: Trainable, spec: Spec, buffer: Buffer, seed: int) -> Any:
    """The final state, for a fit that is too short to need a run folder."""
    *_, (_, state, _) = updates(algorithm, initial_state(algorithm, spec, seed), buffer, seed)
    return state


def checked_means(metrics: Series, done: int) -> dict[str, float]:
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
            "`offrl inspect`. No policy was saved."
        )
    return {name: float(series.mean()) for name, series in metrics.items()}
