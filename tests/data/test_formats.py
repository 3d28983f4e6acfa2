"""Files as D4RL, d3rlpy and Minari itself write them."""

import json
import shutil
import zipfile

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from toys import walk, write_hdf5

from offrl import Dataset, OffrlError, load_dataset
from offrl.data.inspection import summarise
from offrl.envs.observations import laid_out
from offrl.experiments.run import Problem

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def box(*shape):
    return gym.spaces.Box(-10, 10, shape, np.float32)


NESTED = gym.spaces.Dict(
    [
        ("position", box(2)),
        ("goal", gym.spaces.Dict([("z", box(1)), ("grid", box(2, 2))])),
        ("extra", gym.spaces.Tuple([box(3), gym.spaces.Discrete(4)])),
    ]
)


@pytest.fixture
def write_minari(tmp_path, monkeypatch):
    """Has Minari write 12 episodes, so that episode_10 sorts before episode_2."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(space=None, storage="hdf5", **options):
        space = box(3) if space is None else space
        space.seed(0)
        episodes, buffers = [], []
        for number in range(12):
            steps = number + 1
            episodes.append([space.sample() for _ in range(steps + 1)])
            stacked = gym.vector.utils.create_empty_array(space, steps + 1)
            last = np.arange(steps) == steps - 1
            buffers.append(
                EpisodeBuffer(
                    observations=gym.vector.utils.concatenate(space, episodes[-1], stacked),
                    actions=np.full((steps, 1), number / 10, np.float32),
                    rewards=np.ones(steps),
                    terminations=last & (number % 3 != 0),
                    truncations=last & (number % 3 != 1),
                )
            )
        minari.create_dataset_from_buffers(
            "toy/walk-v0",
            buffers,
            observation_space=space,
            action_space=box(1),
            data_format=storage,
            **options,
        )
        return tmp_path / "toy" / "walk-v0", episodes

    return write


def edit_metadata(folder, **changes):
    path = folder / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("space", [box(3), box(2, 3), NESTED], ids=["vector", "matrix", "dict"])
def test_reads_what_minari_writes(write_minari, storage, space):
    folder, episodes = write_minari(space, storage)
    data = load_dataset(folder)
    assert data.lengths.tolist() == data.returns.tolist() == list(range(1, 13))
    assert data.terminated.tolist() == [number % 3 != 0 for number in range(12)]
    assert data.truncated.sum() == 4
    np.testing.assert_allclose(data.actions[data.last_rows, 0], np.arange(12) / 10, atol=1e-6)
    # Live observations are joined in the same order as stored ones.
    joined = [[laid_out(o, data.origin) for o in each] for each in episodes]
    np.testing.assert_array_equal(data.observations, np.concatenate([e[:-1] for e in joined]))
    np.testing.assert_array_equal(
        data.states[data.next_rows], np.concatenate([each[1:] for each in joined])
    )


def test_a_short_episode_is_named_and_shifts_nothing(write_minari):
    folder, episodes = write_minari()
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_3/observations"] = file["episode_3"].pop("observations")[:-1]
    data = load_dataset(folder)
    assert "missing from episode 3" in data.notes[0]
    np.testing.assert_array_equal(data.observations[data.offsets[4]], episodes[4][0])
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_5/actions"] = file["episode_5"].pop("actions")[:-1]
    with pytest.raises(OffrlError, match="episode 5: Unequal lengths: 'actions' has 5 rows"):
        load_dataset(folder)


def test_a_damaged_or_missing_arrow_episode_is_refused(write_minari):
    folder, _ = write_minari(storage="arrow")
    part = next((folder / "data" / "7").glob("*.arrow"))
    part.write_bytes(part.read_bytes()[:300])
    with pytest.raises(OffrlError, match="episode 7 is missing, cut short or damaged"):
        load_dataset(folder)
    shutil.rmtree(part.parent)
    with pytest.raises(OffrlError, match="counts 12 episodes but 11"):
        load_dataset(folder)


def test_minari_metadata_never_chooses_what_is_imported(write_minari, tmp_path, monkeypatch):
    folder, _ = write_minari()
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    def problem(env=None, **spec):
        edit_metadata(folder, env_spec=json.dumps(spec))
        return Problem.of(load_dataset(folder), env)

    def why_unscored(**spec):
        unscored = problem(**spec)
        assert unscored.task is None
        return unscored.summary["warnings"][-1]

    wrappers = [{"name": "W", "entry_point": "planted:W", "kwargs": {}}]
    assert "Unknown environment" in why_unscored(id="planted:Pendulum-v1")
    assert "Unknown environment" in why_unscored(id="Other-v0", entry_point="planted:Env")
    assert "plain words" in why_unscored(id="Hopper-v5", kwargs={"xml_file": "/some/where.xml"})
    assert "inside W" in why_unscored(id="Pendulum-v1", additional_wrappers=wrappers)
    assert problem(id="Pendulum-v1", entry_point="planted:Env").task.env == "Pendulum-v1"


def test_damage_anywhere_in_a_minari_file_is_never_a_traceback(write_minari):
    path = write_minari()[0] / "data" / "main_data.hdf5"
    whole, refused = path.read_bytes(), 0
    for start in range(0, len(whole), 2048):
        path.write_bytes(whole[:start] + bytes(256) + whole[start + 256 :])
        try:
            load_dataset(path)
        except OffrlError:
            refused += 1
    assert refused > 5


def test_minari_references_and_environments_belong_to_the_dataset(write_minari):
    envs = {"env": gym.make("Hopper-v5", ctrl_cost_weight=0.5), "eval_env": "Hopper-v5"}
    folder, _ = write_minari(box(11), **envs)
    data = load_dataset(folder)
    assert "collected with ctrl_cost_weight = 0.5" in " ".join(summarise(data)["warnings"])
    object.__setattr__(data, "actions", np.repeat(data.actions, 3, axis=1))
    task = Problem.of(data, None).task
    assert (task.env, task.score(100.0)) == ("Hopper-v5", None)
    assert "ctrl_cost_weight" in task.notes[0]
    borrowed = Problem.of(data, None, (0, 200)).task
    assert (borrowed.score(100.0), borrowed.reference_source) == (50, "the user")
    edit_metadata(folder, ref_min_score=-1, ref_max_score=3)
    assert load_dataset(folder).origin.reference_returns == (-1, 3)


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("ant_medium_expert-v2.hdf5", "Ant-v4"),
        ("Walker2d-medium-replay-v2 (1).hdf5", "Walker2d-v4"),
        ("antmaze-umaze-v2.hdf5", None),
    ],
)
def test_a_d4rl_name_gives_the_environment(tmp_path, name, env):
    assert load_dataset(write_hdf5(tmp_path / name, walk([5], "o"))).origin.env == env


def test_cut_foreign_and_incomplete_files_are_refused_by_name(tmp_path):
    arrays = walk([50], "o")
    path = write_hdf5(tmp_path / "log.hdf5", arrays)
    for content, problem in [(path.read_bytes()[:2000], "readable HDF5"), (b"a,b\n1,2", "format")]:
        path.write_bytes(content)
        with pytest.raises(OffrlError, match=rf"log\.hdf5: not a {problem}"):
            load_dataset(path)
    arrays["hit_time_limit"] = arrays.pop("timeouts")
    with pytest.raises(OffrlError, match=r"'timeouts' is missing.*hit_time_limit.*--timeout KEY"):
        load_dataset(write_hdf5(path, arrays))
    arrays["rewrad"] = arrays.pop("rewards")
    with pytest.raises(
        OffrlError, match=r"log\.hdf5: the key 'rewards' is missing; found .*rewrad"
    ):
        load_dataset(write_hdf5(path, arrays))
    with pytest.raises(OffrlError, match=r"Did you mean 'log\.hdf5'"):
        load_dataset(tmp_path / "logs.hdf5")


@pytest.mark.parametrize("kind", ["link", "external", "virtual", "huge", "unfilled"])
def test_hdf5_cannot_reach_other_files_or_exhaust_memory(tmp_path, kind):
    arrays = walk([8], "o")
    other = str(write_hdf5(tmp_path / "other.hdf5", arrays))
    del arrays["rewards"]
    with h5py.File(write_hdf5(tmp_path / "log.hdf5", arrays), "a") as file:
        if kind == "link":
            file["rewards"] = h5py.ExternalLink(other, "rewards")
        elif kind == "external":
            file.create_dataset("rewards", (8,), "u1", external=[(other, 0, 8)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((8,), "f8")
            layout[:] = h5py.VirtualSource(other, "rewards", (8,))
            file.create_virtual_dataset("rewards", layout)
        elif kind == "unfilled":
            file.create_dataset("rewards", (10**7,), "i1", chunks=(1000,))
        else:
            file.create_dataset("rewards", (10**12,), "f4", chunks=(1000,))
    with pytest.raises(OffrlError, match=r"is a link|in external|needs about|never have been"):
        load_dataset(tmp_path / "log.hdf5")


def test_d3rlpy_version_1_splits_on_episode_terminals(tmp_path):
    arrays = walk([4, 3, 2], "to-")
    arrays["episode_terminals"] = arrays["terminals"] | arrays.pop("timeouts")
    arrays["terminals"][2] = True
    data = load_dataset(
        write_hdf5(tmp_path / "v1.h5", arrays | {"discrete_action": False, "version": "1.0"})
    )
    assert data.lengths.tolist() == [4, 3, 2]
    assert np.flatnonzero(data.terminals).tolist() == [3]
    assert data.truncated.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "minari/D4RL/door/human-v2",
            {"episodes": 25, "steps": 6729, "return_mean": 802.8, "truncated": 25},
        ),
        (
            "pendulum_v1.1.0.h5",
            {"episodes": 500, "steps": 99_500, "return_mean": -180.5, "truncated": 500},
        ),
        (
            "cartpole_v1.1.0.h5",
            {"episodes": 1582, "steps": 99_866, "return_mean": 63.1, "discrete": True},
        ),
        ("expert_pendulum.npz", {"steps": 20_000, "return_mean": -149.9, "truncated": 100}),
        ("expert_data_Hopper-v4.pkl", {"episodes": 2, "steps": 2000, "truncated": 2}),
        ("expert_data_Ant-v4.pkl", {"episodes": 2, "steps": 2000, "return_mean": 4681.9}),
        ("robot_soccer.hdf5", {"episodes": 10, "steps": 20_000, "return_mean": 23.28}),
        (
            "maze2d-medium-v1-sparse.hdf5",
            {"episodes": 61, "steps": 10_000, "return_mean": 284 / 61, "unfinished": 1},
        ),
    ],
)
def test_third_party_samples(samples, name, expected):
    summary = summarise(load_dataset(samples / name))
    assert {key: summary[key] for key in expected} == pytest.approx(expected, abs=0.05)
    assert "unflagged reset" not in " ".join(summary["warnings"])


def test_d3rlpy_files_from_before_version_1_hold_each_outcome_a_row_late(tmp_path):
    arrays = walk([4, 3], "to", with_next=True)
    expected, ends = Dataset.from_arrays(**arrays), [4, 7]
    late = {
        "observations": np.insert(arrays["observations"], ends, expected.states[7:], axis=0),
        "actions": np.insert(arrays["actions"], ends, 0, axis=0),
        "rewards": np.insert(arrays["rewards"], [0, 4], 0),
        "terminals": np.arange(9) == 4,
        "episode_terminals": np.isin(np.arange(9), [4, 8]),
        "discrete_action": False,
    }
    assert load_dataset(write_hdf5(tmp_path / "v0.h5", late)).content_hash == expected.content_hash


def test_a_mirrored_evaluation_maze_is_turned_back(write_minari):
    def spec(*inner):
        maze = [[1] * 5, *([1, *row, 1] for row in inner), [1] * 5]
        return json.dumps({"id": "AntMaze_UMaze-v4", "kwargs": {"maze_map": maze}})

    folder, collected = write_minari()[0], spec([0, 0, 0], [1, 1, 0], [0, 0, 0])
    right = spec(["r", 0, 0], [1, 1, 0], ["g", 0, 0])
    other = spec(["r", 0, 0], [0, 0, 0], ["g", 0, 0])
    mirrored = spec([0, 0, "r"], [0, 1, 1], [0, 0, "g"])
    for named, used in ((mirrored, right), (right, right), (other, other)):
        edit_metadata(folder, env_spec=collected, eval_env_spec=named)
        assert load_dataset(folder).origin.env_kwargs == json.loads(used)["kwargs"]


def test_an_npz_that_declares_more_than_memory_holds_is_refused_unread(tmp_path):
    header = {"descr": "|i1", "fortran_order": False, "shape": (10**10, 3)}
    np.savez(tmp_path / "log.npz", actions=[1], terminals=[1])
    with (
        zipfile.ZipFile(tmp_path / "log.npz", "a") as file,
        file.open("observations.npy", "w") as x,
    ):
        np.lib.format.write_array_header_1_0(x, header)
    with pytest.raises(OffrlError, match="the limit for one array"):
        load_dataset(tmp_path / "log.npz")
