"""Other tools' files, some of which could run code if they were opened carelessly."""

import collections
import os
import pickle

import numpy as np
import pytest
from toys import walk, write_hdf5

from offrl import Dataset, OffrlError, load_dataset

LENGTHS = [60, 8, 60, 20]


class Runs:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def episodes_of(arrays):
    parts = {key: np.split(array, np.cumsum(LENGTHS)[:-1]) for key, array in arrays.items()}
    return [{key: parts[key][number] for key in parts} for number in range(len(LENGTHS))]


def pickled(tmp_path, content, protocol=4):
    (path := tmp_path / "log.pkl").write_bytes(pickle.dumps(content, protocol))
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_decision_transformer_pickles(tmp_path, protocol):
    arrays = walk(LENGTHS, "oto-", with_next=True)
    expected = Dataset.from_arrays(**arrays)
    del arrays["timeouts"]
    episodes = episodes_of(arrays)
    episodes[0] = collections.defaultdict(list, episodes[0])
    episodes[1] |= {
        "rewards": list(episodes[1]["rewards"]),
        "observations": np.asfortranarray(episodes[1]["observations"]),
        "actions": episodes[1]["actions"].astype(">f8"),
        "infos": np.array([{"unread": 1}]),
    }
    assert load_dataset(pickled(tmp_path, episodes, protocol)).content_hash == expected.content_hash


@pytest.mark.parametrize("suffix", ["pkl", "npz"])
def test_no_code_in_a_file_runs(tmp_path, suffix):
    payload = Runs(os.mkdir, str(tmp_path / "ran"))
    pickled(tmp_path, [{"observations": payload}])
    np.savez(tmp_path / "log.npz", obs=np.array([payload]), actions=[1], episode_starts=[1])
    with pytest.raises(OffrlError, match=r"asks to run \w+\.mkdir|never loaded"):
        load_dataset(tmp_path / f"log.{suffix}")
    assert not (tmp_path / "ran").exists()


def test_bad_pickles_are_refused_by_episode_and_cause(tmp_path):
    good = episodes_of(walk(LENGTHS, "oooo"))
    repeated = [0.0] * 100
    for _ in range(4):
        repeated = [repeated] * 100
    for content, message in [
        ([1, 2], "list of episodes"),
        ([good[0], good[1] | {"actions": good[1]["actions"][1:]}], "episode 1: Unequal lengths"),
        ([good[0] | {"rewards": good[0]["rewards"].astype(object)}], "only numbers"),
        ([good[0] | {"rewards": Runs(np.ndarray, (1,), "O", bytes(8))}], "not a whole pickle"),
        ([good[0] | {"rewards": repeated}], "unpacks to more than"),
    ]:
        with pytest.raises(OffrlError, match=message):
            load_dataset(pickled(tmp_path, content))
    path = pickled(tmp_path, good)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(OffrlError, match="not a whole pickle"):
        load_dataset(path)


def test_stable_baselines_marks_starts_and_not_ends(tmp_path):
    arrays = walk(LENGTHS, "otot")
    starts = np.roll(arrays["terminals"] | arrays["timeouts"], 1)
    columns = {key: arrays[key] for key in ("actions", "rewards")}
    np.savez(
        path := tmp_path / "log.npz", obs=arrays["observations"], episode_starts=starts, **columns
    )
    expected = Dataset.from_arrays(**arrays).content_hash
    assert load_dataset(path).content_hash == expected
    np.savez_compressed(path, **arrays)
    assert load_dataset(path).content_hash == expected
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(OffrlError, match=r"log\.npz: not a whole \.npz file"):
        load_dataset(path)


def test_d3rlpy_version_2(tmp_path):
    arrays = walk(LENGTHS, "otot")
    stored = {"num_episodes": 4, "version": "2.1"}
    for number, episode in enumerate(episodes_of(arrays)):
        stored |= {f"{key}_{number}": episode[key] for key in ("observations", "actions")}
        stored[f"rewards_{number}"] = episode["rewards"][:, None]
        stored[f"terminated_{number}"] = episode["terminals"][-1]
    data = load_dataset(write_hdf5(tmp_path / "log.h5", stored))
    assert data.content_hash == Dataset.from_arrays(**arrays).content_hash
    assert not data.discrete
