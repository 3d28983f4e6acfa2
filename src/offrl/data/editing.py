"""New datasets from old ones: some of their episodes, several in one, or other rewards."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from offrl.data.blocks import joined
from offrl.data.dataset import UNKNOWN, Dataset, Origin
from offrl.data.declaring import KINDS, conformed
from offrl.data.holdout import FEWEST_EPISODES
from offrl.data.schema import Category, Schema
from offrl.data.streams import as_stream
from offrl.data.transitions import Transitions, checked_rewards
from offrl.runtime.errors import OffrlError, printable, require_count

STEP_ARRAYS = ("actions", "rewards", "terminals", "timeouts")
ENV_FACTS = (
    *("env", "env_kwargs", "max_episode_steps", "reference_returns", "reference_source"),
    *("describes_env", "wrappers", "env_notes", "is_maze"),
)


def named(data: Dataset, name: str) -> Dataset:
    if not isinstance(name, str) or not name.strip():
        raise OffrlError(f"A dataset's name is some text, not {name!r}.")
    return replace(data, origin=replace(data.origin, name=printable(" ".join(name.split()))))


def _lineage(data: Dataset) -> np.ndarray:
    if data.lineage is not None:
        return data.lineage
    return int(data.content_hash[:15], 16) + np.arange(data.episodes)


def in_episodes(data: Dataset) -> Dataset:
    return as_stream(data) if data.episodes < FEWEST_EPISODES else data


def fraction_of(data: Dataset, fraction: float | None) -> Dataset:
    """For a study: the same episodes for every method and seed. Its source is the whole's."""
    if fraction is None:
        return data
    data = in_episodes(data)
    part = data if fraction == 1 else data.select(random_share(data, fraction, 0))
    return replace(part.named(f"{data.origin.name} {100 * fraction:.6g}%"), source=data.source)


def episode_numbers(data: Dataset, episodes: Any) -> np.ndarray:
    """Of a Boolean mask, a slice or indices."""
    count = data.episodes
    given = np.arange(count)[episodes] if isinstance(episodes, slice) else np.atleast_1d(episodes)
    if given.dtype == bool and given.shape == (count,):
        given = np.flatnonzero(given)
    elif given.size and (given.dtype.kind not in "iu" or given.ndim > 1):
        raise OffrlError(
            f"Episodes are chosen by their indices, or by a Boolean mask with one value for each "
            f"of the {count:,}, not by {given.dtype} of shape {given.shape}."
        )
    elif len(given) == count > 2 and np.isin(given, (0, 1)).all():
        raise OffrlError("These are 0s and 1s, one per episode. For a mask, use .astype(bool).")
    if not given.size:
        raise OffrlError("These indices, or this mask, pick no episode.")
    if (beyond := given[(given < -count) | (given >= count)]).size:
        raise OffrlError(f"There is no episode {beyond[0]}: {data.origin.name} has {count:,}.")
    return given.astype(np.int64) % count


def selected(data: Dataset, numbers: np.ndarray) -> Dataset:
    lengths = data.lengths[numbers]
    offsets = np.append(0, lengths.cumsum())
    rows = np.repeat(data.offsets[numbers] - offsets[:-1], lengths) + np.arange(offsets[-1])
    reached = data.next_rows[rows]
    follows = np.append(reached[:-1] == rows[1:], False)
    is_apart = ~follows & (reached != UNKNOWN)
    next_rows = np.where(follows, np.arange(1, len(rows) + 1), UNKNOWN)
    next_rows[is_apart] = len(rows) + np.arange(is_apart.sum())
    kept = np.append(rows, reached[is_apart])
    targets = np.flatnonzero(np.isin(numbers, data.origin.targets))
    return replace(
        data,
        states=data.states[kept],
        next_rows=next_rows,
        offsets=offsets,
        origin=replace(data.origin, targets=tuple(targets.tolist())),
        source=None,
        lineage=_lineage(data)[numbers],
        table_rows=None if data.table_rows is None else data.table_rows[kept],
        **{name: getattr(data, name)[rows] for name in STEP_ARRAYS},
    )


def random_share(data: Dataset, share: Any, seed: int) -> np.ndarray:
    """A mask of episodes. With one seed, a larger share holds every smaller one."""
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
        raise OffrlError(f"A share of the episodes is above 0 and at most 1, not {share!r}.")
    random = np.random.default_rng(require_count("seed", seed, least=0))
    firsts, kinds = np.unique(data.originals, return_inverse=True)  # copies stay together
    mask = (random.permutation(len(firsts)) < round(float(share) * len(firsts)))[kinds]
    if not mask.any():
        raise OffrlError(
            f"A share of {share:g} of the {data.episodes:,} episodes of {data.origin.name} is none."
        )
    return mask


def relabelled(data: Dataset, rewards: Any, paid_by_env: bool) -> Dataset:
    steps = Transitions.of(data)
    new = checked_rewards(rewards(steps) if callable(rewards) else rewards, steps)
    env = _env_of(Origin() if paid_by_env else data.origin)
    return replace(
        data,
        rewards=new,
        lineage=_lineage(data),
        origin=replace(data.origin, is_relabelled=not paid_by_env, reward_limit=None, **env),
        schema=replace(data.schema, has_rewards=True),
        source=None,
    )


def concatenated(datasets: Sequence[Dataset]) -> Dataset:
    parts = list(datasets) if isinstance(datasets, list | tuple) else []
    if not parts or not all(isinstance(each, Dataset) for each in parts):
        raise OffrlError("concatenate takes a list of datasets; open each with load_dataset.")
    _require_alike(parts)
    first, schema, lineage = parts[0], parts[0].schema, np.concatenate([*map(_lineage, parts)])
    origin = _common_origin([each.origin for each in parts])
    notes = [f"In {each.origin.name}: {note}" for each in parts for note in each.notes]
    if origin.env is None and any(each.origin.env for each in parts):
        notes.append("Its parts come from different environments, so it names none.")
    for number, part in enumerate(parts):
        parts[number] = conformed(part, schema, first.discrete)
        schema = _with_labels_of(parts[number].schema, schema)

    def before(counts: list[int]) -> list[int]:
        return np.cumsum([0, *counts]).tolist()

    starts, episodes = before([x.steps for x in parts]), before([x.episodes for x in parts])
    extras = before([len(x.states) - x.steps for x in parts])
    next_rows, offsets, targets = [], [np.zeros(1, int)], list[int]()
    for part, start, extra, episode in zip(parts, starts, extras, episodes, strict=False):
        shift = np.where(part.next_rows < part.steps, start, starts[-1] + extra - part.steps)
        next_rows.append(np.where(part.next_rows == UNKNOWN, UNKNOWN, part.next_rows + shift))
        offsets.append(part.offsets[1:] + start)
        targets += [episode + number for number in part.origin.targets]
    return Dataset(
        states=joined([x.observations for x in parts] + [x.states[x.steps :] for x in parts]),
        next_rows=np.concatenate(next_rows),
        offsets=np.concatenate(offsets),
        discrete=first.discrete,
        origin=replace(origin, targets=tuple(targets)),
        notes=tuple(dict.fromkeys(notes)),
        lineage=lineage,
        has_breaks=any(x.has_breaks for x in parts),
        schema=schema,
        **{name: np.concatenate([getattr(x, name) for x in parts]) for name in STEP_ARRAYS},  # type: ignore[arg-type]
    )


def _facts(data: Dataset) -> dict[str, Any]:
    origin, schema = data.origin, data.schema
    return {
        "the observations' shape": data.states.shape[1:],
        "having frames": data.has_frames,
        "having discrete actions": data.discrete,
        "the actions' shape": data.actions.shape[1:],
        "the list of observation columns": origin.observation_names,
        "the list of action columns": origin.action_names,
        "the list of the observations' parts": origin.observation_keys,
        "the list of the actions' parts": schema.action_parts,
        **{
            f"which {kind} columns are categories, and of words,": {
                n: each.has_words for n, each in schema.categories(kind).items()
            }
            for kind in KINDS
        },
        "the mask of allowed actions": (schema.masks, schema.mask_size),
        "having rewards": schema.has_rewards,
        "the limit that rewards were clipped to": origin.reward_limit,
        "having rows in no order": data.is_unordered,
        "being one endless process": origin.endless,
        "the declared disturbances and limits": origin.declared.meaning,
    }


def _require_alike(parts: list[Dataset]) -> None:
    """Columns that have no names fit any that have."""
    known: dict[str, tuple[Any, str]] = {}
    for part in parts:
        for fact, own in _facts(part).items():
            if own or not fact.startswith("the list of"):
                other, name = known.setdefault(fact, (own, part.origin.name))
                if own != other:
                    raise OffrlError(
                        f"The datasets cannot be joined: {fact} is {other} in {name}, but {own} "
                        f"in {part.origin.name}."
                    )


def _with_labels_of(part: Schema, schema: Schema) -> Schema:
    """`part` is conformed, so its words begin with those of `schema`."""

    def merged(kind: str) -> tuple[Category, ...]:
        known = schema.categories(kind)
        return tuple(
            x if x.has_words else replace(x, labels=tuple(sorted({*x.labels, *known[n].labels})))
            for n, x in part.categories(kind).items()
        )

    parts = schema.action_parts or part.action_parts
    return replace(
        schema, observations=merged("observation"), actions=merged("action"), action_parts=parts
    )


def _env_of(origin: Origin) -> dict[str, Any]:
    return {key: getattr(origin, key) for key in ENV_FACTS}


def _common_origin(origins: list[Origin]) -> Origin:
    """It names an environment only if all that name one agree, and has what references they do."""
    told = [each for each in origins if each.env or each.is_maze] or [Origin()]
    env = _env_of(told[0])
    disputed = {key for key in ENV_FACTS if any(getattr(x, key) != env[key] for x in told)}
    if disputed & {"env", "env_kwargs", "wrappers"}:
        env = _env_of(Origin())
    elif "reference_returns" in disputed:
        env["reference_returns"] = env["reference_source"] = None
    limits: Any = None
    if all(each.action_limits for each in origins):
        lows, highs = np.array([each.action_limits for each in origins]).swapaxes(0, 1)
        limits = tuple(lows.min(0).tolist()), tuple(highs.max(0).tolist())
    names = ("observation_names", "action_names", "observation_keys")
    return replace(
        origins[0],
        name="+".join(dict.fromkeys(each.name for each in origins)),
        files=(),
        action_limits=limits,
        no_hidden_causes=all(each.no_hidden_causes for each in origins),
        is_relabelled=any(each.is_relabelled for each in origins),
        **env | {key: max((getattr(x, key) for x in origins), key=len) for key in names},
    )
