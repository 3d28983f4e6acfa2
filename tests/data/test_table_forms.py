"""Tables as people have them: in several files, in pandas, with units, or without rewards."""

import json

import minari
import numpy as np
import pandas as pd
import polars as pl
import pytest
from toys import run_command

from offrl import OffrlError, import_table, load_dataset
from offrl.data.formats import saving

ROLES = {"observations": "x", "actions": "u", "reward": "r"}
RUN, STEP = np.divmod(np.arange(40), 10)
LOG = pl.DataFrame({"e": RUN, "n": STEP, "x": STEP + 0.5 * RUN, "u": np.sin(STEP), "r": -STEP})
WHOLE = import_table(LOG, **ROLES, episode="e").content_hash


def written(folder, *parts):
    for number, part in enumerate(parts):
        part.write_csv(folder / f"log{5 * number}.csv")
    return str(folder / "log*.csv")


def test_files_are_one_log_in_their_natural_order_whatever_their_columns_order(tmp_path):
    pattern = written(tmp_path, LOG[:15], LOG[15:25][:, ::-1], LOG[25:].with_columns(note=1))
    assert import_table(pattern, **ROLES, episode="e").content_hash == WHOLE
    LOG[25:].write_parquet(tmp_path / "rest.parquet")
    given = [LOG[:15].to_pandas(), tmp_path / "log5.csv", tmp_path / "rest.parquet"]
    assert import_table(given, **ROLES, episode="e").content_hash == WHOLE
    options = [
        "--observations",
        "x",
        "--actions",
        "u",
        "--reward",
        "r",
        "--episode",
        "e",
        "--time",
        "n",
        "--out",
        "out",
    ]
    assert run_command("import", "log10.csv", "log[05].csv", *options, cwd=tmp_path).returncode == 0
    assert load_dataset(tmp_path / "out").content_hash == WHOLE


def test_no_step_leads_into_another_file_unless_ids_or_times_say_so(tmp_path):
    pattern = written(tmp_path, *LOG.drop("e", "n").iter_slices(10))
    assert import_table(pattern, **ROLES).content_hash == WHOLE
    written(tmp_path, *LOG.with_columns(e=0).drop("n").iter_slices(10))
    with pytest.raises(OffrlError, match=r"One id fills several files.*`file`"):
        import_table(pattern, **ROLES, episode="e")
    assert import_table(pattern, **ROLES, episode="file,e").content_hash == WHOLE
    written(tmp_path, *LOG.with_columns(e=0, n=100 * RUN + STEP).iter_slices(10))
    with pytest.raises(OffrlError, match=r"Ids come back in another file.*`file`"):
        import_table(pattern, **ROLES, episode="e", time="n")


def test_a_fault_is_named_by_its_file_and_leaves_nothing(tmp_path):
    for second, message in [
        (LOG[20:].drop("u"), r"log5\.csv has no column 'u'"),
        (LOG[20:].with_columns(pl.col("x").replace(4.0, None)), r"'x' in table row 5 of log5\.csv"),
    ]:
        with pytest.raises(OffrlError, match=message):
            import_table(
                written(tmp_path, LOG[:20], second), **ROLES, episode="e", out=tmp_path / "d"
            )
    assert sorted(x.name for x in tmp_path.iterdir()) == ["log0.csv", "log5.csv"]
    with pytest.raises(OffrlError, match="given twice"):
        import_table([tmp_path / "log0.csv", tmp_path / "*.csv"], **ROLES)
    with pytest.raises(OffrlError, match="No file matches"):
        import_table(tmp_path / "*.tsv", **ROLES)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_a_pandas_index_of_times_is_the_time_and_unused_columns_may_hold_anything(zone):
    times = pd.Timestamp("2024-03-31 01:55", tz=zone) + pd.to_timedelta(600 * RUN + STEP, "min")
    frame = LOG.drop("e", "n").to_pandas().set_index(times)
    frame["notes"] = [1, "two", {"three": 3}, None, object()] * 8
    assert import_table(frame.sample(frac=1, random_state=0), **ROLES).content_hash == WHOLE
    assert import_table(frame, **ROLES, time="").episodes == 1
    data = import_table(frame.drop(columns="notes"), **ROLES | {"observations": "*"})
    assert data.origin.observation_names == ("x",)


def test_the_levels_of_an_index_are_columns_and_pandas_types_are_read():
    frame = LOG.to_pandas().convert_dtypes().set_index(["e", "n"])[::-1]
    assert import_table(frame, **ROLES, episode="e", time="n").content_hash == WHOLE
    frame = pd.DataFrame({"x": pd.Categorical([*"ab"]), "u": pd.array([True, False]), "r": 1})
    schema = import_table(frame, **ROLES).schema
    assert (schema.observations[0].labels, schema.actions[0].labels) == (("a", "b"), (False, True))
    odd = {"junk": [1, "a", {}, None] * 10, "done": pl.Series([object()] * 40, dtype=pl.Object)}
    for table in (LOG.to_dict() | odd, LOG.with_columns(odd["done"].alias("done"))):
        assert import_table(table, **ROLES, episode="e").content_hash == WHOLE


@pytest.mark.parametrize(
    "units", ["-,-,-,-,-", ",s,°C,%,EUR", "[-],[1],[m3/h],0/1,[1/min]", ",,m,,\n,,level,valve,"]
)
def test_units_under_the_header_are_no_step(tmp_path, units):
    def with_units(part):
        return part.write_csv().replace("\n", f"\n{units}\n", 1)

    (tmp_path / "log.csv").write_text(with_units(LOG[:20]) + with_units(LOG[20:]))
    data = import_table(tmp_path / "log.csv", **ROLES, episode="e", time="n")
    assert data.content_hash == WHOLE
    assert "units" in data.notes[0]
    (tmp_path / "log.csv").write_text(with_units(LOG))
    frame = pd.read_csv(tmp_path / "log.csv", float_precision="round_trip")
    assert import_table(frame, **ROLES, episode="e", time="n").content_hash == WHOLE


def test_an_id_is_the_same_however_it_is_spaced():
    ids = ["run" + " \xa0\t"[n % 3] + str(n // 10) for n in range(40)]
    assert (
        import_table(LOG.with_columns(e=pl.Series(ids)), **ROLES, episode="e").content_hash == WHOLE
    )


def test_files_in_other_units_are_refused(tmp_path):
    for name, unit in (("a", "°C"), ("b", "°F")):
        (tmp_path / f"{name}.csv").write_text(f"x,u,r\n{unit},%,EUR\n1,2,3\n2,3,4\n")
    with pytest.raises(OffrlError, match=r"'°F', which is not a number.*row 2 of b\.csv"):
        import_table(tmp_path / "*.csv", **ROLES)


@pytest.mark.parametrize(
    ("blank", "options"),
    [
        (["n"], {"episode": "e", "time": "n"}),
        (["n", "e"], {"episode": "e", "time": "n"}),
        (["n", "e"], {"time": "n", "timeout": "n == 8"}),
        ([], {"timeout": "n == 8"}),
    ],
)
def test_a_final_row_may_hold_only_a_state(blank, options):
    is_step = pl.col("n") < 9
    log = LOG.with_columns(pl.when(is_step).then(pl.col("u", "r", *blank)))
    data = import_table(log if "episode" in options else log.drop("e"), **ROLES, **options)
    assert data.lengths.tolist() == [9] * 4
    assert data.states[data.next_rows[data.last_rows], 0].tolist() == [9, 9.5, 10, 10.5]


def test_rewards_are_left_out_only_on_purpose(tmp_path):
    roles = {"observations": "x", "actions": "u", "episode": "e"}
    with pytest.raises(OffrlError, match="there is a column 'r'"):
        import_table(LOG, **roles)
    import_table(LOG.drop("r"), **roles, out=tmp_path / "out")
    data = load_dataset(tmp_path / "out")
    assert data.content_hash == import_table(LOG, **roles, reward="").content_hash
    assert not data.schema.has_rewards


def test_one_step_episodes_are_a_bandit_log_and_many_are_packed_for_minari(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_EPISODES", 30)
    monkeypatch.setattr(saving, "PACKS", 4)
    by_id = import_table(LOG.drop("e").with_row_index(), **ROLES, episode="index")
    data = import_table(LOG, **ROLES, terminal="1", time="n", episode="e", out=tmp_path / "a-v0")
    assert data.is_bandit
    assert by_id.content_hash == data.content_hash == load_dataset(tmp_path / "a-v0").content_hash
    packs = list(minari.MinariDataset(tmp_path / "a-v0" / "data"))
    assert np.concatenate([each.rewards for each in packs]).tolist() == LOG["r"].to_list()
    assert (len(packs), all(each.terminations.all() for each in packs)) == (4, True)


def test_an_import_whose_metadata_was_edited_is_refused(tmp_path):
    import_table(LOG, **ROLES, episode="e", categories="r", out=tmp_path / "out")
    file = tmp_path / "out" / "data" / "metadata.json"
    stored = json.loads(file.read_text())
    stored["offrl"]["schema"]["actions"] = [{"column": 7, "labels": ["a"]}]
    file.write_text(json.dumps(stored))
    with pytest.raises(OffrlError, match="Import the log again"):
        load_dataset(tmp_path / "out")
