"""What a dataset holds, and anything about it that looks wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offrl.data import faults, order
from offrl.data.columns import flatten, list_rows, thinned, whole_columns
from offrl.data.dataset import Dataset
from offrl.data.declaring import KINDS, column_names
from offrl.data.identification import EXCITATION, Identification, too_little_variation
from offrl.data.limits import logged_excesses, logged_violations
from offrl.data.scaling import (
    EXTREME,
    Scaling,
    discrete_columns,
    plausible_range,
    range_without_glitches,
)
from offrl.data.streams import as_stream, is_stream
from offrl.runtime.errors import OffrlError

ABSURD = 1e6
"""As `EXTREME`, for values too far out to be measurements at all."""
LARGEST_VALUE = 1e19
"""Its square is the largest that single precision holds."""

MOST_LISTED = 12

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
        "whole_return_mean": float(returns[data.whole].mean()),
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
        "categories": [
            {"kind": kind, "column": n, "count": len(x.labels), "labels": [*x.labels[:MOST_LISTED]]}
            for kind in KINDS
            for n, x in data.schema.categories(kind).items()
        ],
        "has_masks": bool(data.schema.masks),
        "has_rewards": data.schema.has_rewards,
        "is_relabelled": data.origin.is_relabelled,
        "is_bandit": data.is_bandit,
        "by_action": _by_action(data) if data.is_bandit and data.discrete else [],
        "warnings": [*data.notes, *_findings(data), *data.origin.env_notes],
    }


def inspected(data: Dataset) -> dict[str, Any]:
    """`summarise`, with what regressions on the logs' past show. They take a second."""
    summary, declared, pieces = summarise(data), data.origin.declared, as_stream(data)
    seen, taken = (column_names(data, kind) for kind in KINDS) if not data.has_frames else ([], [])
    plant: dict[str, Any] = {
        "reward_per_step": float(data.rewards.mean()) if is_stream(pieces) else None,
        "disturbances": [seen[n] for n in declared.disturbances],
        "logged_violations": logged_violations(data) | logged_excesses(data),
        "lookback": None,
        "variations": {},
        "suggested_disturbances": [],
    }
    if data.has_frames or data.is_bandit or not data.schema.has_rewards:
        return summary | plant
    try:
        require_sane_values(data)
        found = Identification.of(pieces, Scaling.fit(data))
    except OffrlError:  # the warnings say what is wrong
        return summary | plant
    findings, warnings = found.findings(), summary["warnings"]
    if findings.unexcited and (
        findings.is_process or not any("little variety" in x for x in warnings)
    ):
        shares = {taken[n]: share for n, share in findings.unexcited.items()}
        warnings.append(f"{too_little_variation(shares)} {EXCITATION}")
    return (
        summary
        | plant
        | {
            "lookback": list(found.lookback) if findings.is_process else None,
            "variations": {taken[n]: share for n, share in findings.variations.items()},
            "suggested_disturbances": [seen[n] for n in found.unmoved()],
        }
    )


def _by_action(data: Dataset) -> list[dict[str, Any]]:
    """The most frequent ones. Their mean rewards say little, since their contexts differ."""
    codes, which, counts = np.unique(data.actions, return_inverse=True, return_counts=True)
    labels = data.schema.actions[0].by_code if data.schema.actions else {}
    means = np.bincount(which, data.rewards) / counts
    return [
        {
            "action": labels.get(code := int(codes[n]), code),
            "steps": int(counts[n]),
            "reward_mean": float(means[n]),
        }
        for n in np.argsort(-counts, kind="stable")[:MOST_LISTED]
    ]


def _measured(data: Dataset) -> Dataset:
    """With the observations' labels and masks at 0, since their codes have no size to go by."""
    columns = [each.column for each in data.schema.observations]
    columns += [mask.column for mask in data.schema.masks]
    if not columns:
        return data
    states = data.states.copy()
    flatten(states)[:, columns] = 0
    return replace(data, states=states)


def require_sane_values(data: Dataset) -> None:
    for message in _outliers(_measured(data), _possible_range):
        raise OffrlError(
            f"{data.origin.name}: {message} That cannot be a measurement. Repair such values, or "
            "remove their episodes."
        )


def _findings(data: Dataset) -> Iterator[str]:
    measured = _measured(data)
    yield from _outliers(measured, lambda name, values: plausible_range(values, EXTREME))
    if not data.has_frames:
        yield from faults.error_codes(measured)
    if not (data.has_frames or data.is_bandit):
        yield from faults.unflagged_resets(measured)
        yield from faults.stuck_sensors(measured)
    for text, share in (logged_violations(data) | logged_excesses(data)).items():
        if share > 0.5:
            yield f"The logs break the limit {text!r} in {share:.0%} of steps. Check its units."
    if data.schema.has_rewards:  # without them, copying is all that is wanted
        yield from faults.uniform_actions(data)
    if data.is_unordered:
        way_out = order.way_out(is_table=bool(data.origin.observation_names))
        yield (
            f"{order.NOT_IN_ORDER} So none is taken to lead to another, and only bc can learn from "
            f"them.{way_out}"
        )
    elif data.is_loose:
        yield (
            "These are single transitions, each with its own next observation, and not episodes. "
            "They have no returns, so only bc and the value learners can learn from them."
        )
    elif (short := np.flatnonzero(data.cut_short)).size:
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
    is_expected = data.origin.observation_names or data.is_unordered
    if (lost := np.flatnonzero(data.leads_nowhere)).size and not is_expected:
        yield (
            f"No next observation for {data.rows_text(lost)}. They count towards returns and are "
            "cloned, but value learners cannot back them up."
        )
    for name, values in (("observation", data.observations), ("action", data.actions)):
        if name == "observation" and data.has_frames:
            continue
        columns = flatten(values)
        constant = np.flatnonzero(columns.min(axis=0) == columns.max(axis=0))
        if name == "observation":
            constant = np.setdiff1d(constant, [mask.column for mask in data.schema.masks])
        if constant.size:
            fate = "Networks never see them." if name == "observation" else "Policies repeat them."
            yield f"Constant {name} values in {data.columns_text(name, constant)}. {fate}"
    yield from _whole_numbers(data)
    # A constant reward still pays for a long episode, or a short one, unless it is 0.
    lengths_count = data.rewards[0] != 0 and data.terminals.any() and np.ptp(data.lengths) > 0
    if not data.schema.has_rewards:
        yield "There are no rewards, so the episodes can be cloned, but not ranked or improved on."
    elif data.rewards.min() == data.rewards.max() and not lengths_count:
        yield f"Every reward is {data.rewards[0]:g}, so no behaviour is better than another."


def _whole_numbers(data: Dataset) -> Iterator[str]:
    def counts(values: np.ndarray) -> np.ndarray:
        return np.intersect1d(whole_columns(values), np.flatnonzero(np.ptp(values, axis=0)))

    discrete, advice = discrete_columns(data), "If they name choices, import them as --categories."
    if not data.discrete and (found := sorted({*discrete} - {*data.schema.categories("action")})):
        yield (
            f"Only two values in action {data.columns_text('action', found)}. That is a switch, so "
            "a policy answers with one of the two."
        )
    if (columns := np.setdiff1d(counts(flatten(data.actions)), discrete)).size:
        yield (
            f"Only whole numbers in action {data.columns_text('action', columns)}. They count as "
            f"continuous, so a policy may answer with a value between. {advice}"
        )
    is_sole = data.states[0].size == 1 + data.schema.mask_size and not data.schema.observations
    if is_sole and counts(flatten(data.observations)[:, :1]).size:
        yield (
            "The observation is one whole number, which counts as a size. If it only names a "
            "state, import it as --categories."
        )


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
        strays = {}
        for column in np.flatnonzero((least < low) | (most > high)):
            own = columns[:, column]
            found = np.flatnonzero((own < low[column]) | (own > high[column]))
            if rows is not None or allowed is _possible_range or not _is_start_up(data, found):
                strays[column] = found
        if strays:
            (column, found), *others = strays.items()
            kind = name.removesuffix("s")
            place = "" if kind == "reward" else f" in {data.columns_text(kind, column)}"
            alike = f" Likewise {data.columns_text(kind, [*strays][1:])}." if others else ""
            yield (
                f"Extreme {name!r}{place}, at "
                f"{data.rows_text(found if rows is None else rows[found])}: "
                f"{columns[found[0], column]:g}, where the median is "
                f"{np.median(thinned(flatten(typical)[:, column])):g}.{alike}"
            )


def _is_start_up(data: Dataset, rows: np.ndarray) -> bool:
    """Whether these rows are only the first steps of most episodes, which no glitch would pick."""
    episodes = np.searchsorted(data.offsets, rows, "right") - 1
    is_early = (rows - data.offsets[episodes] <= faults.SETTLING_STEPS).all()
    return bool(is_early and len(np.unique(episodes)) > max(1, data.episodes / 2))
