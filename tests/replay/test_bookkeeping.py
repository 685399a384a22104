"""The buffer at sizes that reach its bulk evictions, deep sum trees and moving queues; and its state."""

import collections
import pathlib
import tracemalloc
import zlib

import numpy as np
import pytest

import episodic_trainer as et

NUMBER = et.TensorSignature((), np.int64)


def held(buffer):
    return sorted(np.concatenate(list(buffer.scan(10**6))).tolist())


def random_adds(seed, n_adds, longest, widths):
    rng, first = np.random.default_rng(seed), 0
    for _ in range(n_adds):
        rows = np.arange(first, first := first + int(rng.integers(1, longest)))
        yield rows, [int(width * rng.random() ** 2) for width in widths]


def chi_square_score(counts, probabilities):
    """Returns how many standard deviations the counts lie from what the probabilities expect."""
    expected = counts.sum() * probabilities
    return (((counts - expected) ** 2 / expected).sum() - len(counts)) / np.sqrt(2 * len(counts))


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
@pytest.mark.parametrize('widths', [(12,), (2, 20), (3, 3, 4)])
def test_adding_rows_together_evicts_what_adding_them_singly_does(widths, eviction):
    together, singly = (
        et.HierarchicalReplayBuffer(NUMBER, 300, len(widths), eviction=eviction) for _ in range(2)
    )
    for rows, path in random_adds(0, 80, 90, widths):
        together.add(rows, path)
        for row in rows:
            singly.add([row], path)
        assert held(together) == held(singly)
        assert list(together.bucket_sizes().items()) == list(singly.bucket_sizes().items())


def test_leaves_of_many_different_probabilities_are_drawn_in_proportion():
    buffer, probabilities = et.HierarchicalReplayBuffer(NUMBER, 10**4, 2, seed=0), []
    for n_leaves in range(1, 21):
        for leaf in range(n_leaves):
            buffer.add(len(probabilities) + np.arange(1 + leaf % 3), [n_leaves, leaf])
            probabilities += [1 / 20 / n_leaves / (1 + leaf % 3)] * (1 + leaf % 3)
    assert abs(chi_square_score(np.bincount(buffer.sample(400_000)), np.array(probabilities))) < 4


def test_priorities_are_followed_in_leaves_of_every_depth_after_churn():
    buffer = et.HierarchicalReplayBuffer(NUMBER, 6000, 1, seed=0, priority_exponent=0.5, eviction='oldest')
    leaf_of, priority = [], {}
    sizes = [(0, 700)] * 20 + [(1, 300), (2, 17), (3, 1), (0, 700), (1, 3)]
    for leaf, size in sizes:
        rows = len(leaf_of) + np.arange(size)
        priority |= dict.fromkeys(rows.tolist(), max(priority.values(), default=1))
        leaf_of += [leaf] * size
        buffer.add(rows, [leaf])
        info, drawn = buffer.sample_with_info(1500)
        buffer.update_priorities(info.key, 1 + drawn % 9)
        priority |= {row: 1 + row % 9 for row in drawn.tolist()}
    rows = np.array(held(buffer))
    masses, leaves = np.sqrt([priority[row] for row in rows]), np.array(leaf_of)[rows]
    within = masses / np.bincount(leaves, masses)[leaves]
    info, drawn = buffer.sample_with_info(500_000)
    np.testing.assert_allclose(info.probability, within[drawn - rows[0]], rtol=1e-12)
    assert abs(chi_square_score(np.bincount(drawn - rows[0]), within / 4)) < 4


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
@pytest.mark.parametrize('exponent', [None, 0.7])
def test_a_buffer_restored_over_and_over_draws_exactly_what_the_original_does(exponent, eviction):
    def build():
        return et.HierarchicalReplayBuffer(NUMBER, 3001, 2, 0, eviction=eviction, priority_exponent=exponent)

    buffers = [build(), build()]
    for step, (rows, path) in enumerate(random_adds(1, 150, 400, (2, 5))):
        if step % 7 == 0:
            state, buffers[1] = buffers[1].get_state(), build()
            buffers[1].set_state(state)
        samples = []
        for buffer in buffers:
            buffer.add(rows, path)
            samples.append(buffer.sample_with_info(50))
            if exponent:
                buffer.update_priorities(samples[-1].info.key, np.sin(samples[-1].data) ** 2)
        np.testing.assert_equal(*samples)
    np.testing.assert_equal(*(buffer.get_state() for buffer in buffers))


@pytest.mark.parametrize('exponent', [None, 1])
def test_a_buffer_saved_in_format_version_1_restores(exponent):
    """It had rows 0 to 14, each with its number as its priority, and had evicted the first three."""
    buffer = et.HierarchicalReplayBuffer(NUMBER, 12, 2, priority_exponent=exponent)
    buffer.restore(pathlib.Path(__file__).parent / 'fixtures' / 'version_1.ckpt')
    assert buffer.bucket_sizes() == {('a', 0): 7, ('a', 1): 3, ('b', 0): 2}
    info, rows = buffer.sample_with_info(2000)
    assert set(info.key[rows == 13]) == {55834574849}
    assert info.probability[rows == 8][0] == pytest.approx(8 / 15 if exponent else 1 / 2)
    buffer.add([15, 16], ['a', 0])
    assert (held(buffer), buffer.n_added) == (list(range(5, 17)), 17)


def test_a_state_from_a_later_version_is_refused():
    buffer = et.UniformReplayBuffer(NUMBER, 4)
    with pytest.raises(et.UsageError, match='version 99'):
        buffer.set_state(buffer.get_state() | {'version': 99})


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
def test_rows_are_still_numbered_rightly_after_four_billion(eviction):
    buffer = et.HierarchicalReplayBuffer(NUMBER, 6, 1, seed=0, priority_exponent=1, eviction=eviction)
    buffer.add([0, 1], ['a'])
    buffer.set_state(buffer.get_state() | {'n_added': 2**32 - 2})
    info, rows = buffer.sample_with_info(50)
    buffer.add([2, 3, 4, 5], ['b'])
    assert sorted(*buffer.scan(9, since=2**32 - 1)) == [3, 4, 5]
    buffer.update_priorities(info.key[rows == 1], 7)
    buffer.add([6], ['b'])
    info, rows = buffer.sample_with_info(500)
    assert set(info.priority[rows == 1]) == {7}
    assert held(buffer) == ([0, 1, 3, 4, 5, 6] if eviction == 'fullest' else [1, 2, 3, 4, 5, 6])


def test_growing_never_holds_the_rows_twice():
    buffer, rows = et.UniformReplayBuffer(et.TensorSignature((1000,)), 1000), np.ones((10, 1000), np.float32)
    tracemalloc.start()
    for _ in range(100):
        buffer.add(rows)
        buffer.sample(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * 1000 * buffer.row_bytes


def test_the_state_copies_no_rows():
    buffer = et.UniformReplayBuffer(et.TensorSignature((1000,)), 1000)
    buffer.add(np.ones((1000, 1000), np.float32))
    tracemalloc.start()
    buffer.get_state()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.01 * 1000 * buffer.row_bytes


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
@pytest.mark.parametrize('widths', [(), (2, 10), (2, 100)])
def test_a_full_buffer_never_takes_over_16_bytes_a_row_beyond_the_rows(widths, eviction):
    capacity, extras = 2**15 + 1, collections.deque(maxlen=200)
    adds = list(random_adds(2, 500, 600, widths))
    tracemalloc.start()
    buffer = et.HierarchicalReplayBuffer(NUMBER, capacity, len(widths), eviction=eviction)
    for rows, path in adds:
        buffer.add(rows, path)
        extras.append(tracemalloc.get_traced_memory()[0] / capacity - buffer.row_bytes)
    tracemalloc.stop()
    assert max(extras) <= 16


@pytest.mark.parametrize('shape', [(0,), (3,), (20, 20)])
def test_rows_of_any_size_and_memory_order_come_back_as_they_were(shape):
    rows = np.random.default_rng(0).normal(size=(*shape[::-1], 10)).astype(np.float32).T
    buffer = et.UniformReplayBuffer({'x': et.TensorSignature(shape), 'number': NUMBER}, 8, seed=0)
    buffer.add({'x': rows[:5], 'number': np.arange(5, dtype='>i8')})
    buffer.add({'x': rows[:4:-1], 'number': np.arange(10)[:4:-1]})
    sample = buffer.sample(100)
    np.testing.assert_array_equal(sample['x'], rows[sample['number']])


@pytest.mark.parametrize(
    ('eviction', 'exponent', 'checksum'),
    [
        ('fullest', None, 1062692797),
        ('fullest', 0.6, 2321930518),
        ('oldest', None, 214981680),
        ('oldest', 0.6, 1063820101),
    ],
)
def test_a_seed_draws_what_it_did_before_the_buffer_was_compiled(eviction, exponent, checksum):
    buffer = et.HierarchicalReplayBuffer(NUMBER, 3000, 2, 0, eviction=eviction, priority_exponent=exponent)
    total = 0
    for rows, path in random_adds(3, 60, 700, (2, 5)):
        buffer.add(rows, path)
        info, drawn = buffer.sample_with_info(40)
        if exponent:
            buffer.update_priorities(info.key, drawn % 5)
        total = zlib.crc32(drawn.astype('<i8'), total)
    assert total == checksum


@pytest.mark.parametrize(
    ('name', 'spoil'),
    [
        ('slots', lambda slots: slots + 10**6),
        ('slots', lambda slots: slots - 1),
        ('slots', lambda slots: slots // 2),
        ('slots', lambda slots: slots[1:]),
        ('counts', lambda counts: counts + np.array([-30, 30])),
        ('counts', lambda counts: counts + 1),
        ('born', lambda born: born * 0),
        ('paths', lambda paths: paths[:1] * 2),
        ('paths', lambda paths: [(), paths[1]]),
        ('n_added', lambda _: 3),
        ('priority', lambda priority: priority[1:]),
        ('priority', lambda priority: priority * np.nan),
        ('largest_priority', lambda _: -1.0),
        ('segments', lambda segments: segments << 20),
        ('segments', lambda segments: segments + np.array([0, 40])),
        ('segments', lambda segments: segments * np.array([1, 0])),
        ('columns', lambda columns: [columns[0][1:]]),
    ],
)
def test_a_state_that_does_not_add_up_is_refused_and_changes_nothing(name, spoil):
    buffer = et.HierarchicalReplayBuffer(NUMBER, 99, 1, priority_exponent=1)
    buffer.add(np.arange(20), ['a'])
    buffer.add(np.arange(20, 60), ['b'])
    state = buffer.get_state()
    with pytest.raises(et.DataError, match='damaged'):
        buffer.set_state(state | {name: spoil(state[name])})
    np.testing.assert_equal(buffer.get_state(), state)


def test_keys_of_no_row_are_ignored():
    buffer = et.UniformReplayBuffer(NUMBER, 99, priority_exponent=1)
    buffer.add([0, 1])
    buffer.update_priorities([-1, -(2**63), 2, 50, 2**31 - 1, 2**31, 2**63 - 1], 9)
    assert set(buffer.sample_with_info(50).info.priority) == {1}


@pytest.mark.parametrize('kind', [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_draw_takes_its_numbers_from_any_generator(kind):
    buffer = et.UniformReplayBuffer(NUMBER, 1000)
    buffer.add(np.arange(1000))
    ours, theirs = np.random.Generator(kind(0)), np.random.Generator(kind(0))
    np.testing.assert_array_equal(buffer.draw_rows(2, 5, ours), (1000 * theirs.random(10)).astype(int))
    assert ours.random() == theirs.random()


def test_n_added_may_be_raised_but_gives_no_number_twice():
    buffer = et.UniformReplayBuffer(NUMBER, 9)
    buffer.n_added = 0
    buffer.add([0, 1])
    buffer.n_added += 10
    buffer.add([12])
    with pytest.raises(et.UsageError, match='at least 13'):
        buffer.n_added = 0
    assert [part.tolist() for part in buffer.scan(9, since=12)] == [[12]]
