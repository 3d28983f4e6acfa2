"""The one sampler, against a plain loop over episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import walk

import offrl
from offrl.data.buffer import Buffer
from offrl.data.scaling import Scaling
from offrl.data.segments import n_step, segments

LENGTHS = [5, 1, 7]


def buffer_of(weights=None, held_out=None):
    arrays = walk(LENGTHS, "too", with_next=True)
    data = offrl.Dataset.from_arrays(**arrays)
    weights = np.ones(data.steps, bool) if weights is None else weights
    rewards = 1.0 + np.arange(data.steps)
    return Buffer.build(data, Scaling.fit(data), rewards, weights, held_out=held_out)


@pytest.mark.parametrize("offsets", [[0], [-2, -1, 0], [0, 1, 2, 3], [-1, 0, 1]])
@pytest.mark.parametrize("held", [None, 9])
def test_a_segment_never_leaves_its_episode_or_crosses_a_held_out_row(offsets, held):
    anchors = np.setdiff1d(np.arange(13), [held or -1])
    buffer = buffer_of(held_out=held and np.arange(13) == held)
    found = segments(buffer, jnp.array(anchors), jnp.array(offsets))
    pieces = np.repeat([0, 1, 2], LENGTHS) + (np.arange(13) > (held or 13))
    for anchor, mask, rewards in zip(anchors, found.mask, found.rewards, strict=True):
        rows = anchor + np.array(offsets)
        kept = [0 <= n < 13 and n != held and pieces[n] == pieces[anchor] for n in rows]
        assert mask.tolist() == kept
        assert rewards.tolist() == ((rows + 1) * kept).tolist()


def test_an_n_step_return_stops_at_an_ending_and_bootstraps_at_a_time_limit():
    buffer = buffer_of()
    found = n_step(segments(buffer, jnp.array([0, 3, 11]), jnp.arange(3)), 0.5)
    assert found.rewards.tolist() == [1 + 2 / 2 + 3 / 4, 4 + 5 / 2, 12 + 13 / 2]
    assert (0.5 * (1 - found.terminals)).tolist() == [1 / 8, 0, 1 / 4]
    reached = buffer.at(jnp.array([2, 4, 12])).next_observations
    np.testing.assert_array_equal(found.next_observations, reached)


def test_rows_are_drawn_by_their_weights():
    weights = np.array([0, 1, 2, 0, 5, 0, 0, 0, 0, 0, 0, 2, 0.0])
    rows = buffer_of(weights).draw(20_000, jax.random.key(0))
    shares = np.bincount(rows, minlength=13) / 20_000
    np.testing.assert_allclose(shares, weights / 10, atol=0.01)
    assert not shares[weights == 0].any()
