import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import episodic_trainer as et


def in_order(rows):
    return et.OfflineRows(np.array(rows), shuffle=False)


def test_interleaving_deals_two_batches_from_one_of_each():
    mixer = et.Mixer(in_order([1, 2, 3]), in_order([4, 5, 6]), et.Interleaved())
    assert [mixer.sample(3).tolist() for _ in range(2)] == [[1, 3, 5], [2, 4, 6]]


def test_a_fixed_ratio_holds_in_every_batch():
    mixer = et.Mixer(in_order([-1]), in_order([1]), et.FixedRatio(3))
    assert mixer.sample_with_info(8, n_steps=5).data.tolist() == [[-1] * 2 + [1] * 6] * 5
    with pytest.raises(et.UsageError, match='multiple of 4'):
        mixer.sample(6)


def test_whole_batches_come_with_their_probability():
    mixer = et.Mixer(in_order([1]), in_order([0]), et.WholeBatches(0.2), seed=0)
    share = mixer.sample_with_info(4, n_steps=5000).data.mean(axis=1)
    assert set(share) == {0, 1}
    assert share.mean() == pytest.approx(0.2, abs=0.02)


@given(
    st.sampled_from([et.Interleaved(), et.FixedRatio(2), et.WholeBatches(0.5)]),
    st.lists(st.integers(1, 5), min_size=1, max_size=8),
)
def test_no_drawn_row_is_dropped_even_across_a_restore(mixing, requests):
    sources = in_order(-np.arange(1, 999)), in_order(np.arange(1, 999))
    mixer, delivered = et.Mixer(*sources, mixing, seed=0), []
    for n_steps in [*requests, 2 - sum(requests) % 2]:
        delivered += mixer.sample_with_info(3, n_steps=n_steps).data.ravel().tolist()
        state, mixer = mixer.get_state(), et.Mixer(*sources, mixing)
        mixer.set_state(state)
    first_undrawn = [source.sample(1)[0] for source in sources]
    assert sorted(delivered) == [*range(first_undrawn[0] + 1, 0), *range(1, first_undrawn[1])]


def test_priorities_go_back_to_the_source_of_each_row():
    buffers = [et.UniformReplayBuffer(None, 9, priority_exponent=0) for _ in range(2)]
    buffers[0].add(np.array([10, 20]))  # The two buffers' own keys are the same.
    buffers[1].add(np.array([30, 40]))
    mixer = et.Mixer(*buffers, seed=0)
    info, rows = mixer.sample_with_info(64)
    mixer.update_priorities(info.key, rows)
    for buffer in buffers:
        info, rows = buffer.sample_with_info(64)
        np.testing.assert_array_equal(info.priority, rows)


def test_offline_demonstrations_keep_weights_of_one_beside_prioritized_rows():
    replay = et.UniformReplayBuffer(None, 9, priority_exponent=1)
    replay.add(np.array([1, 9]))
    mixer = et.Mixer(in_order([0]), replay, seed=0)
    info, rows = mixer.sample_with_info(200)
    mixer.update_priorities(info.key, rows)
    info, rows = mixer.sample_with_info(2000)
    weights = dict(zip(rows.tolist(), et.importance_weights(info, 1.0).tolist(), strict=True))
    assert weights == pytest.approx({0: 1, 1: 1, 9: 1 / 9})


@pytest.mark.parametrize(('shared', 'learner'), [(True, [1, 2]), (False, [3, 4])])
def test_adversarial_batches(shared, learner):
    sample = et.Mixer(in_order([-1, -2]), in_order([1, 2, 3, 4])).sample_adversarial(2, shared=shared)
    assert [part.data.tolist() for part in sample] == [[1, 2], learner, [-1, -2]]


def test_wrong_sources_are_refused():
    with pytest.raises(et.UsageError, match='demonstration set is empty'):
        et.Mixer(et.UniformReplayBuffer(None, 9), in_order([1]))
    with pytest.raises(et.UsageError, match='same shapes'):
        et.Mixer(in_order([[1, 2]]), in_order([1])).sample(2)
