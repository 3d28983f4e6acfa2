"""Counting the matrix products in a function, which are nearly all of an update's arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def matrix_product_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Only products whose result is used are counted."""
    traced = jax.make_jaxpr(function)(*arguments).jaxpr
    return _count(dce_jaxpr(traced, [True] * len(traced.outvars))[0])


def _count(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        total += sum(map(_count, jaxprs_in_params(equation.params)))
    return total
