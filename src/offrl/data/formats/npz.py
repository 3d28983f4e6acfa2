"""NumPy archives: stable-baselines' expert trajectories, or arrays under D4RL's keys."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from offrl.data.columns import as_flags, as_scalars, missing_key, require_rows, require_size
from offrl.data.dataset import Dataset
from offrl.data.formats import d4rl
from offrl.errors import OffrlError


def read(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {
                each.filename.removesuffix(".npy"): each.file_size for each in archive.filelist
            }
        with np.load(path, allow_pickle=False) as file:

            def column(key: str) -> np.ndarray:
                if key not in sizes:
                    raise missing_key(key, sizes)
                require_size(key, sizes[key])
                return file[key]

            if "episode_starts" not in sizes and "obs" not in sizes:
                return d4rl.from_columns(column, sizes)
            observations, actions, rewards = map(column, ("obs", "actions", "rewards"))
            starts = as_flags("episode_starts", column("episode_starts"))
    except OffrlError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise OffrlError(
            f"not a whole .npz file of plain arrays; pickled objects are never loaded ({error})."
        ) from error
    rewards = as_scalars("rewards", rewards)
    require_rows(len(rewards), episode_starts=starts)
    # A start follows every ending, and the file holds whole episodes only.
    ends = np.append(starts[1:], True)
    return Dataset.from_arrays(
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminals=ends,
        episode_ends=ends,
        discrete=actions.dtype.kind in "iu" and actions.size == len(rewards),
    )
