"""Fetching D4RL's and Minari's own datasets."""

import glob
import http.client
import logging
import os
import re
import shutil
from functools import partial
from pathlib import Path
from urllib.request import Request, urlopen

import h5py
import huggingface_hub

from offrl.catalog import builtin
from offrl.catalog.cache import cache_folder, cached
from offrl.data.formats import d4rl
from offrl.runs.code_hash import short_hash
from offrl.runtime.errors import OffrlError, brief, restated
from offrl.runtime.files import DiskFullError, needing_room
from offrl.runtime.progress import progress_bar

D4RL_SERVER = "https://rail.eecs.berkeley.edu/datasets/offline_rl"
D4RL_MIRROR = "imone/D4RL"
MINARI_OWNER = "farama-minari"
_MINARI_ID = re.compile(r"[\w-]+(/[\w-]+)+-v\d+", re.ASCII)
_LEAVES = re.compile(r"\.\.|\\|:")
"""In a remote file's name, what could lead out of the dataset's folder."""
_FAILURES = OffrlError, OSError, http.client.HTTPException
# The hub's client raises the errors of an HTTP library that differs between its versions.
_asking_the_hub = partial(restated, "asking the hub failed", Exception)


def _antmaze(maze: str, many_starts: bool, many_goals: bool) -> str:
    variant = f"multistart_{many_starts}_multigoal_{many_goals}"
    return f"ant_maze_v2/Ant_maze_{maze}-maze_noisy_{variant}_sparse_fixed.hdf5"


D4RL_FILES = {
    **{
        f"{task}-{quality}-v2": f"gym_mujoco_v2/{task}_{quality.replace('-', '_')}-v2.hdf5"
        for task in d4rl.LOCOMOTION
        for quality in d4rl.QUALITIES
    },
    "antmaze-umaze-v2": _antmaze("u", False, False),
    "antmaze-umaze-diverse-v2": _antmaze("u", True, True),
    "antmaze-medium-play-v2": _antmaze("big", True, False),
    "antmaze-medium-diverse-v2": _antmaze("big", True, True),
    "antmaze-large-play-v2": _antmaze("hardest", True, False),
    "antmaze-large-diverse-v2": _antmaze("hardest", True, True),
}
"""Each name's path on D4RL's server."""

logger = logging.getLogger("offrl")


def is_minari_id(name: str) -> bool:
    return _MINARI_ID.fullmatch(name) is not None


def fetch_d4rl(name: str) -> Path:
    remote = D4RL_FILES[name]
    file_name = remote.rpartition("/")[2]
    theirs = Path(os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets"), file_name).expanduser()
    path = cache_folder() / "d4rl" / file_name
    url = f"{os.environ.get('OFFRL_D4RL_SERVER', D4RL_SERVER)}/{remote}"

    def from_mirror(folder: Path) -> Path:
        return _from_hub(D4RL_MIRROR, file_name, folder / "mirror")

    def make(target: Path) -> None:
        logger.info("Downloading %s to %s", name, path)
        reasons, parts = [], _parts_folder(path)
        sources = {D4RL_MIRROR: from_mirror, url: lambda to: _download(url, to / "server")}
        for source, download in sources.items():
            try:
                if not h5py.is_hdf5(arrived := download(parts)):
                    arrived.unlink()
                    raise OffrlError("it sent something else than HDF5, such as a login page")
            except DiskFullError:
                raise
            except _FAILURES as error:
                reasons.append(f"{source}: {brief(error)}")
            else:
                arrived.rename(target)
                return shutil.rmtree(parts)
        raise _unavailable(name, reasons, f"{url} as {path}", name.removesuffix("-v2"))

    return theirs if theirs.exists() and not path.exists() else cached(path, make)


def fetch_minari(name: str) -> Path:
    theirs = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"), name).expanduser()
    path = cache_folder() / "minari" / name
    group, _, inner = name.partition("/")
    repository = f"{MINARI_OWNER}/{group}"

    def make(target: Path) -> None:
        logger.info("Downloading %s to %s", name, path)
        parts = _parts_folder(path)
        try:
            with _asking_the_hub():
                listed = huggingface_hub.list_repo_files(repository, repo_type="dataset")
            files = [x for x in listed if x.startswith(f"{inner}/data/") and not _LEAVES.search(x)]
            if len(files) < 2:  # its metadata, and its steps
                raise OffrlError(f"it has no whole {inner}; check the id at minari.farama.org")
            for file in files:
                _from_hub(repository, file, parts / file.removeprefix(f"{inner}/"))
        except DiskFullError:
            raise
        except _FAILURES as error:
            place = f"{inner}/data from huggingface.co/datasets/{repository} as {path / 'data'}"
            similar = re.sub(r"-v\d+$", "", inner).replace("/", "-")
            raise _unavailable(name, [f"{repository}: {brief(error)}"], place, similar) from error
        parts.rename(target)

    return theirs if theirs.exists() and not path.exists() else cached(path, make)


def _parts_folder(path: Path) -> Path:
    """Where what has arrived waits for the rest, also from one command to the next."""
    return path.with_name(f".{path.name}.download")


def _from_hub(repository: str, file: str, target: Path) -> Path:
    """The hub's own client starts an interrupted file from nothing, so it only finds the file."""
    if target.exists():
        return target
    with _asking_the_hub():
        url = huggingface_hub.hf_hub_url(repository, file, repo_type="dataset")
        version = huggingface_hub.get_hf_file_metadata(url).etag
    return _download(url, target, version)


def _download(url: str, target: Path, version: str | None = None) -> Path:
    """Carries on from the bytes that have arrived, if the remote file is still the same."""
    with (
        restated("a bad address or reply", ValueError),
        urlopen(Request(url, method="HEAD"), timeout=30) as head,
    ):
        size = int(head.headers.get("Content-Length", 0))
        version = version or head.headers.get("ETag") or head.headers.get("Last-Modified")
    part = target.with_name(f"{target.name}.{short_hash((version, size))}.part")
    part.parent.mkdir(parents=True, exist_ok=True)
    for outdated in set(target.parent.glob(f"{glob.escape(target.name)}.*.part")) - {part}:
        outdated.unlink()
    done = part.stat().st_size if part.exists() and version else 0
    rest = Request(url, headers={"Range": f"bytes={done}-"} if 0 < done < size else {})
    with (
        urlopen(rest, timeout=30) as response,
        needing_room(target),
        part.open("ab" if response.status == http.HTTPStatus.PARTIAL_CONTENT else "wb") as file,
        progress_bar(url.rpartition("/")[2], size, shown=size > 2**20) as advance,
    ):
        while block := response.read1(2**20):
            file.write(block)
            advance(file.tell())
        if file.tell() < size:
            raise OffrlError(
                f"it broke off after {file.tell():,} of {size:,} bytes, which are kept"
            )
    return part.replace(target)


def _unavailable(name: str, reasons: list[str], place: str, similar: str) -> OffrlError:
    if similar not in builtin.NAMES:
        similar = next((n for n in builtin.NAMES if n.startswith(similar[:3])), "ant-medium")
    return OffrlError(
        f"Could not download {name}.\n"
        + "".join(f"  {reason}\n" for reason in reasons)
        + f"Save {place}, or use the built-in {similar}, which is other data but needs no download."
    )
