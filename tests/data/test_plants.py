"""Declarations, streams, a memory's rows, and what regressions find in a plant's logs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import delayed_arrays

import offrl
from offrl.data import streams
from offrl.data.identification import Identification
from offrl.data.inspection import inspected
from offrl.data.memory import Memory, taken_in
from offrl.data.plant import Declarations
from offrl.data.scaling import Scaling
from offrl.envs.plants import PLANTS, Reactor
from offrl.nets.plant import fit_plant

ROLES = {"observations": "temp,conversion", "actions": "valve", "reward": "profit", "time": "time"}


def parsed(limit=(), max_move=None, disturbances=()):
    return Declarations.parsed(["temp", "flow in"], ["valve", "fan"], disturbances, limit, max_move)


def stream(steps=6000, **options):
    declared = {k: options.pop(k) for k in ("disturbances", "limit", "max_move") if k in options}
    return streams.as_stream(
        offrl.Dataset.from_arrays(**delayed_arrays(steps, **options), **declared)
    )


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("temp <= 85", (0, None, 85)),
        ("85 > TEMP", (0, None, 85)),
        ("temp≥−5", (0, -5, None)),
        ("-1e1 <= 'flow in' <= 90", (1, -10, 90)),
        ("90 >= temp >= 20", (0, 20, 90)),
    ],
)
def test_a_limit_is_read_as_people_write_it(text, wanted):
    (limit,) = parsed(text).limits
    assert (limit.column, limit.low, limit.high) == wanted


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limit": "tmp <= 85"}, "Did you mean 'temp'"),
        ({"limit": "temp <= 85,5"}, "one observation against a number"),
        ({"limit": "temp = 85"}, "one observation against a number"),
        ({"limit": "1 < temp > 2"}, "one observation against a number"),
        ({"limit": "valve <= 85"}, "--action-limits"),
        ({"limit": ["temp <= 1", "temp >= 2"]}, "No value keeps"),
        ({"limit": "temp <= 1", "disturbances": "temp"}, "is a disturbance"),
        ({"max_move": "valve=0"}, "above 0"),
        ({"max_move": {"valve": np.nan}}, "above 0"),
        ({"max_move": "valve=2,5"}, "given twice"),
    ],
)
def test_a_faulty_declaration_names_its_cause(options, cause):
    with pytest.raises(offrl.OffrlError, match=cause):
        parsed(**options)


def test_declarations_are_stored_and_make_other_data(tmp_path):
    table = Reactor.log(1500)
    kept = offrl.import_table(table, **ROLES, **Reactor.declared, out=tmp_path / "logs")
    opened = offrl.load_dataset(tmp_path / "logs")
    assert opened.origin.observation_names == Reactor.sensors
    assert opened.origin.declared == kept.origin.declared
    assert opened.origin.declared.disturbances == (2, 3, 4)
    other = offrl.import_table(table, **ROLES, **Reactor.declared | {"max_move": 4})
    assert opened.content_hash == kept.content_hash != other.content_hash
    with pytest.raises(offrl.OffrlError, match="is a choice"):
        offrl.import_table(table.with_columns(valve=table["valve"] > 60), **ROLES, max_move=1)


@given(st.integers(0, 5), st.integers(0, 5), st.sets(st.integers(1, 58), max_size=4))
def test_the_logged_rows_are_those_that_acting_builds_step_by_step(seen, taken, cuts):
    arrays = delayed_arrays(60) | {"timeouts": np.isin(np.arange(60), [*cuts, 59])}
    data = offrl.Dataset.from_arrays(**arrays, in_order=True)
    memory = Memory.fit(data, scaling := Scaling.fit(data), seen, taken)
    view, view_scaling = memory.view(data, scaling)
    actions, rows = scaling.encode_actions(data.actions), np.flatnonzero(data.timesteps)
    assert taken_in(view, view_scaling) == pytest.approx(actions, abs=1e-5)
    inputs = scaling.encode_observations(data.observations[rows])
    stepped = memory.advanced(view.states[rows - 1], inputs, actions[rows - 1])
    assert stepped == pytest.approx(view.states[rows], abs=1e-3)
    assert not view.states[data.offsets[:-1], len(memory.paces) :].any()


def test_a_stream_goes_on_across_its_pieces_and_is_held_out_in_stretches():
    data = stream(50_000)
    assert data.episodes == 250
    assert streams.ages(data).tolist() == list(range(50_000))
    held = data.only(streams.held_stretches(data, 0.2))
    assert np.flatnonzero(~streams.follows(held)).tolist() == list(range(0, 10_000, 1000))
    windows = streams.in_windows(held, 1000)
    assert windows.returns == pytest.approx(held.rewards.reshape(10, -1).mean(1))


@pytest.mark.parametrize("delay", [3, 14])
def test_the_lookback_spans_the_dead_time_and_the_model_has_the_true_response(delay):
    data = stream(8000, delay=delay, disturbances="observations[1], observations[2]")
    found = Identification.of(data, scaling := Scaling.fit(data))
    assert delay - 1 <= found.lookback[1] <= 2 * delay
    memory = found.memory(data)
    assert memory.set_points == (2,)
    view, view_scaling = memory.view(data, scaling)
    model = fit_plant(view, taken_in(view, view_scaling), data.rewards, data.rewards < 9, 0).model
    rows, levels = view.states[[500, 500]], []
    taken = memory.last(rows) + np.float32([[0], [2]]) / (scaling.action_high - scaling.action_low)
    for _ in range(delay + 20):
        rows = memory.advanced(rows, rows[:, :3] + model.mean_change(rows, taken), taken)
        levels.append(np.diff(rows[:, 0])[0] * scaling.std[0])
    assert levels == pytest.approx(1 - 0.9 ** np.arange(1 - delay, 21).clip(0), abs=0.1)


def test_only_logs_with_a_delay_or_no_end_are_a_process():
    def is_process(delay):
        arrays = delayed_arrays(6000, delay=delay) | {"timeouts": np.arange(6000) % 150 == 149}
        data = offrl.Dataset.from_arrays(**arrays)
        return Identification.of(data, Scaling.fit(data)).is_process

    assert (is_process(0), is_process(5)) == (False, True)


def test_inspect_suggests_disturbances_and_misses_excitation_only_where_there_is_none():
    excited, steady = inspected(stream()), inspected(stream(set_point_steps=False))
    assert excited["suggested_disturbances"] == ["observations[1]", "observations[2]"]
    assert excited["variations"]["actions[0]"] > 0.3
    assert steady["variations"]["actions[0]"] < 0.001
    assert [any("test signal" in x for x in each["warnings"]) for each in (excited, steady)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("name", PLANTS)
def test_a_built_in_plant_earns_its_reference_rewards(name):
    kind, earned = PLANTS[name], []
    for is_reference in (False, True):
        (plant := kind(200)).reset(seed=0)
        control = (
            plant.reference(np.outer(kind.tuned, np.ones(200)))
            if is_reference
            else plant.conventional()
        )
        earned.append(np.mean([step.reward for step in plant.run(control, 1000)]))
    assert earned == pytest.approx(kind.reference_rewards, abs=0.07)
    data = offrl.load_dataset(f"{name}-pi:2k")
    assert (data.steps, data.origin.env) == (2000, f"offrl/{kind.__name__}-v0")
    assert data.origin.declared.limits


def test_stretches_between_dropouts_are_a_stream_and_episodes_with_resets_are_not():
    def is_stream(rows):
        arrays = {key: x[rows] for key, x in delayed_arrays(6000).items()}
        data = offrl.Dataset.from_arrays(**arrays, timeouts=np.diff(rows, append=0) != 1)
        return streams.is_stream(streams.as_stream(data))

    stretches = np.arange(6000).reshape(20, 300)[:, 2:]
    assert is_stream(stretches.ravel())
    assert not is_stream(np.random.default_rng(0).permutation(stretches).ravel())


def test_a_choice_made_at_random_is_independent_and_a_limit_in_other_units_is_noticed():
    arrays = delayed_arrays(3000) | {"actions": np.random.default_rng(0).integers(3, size=3000)}
    found = inspected(
        offrl.Dataset.from_arrays(**arrays, discrete=True, limit="observations[0] > 273")
    )
    assert found["variations"]["actions[0]"] == pytest.approx(
        0.5, abs=0.1
    )  # the rest is its return
    assert any("Check its units" in each for each in found["warnings"])
