"""From what a user calls a dataset to the dataset: a path, or a name to record or download."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path

from offrl.catalog.cache import cache_folder
from offrl.data.dataset import Dataset
from offrl.data.declaring import as_summarised
from offrl.data.editing import fraction_of
from offrl.data.formats import dqn_replay, minari
from offrl.data.formats.keys import Declared
from offrl.data.reading import read_dataset
from offrl.data.schema import Schema
from offrl.data.streams import as_stream
from offrl.runs.code_hash import short_hash
from offrl.runs.folder import RunFolder
from offrl.runs.records import Record
from offrl.runtime.errors import OffrlError, did_you_mean
from offrl.runtime.files import write_atomically

MOST_REPLAY_STEPS = 4_000_000


def load_dataset(
    source: str | PathLike[str],
    *,
    keys: Mapping[str, str] | None = None,
    discrete: bool = False,
    categories: str | Iterable[str] = (),
) -> Dataset:
    """Read a file or folder, a built-in name, a D4RL name or a Minari id.

    `keys` gives a file's own name for any argument of `Dataset.from_arrays`, as in
    {"observations": "sensors"}, or for its `episode_ids` or `episode_starts`. The other options are
    those of `from_arrays`.
    """
    data = load_from(Path(), source, Declared(keys or {}, discrete, categories))
    return replace(data, source=None) if keys else data


def as_dataset(data: Dataset | str | PathLike[str]) -> Dataset:
    if isinstance(data, str | PathLike):
        return load_dataset(data)
    if not isinstance(data, Dataset):
        raise OffrlError("data must be a path, a name or a Dataset; see Dataset.from_arrays.")
    return data


def shareable(source: str) -> str:
    """A dataset's name, or of its path only the last part, since run folders get shared."""
    return Path(source).name if Path(source).is_absolute() else source


def shareable_source(data: Dataset) -> str | None:
    """What a run records of where its data is. The whole path is kept in the user's own cache."""
    if data.source and Path(data.source).is_absolute():
        with suppress(OSError):  # it only spares the user a later --data
            (note := _place_note(data.content_hash)).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(note, os.fsencode(data.source))
    return data.source and shareable(data.source)


def _place_note(content_hash: str) -> Path:
    return cache_folder() / "places" / short_hash(content_hash)


def data_of_run(run: RunFolder, given: Dataset | str | PathLike[str] | None, need: str) -> Dataset:
    """The very data that a run was trained on, unless `given` from where it was or lies nearby."""
    record, reason = run.record(), "It was trained on arrays."
    source, wanted = record["source"], record["data"]["hash"]
    for place in [given] if given is not None else _places(run, source, wanted) if source else []:
        try:
            if _was_misread(data := as_dataset(place), record):
                return data
            if (data := as_summarised(data, record["data"])).content_hash == wanted:
                return data
            if fraction := record.get("study", {}).get("data_fraction"):
                data = as_summarised(fraction_of(data, fraction), record["data"])
            if data.content_hash == wanted or (data := as_stream(data)).content_hash == wanted:
                return data
            if "continued_from" in record:  # its labels got the codes of the run before it
                from offrl.policy.trained import load_policy  # `inspect` need not wait for JAX

                if (data := load_policy(run.path).fitted(data)).content_hash == wanted:
                    return data
            reason = f"{data.origin.name} is other data."
        except OffrlError as error:
            reason = str(error)
    raise OffrlError(f"{need} the run's own data. {reason} Give it with --data, or as `data`.")


def _was_misread(data: Dataset, record: Record) -> bool:
    """Whether this is the file of a run from before offrl read it otherwise, as it now notes."""
    stored, is_older = record["data"], "code" not in record
    alike = [data.origin.name, [float(data.actions.min()), float(data.actions.max())]]
    is_recoded = data.schema != Schema() or data.is_bandit
    is_reread = is_recoded or data.is_unordered or not set(data.notes) <= set(stored["warnings"])
    return is_older and is_reread and alike == [stored["name"], stored.get("action_range")]


def _places(run: RunFolder, source: str, content_hash: str) -> list[str]:
    note = _place_note(content_hash)
    noted = [os.fsdecode(note.read_bytes())] if note.exists() else []
    nearby = [folder / Path(source).name for folder in run.path.resolve().parents]
    return [*noted, *(str(path) for path in nearby if path.exists()), source]


def load_from(base: Path, source: str | PathLike[str], declared: Declared | None = None) -> Dataset:
    """As `load_dataset`, with paths that start at `base`."""
    path, name = base / Path(source).expanduser(), source if isinstance(source, str) else ""
    if path.is_file() or minari.data_folder(path):
        return replace(read_dataset(path, declared), source=str(path.resolve()))
    from offrl.catalog import builtin, downloads  # not above, since recording needs JAX

    is_named = builtin.recognises(name) or name in downloads.D4RL_FILES
    # A study's output folder may well share its name with a dataset.
    if path.exists() and not is_named:
        return replace(read_dataset(path, declared), source=str(path.resolve()))
    folder, _, size = str(path).rpartition(":")
    if folder and dqn_replay.checkpoints(Path(folder)):
        data = read_dataset(
            Path(folder), declared, builtin.sized_steps(path.name, size, MOST_REPLAY_STEPS)
        )
        return replace(data, source=f"{Path(folder).resolve()}:{size}")
    if builtin.recognises(name):
        stored = builtin.fetch(name)
    elif is_named:
        stored = downloads.fetch_d4rl(name)
    # An id such as data/walk-v0 beside a folder named data is a mistyped path, not for the hub.
    elif downloads.is_minari_id(name) and not path.parent.exists():
        stored = downloads.fetch_minari(name)
    else:
        beside = [each.name for each in path.parent.glob("*")]
        hint = did_you_mean(path.name, [*beside, *builtin.NAMES, *downloads.D4RL_FILES])
        raise OffrlError(f"{path} does not exist, and is no name in `offrl list`.{hint}")
    data = read_dataset(stored, declared)
    return replace(data, origin=replace(data.origin, name=name), source=name)
