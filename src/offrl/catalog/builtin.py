"""The built-in datasets, recorded on first use."""

import hashlib
import inspect
import re
from pathlib import Path

from offrl.catalog import plants
from offrl.catalog.cache import cache_folder, cached
from offrl.catalog.recipes import RECIPES
from offrl.collection import recording
from offrl.collection.players import InformedPlayer
from offrl.collection.recording import Player, SnapshotPlayer
from offrl.data.formats import saving
from offrl.envs.plants.base import LOGGED_STEPS
from offrl.runtime.errors import OffrlError
from offrl.runtime.workers import worker_count

NAMES = (*RECIPES, *plants.NAMES)
FEWEST_STEPS, MOST_STEPS = 1000, 1_000_000


def recognises(name: str) -> bool:
    return name.partition(":")[0] in NAMES


def fetch(name: str) -> Path:
    """The folder of `ant-medium`, or of `ant-medium:50k` for another number of steps."""
    plain, has_size, size = name.partition(":")
    if plain in plants.NAMES:
        return _fetch_plant(plain, sized_steps(name, size) if has_size else LOGGED_STEPS)
    recipe = RECIPES[plain]()
    steps = sized_steps(name, size) if has_size else recipe.steps
    # Named by its players too, so that a release with better ones does not meet stale data.
    digest = hashlib.sha256(b"".join(_content(part.player) for part in recipe.parts))
    stem = f"{plain}-{steps}-{digest.hexdigest()[:8]}-v0"

    def make(folder: Path) -> None:
        episodes = recording.record_parts(
            recipe.parts, steps, (0, recipe.stream), worker_count(), f"recording {plain}"
        )
        about = {"dataset_id": f"offrl/{stem}", **recipe.about}
        if recipe.targets:
            about["target_episodes"] = [len(episodes) + n for n in range(len(recipe.targets))]
            episodes += recording.record_parts(recipe.targets, 1, (1,), 1, "recording targets")
        recording.save(folder, episodes, recipe.task, about, played_in=recipe.parts[0].task)

    return cached(cache_folder() / "offrl" / stem, make)


def _fetch_plant(name: str, steps: int) -> Path:
    digest = hashlib.sha256(inspect.getsource(plants.NAMES[name]).encode()).hexdigest()[:8]
    folder = cache_folder() / "offrl" / f"{name}-{steps}-{digest}-v0"
    return cached(folder, lambda staging: saving.write(staging, plants.logs_of(name, steps)))


def sized_steps(name: str, size: str, most: int = MOST_STEPS) -> int:
    match = re.fullmatch(r"(\d{1,9})([km]?)", size.lower().replace("_", ""))
    steps = int(match[1]) * {"": 1, "k": 1000, "m": 10**6}[match[2]] if match else 0
    if not FEWEST_STEPS <= steps <= most:
        raise OffrlError(
            f"{name}: the size must be from 1k to {most // 10**6}m steps, as in ant-medium:50k."
        )
    return steps


def _content(player: Player) -> bytes:
    if isinstance(player, InformedPlayer):
        return _content(player.player)
    if isinstance(player, SnapshotPlayer):
        return player.path.read_bytes()
    return inspect.getsource(player).encode()
