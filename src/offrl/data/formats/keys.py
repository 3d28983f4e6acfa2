"""Files of named arrays, whatever the names: which key plays which part."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from offrl.data.columns import as_flags, as_numbers, missing_key, require_rows, whole_columns
from offrl.data.dataset import Dataset
from offrl.data.order import later_twins
from offrl.data.parts import leaves, nested
from offrl.data.rows import from_rows
from offrl.data.schema import Path
from offrl.runtime.errors import OffrlError, prefixed, printable, unknown_name

SYNONYMS = {
    "observations": "observations observation obs states state contexts context s o",
    "actions": "actions action acts act a u",
    "rewards": "rewards reward rews rew r",
    "terminals": "terminals terminal terminations termination terminated isterminal dones done d",
    "timeouts": "timeouts timeout truncations truncation truncated timelimittruncated",
    "next_observations": "",
    "episode_ids": "episodeids episodeid episodeindex episodeidx episode trajectoryid trajid",
    "episode_starts": "episodestarts episodestart isfirst",
    "episode_ends": "episodeends episodelengths islast",
    "action_masks": "actionmasks actionmask availactions legalactionsmask",
    "next_action_masks": "",
}
"""Apart from letter case and punctuation. The first that a file has counts."""
OPTIONS = {
    "observations": "observations",
    "actions": "actions",
    "reward": "rewards",
    "terminal": "terminals",
    "timeout": "timeouts",
    "next_observations": "next_observations",
    "episode": "episode_ids",
    "allowed": "action_masks",
}
"""Those of `offrl import`, and the part that each names."""
_LATER = {"next_observations": "observations", "next_action_masks": "action_masks"}
_ENDS = ("terminals", "episode_ids", "episode_starts", "episode_ends")
_TIMEOUTS = re.compile(r"time.?(out|limit)|trunc", re.IGNORECASE)


@dataclass(frozen=True)
class Declared:
    """What the user says of a file. `load_dataset` explains each."""

    keys: Mapping[str, str] = field(default_factory=dict)
    discrete: bool = False
    categories: str | Iterable[str] = ()

    def __post_init__(self) -> None:
        for part, key in self.keys.items():
            if part not in SYNONYMS:
                raise unknown_name("part in keys:", part, SYNONYMS)
            if not isinstance(key, str):
                raise OffrlError(f"keys: {part} takes a key's name, or '' for none, not {key!r}.")

    def require_no_keys(self, layout: str, but: Collection[str] = ()) -> None:
        if named := sorted(self.keys.keys() - but):
            raise OffrlError(f"{layout} says itself which are its {named[0]}, so name no key.")


class Source(NamedTuple):
    keys: Collection[str]
    read: Callable[[str], Any]
    """An array, or a dict of them. A key may be a path, as in obs/joints."""


def chosen_keys(present: Collection[str], given: Mapping[str, str]) -> dict[str, list[str]]:
    """For each part that the file has, its key; or several, which are joined as a Dict."""
    chosen = {
        part: [key] if key in present else [each.strip() for each in key.split(",") if each.strip()]
        for part, key in given.items()
    }
    for part, words in SYNONYMS.items():
        used = {key for keys in chosen.values() for key in keys}
        free = {re.sub(r"[\W_]", "", key.casefold()): key for key in present if key not in used}
        if part in _LATER:
            found = _next_keys(chosen[_LATER[part]], free.values(), part == "next_observations")
        else:
            found = [free[word] for word in words.split() if word in free][:1]
        chosen.setdefault(part, found)
    if chosen["terminals"] == ["terminated"] and not chosen["timeouts"]:
        chosen["episode_ends"] = [*chosen["episode_ends"], *{"dones", "done"} & {*present}][:1]
    unused = [key for key in present if not any(key in keys for keys in chosen.values())]
    for part in ("observations", "actions"):
        if not chosen[part]:
            raise _missing(part, present)
    is_misspelt = difflib.get_close_matches("reward", map(str.casefold, unused), cutoff=0.7)
    if is_misspelt and not chosen["rewards"] and "rewards" not in given:
        raise _missing("rewards", present)
    # Ignoring time limits under another name would join their episodes into one.
    if not chosen["timeouts"] and "timeouts" not in given and any(map(_TIMEOUTS.search, unused)):
        raise _missing("timeouts", present)
    return {part: keys for part, keys in chosen.items() if keys}


def _next_keys(keys: list[str], free: Iterable[str], are_observations: bool) -> list[str]:
    """Under any plain name. Ignoring them could chain unrelated rows."""
    paths, free = [key.partition("/") for key in keys], list(free)
    twins = later_twins((head for head, _, _ in paths), free)
    if are_observations and len(heads := {head for head, _, _ in paths}) == 1 and not twins:
        others = later_twins(SYNONYMS["observations"].split()[:5], free).values()
        numbered = (key for key in free if key in (f"{min(heads)}2", "obs2"))
        twins = dict(zip(heads, (*others, *numbered), strict=False))
    has_all = all(head in twins for head, _, _ in paths)
    return [twins[head] + slash + rest for head, slash, rest in paths] if has_all else []


def _missing(part: str, present: Collection[str]) -> OffrlError:
    option = next(option for option, own in OPTIONS.items() if own == part)
    none = "" if part in ("observations", "actions") else ", or '' if there are none"
    none += ", or 1 if each step is a whole episode" * (part == "terminals")
    return OffrlError(
        f"{printable(str(missing_key(part, present, hints=False)))} Name the key{none}: "
        f"`offrl import FILE --{option} KEY`, or "
        f"load_dataset(file, keys={{{part!r}: KEY}})."
    )


def _arrays(source: Source, chosen: Mapping[str, list[str]], declared: Declared) -> dict[str, Any]:
    arrays = {}
    for part, keys in chosen.items():
        names = [key.rpartition("/")[2] for key in chosen[_LATER.get(part, part)]]
        names = names if len(set(names)) == len(names) else chosen[_LATER.get(part, part)]
        if len(names) != len(keys):
            raise OffrlError(
                f"There are {len(keys)} keys of {part}, for {len(names)} of their own."
            )
        found = [source.read(key) for key in keys]
        if len(keys) == 1 and not ("/" in keys[0] and part.endswith("observations")):
            arrays[part] = found[0]
        elif part.endswith(("observations", "actions")):
            arrays[part] = dict(zip(names, found, strict=True))
        else:
            raise OffrlError(f"Give one key for {part}, not {len(keys)}.")
    if "action_masks" in arrays.keys() - declared.keys.keys():
        kinds = (x for _, x in leaves("actions", arrays["actions"]))
        if all(x.dtype.kind == "f" and x.ndim and not whole_columns(x).size for x in kinds):
            del arrays["action_masks"]  # beside continuous actions, it means something else
    return arrays


def _unused_note(present: Collection[str], chosen: Mapping[str, list[str]]) -> list[str]:
    used = {key.partition("/")[0] for keys in chosen.values() for key in keys}
    if "rewards" in chosen or not (unused := [key for key in present if key not in used]):
        return []
    listed = printable(", ".join(unused[:12]))
    return [f"No key is named like rewards. If one of {listed} holds them, import it as --reward."]


def from_steps(source: Source, declared: Declared, **options: Any) -> Dataset:
    """Of arrays that hold all episodes, one after another."""
    chosen = chosen_keys(source.keys, declared.keys)
    has_others = len(source.keys) > len(chosen) or "timeouts" not in chosen
    if chosen.keys().isdisjoint(_ENDS) and "terminals" not in declared.keys and has_others:
        raise _missing("terminals", source.keys)
    constants = {
        k: chosen.pop(k)[0] for k in ("terminals", "timeouts") if chosen.get(k) in (["0"], ["1"])
    }
    arrays = _arrays(source, chosen, declared)
    steps = next((len(np.atleast_1d(x)) for _, x in leaves("actions", arrays["actions"])), 0)
    arrays |= {part: np.full(steps, flag == "1") for part, flag in constants.items()}
    if "episode_ends" in arrays:
        arrays["episode_ends"] = _as_end_flags(np.ravel(arrays["episode_ends"]), steps)
    if "next_observations" in arrays and not {"next_observations"} & {*declared.keys, *source.keys}:
        own, later = (dict(leaves(k, arrays[k])) for k in ("observations", "next_observations"))
        if any(x.shape != own[path].shape for path, x in later.items() if path in own):
            del arrays["next_observations"]  # it is only alike in name
    for part in arrays.keys() & {*_ENDS[1:]} - declared.keys.keys():
        if "terminals" in arrays and len(np.atleast_1d(arrays[part])) != steps:
            del arrays[part]  # it has a value for each episode, perhaps
    discrete = declared.discrete
    if (ids := arrays.pop("episode_ids", None)) is not None:
        arrays["episode_ends"] = _last_of_each_id(np.asarray(ids), may_recur="terminals" in arrays)
    if (starts := arrays.pop("episode_starts", None)) is not None:
        # A start follows every ending, and the file holds whole episodes only.
        arrays["episode_ends"] = np.append(as_flags("episode_starts", starts)[1:], True)
        arrays.setdefault("terminals", arrays["episode_ends"])
        discrete |= chosen["observations"] == ["obs"] and is_one_integer(arrays["actions"])
    data = from_rows(**arrays, discrete=discrete, categories=declared.categories, **options)
    return replace(data, notes=(*data.notes, *_unused_note(source.keys, chosen)))


def is_one_integer(actions: Any) -> bool:
    """Which is how stable-baselines, imitation and d3rlpy 2 declare a discrete action."""
    return isinstance(actions, np.ndarray) and actions.dtype.kind in "iu" and actions[:1].size == 1


def _as_end_flags(ends: np.ndarray, steps: int) -> np.ndarray:
    """They may also be where each episode stops, or its length."""
    for stops in (ends, ends.cumsum()) if ends.dtype.kind in "iu" and 0 < len(ends) < steps else ():
        if stops[-1] == steps and (np.diff(stops.astype(int), prepend=0) > 0).all():
            return np.isin(np.arange(1, steps + 1), stops)
    return ends


def _last_of_each_id(ids: np.ndarray, may_recur: bool) -> np.ndarray:
    ids = ids.ravel()
    ends = np.append(ids[1:] != ids[:-1], True)[: len(ids)]
    if not may_recur and len(set(ids[ends].tolist())) < ends.sum():
        raise OffrlError(
            "an episode's id comes back after another's, so the episodes may be mixed. If each "
            "run of one id is an episode, give --terminal 0."
        )
    return ends


def episode_columns(
    sources: Iterable[Source], declared: Declared
) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `from_rows`, where each episode has its own arrays; and notes."""
    episodes: list[dict[tuple[str, Path], np.ndarray]] = []
    ends, notes = [], []
    for number, source in enumerate(sources):
        with prefixed(f"episode {number}"):
            chosen = chosen_keys(source.keys, declared.keys)
            chosen = {k: x for k, x in chosen.items() if k not in ("episode_ids", "episode_starts")}
            steps, own = _one_episode(_arrays(source, chosen, declared))
            episodes.append(own)
            shapes = [{k: x.shape[1:] or (1,) for k, x in episodes[n].items()} for n in (-1, 0)]
            if shapes[0] != shapes[1]:
                found, first = (
                    {"/".join((k, *path)): x for (k, path), x in s.items()} for s in shapes
                )
                raise OffrlError(f"its steps have {found}, but the first's have {first}.")
        ends.append(np.arange(steps)[::-1] == 0)
        notes = _unused_note(source.keys, chosen)
    whole: dict[str, dict[Path, np.ndarray]] = {}
    for (part, path), model in episodes[0].items():
        arrays = [own[part, path].reshape(-1, *model.shape[1:]) for own in episodes]
        whole.setdefault(part, {})[path] = np.concatenate(arrays)
    columns = {part: nested(arrays) for part, arrays in whole.items()}
    options = {"discrete": declared.discrete, "categories": declared.categories}
    return columns | options | {"episode_ends": np.concatenate(ends)}, notes


def _one_episode(arrays: Mapping[str, Any]) -> tuple[int, dict[tuple[str, Path], np.ndarray]]:
    """How many steps it has, and its arrays with a row for each."""
    found = {(part, path): x for part, own in arrays.items() for path, x in leaves(part, own)}
    steps = next((len(np.atleast_1d(x)) for (part, _), x in found.items() if part == "actions"), 0)
    for (part, path), array in found.items():
        if part in (*_ENDS, "timeouts") and not array.ndim:  # it says how the episode ended
            found[part, path] = np.where(np.arange(steps) == steps - 1, array, False)
        elif array.dtype.kind not in "OSU" or not array.ndim:
            as_numbers("/".join((part, *path)), array, copy=False)
    for (part, path), array in list(found.items()):
        if part in _LATER.values() and len(array) == steps + 1:
            found.setdefault((f"next_{part}", path), array[1:])
            found[part, path] = array[:-1]
    require_rows(steps, **{"/".join((part, *path)): x for (part, path), x in found.items()})
    return steps, found
