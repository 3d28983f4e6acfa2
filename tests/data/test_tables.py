"""Importing tables as people save them."""

import itertools
import random
import unicodedata
from datetime import datetime, timedelta

import minari
import numpy as np
import polars as pl
import pytest

import offrl
from offrl.data.dataset import UNKNOWN
from offrl.data.inspection import summarise

NAMES = ["Zeit", "Température (°C)", "level", "valve", "cost"]
OPTIONS = {
    "observations": "Température (°C),level",
    "actions": "valve",
    "reward": "cost",
    "time": "Zeit",
}


def sample_rows():
    """Three runs of one row a minute, on the 12th and 13th, the second across midnight."""
    values = np.random.default_rng(0).normal([20, 1500, 0, 0], [5, 900, 1, 1], (30, 4)).round(2)
    starts = [
        datetime(2024, 3, 12, 11, 55),
        datetime(2024, 3, 12, 23, 55),
        datetime(2024, 3, 13, 9),
    ]
    times = [start + timedelta(minutes=n) for start in starts for n in range(10)]
    return [(time, *row) for time, row in zip(times, values.tolist(), strict=True)]


HABITS = {
    "marks": [",.", ";,", ";.", "\t.", "\t,", "|.", ",,"],
    "number": ["{}", "{:.4f}", "{:.6E}", "{:,.2f}", "{:+}", " {} "],
    "date": [
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.000Z", "%Y-%m-%dT%H:%M:%S+02:00"),
        *("%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M"),
        *(
            "%d-%b-%Y %H:%M:%S",
            "%B %d, %Y %I:%M:%S %p",
            "%d.%m.%y %H:%M:%S,000",
            "%Y%m%d%H%M%S",
            "seconds",
        ),
    ],
    "newline": ["\n", "\r\n", "\r"],
    "encoding": ["utf-8", "utf-8-sig"],
    "title": ["", "Plant 7, export of 14 March\n\n", "sep=;\n", '"level; valve"\n;;;\n'],
    "spelling": [str, str.upper, lambda x: unicodedata.normalize("NFD", x), lambda x: f" {x} "],
    "order": ["kept", "reversed", "shuffled"],
    "junk": ["", "empty lines", "empty cells", "header again", "copied row", "last delimiter"],
    "quotes": [False, True],
}


def save(path, **habits):
    habit = {name: choices[0] for name, choices in HABITS.items()} | habits
    (delimiter, mark), rows = habit["marks"], sample_rows()

    def line(cells):
        quoted = (f'"{x}"' if habit["quotes"] or delimiter in x else x for x in cells)
        return delimiter.join(quoted) + delimiter * (habit["junk"] == "last delimiter")

    def cells(time, *numbers):
        swapped = str.maketrans(".,", ",." if mark == "," else ".,")
        when = (
            f"{time.timestamp():.0f}" if habit["date"] == "seconds" else f"{time:{habit['date']}}"
        )
        return [when, *(habit["number"].format(x).translate(swapped) for x in numbers)]

    if habit["order"] != "kept":
        rows = rows[::-1] if habit["order"] == "reversed" else random.Random(0).sample(rows, 30)
    header, lines = line(map(habit["spelling"], NAMES)), [line(cells(*row)) for row in rows]
    junk = {"empty lines": "", "empty cells": delimiter * 4, "header again": header}
    junk = (junk | {"copied row": lines[3]}).get(habit["junk"])
    lines = lines if junk is None else [*lines[:7], junk, *lines[7:], junk]
    text = habit["title"] + "\n".join([header, *lines]) + "\n"
    path.write_text(text, habit["encoding"], newline=habit["newline"])
    return path


def imported(tmp_path, text, **options):
    (path := tmp_path / "log.csv").write_text(text.replace(" / ", "\n"))
    return offrl.import_table(
        path, **{"observations": "x", "actions": "u", "reward": "r"} | options
    )


def test_files_as_people_save_them_give_the_clean_files_dataset(tmp_path):
    clean = offrl.import_table(save(tmp_path / "clean.csv"), **OPTIONS)
    assert clean.lengths.tolist() == [10, 10, 10]
    np.testing.assert_array_equal(clean.observations, [row[1:3] for row in sample_rows()])
    dice = random.Random(0)
    alone = [{name: choice} for name, choices in HABITS.items() for choice in choices[1:]]
    mixed = [{name: dice.choice(each) for name, each in HABITS.items()} for _ in range(400)]
    for habits in alone + mixed:
        data = offrl.import_table(save(tmp_path / "saved.csv", **habits), **OPTIONS)
        assert data.content_hash == clean.content_hash, habits


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    path = save(tmp_path / "log.csv", encoding=encoding)
    with pytest.raises(offrl.OffrlError, match="not in UTF-8"):
        offrl.import_table(path, **OPTIONS)
    assert offrl.import_table(path, encoding=encoding, **OPTIONS).episodes == 3


def test_frames_and_parquet_give_the_same_and_minari_loads_it(tmp_path):
    frame = pl.DataFrame(sample_rows(), NAMES, orient="row")
    frame.write_parquet(tmp_path / "log.parquet")
    out = tmp_path / "plant-v0"
    sources = (frame, frame.to_dict(as_series=False), tmp_path / "log.parquet")
    found = [offrl.import_table(each, **OPTIONS) for each in sources]
    found += [offrl.import_table(save(tmp_path / "log.csv"), out=out, **OPTIONS)]
    loaded = offrl.load_dataset(out)
    assert {each.content_hash for each in found} == {loaded.content_hash}
    assert loaded.origin.observation_names == ("Température (°C)", "level")
    assert loaded.table_rows.tolist() == list(range(2, 32))
    theirs = minari.MinariDataset(out / "data")
    assert (theirs.total_steps, theirs[0].observations.shape) == (30, (11, 2))
    with pytest.raises(offrl.OffrlError, match="exists already"):
        offrl.import_table(frame, out=out, **OPTIONS)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,u,R2 / 1,2,3", {}, "no column 'r'. Did you mean 'R2'"),
        ("x,u,r", {}, "no rows"),
        ("x,u,r,x / 1,2,3,4", {}, "2 columns are named 'x'"),
        ("x,u,r / 1,2,3 / 1,5,2,3", {}, "table row 3: 4 cells where"),
        ("x,u,r,z / 1,2,3,4 / 1,2,3,4 / 3,0.2,1", {}, "table row 4: 3 cells where"),
        ('x,u,r,z / 1,2,3,"a / 1,2,3,b / 1,2,3,"c / 1,2,3,d', {}, "quotation mark"),
        ("x,u,r,z / 1,2,3,a / ,,,down / 1,2,3,a", {}, "'x' in table row 3"),
        ("x,u,r / 1,2,3 / 1,2,(12.50)", {"drop_missing": True}, r"'\(12.50\)', which is not"),
        ("x,u,r / [],2,3", {}, "holds no values"),
        ("x,u,d / 1,2,0 / 2,,1", {"terminal": "d", "reward": "1 - 9 * d"}, "timing next"),
        (
            "x,u,r,t" + "".join(f" / {n},0,0,{n % 9 + n / 99}" for n in range(18)),
            {"time": "t"},
            "goes back in table row 11",
        ),
        ("x,u,r / 1,2,3 / °C,%,EUR / 1,2,3", {}, "'°C', which is not a number.*table row 3"),
        ("x,u,r / 1,2,3 /  / ,2,3 / 1,NaN,3", {}, "'x' in table row 4; 'u' in table row 5"),
        ("x;u;r / 1,500;2;3", {}, "does not settle"),
        ("x;u;r / 1.500;2;3", {}, "does not settle"),
        ("x;u;r / 1,5;2;3 / 1.5;2;3", {}, "does not settle"),
        ("x,u,r,e / 1,2,3,a / 1,2,3,b / 1,2,3,a", {"episode": "e"}, "comes back.*row 4"),
        ("x,u,r,t / 1,2,3,0 / 2,2,3,1 / 3,2,3,1", {"time": "t"}, "same time"),
        ("x,u,r,t / 1,2,3,01/02/2024 / 2,2,3,02/01/2024", {"time": "t"}, "--date-order"),
        ("x,u,r,t / 1,2,3,2024-01-01 / 2,2,3,noon", {"time": "t"}, "'noon'.*table row 3"),
        ("x,u,r,d / 1,2,3,2", {"terminal": "d"}, "must be 0 or 1"),
        ("x,u,r / 1,2,3", {"terminal": "x + u"}, "terminal must be 0 or 1"),
        ("x,u,r / 1,2,3", {"timeout": "x >"}, "The timeout is neither"),
        ("x,u,r,Done / 1,2,3,0 / 2,2,3,1 / 3,2,3,0", {}, "row 3.*--terminal 'Done'"),
        ("x,u,r,episode_id / 1,2,3,a / 2,2,3,b", {}, "row 2.*--episode 'episode_id'"),
        ("x,u,r,step" + "".join(f" / 1,2,3,{9 - n}" for n in range(5)), {}, "runs backwards"),
        ("x,y,x_next,u,r / 1,2,3,4,5", {"observations": "*"}, "takes in 'x_next'"),
        ("x,a,b,u,r / 1,2,3,4,5", {"next_observations": "a,b"}, "but 2 next observations"),
        ("x,u,r / 1,2.5,3", {"discrete": True}, "whole numbers.*table row 2"),
        ("x,u,r / 1,50,3", {"action_limits": "0:1"}, "other units"),
        ("x,u,r / 1,2,3", {"observations": "x,u"}, "both an observation and an action"),
        ("x,u,r / 0,2,3", {"reward": "1 / x"}, "the reward 1 / x.*table row 2"),
        ("x,u,r / 0,2,3", {"reward": "__import__('os').getcwd()"}, "neither a column nor"),
        ("x,u,r / 0,2,3", {"reward": "x.real"}, "neither a column nor"),
        ("x,u,r / 0,2,3", {"reward": "open(x)"}, "Unknown function"),
        ("x,u,r / 0,2,3", {"reward": "9^9^9^9"}, "infinite"),
        ("x,u,r / 0,2,3", {"reward": "x+" * 999 + "x"}, "the limit is"),
        ("x,u,r / 0,2,3", {"epsiode": "x"}, "Did you mean 'episode'"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, text, options, message):
    with pytest.raises(offrl.OffrlError, match=message):
        imported(tmp_path, text, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_clock_with_no_date_passes_midnight_and_error_cells_can_be_dropped(tmp_path):
    text = "x,u,r,t / 1,0,0,23:58 / 2,0,0,23:59 / 3,0,0,00:00 / #DIV/0!,0,0,00:01 / 5,0,0,00:02"
    data = imported(tmp_path, text, time="t", drop_missing=True)
    assert (data.observations[:, 0].tolist(), data.lengths.tolist()) == ([1, 2, 3, 5], [3, 1])


def test_a_policy_takes_columns_by_name(tmp_path):
    data = imported(tmp_path, "x,s,u,r / 1,[2 3],4,0 / 5,[6 9],7,0", observations="x,s")
    episode = offrl.train("bc", data, steps=1, settings={"hidden": 4}).start()
    assert episode.act({"s": [2, 3], "X": 1, "other": "text"}) == episode.act([1, 2, 3])
    with pytest.raises(offrl.OffrlError, match="no number for the column 'x'"):
        episode.act({"s": [2, 3], "x": None})


def test_expressions(tmp_path):
    text = "x,u,tank level,a-b / -3,2,48,7 / 1,0,55,8"
    for reward, expected in {
        "-x^2 - 0.5 * u": [-10, -1],
        '-abs("tank level" - 50)': [-2, -5],
        "where(X < 0 and not u == 0, max(u, 5), `a-b`)": [5, 8],
        "(x > 0) - (u > 0)": [-1, 1],
        "a-b": [7, 8],
    }.items():
        assert imported(tmp_path, text, reward=reward).rewards.tolist() == expected


def test_either_timing_of_rewards_gives_the_same_transitions(tmp_path):
    same = "x,u,r,d / 1,10,5,0 / 2,20,6,0 / 3,,,1 / 7,30,8,0 / 9,,,0"
    late = "x,u,r,d / 1,10,,0 / 2,20,5,0 / 3,0,6,1 / 7,30,0,0 / 9,40,8,0"
    first = imported(tmp_path, same, terminal="d")
    second = imported(tmp_path, late, terminal="d", reward_timing="next", out=tmp_path / "out")
    assert first.content_hash == second.content_hash
    assert first.content_hash == offrl.load_dataset(tmp_path / "out").content_hash
    assert first.states[first.next_rows, 0].tolist() == [2, 3, 9]
    assert (first.rewards.tolist(), first.terminals.tolist()) == ([5, 6, 8], [0, 1, 0])
    mixed = imported(tmp_path, late, terminal="d", reward_timing="next", reward="x - u")
    assert mixed.rewards.tolist() == [2 - 10, 3 - 20, 9 - 30]


def test_episodes_from_ids_flags_and_missing_rows(tmp_path):
    text = "x,u,r,e,t / 1,0,0,b,0 / 2,0,0,a,1 / 3,0,0,a,0 / 4,0,0,b,1 / 5,0,9,b,2"
    data = imported(tmp_path, text, episode="e", time="t")
    assert (data.observations[:, 0].tolist(), data.returns.tolist()) == ([3, 2, 1, 4, 5], [0, 9])
    data = imported(tmp_path, "x,u,r,t / 1,0,0,0 / 2,0,0,1 / 3,0,0,0 / 4,0,0,1", time="t")
    assert data.lengths.tolist() == [2, 2]
    flags = "x,u,r,d / 1,0,0,no / 2,0,0,TRUE / 3,0,0,1 / 4,0,0,"
    data = imported(tmp_path, flags, terminal="d")
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 1, 1], [True, True, False])
    latched = "x,u,r,d,e / 1,0,0,0,a / 2,0,0,1,a / 3,0,0,1,a / 4,0,0,1,b"
    assert imported(tmp_path, latched, terminal="d", episode="e").lengths.tolist() == [3, 1]
    hands = latched + " / 5,0,0,0,b / 6,0,0,1,b / 7,0,0,1,b"  # here an id is a player
    assert imported(tmp_path, hands, terminal="d", episode="e").lengths.tolist() == [2, 1, 1, 2, 1]
    data = imported(tmp_path, flags, terminal="x == 1", timeout="x > 2 and d")
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([1, 2, 1], [True, False, False])
    data = imported(tmp_path, "x,u,r / 1,0,0 / ,0,0 / 3,0,0 / 4,,0 / 5,0,0", drop_missing=True)
    assert data.next_rows.tolist() == [UNKNOWN, 3, UNKNOWN]
    assert "'x' in table row 3; 'u' in table row 5" in " ".join(summarise(data)["warnings"])


def test_patterns_action_types_and_limits(tmp_path):
    text = "s_b,s_a[m],s_u,r / 1,2,20.0,0 / 3,4,30.0,0 / 5,6,140.0,0"
    options = {"observations": "s_*", "actions": "s_u"}
    data = imported(tmp_path, text, action_limits="0:100", **options)
    assert data.origin.observation_names == ("s_b", "s_a[m]")
    assert (data.discrete, data.actions[:, 0].tolist()) == (False, [20, 30, 100])
    imported(tmp_path, text, discrete=True, out=tmp_path / "out", **options)
    assert offrl.load_dataset(tmp_path / "out").actions.tolist() == [20, 30, 140]


def test_an_endless_process_is_cut_into_pieces_that_lose_no_transition():
    log = {"x": np.arange(2100.0), "u": np.zeros(2100), "r": np.ones(2100)}
    data = offrl.import_table(log, observations="x", actions="u", reward="r")
    assert data.lengths.tolist() == [200] * 10 + [100]
    assert not data.terminals.any()
    assert data.states[data.next_rows[:-1], 0].tolist() == list(range(1, 2100))


def plant_log(noise=0.5):
    random, state, rows = np.random.default_rng(0), np.zeros(2), []
    for _ in range(3000):
        push = -0.3 * state[1] + noise * random.normal()
        rows.append((*state, push, -abs(state[0])))
        state = [[0.95, 0.3], [-0.3, 0.95]] @ state + [0, push] + random.normal(0, 0.01, 2)
    return dict(zip(("angle", "speed", "push", "r"), np.transpose(rows).copy(), strict=True))


def findings(log):
    data = offrl.import_table(log, observations="angle,speed", actions="push", reward="r")
    return " ".join(summarise(data)["warnings"][1:])


def test_inspect_names_each_fault_by_column_and_row():
    assert findings(plant_log()) == ""
    stuck, extreme, reset = (plant_log() for _ in range(3))
    stuck["speed"][700:760], extreme["angle"][42] = 0.25, -9999
    assert "column 'speed' stops changing at table row 700" in findings(stuck)
    assert "in column 'angle', at table row 42: -9999" in findings(extreme)
    assert "reset" not in findings(extreme)
    extreme["angle"][42::30] = -999
    assert "column 'angle' is -999 at table rows 42, 72" in findings(extreme)
    cut = next(
        n for n in itertools.count(1010) if abs(reset["angle"][n] - reset["angle"][n + 60]) > 2
    )
    reset = {name: np.delete(values, range(cut, cut + 60)) for name, values in reset.items()}
    assert f"reset after table row {cut - 1}: column" in findings(reset)
    assert "column 'push' is all but fixed by the observation" in findings(plant_log(noise=0))


def test_the_sample_files(samples):
    pendulum = offrl.import_table(
        samples / "rotary_pendulum.csv",
        observations="state_*",
        actions="action_Vm",
        reward="-state_alpha^2",
        episode="episode",
        time="iteration",
    )
    assert (pendulum.steps, pendulum.episodes) == (14_720, 23)  # id 22 is used for two runs
    plant = {"observations": "state", "reward": "reward", "episode": "config_id", "time": "time"}
    with pytest.raises(offrl.OffrlError, match=r"'state' has length 1 in most rows.*200 more"):
        offrl.import_table(samples / "plant_chamber.csv", actions="action", **plant)


@pytest.mark.parametrize("terminal", [None, "reward == 0"])
def test_the_acrobot_samples_successes_are_endings(samples, terminal):
    columns = {"observations": "state_feature_*", "actions": "action", "reward": "reward"}
    data = offrl.import_table(
        samples / "acrobot_dataset.csv", **columns, episode="episode_id", terminal=terminal
    )
    assert (data.episodes, data.steps, data.terminated.sum()) == (30, 9804, 17)
    assert data.whole.all()


def test_a_goal_that_only_the_reward_marks_is_an_ending_and_an_outage_is_not():
    lengths = [60, 23, 60, 41, 60, 35]
    log = {"e": np.repeat(np.arange(6), lengths), "r": -np.ones(279)}
    log |= {"x": np.sin(np.arange(279) / 3), "u": np.zeros(279)}
    options = {"observations": "x", "actions": "u", "reward": "r", "episode": "e"}
    assert offrl.import_table(log, **options).cut_short.sum() == 3
    log["r"][np.cumsum(lengths)[1::2] - 1] = 0
    data = offrl.import_table(log, **options)
    assert (data.terminated.tolist(), data.whole.all()) == ([False, True] * 3, True)
    assert not offrl.import_table(log, **options, terminal="0").terminals.any()


def test_no_step_leads_across_a_gap_within_an_episode(tmp_path):
    text = "x,u,r,e,t" + "".join(f" / {n},0,1,a,{n}" for n in range(30) if n != 12)
    data = imported(tmp_path, text, episode="e", time="t", out=tmp_path / "out")
    assert (data.lengths.tolist(), np.flatnonzero(data.leads_nowhere).tolist()) == ([29], [11, 28])
    assert offrl.load_dataset(tmp_path / "out").content_hash == data.content_hash
    (tmp_path / "out" / "data" / "steps.npz").unlink()
    with pytest.raises(offrl.OffrlError, match="missing or damaged"):
        offrl.load_dataset(tmp_path / "out")


def test_a_small_parquet_file_of_very_many_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.runtime.memory.free_bytes", lambda: 10**8)
    pl.select(**dict.fromkeys("xur", pl.repeat(1, 10**6))).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(offrl.OffrlError, match=r"1,000,000 rows.* needs about"):
        offrl.import_table(tmp_path / "t.parquet", observations="x", actions="u", reward="r")


def test_each_columns_name_is_folded_only_a_few_times(tmp_path, monkeypatch):
    names, folded = [f"sensor {n}" for n in range(100)], []
    columns = np.random.default_rng(0).normal(size=(102, 3)).cumsum(1)
    pl.DataFrame(dict(zip([*names, "u", "r"], columns, strict=True))).write_csv(tmp_path / "t.csv")
    monkeypatch.setattr("offrl.data.tables.table._plain", lambda name: folded.append(name) or name)
    data = offrl.import_table(tmp_path / "t.csv", observations=names, actions="u", reward="r")
    assert data.origin.observation_names == tuple(names)
    assert len(folded) < 50 * len(names)
