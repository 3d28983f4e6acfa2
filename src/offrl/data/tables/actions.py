"""What a table's options declare of its columns: labels, limits, and which actions were allowed."""

import re
from dataclasses import replace

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.declaring import with_categories, with_masks
from offrl.data.schema import Mask, Schema
from offrl.data.tables.columns import Columns
from offrl.data.tables.roles import Options
from offrl.runtime.errors import OffrlError


def with_declarations(data: Dataset, columns: Columns, options: Options) -> Dataset:
    names = data.origin.observation_names, data.origin.action_names
    labelled = (
        tuple(
            replace(columns.labels[x], column=n) for n, x in enumerate(own) if x in columns.labels
        )
        for own in names
    )
    seen_labels, action_labels = labelled
    schema = Schema(seen_labels, action_labels, has_rewards=bool(options.reward))
    seen, taken = ([n for n, x in enumerate(own) if x in columns.declared] for own in names)
    if options.discrete or (options.allowed and not (taken or schema.actions)):
        taken = list(range(len(names[1])))
    data = _within_limits(with_categories(replace(data, schema=schema), seen, taken), options)
    return _with_allowed(data, columns.allowed) if columns.allowed else data


def _with_allowed(data: Dataset, allowed: list[str]) -> Dataset:
    names = data.origin.observation_names
    if not (masks := _masks(data, allowed)):
        note = f"{allowed[0]!r} is named after no logged action, so it limits none."
        return replace(data, notes=(*data.notes, note))
    # A vector at the end, for the actions from 0, is the mask as an environment gives it.
    first = len(names) - len(allowed)
    is_vector = data.discrete and not data.schema.actions and list(names[first:]) == allowed
    if is_vector and all(mask.column - first == mask.code for mask in masks):
        data = replace(data, schema=replace(data.schema, mask_size=len(allowed)))
    return with_masks(data, masks)


def _masks(data: Dataset, allowed: list[str]) -> list[Mask]:
    """A column's name says which value it allows, and of which action if there are several."""
    categories, actions = data.schema.categories("action"), data.origin.action_names
    labels = {n: category.by_code for n, category in categories.items()}
    labels = labels or {0: {code: code for code in np.unique(data.actions).tolist()}}
    masks, idle = {}, []
    for name in allowed:
        fits = sorted(
            (len(words), action, code)
            for action, own in labels.items()
            for code, label in own.items()
            if (words := _words(str(label))) in _words(name)
            and (len(labels) == 1 or _words(actions[action]) in _words(name))
        )
        if not fits:
            idle.append(name)  # perhaps that of an action which was never taken
        elif (len(fits) > 1 and fits[-2][0] == fits[-1][0]) or fits[-1][1:] in masks:
            raise _unmatched(name, data, labels)
        else:
            masks[fits[-1][1:]] = data.origin.observation_names.index(name)
    if idle and len(allowed) > 1 and len(masks) < sum(map(len, labels.values())):
        raise _unmatched(idle[0], data, labels)
    return [Mask(column, *value) for value, column in masks.items()]


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return " ".join(["", *re.findall(r"[^\W\d_]+|(?<![^\W_])-\d+|\d+", spaced), ""])


def _unmatched(name: str, data: Dataset, labels: dict[int, dict]) -> OffrlError:
    action, own = next(iter(labels.items()))
    prefix = f"{data.origin.action_names[action]}_" if len(labels) > 1 else ""
    return OffrlError(
        f"The name {name!r} does not say which action it allows. Name each column in --allowed "
        f"after one, as in 'can_{prefix}{next(iter(own.values()))}'."
    )


def _within_limits(data: Dataset, options: Options) -> Dataset:
    if options.action_limits is None:
        return data
    categories, limits = (
        data.schema.categories("action"),
        np.reshape(options.action_limits, (-1, 2)),
    )
    every = data.origin.action_names
    free = [n for n in range(len(every)) if n not in categories and not data.discrete]
    if not free:
        raise OffrlError("Discrete actions have no limits.")
    limits = limits[free] if len(limits) == len(every) else limits
    if len(limits) not in (1, len(free)) or (limits[:, 0] >= limits[:, 1]).any():
        names = tuple(every[n] for n in free)
        raise OffrlError(f"Action limits are a low and a higher number, for each of {names}.")
    low, high, notes = data.actions.min(axis=0), data.actions.max(axis=0), list(data.notes)
    low[free], high[free] = np.broadcast_to(limits, (len(free), 2)).T
    for column, name in enumerate(every):
        values = data.actions[:, column]
        beyond = np.flatnonzero((values < low[column]) | (values > high[column]))
        fault = (
            f"{name!r} is beyond {low[column]:g} to {high[column]:g} in {data.rows_text(beyond)}."
        )
        if len(beyond) > data.steps / 2:
            raise OffrlError(f"{fault} Are the limits in other units?")
        if len(beyond):
            notes.append(f"{fault} The actuator is taken to have stopped at its limit.")
    origin = replace(data.origin, action_limits=(tuple(low.tolist()), tuple(high.tolist())))
    return replace(data, actions=data.actions.clip(low, high), origin=origin, notes=tuple(notes))
