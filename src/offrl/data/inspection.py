"""What a dataset holds, and anything about it that looks wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from offrl.data import faults
from offrl.data.blocks import by_blocks
from offrl.data.columns import flatten, list_rows, thinned
from offrl.data.dataset import Dataset
from offrl.data.scaling import EXTREME, plausible_range, range_without_glitches
from offrl.errors import OffrlError

ABSURD = 1e6
"""As `EXTREME`, for values too far out to be measurements at all."""
LARGEST_VALUE = 1e19
"""Its square is the largest that single precision holds."""

Range = tuple[np.ndarray, np.ndarray]


def summarise(data: Dataset) -> dict[str, Any]:
    returns, lengths = data.returns, data.lengths
    return {
        "name": data.origin.name,
        "hash": data.content_hash,
        "env": data.origin.env,
        "episodes": data.episodes,
        "steps": data.steps,
        "terminated": int(data.terminated.sum()),
        "truncated": int(data.truncated.sum()),
        "unfinished": int(data.unfinished.sum()),
        "cut_short": int(data.cut_short.sum()),
        "steps_without_next_observation": int(data.leads_nowhere.sum()),
        "return_mean": float(returns.mean()),
        "rewarded_share": float((returns > 0).mean()),
        "return_std": float(returns.std()),
        "return_quartiles": np.quantile(returns, [0, 0.25, 0.5, 0.75, 1]).tolist(),
        "length_quartiles": np.quantile(lengths, [0, 0.25, 0.5, 0.75, 1]).tolist(),
        "observation_shape": list(data.observations.shape[1:]),
        "action_shape": list(data.actions.shape[1:]),
        "observation_names": list(data.origin.observation_names),
        "action_names": list(data.origin.action_names),
        "action_range": [float(data.actions.min()), float(data.actions.max())],
        "discrete": data.discrete,
        "warnings": [*data.notes, *_findings(data), *data.origin.env_notes],
    }


def require_sane_values(data: Dataset) -> None:
    for message in _outliers(data, _possible_range):
        raise OffrlError(
            f"{data.origin.name}: {message} That cannot be a measurement. Repair such values, or "
            "remove their episodes."
        )


def _findings(data: Dataset) -> Iterator[str]:
    yield from _outliers(data, lambda name, values: plausible_range(values, EXTREME))
    if not data.has_frames:
        for check in (faults.error_codes, faults.unflagged_resets, faults.stuck_sensors):
            yield from check(data)
    yield from faults.uniform_actions(data)
    if (short := np.flatnonzero(data.cut_short)).size:
        use = (
            "They hold most of the data, so their returns are used as they are."
            if data.whole.all()
            else "The steps are kept, but methods that go by returns leave them out."
        )
        yield (
            f"Cut short, with no end flag or before the time limit: {list_rows(short, 'episode')}. "
            + use
        )
    # A table's episodes nearly always end so, and nothing is amiss.
    if (lost := np.flatnonzero(data.leads_nowhere)).size and data.table_rows is None:
        yield (
            f"No next observation for {list_rows(lost)}. They count towards returns and are "
            "cloned, but value learners cannot back them up."
        )
    for name, values in (("observation", data.observations), ("action", data.actions)):
        if name == "observation" and data.has_frames:
            continue
        columns = flatten(values)
        if (constant := np.flatnonzero(columns.min(axis=0) == columns.max(axis=0))).size:
            fate = "Networks never see them." if name == "observation" else "Policies repeat them."
            yield f"Constant {name} values in {data.columns_text(name, constant)}. {fate}"
    if not data.discrete and by_blocks(lambda x: x == np.round(x), data.actions).all():
        yield "All actions are whole numbers. Not being declared discrete, they are continuous."
    if data.rewards.min() == data.rewards.max() and not data.terminals.any():
        yield f"Every reward is {data.rewards[0]:g}, so no behaviour is better than another."


def _possible_range(name: str, values: np.ndarray) -> Range:
    # One success may rightly dwarf every other reward.
    return range_without_glitches(values, ABSURD**2 if name == "rewards" else ABSURD)


def _outliers(data: Dataset, allowed: Callable[[str, np.ndarray], Range]) -> Iterator[str]:
    reached = data.states[data.steps :]
    origins = np.flatnonzero(data.next_rows >= data.steps)
    if data.table_rows is not None:  # in which they have rows of their own
        origins = data.next_rows[origins]
    for name, values, typical, rows in (
        ("observations", data.observations, data.observations, None),
        ("next_observations", reached, data.observations, origins),
        ("actions", data.actions, data.actions, None),
        ("rewards", data.rewards, data.rewards, None),
    ):
        if typical.dtype.kind != "f":  # frames and discrete actions have no extremes
            continue
        columns = flatten(values)
        low, high = allowed(name, flatten(typical))
        low, high = np.maximum(low, -LARGEST_VALUE), np.minimum(high, LARGEST_VALUE)
        least, most = columns.min(axis=0, initial=np.inf), columns.max(axis=0, initial=-np.inf)
        for column in np.flatnonzero((least < low) | (most > high))[:5]:
            own = columns[:, column]
            found = np.flatnonzero((own < low[column]) | (own > high[column]))
            kind = name.removesuffix("s")
            place = "" if kind == "reward" else f" in {data.columns_text(kind, column)}"
            yield (
                f"Extreme {name!r}{place}, at "
                f"{data.rows_text(found if rows is None else rows[found])}: "
                f"{columns[found[0], column]:g}, where the median is "
                f"{np.median(thinned(flatten(typical)[:, column])):g}."
            )
