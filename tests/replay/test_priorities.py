import numpy as np
import pytest

import episodic_trainer as et

NUMBER = et.TensorSignature((), np.int64)


def keys_of(buffer):
    info, rows = buffer.sample_with_info(500)
    return dict(zip(rows.tolist(), info.key.tolist(), strict=True))


def test_an_update_for_an_evicted_row_misses_the_row_in_its_slot():
    buffer = et.UniformReplayBuffer(NUMBER, 2, 0, priority_exponent=1)
    buffer.add([0, 1])
    key = keys_of(buffer)[0]
    buffer.add([2])
    buffer.update_priorities([key], [100])
    buffer.add([3])
    info, rows = buffer.sample_with_info(100)
    assert (set(rows), set(info.priority)) == ({2, 3}, {1})


def test_a_new_row_gets_the_largest_priority_seen():
    buffer = et.UniformReplayBuffer(NUMBER, 9, 0, priority_exponent=0.5)
    buffer.add([0])
    buffer.update_priorities([keys_of(buffer)[0]], [16])
    buffer.add([1])
    assert buffer.sample(20_000).mean() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize('small', [1e-3, 0])
def test_a_huge_priority_leaves_no_trace(small):
    buffer = et.UniformReplayBuffer(NUMBER, 8, 0, priority_exponent=1)
    buffer.add([0, 1, 2])
    keys = keys_of(buffer)
    buffer.update_priorities([keys[1]], [1e9])
    buffer.update_priorities(list(keys.values()), [small] * 3)
    info, rows = buffer.sample_with_info(30_000)
    np.testing.assert_allclose(np.bincount(rows) / len(rows), [1 / 3] * 3, atol=0.01)
    np.testing.assert_allclose(et.importance_weights(info, 1.0), 1)


def test_importance_weights_undo_priorities_but_not_the_hierarchy():
    buffer = et.HierarchicalReplayBuffer(NUMBER, 99, 1, 0, priority_exponent=1)
    buffer.add([0], ['rare'])
    buffer.add([1, 2, 3, 4], ['common'])
    keys = keys_of(buffer)
    buffer.update_priorities([keys[0], keys[1]], [1000, 9])
    info, rows = buffer.sample_with_info(100_000)
    np.testing.assert_allclose(
        np.bincount(rows) / len(rows), [1 / 2, 9 / 24, 1 / 24, 1 / 24, 1 / 24], atol=0.01
    )
    weighted = np.bincount(rows, et.importance_weights(info, 1.0))
    np.testing.assert_allclose(weighted / weighted.sum(), [1 / 2, 1 / 8, 1 / 8, 1 / 8, 1 / 8], atol=0.01)


@pytest.mark.parametrize('priorities', [[-1], [np.nan], [np.inf], [1, 2]])
def test_bad_priorities_are_refused(priorities):
    buffer = et.UniformReplayBuffer(NUMBER, 8, priority_exponent=1)
    buffer.add([0])
    with pytest.raises(et.UsageError, match='riorities'):
        buffer.update_priorities([keys_of(buffer)[0]], priorities)
    assert buffer.sample_with_info(1).info.priority == 1


def test_a_uniform_buffer_refuses_priorities():
    with pytest.raises(et.UsageError, match='priority_exponent'):
        et.UniformReplayBuffer(NUMBER, 8).update_priorities([0], [1])


def test_linear_schedule():
    assert [et.LinearSchedule(0.4, 1, 10)(step) for step in (0, 5, 10, 99)] == pytest.approx([0.4, 0.7, 1, 1])


@pytest.mark.parametrize('beta', [0, 0.4, -1])
def test_importance_weights_are_scaled_by_batch_and_by_source(beta):
    rng = np.random.default_rng(0)
    keys, chances = np.array([[0, -1, 5, -9], [1, 2, 3, 4]]), rng.random((4, 2)).T
    weights = (7 * chances) ** -beta
    for group in (weights[0, ::2], weights[0, 1::2], weights[1]):
        group /= group.max()
    np.testing.assert_allclose(et.importance_weights(et.SampleInfo(keys, chances, 7, 1), beta), weights, 1e-6)
