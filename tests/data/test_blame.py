"""Damage is blamed on the file, and a bug of ours never is."""

import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from toys import walk, write_hdf5

from offrl import OffrlError, import_table, load_dataset

STORED = Path(__file__).parents[1] / "stored"
TABLE = pl.DataFrame({"x": np.arange(12.0), "day": 1}).with_columns(
    later=pl.col("x") + 1.5, u=pl.col("x") % 3
)
ROLES = {"observations": "x", "actions": "u", "reward": "-x", "next_observations": "later"}


@pytest.fixture
def logs(tmp_path):
    arrays = walk([6, 5], "ot")
    write_hdf5(tmp_path / "log.hdf5", arrays)
    np.savez_compressed(tmp_path / "log.npz", **arrays)
    TABLE.write_csv(tmp_path / "log.csv")
    import_table(TABLE, out=tmp_path / "imported", episode="day", time="x", **ROLES)
    shutil.copytree(STORED / "format-1-families" / "swings", tmp_path / "minari")
    (tmp_path / "replay").mkdir()
    for name, array in {
        "$store$_observation": np.ones((4, 84, 84), np.uint8),
        "$store$_action": np.arange(4),
        "$store$_reward": np.ones(4),
        "$store$_terminal": np.arange(4) % 2,
        "add_count": np.array(4),
    }.items():
        np.save(stream := io.BytesIO(), array)
        packed = gzip.compress(stream.getvalue(), mtime=0)
        (tmp_path / "replay" / f"{name}_ckpt.0.gz").write_bytes(packed)
    return tmp_path


def read(path):
    return import_table(path, **ROLES) if path.suffix == ".csv" else load_dataset(path)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("log.hdf5", "formats.keys.from_rows"),
        ("log.hdf5", "formats.hdf5.size_as_numbers"),
        ("log.hdf5", "columns.is_frame"),
        ("log.npz", "formats.keys.from_rows"),
        ("log.npz", "formats.npz.require_size"),
        ("replay", "formats.dqn_replay.as_flags"),
        ("minari", "formats.minari._unmirrored"),
        ("minari", "formats.minari._is_image"),
        ("imported", "formats.npz.require_size"),
        ("log.csv", "tables.table._tidy"),
        ("log.csv", "tables.columns.as_columns"),
        ("log.csv", "tables.expression.Expression._compiled"),
    ],
)
def test_a_bug_in_a_reader_shows_as_itself(logs, monkeypatch, name, function):
    assert read(logs / name).steps

    def mistaken(*arguments, **options):
        raise bug

    monkeypatch.setattr(f"offrl.data.{function}", mistaken)
    for kind in TypeError, KeyError, ValueError, pl.exceptions.ColumnNotFoundError:
        bug = kind("planted")
        with pytest.raises(kind) as caught:
            read(logs / name)
        assert caught.value is bug


@pytest.mark.parametrize(
    "part",
    [
        "log.hdf5",
        "log.npz",
        "replay/$store$_observation_ckpt.0.gz",
        "replay/$store$_reward_ckpt.0.gz",
        "imported/data/steps.npz",
    ],
)
def test_damage_anywhere_is_never_a_traceback(logs, part):
    whole, refused = (logs / part).read_bytes(), 0
    for start in range(0, len(whole), len(whole) // 100 + 1):
        (logs / part).write_bytes(whole[:start] + b"\xff" + whole[start + 1 :])
        try:
            read(logs / part.partition("/")[0])
        except OffrlError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("total_episodes", None, "'total_episodes' is missing"),
        ("observation_space", '{"type": "Box", "shape": 3}', "Bad key observation_space = 3"),
        ("env_spec", '{"id": "A-v0", "kwargs": [1]}', "Bad key env_spec"),
        ("data_format", "zarr", "'hdf5', 'arrow' or 'parquet'"),
        ("target_episodes", [999], "a target episode"),
    ],
)
def test_bad_minari_metadata_is_named(logs, key, value, message):
    file = logs / "minari/data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    with pytest.raises(OffrlError, match=message):
        read(logs / "minari")


@pytest.mark.parametrize("role", ["episode", "time"])
def test_a_column_of_lists_is_no_id_or_time(role):
    with pytest.raises(OffrlError, match="Column 'odd' holds List"):
        import_table(TABLE.with_columns(odd=pl.lit([1, 2])), **ROLES, **{role: "odd"})
