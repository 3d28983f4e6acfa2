"""Saying of a dataset which columns are categories, and which say what was allowed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from offrl.data.columns import flatten, whole_columns
from offrl.data.parts import part_columns
from offrl.data.plant import Declarations
from offrl.data.schema import LARGEST_CODE, UNSEEN, Category, Mask, Part, Schema
from offrl.runtime.errors import OffrlError, unknown_name

if TYPE_CHECKING:
    from offrl.data.dataset import Dataset

KINDS = ("observation", "action")
MASK_KEY = "action_mask"


def values_of(data: "Dataset", kind: str) -> np.ndarray:
    return flatten(data.actions if kind == "action" else data.states)


def with_categories(
    data: "Dataset", observations: Iterable[int] = (), actions: Iterable[int] = ()
) -> "Dataset":
    """With those columns as categories too. A sole action that is one makes the data discrete."""
    found = {kind: data.schema.categories(kind) for kind in KINDS}
    for kind, columns in zip(KINDS, (observations, () if data.discrete else actions), strict=True):
        found[kind] |= {n: _category(data, kind, n) for n in columns if n not in found[kind]}
    seen, taken = (tuple(found[kind][n] for n in sorted(found[kind])) for kind in KINDS)
    if taken and data.actions[0].size == 1:
        data = replace(data, actions=data.actions.ravel().astype(np.int64), discrete=True)
        taken = () if type(taken[0].labels[0]) is int else taken
    return replace(data, schema=replace(data.schema, observations=seen, actions=taken))


def _category(data: "Dataset", kind: str, column: int) -> Category:
    if kind == "observation" and data.has_frames:
        raise OffrlError("The observations are frames, whose pixels cannot be categories.")
    values = values_of(data, kind)[:, column]
    # A sole action is kept and exported as an integer, and never passes through single precision.
    largest = 2**31 if kind == "action" and data.actions[0].size == 1 else LARGEST_CODE
    if (odd := np.flatnonzero((values != values.round()) | (abs(values) > largest))).size:
        raise OffrlError(
            f"Categories and discrete actions are words, or whole numbers up to {largest:,}, "
            f"but {kind} {data.columns_text(kind, column)} has {values[odd[0]]:.10g} in "
            f"{data.rows_text(odd)}. Number its values, or leave it continuous."
        )
    return Category(column, tuple(np.unique(values).astype(int).tolist()))


def declared(
    data: "Dataset",
    discrete: bool,
    categories: str | Iterable[str],
    observation_parts: Sequence[Part] = (),
) -> "Dataset":
    """With the `categories` that a user names, as in observations, actions[1] or a Dict's key."""
    groups = {f"{kind}s": (kind, range(values_of(data, kind).shape[1])) for kind in KINDS}
    for kind, parts in zip(KINDS, (observation_parts, data.schema.action_parts), strict=True):
        for part, columns in zip(parts, part_columns(parts), strict=True):
            groups.setdefault("/".join(part.path), (kind, columns))
        for n, name in enumerate(getattr(data.origin, f"{kind}_names")):
            groups.setdefault(name, (kind, range(n, n + 1)))
    chosen = {"observation": [], "action": [*groups["actions"][1]] * discrete}
    for name in categories.split(",") if isinstance(categories, str) else categories:
        place = re.fullmatch(r"(.*)\[(\d{1,9})\]", name := str(name).strip())
        whole, index = (place[1], int(place[2])) if place and name not in groups else (name, None)
        if whole not in groups:
            raise unknown_name("category", name, groups)
        kind, columns = groups[whole]
        if index is not None and index >= len(columns):
            raise OffrlError(f"There is no {name!r}: {whole} has {len(columns)} columns, from 0.")
        chosen[kind] += columns if index is None else [columns[index]]
    return with_categories(data, *chosen.values())


def column_names(data: "Dataset", kind: str) -> list[str]:
    """A table's, a Dict's keys, or as in observations[2]."""
    count = values_of(data, kind).shape[1]
    keys = ["/".join(part.path) for part in data.schema.action_parts]
    names = data.observation_names if kind == "observation" else data.origin.action_names or keys
    return [*names] if len(names) == count else [f"{kind}s[{n}]" for n in range(count)]


def as_plant(data: "Dataset", disturbances: Any, limit: Any, max_move: Any) -> "Dataset":
    """With the disturbances and limits that a user names."""
    from offrl.data.scaling import discrete_columns  # not above, since it imports `Dataset`

    if not any(
        np.size(np.array(x, object)) for x in (disturbances, limit, max_move) if x is not None
    ):
        return data
    if data.has_frames or data.is_bandit:
        raise OffrlError(
            "Disturbances and limits need observation columns, and episodes of several steps."
        )
    seen, taken = (column_names(data, kind) for kind in KINDS)
    declared = Declarations.parsed(
        seen, taken, disturbances, limit, max_move, discrete_columns(data)
    )
    labelled = {*data.schema.categories("observation"), *(x.column for x in data.schema.masks)}
    for each in (x for x in declared.limits if x.column in labelled):
        raise OffrlError(f"The limit {each.text!r} needs a measurement, but that is a category.")
    return replace(data, origin=replace(data.origin, declared=declared))


def with_mask_columns(data: "Dataset", columns: range) -> "Dataset":
    """Those columns say which of the values 0, 1, ... are allowed, for each action in turn."""
    if not (data.discrete or data.schema.actions):
        if not (whole := whole_columns(values_of(data, "action"))).size:
            raise OffrlError("A mask is for discrete actions, and these are continuous.")
        data = with_categories(data, (), whole.tolist())
    if any(each.needs_words for each in data.schema.actions):
        raise OffrlError(
            "Nothing says which column of the mask belongs to which word. Number the actions from "
            "0, or import a table that has a column for each label."
        )
    actions = [0] if data.discrete else [each.column for each in data.schema.actions]
    taken = flatten(data.actions)[:, actions]
    sizes = (taken.max(axis=0).astype(int) + 1).tolist()
    if len(sizes) == 1:
        sizes = [max(*sizes, len(columns))]
    if sum(sizes) != len(columns) or taken.min() < 0:
        raise OffrlError(
            f"The mask has {len(columns)} columns, where the logged actions need "
            f"{' + '.join(map(str, sizes))}: one for each action, counting from 0. Leave out "
            "those after the highest that was logged."
        )
    pairs = [(n, code) for n, size in zip(actions, sizes, strict=True) for code in range(size)]
    return with_masks(data, [Mask(n, *pair) for n, pair in zip(columns, pairs, strict=True)])


def with_masks(data: "Dataset", masks: Sequence[Mask]) -> "Dataset":
    """A logged action that was not allowed shows a mask to be misread, so that is refused."""
    seen, taken = values_of(data, "observation"), values_of(data, "action")
    for mask in masks:
        flags, name = seen[:, mask.column], data.columns_text("observation", mask.column)
        if (odd := np.flatnonzero((flags != 0) & (flags != 1))).size:
            raise OffrlError(
                f"A mask is 1 for an allowed action and otherwise 0, but {name} is "
                f"{flags[odd[0]]:g} in {data.rows_text(odd)}."
            )
        broken = np.flatnonzero((taken[:, mask.action] == mask.code) & (flags[: data.steps] == 0))
        if broken.size:
            raise OffrlError(
                f"The logged action is not allowed by the mask in {data.rows_text(broken)}. A mask "
                "is 1 for the actions that may be taken in its own row."
            )
    columns = {mask.column for mask in masks}
    others = tuple(each for each in data.schema.observations if each.column not in columns)
    return replace(data, schema=replace(data.schema, observations=others, masks=tuple(masks)))


def with_mask_part(data: "Dataset", parts: Sequence[Part]) -> "Dataset":
    """A Dict observation's action_mask is the mask, as it is in PettingZoo and RLlib."""
    paths = [part.path for part in parts]
    if data.schema.masks or (MASK_KEY,) not in paths:
        return data
    try:
        return with_mask_columns(data, part_columns(parts)[paths.index((MASK_KEY,))])
    except OffrlError as error:
        note = f"{MASK_KEY!r} is an observation like any other, and limits no action. {error}"
        return replace(data, notes=(*data.notes, note))


def as_summarised(data: "Dataset", summary: Mapping[str, Any]) -> "Dataset":
    """With the categories that a run's record lists, since its environment may have named them."""
    widths = [int(np.prod(summary[f"{kind}_shape"])) for kind in KINDS]
    if data.content_hash == summary["hash"] or widths != _widths(data):
        return data
    listed = summary.get("categories", ())
    seen, taken = ([x["column"] for x in listed if x["kind"] == kind] for kind in KINDS)
    return with_categories(data, seen, [0] if summary["discrete"] else taken)


def _widths(data: "Dataset") -> list[int]:
    return [values_of(data, kind).shape[1] for kind in KINDS]


def conformed(data: "Dataset", schema: Schema, discrete: bool) -> "Dataset":
    """With the categories, codes and masks of a policy that has as many columns as `data`."""
    for kind in KINDS:
        own, found = schema.categories(kind), data.schema.categories(kind)
        for column in own.keys() | found.keys():
            was, now = own.get(column), found.get(column)
            if was and now and was.has_words and type(now.labels[0]) is not int:
                data = data if was == now else _recoded(data, kind, now, was)
            elif (has_words := bool(now and now.needs_words)) or (was and was.needs_words):
                raise OffrlError(
                    f"it has {'words' if has_words else 'numbers'} in {kind} "
                    f"{data.columns_text(kind, column)}, unlike the data that the policy was "
                    "trained on."
                )
    seen, taken = (schema.categories(kind) for kind in KINDS)
    fitted = with_categories(data, seen, [0] if discrete else taken)
    fitted = with_masks(fitted, schema.masks) if schema.masks else fitted
    return data if (fitted.schema, fitted.discrete) == (data.schema, data.discrete) else fitted


def _recoded(data: "Dataset", kind: str, found: Category, own: Category) -> "Dataset":
    """Labels that `own` lacks get the codes after its last."""
    new = [str(label) for label in found.labels if own.code_of(label) == UNSEEN]
    merged = Category(own.column, (*own.labels, *new))
    field = "actions" if kind == "action" else "states"
    array = getattr(data, field).copy()
    column = flatten(array)[:, own.column]
    column[:] = np.array([merged.code_of(label) for label in found.labels])[column.astype(int)]
    categories: Any = tuple((data.schema.categories(kind) | {own.column: merged}).values())
    return replace(data, **{field: array}, schema=replace(data.schema, **{f"{kind}s": categories}))
