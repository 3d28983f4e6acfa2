"""CQL's penalties: how far one critic's values of drawn actions exceed that of the logged one.

Continuous actions are drawn with the log densities given. Discrete ones are all scored, with log
densities of 0.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax.nn import logsumexp
from jaxtyping import Array, Float

Drawn = Float[Array, "draw batch"]
Logged = Float[Array, " batch"]
Penalty = Callable[[Drawn, Drawn, Logged], Logged]


def standard(drawn_q: Drawn, log_densities: Drawn, logged_q: Logged) -> Logged:
    """As published, without −log(draws); published values of `target_gap` assume so."""
    return logsumexp(drawn_q - log_densities, axis=0) - logged_q


def square(drawn_q: Drawn, log_densities: Drawn, logged_q: Logged) -> Logged:
    return standard(jnp.square(drawn_q), log_densities, logged_q)


def root(drawn_q: Drawn, log_densities: Drawn, logged_q: Logged) -> Logged:
    """A signed and smooth root, since Q can be negative or 0."""
    return standard(drawn_q / (jnp.square(drawn_q) + 1e-4) ** 0.25, log_densities, logged_q)


def mse(drawn_q: Drawn, log_densities: Drawn, logged_q: Logged) -> Logged:
    return jnp.square(jnp.maximum(drawn_q - logged_q[None], 0)).mean(axis=0)


def balanced(stretch: Callable[[Array], Array], undo: Callable[[Array], Array]) -> Penalty:
    """Takes the soft maximum of stretched values, and maps it back to the units of Q."""

    def penalty(drawn_q: Drawn, log_densities: Drawn, logged_q: Logged) -> Logged:
        volume = logsumexp(-log_densities, axis=0)
        return undo(standard(stretch(drawn_q), log_densities, volume)) + volume - logged_q

    return penalty


PENALTIES: dict[str, Penalty] = {
    "standard": standard,
    "square": square,
    "root": root,
    "mse": mse,
    "square-balanced": balanced(
        lambda q: q + q * jnp.abs(q) / 2, lambda y: 2 * y / (1 + jnp.sqrt(1 + 2 * jnp.abs(y)))
    ),
    "root-balanced": balanced(
        lambda q: 2 * q / (1 + jnp.sqrt(1 + jnp.abs(q))), lambda y: y + y * jnp.abs(y) / 4
    ),
}
