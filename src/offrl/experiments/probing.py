"""A user's function that looks at the policy while it is trained."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from offrl.policy.trained import Policy
from offrl.runs.records import RESERVED_METRICS, Record
from offrl.runtime.errors import OffrlError, restated

Probe = Callable[[int, Policy], Mapping[str, Any] | None]


def checked_probe(probe: Any) -> Probe | None:
    if probe is not None and not callable(probe):
        raise OffrlError("probe must be a function, which is given the step and the policy.")
    return probe


def probed(probe: Probe, step: int, policy: Policy) -> Record:
    """What is not finite is logged as missing, since JSON has no such numbers."""
    found = probe(step, policy)
    with restated("A probe returns a dict of numbers, or None", TypeError, ValueError):
        numbers = {str(key): float(x) for key, x in dict({} if found is None else found).items()}
    if taken := numbers.keys() & RESERVED_METRICS:
        raise OffrlError(f"offrl logs {min(taken)!r} itself, so a probe must use another name.")
    return {key: x if math.isfinite(x) else None for key, x in numbers.items()}
