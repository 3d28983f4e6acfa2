"""Other people's key names and layouts."""

import json
import pickle

import h5py
import minari
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from toys import run_command, walk, without, write_hdf5

from offrl import Dataset, OffrlError, import_table, load_dataset
from offrl.data.schema import Category, Mask

LENGTHS = [6, 4, 5]
ARRAYS = walk(LENGTHS, "oto", with_next=True)
EXPECTED = Dataset.from_arrays(**ARRAYS)
EPISODES = [
    {key: array[first:stop] for key, array in ARRAYS.items()}
    for first, stop in zip(EXPECTED.offsets, EXPECTED.offsets[1:], strict=False)
]


def saved(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(arrays))
    else:
        write_hdf5(path, arrays)
    return path


def renamed(arrays, names):
    return dict(zip(names.split(), arrays.values(), strict=True))


@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".pkl"])
@pytest.mark.parametrize(
    "names",
    [
        "obs action reward done truncated next_obs",
        "States Actions Rewards terminated TimeLimit.truncated next_states",
        "s a r d timeout s2",
    ],
)
def test_common_synonyms(tmp_path, suffix, names):
    path = saved(tmp_path / f"log{suffix}", renamed(ARRAYS, names))
    assert load_dataset(path).content_hash == EXPECTED.content_hash


@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".pkl"])
def test_any_names_can_be_given_and_discrete_actions_declared(tmp_path, suffix):
    arrays = ARRAYS | {"actions": np.arange(15) % 3}
    path = saved(tmp_path / f"log{suffix}", renamed(arrays, "x gear gain crash cut next_x"))
    with pytest.raises(OffrlError, match=r"'observations' is missing.*--observations KEY"):
        load_dataset(path)
    keys = dict(zip(ARRAYS, ["x", "gear", "gain", "crash", "cut"], strict=False))
    expected = Dataset.from_arrays(**arrays, discrete=True).content_hash
    assert load_dataset(path, keys=keys, discrete=True).content_hash == expected
    with pytest.raises(OffrlError, match=r"'terminals' is missing.*--terminal KEY"):
        load_dataset(path, keys=without(keys, "terminals"))
    with pytest.raises(OffrlError, match="--time is for tables"):
        import_table(path, time="t")


def test_the_command_keeps_what_was_declared_of_a_file(tmp_path):
    saved(
        tmp_path / "a.npz",
        renamed(ARRAYS | {"actions": np.arange(15) % 3}, "x a gain d timeout x2"),
    )
    options = ["--observations", "x", "--reward", "gain", "--discrete", "--out", "d"]
    assert "discrete" in run_command("import", "a.npz", *options, cwd=tmp_path).stdout
    data = load_dataset(tmp_path / "d")
    assert (data.discrete, data.returns.tolist()) == (True, EXPECTED.returns.tolist())
    assert len(minari.MinariDataset(tmp_path / "d" / "data")) == 3


def test_ids_may_mark_the_episodes_and_rewards_may_be_absent(tmp_path):
    arrays = {
        "obs/a": ARRAYS["observations"],
        "obs/b": np.array([*"xyz"] * 5),
        "act": ARRAYS["actions"],
    }
    for suffix in (".npz", ".hdf5"):
        own = arrays | {
            "obs/b": arrays["obs/b"].astype("S"),
            "episode_id": np.repeat([7, 3, 5], LENGTHS),
        }
        data = load_dataset(saved(tmp_path / f"log{suffix}", own | {"gain": ARRAYS["rewards"]}))
        assert (data.lengths.tolist(), data.schema.has_rewards) == (LENGTHS, False)
        assert data.schema.observations == (Category(2, ("x", "y", "z")),)
        assert "If one of gain holds them" in data.notes[-1]


def test_a_list_or_groups_of_episodes_with_dict_observations(tmp_path):
    def as_dict(episode):
        seen = np.vstack([episode["observations"], episode["next_observations"][-1]])
        return without(episode, "observations", "next_observations"), {
            "a": seen[:, 0],
            "b": seen[:, 1],
        }

    episodes = [*map(as_dict, EPISODES)]
    pickled = saved(tmp_path / "log.pkl", [rest | {"obs": seen} for rest, seen in episodes])
    flat = {
        f"episode_{5 * n}/{key}": x
        for n, (rest, seen) in enumerate(episodes)
        for key, x in (rest | {f"obs/{k}": part for k, part in seen.items()}).items()
    }
    for path in (pickled, saved(tmp_path / "log.hdf5", flat)):
        assert load_dataset(path).content_hash == EXPECTED.content_hash


def test_the_ends_may_be_rows_or_lengths_and_the_log_may_lie_in_a_group(tmp_path):
    plain = without(ARRAYS, "terminals", "timeouts", "next_observations")
    for ends in ({"episode_ends": [6, 10, 15]}, {"episode_lengths": LENGTHS}):
        assert load_dataset(saved(tmp_path / "a.npz", plain | ends)).lengths.tolist() == LENGTHS
    assert import_table(saved(tmp_path / "a.npz", plain), terminal=1).is_bandit
    path = saved(tmp_path / "a.hdf5", {f"data/{key}": x for key, x in ARRAYS.items()})
    for keys in ({}, {"actions": "data/actions"}):
        assert load_dataset(path, keys=keys).content_hash == EXPECTED.content_hash


def test_further_keys_do_not_change_a_d4rl_file(tmp_path):
    more = {
        "action_mask": np.ones((15, 1)),
        "done": np.ones(15),
        "episode": np.repeat([0, 1, 0], LENGTHS),
    }
    assert (
        load_dataset(saved(tmp_path / "a.npz", ARRAYS | more)).content_hash == EXPECTED.content_hash
    )


def test_a_pickle_with_a_dict_for_each_step_is_not_taken_for_episodes(tmp_path):
    steps = [{key: x[n] for key, x in ARRAYS.items()} for n in range(15)]
    assert load_dataset(saved(tmp_path / "a.pkl", steps)).content_hash == EXPECTED.content_hash
    bare = [{"obs": x["observations"], "action": x["actions"]} for x in steps]
    with pytest.raises(OffrlError, match="one step or a whole episode"):
        load_dataset(saved(tmp_path / "a.pkl", bare))
    flagged = {n: x | {"terminals": n == 1, "timeouts": n != 1} for n, x in enumerate(EPISODES)}
    assert load_dataset(saved(tmp_path / "a.pkl", flagged)).content_hash == EXPECTED.content_hash
    with pytest.raises(OffrlError, match="looks like episodes, steps and values"):
        Dataset.from_arrays(observations=np.ones((4, 9, 3)), actions=np.ones((4, 9, 2)))


def test_robomimic_keeps_each_demonstration_whole_without_its_cameras(tmp_path):
    successes = [[0, 0, 0, 1, 1, 1], [0, 0, 0, 1], [0] * 5]
    with h5py.File(tmp_path / "low_dim.hdf5", "w") as file:
        file["mask/train"] = [b"demo_0"]
        for number, own, paid in zip([0, 2, 10], EPISODES, successes, strict=True):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(
                actions=own["actions"],
                rewards=paid,
                dones=[*paid[:-1], 1],
                states=np.ones((len(paid), 9)),
            )
            for key, name in (("obs", "observations"), ("next_obs", "next_observations")):
                demo[f"{key}/object"], demo[f"{key}/robot0_eef_pos"] = own[name].T[..., None]
                demo[f"{key}/agentview_image"] = np.zeros((len(paid), 40, 40, 3), np.uint8)
    data = load_dataset(tmp_path / "low_dim.hdf5")
    np.testing.assert_equal((data.states, data.offsets), (EXPECTED.states, EXPECTED.offsets))
    assert (np.flatnonzero(data.terminals).tolist(), data.truncated[2]) == ([3, 4, 5, 9], True)
    assert data.notes == ("These images were left out: agentview_image.",)
    part = load_dataset(tmp_path / "low_dim.hdf5", keys={"observations": "obs/object"})
    assert (part.origin.observation_keys, part.leads_nowhere.any()) == ((("object",),), False)


@pytest.mark.parametrize("has_rewards", [True, False])
def test_imitation_as_an_archive_and_as_a_folder(tmp_path, has_rewards):
    columns = {
        "obs": [np.vstack([x["observations"], x["next_observations"][-1]]) for x in EPISODES],
        "acts": [np.arange(n) % 2 for n in LENGTHS],
    } | ({"rews": [x["rewards"] for x in EPISODES]} if has_rewards else {})
    terminal, flat = [True, True, False], {key: np.concatenate(x) for key, x in columns.items()}
    saved(
        tmp_path / "a.npz",
        flat | {"terminal": terminal, "indices": [6, 10], "infos": np.array([{}] * 15)},
    )
    (folder := tmp_path / "demos").mkdir()
    (folder / "state.json").write_text("{}")
    table = {key: [x.tolist() for x in own] for key, own in columns.items()} | {
        "terminal": terminal
    }
    pl.DataFrame(table).write_ipc_stream(folder / "data-00000-of-00001.arrow")
    for data in map(load_dataset, (tmp_path / "a.npz", folder)):
        np.testing.assert_equal(
            (data.states, data.rewards), (EXPECTED.states, has_rewards * EXPECTED.rewards)
        )
        assert (data.discrete, data.terminated.tolist()) == (True, terminal)
        assert data.schema.has_rewards == has_rewards


@pytest.mark.parametrize("name", ["episode_{:06}", "file-{:03}"])
def test_lerobot_state_columns(tmp_path, name):
    features = {"observation.state": [2], "action": [1], "next.reward": [1], "next.done": [1]}
    features = {key: {"dtype": "float32", "shape": shape} for key, shape in features.items()}
    features["observation.images.top"] = {"dtype": "video", "shape": [96, 96, 3]}
    for folder in ("meta", "data/chunk-000"):
        (tmp_path / folder).mkdir(parents=True)
    info = {"features": features, "total_frames": 15, "total_tasks": 2}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    for n, own in enumerate(EPISODES):
        columns = {
            "observation.state": own["observations"].tolist(),
            "action": own["actions"][:, 0],
        }
        columns |= {"next.reward": own["rewards"], "next.done": own["terminals"]}
        frame = pl.DataFrame(columns).with_row_index("frame_index")
        file = tmp_path / "data/chunk-000" / f"{name.format(n)}.parquet"
        frame.with_columns(
            episode_index=n, task_index=n % 2, timestamp=pl.col("frame_index") / 10
        ).write_parquet(file)
    data = load_dataset(tmp_path)
    np.testing.assert_equal(data.observations[:, :2], EXPECTED.observations)
    np.testing.assert_equal(
        (data.returns, data.terminated), (EXPECTED.returns, EXPECTED.terminated)
    )
    assert data.schema.observations == (Category(2, (0, 1)),)
    file.unlink()
    with pytest.raises(OffrlError, match="counts 15 frames but 10"):
        load_dataset(tmp_path)


def from_minari(tmp_path, monkeypatch, seen, observed, taken, acted, storage="hdf5", **more):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"rewards": [1.0] * 2, "terminations": [False, True], "truncations": [False] * 2}
    episode = EpisodeBuffer(id=0, observations=seen, actions=taken, **flags, **more)
    given = {"observation_space": observed, "action_space": acted, "data_format": storage}
    minari.create_dataset_from_buffers("a-v0", [episode], **given)
    return tmp_path / "a-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minaris_discrete_and_text_spaces_are_categories(tmp_path, monkeypatch, storage):
    observed = spaces.Dict(cell=spaces.Discrete(9), task=spaces.Text(4), x=spaces.Box(0, 9, (1,)))
    acted = spaces.Tuple(
        [spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(1)]
    )
    seen = {"cell": np.array([8, 2, 8]), "task": ["go", "stop", "go"], "x": np.ones((3, 1), "f")}
    taken = np.float32([[0.25], [0.5]]), np.array([[0, 3], [2, 1]]), np.int8([[1], [0]])
    data = load_dataset(from_minari(tmp_path, monkeypatch, seen, observed, taken, acted, storage))
    assert data.schema.observations == (Category(0, (2, 8)), Category(1, ("go", "stop")))
    assert [each.labels for each in data.schema.actions] == [(0, 2), (1, 3), (0, 1)]
    assert data.actions.tolist() == [[0.25, 0, 3, 1], [0.5, 2, 1, 0]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("place", ["observation", "info"])
def test_minaris_masks(tmp_path, monkeypatch, place):
    masks, seen, observed = (
        np.int8([[1, 0], [0, 1], [1, 1]]),
        np.ones((3, 1)),
        spaces.Box(0, 1, (1,)),
    )
    if place == "observation":
        observed = spaces.Dict(a=observed, action_mask=spaces.MultiBinary(2))
        seen = {"a": seen, "action_mask": masks}
    given = seen, observed, np.array([0, 1]), spaces.Discrete(2)
    folder = from_minari(tmp_path, monkeypatch, *given, infos={"action_mask": masks})
    data = import_table(folder, allowed="infos/action_mask" if place == "info" else None)
    assert (data.schema.masks, data.states[2, 1:].tolist()) == (
        (Mask(1, 0, 0), Mask(2, 0, 1)),
        [1, 1],
    )


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean"),
    [
        ("imitation_final.npz", 56, 11_200, -189.4005),
        ("../neorl2/DMSD-high-100000-train.npz", 1000, 100_000, 494.453),
        ("../neorl2/SafetyHalfCheetah-high-100000-train.npz", 18, 18_000, 1769.31),
    ],
)
def test_real_files(samples, name, episodes, steps, mean):
    data = load_dataset(samples / name)
    assert (data.episodes, data.steps, data.truncated.all()) == (episodes, steps, True)
    assert data.returns.mean() == pytest.approx(mean, abs=1e-2)
