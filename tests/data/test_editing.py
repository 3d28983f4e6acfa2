"""Selecting, splitting, joining, relabelling and saving datasets."""

import minari
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import delayed_arrays, tank_arrays, walk, without

import offrl
from offrl import Dataset, OffrlError
from offrl.algorithms import configure

LENGTHS, ENDINGS = [3, 5, 2, 4, 6], "toot-"


def logs(with_next=True):
    return Dataset.from_arrays(**walk(LENGTHS, ENDINGS, with_next=with_next))


def steps_of(data, number):
    """All that is known of an episode."""
    steps, rows = offrl.Transitions.of(data), slice(*data.offsets[[number, number + 1]])
    names = "observations", "actions", "rewards", "terminals", "next_observations"
    return [getattr(steps, name)[rows] for name in names] + [data.timeouts[rows]]


def table(modes, **options):
    count = len(modes)
    frame = pl.DataFrame(
        {"day": np.arange(count) // 4, "x": np.arange(count) / 7, "mode": modes, "u": modes[::-1]}
    )
    return offrl.import_table(
        frame, observations="x,mode", actions="u", reward="x", episode="day", **options
    )


@given(st.lists(st.integers(-5, 4), min_size=1, max_size=4), st.booleans())
def test_selected_and_joined_episodes_are_whole_and_in_the_order_asked(numbers, with_next):
    data = logs(with_next)
    picked = data.select(numbers)
    joined = Dataset.concatenate([data.select([n]) for n in numbers])
    assert joined.content_hash == picked.content_hash
    for place, number in enumerate(numbers):
        np.testing.assert_equal(steps_of(picked, place), steps_of(data, number % 5))


def test_masks_slices_and_indices_agree():
    data, mask = logs(), np.array([False, True, True, False, False])
    assert len({data.select(x).content_hash for x in (mask, [1, 2], slice(1, 3))}) == 1
    assert data.select(slice(None)).content_hash == data.content_hash
    assert data.select(mask).origin.name == "arrays-2-episodes"


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "pick no episode"),
        ([5], "no episode 5"),
        ([0.5], "indices"),
        ([True, False], "one value for each of the 5"),
        ([0, 1, 1, 0, 0], r"astype\(bool\)"),
    ],
)
def test_a_selection_that_could_mean_something_else_is_refused(episodes, message):
    with pytest.raises(OffrlError, match=message):
        logs().select(episodes)


def test_a_split_shares_no_episode_and_loses_none():
    data = Dataset.from_arrays(**tank_arrays())
    first, rest = data.split(0.2)
    assert (first.episodes, rest.episodes) == (30, 120)
    assert sorted([*first.returns, *rest.returns]) == sorted(data.returns)
    assert set(first.returns) < set(data.split(0.5)[0].returns)
    assert set(first.returns) != set(data.split(0.2, seed=1)[0].returns)
    for share in (0, 1, 20, 0.001, "half"):
        with pytest.raises(OffrlError, match="share"):
            data.split(share)


@pytest.mark.parametrize("steps", [5, 20])
def test_copies_of_an_episode_are_never_on_both_sides(steps, tmp_path):
    data = Dataset.from_arrays(**walk([steps] * 40, "o" * 40))
    best = data.select(data.returns > np.median(data.returns))
    more = data.concatenate([best, best, best.save(tmp_path / "best")]).save(tmp_path / "more")
    more = offrl.load_dataset(more.source)
    held = configure("bc", settings={"held_out": 0.2}).held_out_rows(more)[more.last_rows]
    assert (more.episodes, len(set(more.returns[held]))) == (100, 8)
    assert not set(more.returns[held]) & set(more.returns[~held])
    first, rest = more.split(0.5)
    assert not set(first.returns) & set(rest.returns)


def test_an_endless_log_is_split_in_pieces():
    first, rest = Dataset.from_arrays(**delayed_arrays(4000)).split(0.25)
    assert (first.steps, rest.steps, first.origin.endless) == (1000, 3000, True)


def test_joining_keeps_what_each_word_means():
    parts = table(["low", "mid"] * 4), table(["high", "low", "top", "high"] * 2)
    joined = Dataset.concatenate(parts, name="both")
    (seen,), (taken,) = joined.schema.observations, joined.schema.actions
    modes = ["low", "mid"] * 4 + ["high", "low", "top", "high"] * 2
    assert [seen.by_code[int(x)] for x in joined.observations[:, 1]] == modes
    assert [taken.by_code[x] for x in joined.actions] == modes[:8][::-1] + modes[8:][::-1]


def test_unlike_datasets_are_not_joined():
    arrays = walk(LENGTHS, ENDINGS)
    for other, message in [
        (arrays | {"observations": arrays["observations"][:, :1]}, r"shape is \(2,\) in arrays"),
        (without(arrays, "rewards"), "having rewards"),
        (arrays | {"actions": arrays["actions"] > 0, "discrete": True}, "discrete"),
        (arrays | {"limit": "observations[0] <= 100"}, "limits"),
    ]:
        with pytest.raises(OffrlError, match=message):
            Dataset.concatenate([logs(), Dataset.from_arrays(**other)])
    frame = pl.DataFrame({"a": np.arange(8.0), "b": np.arange(8.0) ** 2, "u": np.arange(8.0) / 3})
    ab, ba = (
        offrl.import_table(frame, observations=x, actions="u", reward="a") for x in ("a,b", "b,a")
    )
    with pytest.raises(OffrlError, match="observation columns"):
        Dataset.concatenate([ab, ba])


def test_relabelling_leaves_the_original_as_it_was():
    data = logs()
    moved = data.relabel(lambda x: (x.next_observations - x.observations)[:, 0])
    assert 0.005 <= moved.rewards.min() <= moved.rewards.max() <= 0.01
    assert data.relabel(2 * data.rewards).returns == pytest.approx(2 * data.returns)

    def in_place(steps):
        steps.rewards[:] = 0

    with pytest.raises(ValueError, match="read-only"):
        data.relabel(in_place)
    assert data.content_hash == logs().content_hash
    with pytest.raises(OffrlError, match="one reward for each of the 20 steps"):
        data.relabel(data.returns)
    with pytest.raises(OffrlError, match="no next observation there"):
        logs(with_next=False).relabel(lambda steps: steps.next_observations[:, 0])


def test_what_is_saved_opens_whole_here_and_in_minari(tmp_path):
    recorded = offrl.load_dataset("hopper-medium:2k")
    for number, data in enumerate([logs(False), table(["a", "b"] * 4), recorded.select([1, 0])]):
        saved = data.save(tmp_path / f"saved-v{number}")
        opened = offrl.load_dataset(saved.source)
        assert (opened.content_hash, opened.origin) == (data.content_hash, saved.origin)
        episodes = minari.MinariDataset(tmp_path / f"saved-v{number}" / "data")
        assert [each.rewards.sum() for each in episodes] == pytest.approx(data.returns)
    assert opened.origin.env == recorded.origin.env
    with pytest.raises(OffrlError, match="exists already"):
        logs().save(saved.source)
