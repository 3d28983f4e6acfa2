"""Words, Booleans, switches and masks, as tables and arrays hold them."""

import numpy as np
import polars as pl
import pytest

from offrl import Dataset, OffrlError, import_table, load_dataset
from offrl.data import steps
from offrl.data.buffer import Buffer
from offrl.data.declaring import conformed
from offrl.data.inspection import summarise
from offrl.data.scaling import Scaling
from offrl.data.schema import Mask


def imported(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text.replace(" / ", "\n"))
    roles = {"observations": "x", "actions": "u", "reward": "r"}
    return import_table(tmp_path / "log.csv", **roles | options)


def labels_in(data, kind, column=0):
    values = (data.actions if kind == "action" else data.observations).reshape(data.steps, -1)
    return [data.schema.categories(kind)[column].by_code[int(x)] for x in values[:, column]]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("eco,off,eco,none", ["eco", "off", "eco", "none"]),
        ("Eco, eco ,eco,OFF", ["eco", "eco", "eco", "OFF"]),
        ("a b,a b,a\xa0b,\uff41  b.", ["a b"] * 4),
        ("TRUE,false,True,FALSCH", [True, False, True, False]),
        ("yes,no,no,yes", ["yes", "no", "no", "yes"]),
        ("F,N,T,N", ["F", "N", "T", "N"]),
        ("N,F,N,F", ["N", "F", "N", "F"]),
        ("zone 1,zone 2,e\u0301,\xe9", ["zone 1", "zone 2", "\xe9", "\xe9"]),
    ],
)
def test_words_are_labels_as_observations_and_as_actions(tmp_path, cells, labels):
    text = "x,u,r" + "".join(f" / {cell},{cell},1" for cell in cells.split(","))
    data = imported(tmp_path, text, out=tmp_path / "out")
    for each in (data, load_dataset(tmp_path / "out")):
        assert labels_in(each, "observation") == labels_in(each, "action") == labels
        assert (each.discrete, each.content_hash) == (True, data.content_hash)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("12 kg,13 kg", "'12 kg', which is not a number.*--categories"),
        ("EUR 1.50,EUR 2.50", "not a number"),
        ("1,2,auto", "'auto', which is not a number"),
        ("true,false,Bad Input", "'Bad Input', which is not a number"),
        ("eco,NA,off", "Missing or infinite values: 'x' in table row 3"),
        (",".join(a + b for a in "abcd" for b in "wxyz"), "16 different texts.*--categories"),
    ],
)
def test_text_that_may_be_no_label_is_refused_unless_declared(tmp_path, cells, message):
    text = "x,u,r" + "".join(f" / {cell},0.5,1" for cell in cells.split(","))
    with pytest.raises(OffrlError, match=message):
        imported(tmp_path, text)
    assert labels_in(imported(tmp_path, text, categories="x"), "observation") == cells.split(",")


def test_declared_numbers_are_their_own_labels_and_limits_spare_them(tmp_path):
    text = "x,u,g,r / 7,0.5,3,1 / 9,1.5,5,1 / 7,0.2,1,1"
    data = imported(tmp_path, text, actions="u,g", categories="x,g", action_limits="0:1")
    assert (labels_in(data, "observation"), labels_in(data, "action", 1)) == ([7, 9, 7], [3, 5, 1])
    assert data.actions[:, 0].tolist() == [0.5, 1, 0.2]
    with pytest.raises(OffrlError, match=r"whole numbers.*'u' has 0\.5 in table rows 2"):
        imported(tmp_path, text, categories="u")
    with pytest.raises(OffrlError, match="'g' is in --categories, but plays no part"):
        imported(tmp_path, text, categories="g")


def test_a_sole_discrete_action_may_be_a_long_number(tmp_path):
    data = imported(tmp_path, "x,u,r / 1,123456789,1 / 2,123456790,1", discrete=True)
    assert Scaling.fit(data).choices.tolist() == [123456789, 123456790]


def test_next_observations_have_the_codes_of_the_observations(tmp_path):
    data = imported(tmp_path, "x,next_x,u,r / b,c,0.1,1 / c,a,0.2,1")
    assert data.schema.observations[0].labels == ("a", "b", "c")
    assert data.states[data.next_rows, 0].tolist() == [2, 0]


MODES = "x,u,mode,last,eco,pump / 1,.1,eco,off,5,on / 2,.2,off,off,5,off / 3,.3,heat,heat,5,on"


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("mode == 'off'", [0, 1, 0]),
        ("x * (mode != heat)", [1, 2, 0]),
        ('"HEAT" == mode', [0, 0, 1]),
        ("mode == 'eco'", [1, 0, 0]),  # though a column has that name too
        ("mode == last", [0, 1, 1]),
        ("mode in ('heat', 'off')", [0, 1, 1]),
        ("where(mode not in ['heat'], eco, 0)", [5, 5, 0]),
        ("2 * pump + (pump == 'off')", [2, 1, 2]),
    ],
)
def test_expressions_compare_labels(tmp_path, reward, expected):
    data = imported(tmp_path, MODES, reward=reward, terminal="mode == 'off'")
    assert (data.rewards.tolist(), data.lengths.tolist()) == (expected, [2, 1])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("mode", "holds words.*`mode` == 'eco'"),
        ("2 * mode", "holds words"),
        ("mode == 'haet'", "Did you mean 'heat'"),
        ("x == limit", "no column 'limit'"),
    ],
)
def test_a_label_is_never_taken_for_its_code(tmp_path, reward, message):
    with pytest.raises(OffrlError, match=message):
        imported(tmp_path, MODES, reward=reward)


def test_arrays_may_be_words_or_dicts_or_a_dict_for_each_step():
    seen = {"place": [[0.5, 1], [2, 3]], "sky": {"now": ["wet", "dry"]}}
    by_step = [{"place": [0.5, 1], "sky": {"now": "wet"}}, {"place": [2, 3], "sky": {"now": "dry"}}]
    first, second = (
        Dataset.from_arrays(observations=x, actions=[[0.5, "up"], [1.5, "down"]], rewards=[1, 2])
        for x in (seen, by_step)
    )
    assert first.content_hash == second.content_hash
    assert first.origin.observation_keys == (("place",), ("sky", "now"))
    assert labels_in(first, "observation", 2) == ["wet", "dry"]
    assert (labels_in(first, "action", 1), first.actions[:, 0].tolist()) == (
        ["up", "down"],
        [0.5, 1.5],
    )
    named = Dataset.from_arrays(observations=seen, actions=[1, 2], categories="place[1],actions")
    assert (list(named.schema.categories("observation")), named.discrete) == ([1, 2], True)
    with pytest.raises(OffrlError, match=r"words alone.*'wet' in row 0 and '3' in row 1"):
        Dataset.from_arrays(observations=["wet", "3"], actions=[1, 2])
    with pytest.raises(OffrlError, match="Did you mean 'place'"):
        Dataset.from_arrays(observations=seen, actions=[1, 2], categories="plaec")


@pytest.mark.parametrize("is_large", [False, True])
def test_networks_see_an_indicator_for_each_label(monkeypatch, is_large):
    data = Dataset.from_arrays(
        observations=[[1e9 - 1, "b"], [1e9 + 1, "a"], [1e9 - 1, "c"], [1e9 + 1, "b"]],
        actions=[[0.0, 0, 5], [1.5, 1, 9], [3.0, 1, 7], [3.0, 0, 5]],
        categories="actions[2]",
    )
    monkeypatch.setattr(steps, "LARGEST_COPY", 0 if is_large else steps.LARGEST_COPY)
    scaling, rows = Scaling.fit(data), np.ones(4, bool)
    shared = steps.Steps.for_training(data, scaling)
    batch = Buffer.build(data, scaling, data.rewards, rows, steps=shared).at(np.arange(2))
    assert batch.observations.tolist() == [[-1, 0, 2, 0], [1, 2, 0, 0]]
    assert batch.actions.tolist() == [[-1, -1, 1, -1, -1], [0, 1, -1, -1, 1]]


def test_one_hot_columns_are_one_choice():
    actions = np.column_stack([[0, 1, 1, 0], np.eye(3)[[0, 1, 2, 2]], [0.5, 1, 2, 3]])
    scaling = Scaling.fit(Dataset.from_arrays(observations=np.arange(4), actions=actions))
    scores = np.float32([[0.1, -0.5, -0.2, -0.4, 0.25]])
    hardened = scaling.action_choices(by_input=False).hardened(scores, None, np)
    assert hardened.tolist() == [[1, -1, 1, -1, 0.25]]


def test_rows_keep_their_booleans_and_tuples_and_frames_their_names():
    seen = pl.DataFrame({"a": [1.0, 2], "b": [3.0, 4]})
    data = Dataset.from_arrays(
        observations=seen,
        next_observations=seen[:, ::-1] + 1,
        actions=[["up", True], ["down", False]],
    )
    assert (labels_in(data, "action", 1), data.origin.observation_keys) == (
        [True, False],
        (("a",), ("b",)),
    )
    assert data.states[data.next_rows].tolist() == [[2, 4], [3, 5]]
    data = Dataset.from_arrays(observations=[1, 2], actions=[(0, [0.5, 1]), (2, [1.5, 2])])
    assert [part.shape for part in data.schema.action_parts] == [(), (2,)]


@pytest.mark.parametrize("cells", ["on,off,on", "on,on,on", "up,on,off"])
def test_newer_logs_get_the_codes_of_the_older_whatever_labels_they_have(tmp_path, cells):
    older, newer = (
        imported(tmp_path, "x,u,r" + "".join(f" / {x},0.5,1" for x in own.split(",")))
        for own in ("auto,off,on", cells)
    )
    codes = conformed(newer, older.schema, False).observations[:, 0].tolist()
    assert codes == [["auto", "off", "on", "up"].index(cell) for cell in cells.split(",")]


def test_codes_raise_no_alarm_but_a_switch_is_named():
    random = np.random.default_rng(0)
    held = np.repeat(random.choice([*range(30), 5000], 60), 20)
    log = {"x": held, "fan": random.normal(size=1200), "pump": random.integers(2, size=1200)}
    options = {"observations": "x", "actions": "fan,pump", "reward": "fan", "categories": "x"}
    data = import_table(
        log | {"e": np.arange(1200) // 100, "t": np.arange(1200)}, **options, episode="e", time="t"
    )
    (warning,) = summarise(data)["warnings"]
    assert "'pump'. That is a switch" in warning


MASKED = "x,u,r,{} / 1,heat,1,1,0,1 / 2,heat high,1,0,1,1 / 3,off,1,0,0,1"


def test_a_tables_mask_goes_by_the_names_of_its_columns(tmp_path):
    data = imported(tmp_path, MASKED.format("canHeat,can_heat_high,CAN OFF"), allowed="can*")
    assert data.schema.masks == (Mask(1, 0, 0), Mask(2, 0, 1), Mask(3, 0, 2))
    vector = {"x": [1, 2], "u": [1, 0], "m": [[0, 1, 1], [1, 0, 1]]}
    data = import_table(pl.DataFrame(vector), observations="x", actions="u", allowed="m")
    assert (data.discrete, data.schema.masks) == (True, (Mask(1, 0, 0), Mask(2, 0, 1)))
    assert data.schema.mask_size == 3  # so an environment may give it apart
    for header, message in [
        ("can_a,can_b,can_c", "'can_a' does not say which action.*'can_heat'"),
        ("can_off,can_heat_high,can_heat", "not allowed by the mask in table row 4"),
    ]:
        with pytest.raises(OffrlError, match=message):
            imported(tmp_path, MASKED.format(header), allowed="can*")


def test_a_mask_beside_arrays_follows_its_state():
    arrays = {
        "observations": [0, 1, 5, 6],
        "next_observations": [1, 2, 6, 7],
        "actions": [0, 1, 0, 1],
    }
    arrays |= {"terminals": [0, 1, 0, 0], "timeouts": [0, 0, 0, 1]}
    masks = [[1, 0], [0, 1], [1, 1], [0, 1]]
    data = Dataset.from_arrays(**arrays, action_masks=masks)
    assert data.states[data.next_rows[[0, 2]]].tolist() == [[1, 0, 1], [6, 0, 1]]
    assert data.leads_nowhere.tolist() == [False, False, False, True]  # its next mask is unknown
    data = Dataset.from_arrays(**arrays, action_masks=masks, next_action_masks=[*masks[1:], [1, 0]])
    assert data.states[data.next_rows[3]].tolist() == [7, 1, 0]
    with pytest.raises(OffrlError, match="not allowed by the mask in rows 0"):
        Dataset.from_arrays(**arrays, action_masks=1 - np.array(masks))
    with pytest.raises(OffrlError, match="Add 'next_action_masks'"):
        Dataset.from_arrays(**arrays | {"next_observations": [9, 2, 6, 7]}, action_masks=masks)
