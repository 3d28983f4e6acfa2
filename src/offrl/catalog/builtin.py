"""The built-in datasets, recorded on first use from snapshots that `offrl collect` trained."""

import hashlib
import re
from pathlib import Path

from offrl.catalog.cache import cache_folder, cached
from offrl.collection import recording
from offrl.collection.recording import DEFAULT_STEPS, QUALITIES
from offrl.data.formats.d4rl import LOCOMOTION
from offrl.envs.task import Task, d4rl_references, registered_spec
from offrl.errors import OffrlError
from offrl.workers import worker_count

SNAPSHOTS = Path(__file__).with_name("snapshots")
NAMES = {f"{task}-{quality}": (task, quality) for task in LOCOMOTION for quality in QUALITIES}
FEWEST_STEPS, MOST_STEPS = 1000, 1_000_000


def recognises(name: str) -> bool:
    return name.partition(":")[0] in NAMES


def fetch(name: str) -> Path:
    """The folder of `ant-medium`, or of `ant-medium:50k` for another number of steps."""
    plain, has_size, size = name.partition(":")
    family, quality = NAMES[plain]
    steps = _steps(name, size) if has_size else DEFAULT_STEPS
    snapshots = SNAPSHOTS / family
    weights = (
        snapshots.joinpath(f"{each}.safetensors").read_bytes() for each in QUALITIES[quality]
    )
    # Named by its snapshots too, so that a release with better ones does not meet stale data.
    stem = f"{plain}-{steps}-{hashlib.sha256(b''.join(weights)).hexdigest()[:8]}-v0"

    def make(folder: Path) -> None:
        spec = registered_spec(LOCOMOTION[family])
        task = Task(spec.id, {}, spec.max_episode_steps, *d4rl_references(spec))
        episodes = recording.record_quality(task, snapshots, quality, steps, 0, worker_count())
        about = {"dataset_id": f"offrl/{stem}", "algorithm_name": "SAC"}
        recording.save(folder, episodes, task, about)

    return cached(cache_folder() / "offrl" / stem, make)


def _steps(name: str, size: str) -> int:
    match = re.fullmatch(r"(\d{1,9})([km]?)", size.lower().replace("_", ""))
    steps = int(match[1]) * {"": 1, "k": 1000, "m": 10**6}[match[2]] if match else 0
    if not FEWEST_STEPS <= steps <= MOST_STEPS:
        raise OffrlError(f"{name}: the size must be from 1k to 1m steps, as in ant-medium:50k.")
    return steps
