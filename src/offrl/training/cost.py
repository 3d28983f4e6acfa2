"""What an update costs, read from its program before anything is allocated or compiled."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from offrl.algorithms.base import Spec, Trainable
from offrl.data.buffer import Buffer
from offrl.training.loop import initial_state, partition, phase_ends, update


class Cost(NamedTuple):
    flops: int
    """Of the matrix products whose result is used, which are nearly all the arithmetic."""
    memory: int
    """Bytes of the state, and of the most intermediate values that are alive at once."""


def update_cost(algorithm: Trainable, spec: Spec, buffer: Buffer) -> Cost:
    """Over all phases: the mean arithmetic, and the most memory."""
    state, ends = initial_state.eval_shape(algorithm, spec, 0), phase_ends(algorithm)
    form, numbers = partition(algorithm, state, buffer)
    traced = (update.trace(form, n, numbers, state, buffer, 0, 0) for n in range(len(ends)))
    programs = [dce_jaxpr(each.jaxpr.jaxpr, True)[0] for each in traced]
    flops = np.average([_flops(each) for each in programs], weights=np.diff([0, *ends]))
    return Cost(int(flops), sum(map(_bytes, jax.tree.leaves(state))) + max(map(_peak, programs)))


def free_on_accelerator() -> int | None:
    stats = jax.devices()[0].memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def _flops(program: Any) -> int:
    total = 0
    for equation in program.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        total += sum(map(_flops, jaxprs_in_params(equation.params)))
    return total


def _peak(program: Any) -> int:
    last_use = {
        each: position
        for position, equation in enumerate(program.eqns)
        for each in equation.invars
        if isinstance(each, Var)
    }
    freed, alive, peak = [0] * (len(program.eqns) + 1), 0, 0
    for position, equation in enumerate(program.eqns):
        inner = max(map(_peak, jaxprs_in_params(equation.params)), default=0)
        peak = max(peak, alive + inner)
        for each in equation.outvars:
            alive += _bytes(each.aval)
            freed[last_use.get(each, -1)] += _bytes(each.aval)
        peak = max(peak, alive)
        alive -= freed[position]
    return peak


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize if hasattr(array, "dtype") else 0
