"""Fetching D4RL's and Minari's own datasets."""

import http.client
import logging
import os
import re
import urllib.request
from pathlib import Path

import huggingface_hub

from offrl.catalog import builtin
from offrl.catalog.cache import cache_folder, cached
from offrl.data.formats import d4rl
from offrl.data.formats.hdf5 import open_hdf5
from offrl.data.reading import read_dataset
from offrl.errors import OffrlError
from offrl.progress import progress_bar

D4RL_SERVER = "https://rail.eecs.berkeley.edu/datasets/offline_rl"
D4RL_MIRROR = "imone/D4RL"
MINARI_OWNER = "farama-minari"
_MINARI_ID = re.compile(r"[\w-]+(/[\w-]+)+-v\d+", re.ASCII)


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

    def from_mirror(target: Path) -> None:
        huggingface_hub.hf_hub_download(
            D4RL_MIRROR, file_name, repo_type="dataset", local_dir=target.parent
        )

    def make(target: Path) -> None:
        logger.info("Downloading %s to %s", name, path)
        reasons = []
        for source, download in ((D4RL_MIRROR, from_mirror), (url, lambda to: _download(url, to))):
            try:
                download(target)
                with open_hdf5(target):  # a login page can arrive as a success
                    return
            except Exception as error:  # the hub's client raises its HTTP library's own errors
                reasons.append(f"{source}: {_brief(error)}")
        raise _unavailable(name, reasons, f"{url} as {path}", name.removesuffix("-v2"))

    return theirs if theirs.exists() and not path.exists() else cached(path, make)


def fetch_minari(name: str) -> Path:
    theirs = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"), name).expanduser()
    path = cache_folder() / "minari" / name
    group, _, inner = name.partition("/")
    repository = f"{MINARI_OWNER}/{group}"

    def make(target: Path) -> None:
        logger.info("Downloading %s to %s", name, path)
        mirror = target.with_name("repository")
        try:
            huggingface_hub.snapshot_download(
                repository, repo_type="dataset", allow_patterns=f"{inner}/data/*", local_dir=mirror
            )
            if not (mirror / inner).exists():
                raise OffrlError(f"it has no {inner}; check the id at minari.farama.org")
            (mirror / inner).rename(target)
            read_dataset(target)
        except Exception as error:  # the hub's client raises its HTTP library's own errors
            place = f"{inner}/data from huggingface.co/datasets/{repository} as {path / 'data'}"
            similar = re.sub(r"-v\d+$", "", inner).replace("/", "-")
            raise _unavailable(name, [f"{repository}: {_brief(error)}"], place, similar) from error

    return theirs if theirs.exists() and not path.exists() else cached(path, make)


def _download(url: str, target: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        with progress_bar(target.name, size, shown=size > 0) as advance:
            while block := response.read(2**20):
                file.write(block)
                advance(file.tell())
        if file.tell() < size:
            raise http.client.IncompleteRead(b"", size - file.tell())


def _brief(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _unavailable(name: str, reasons: list[str], place: str, similar: str) -> OffrlError:
    if similar not in builtin.NAMES:
        similar = next((n for n in builtin.NAMES if n.startswith(similar[:3])), "ant-medium")
    return OffrlError(
        f"Could not download {name}.\n"
        + "".join(f"  {reason}\n" for reason in reasons)
        + f"Save {place}, or use the built-in {similar}, which is other data but needs no download."
    )
