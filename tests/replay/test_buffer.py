import collections
import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import episodic_trainer as et

NUMBER = et.TensorSignature((), np.int64)


def held(buffer):
    return sorted(np.concatenate([[], *buffer.scan(1000)]).astype(int).tolist())


def shares(rows):
    return {key: count / len(rows) for key, count in collections.Counter(rows.tolist()).items()}


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
def test_one_add_beyond_the_capacity_keeps_its_last_rows(eviction):
    buffer = et.UniformReplayBuffer(NUMBER, 4, seed=0, eviction=eviction)
    buffer.add(np.arange(9))
    assert held(buffer) == [5, 6, 7, 8]
    assert set(buffer.sample(200)) == {5, 6, 7, 8}


def test_capacity_counts_rows_not_episodes():
    buffer = et.UniformReplayBuffer(NUMBER, 10)
    numbers = itertools.count()
    for length in [1] * 10 + [5] * 10:
        buffer.add([next(numbers) for _ in range(length)])
        assert len(buffer) <= 10
    assert held(buffer) == list(range(50, 60))


def test_a_flood_of_failures_leaves_the_successes_half_of_the_draws():
    buffer = et.HierarchicalReplayBuffer(NUMBER, 100, 1, seed=0)
    buffer.add([-1, -2, -3], [True])
    for start in range(0, 10_000, 40):
        buffer.add(np.arange(start, start + 40), [False])
    assert held(buffer) == [-3, -2, -1, *range(9903, 10_000)]
    assert np.mean(buffer.sample(20_000) < 0) == pytest.approx(0.5, abs=0.015)


def test_failures_spread_over_many_levels_do_not_evict_the_successes():
    buffer = et.HierarchicalReplayBuffer(NUMBER, 100, 2)
    buffer.add([-1, -2, -3], [True, 0])
    for level in range(10_000):
        buffer.add([level], [False, level])
    assert held(buffer) == [-3, -2, -1, *range(9903, 10_000)]
    assert len(buffer.bucket_sizes()) == 98


def test_siblings_are_equally_likely_whatever_their_sizes():
    buffer = et.HierarchicalReplayBuffer(NUMBER, 1000, 2, seed=0)
    for number, (path, size) in enumerate({('a', 'x'): 500, ('a', 'y'): 1, ('b', 'x'): 20}.items()):
        buffer.add(np.full(size, number), path)
    assert shares(buffer.sample(40_000)) == pytest.approx({0: 0.25, 1: 0.25, 2: 0.5}, abs=0.01)


def test_numpy_and_python_keys_share_a_bucket():
    buffer = et.HierarchicalReplayBuffer(NUMBER, 10, 2)
    buffer.add([0], [True, 7])
    buffer.add([1], [np.True_, np.int64(7)])
    assert buffer.bucket_sizes() == {(True, 7): 2}


@pytest.mark.parametrize(
    ('rows', 'buckets', 'message'),
    [
        ({'a': [1], 'b': [[1, 2]]}, [np.nan], 'NaN'),
        ({'a': [1], 'b': [[1, 2]]}, [], 'list of 1 keys'),
        ({'a': [1], 'b': [[1, 2]]}, [object()], 'bucket key'),
        ({'a': [1]}, [0], "lacks the key 'b'"),
        ({'a': [1], 'b': [[1, 2]], 'c': [1]}, [0], "extra key 'c'"),
        ({'a': [1, 2], 'b': [[1, 2]]}, [0], r"rows\['a'\] has 2, rows\['b'\] has 1"),
        ({'a': [1], 'b': [[1]]}, [0], r"rows\['b'\] has shape \(1, 1\).*\(1, 2\)"),
        ({'a': [1], 'b': [[0.7, 2]]}, [0], r"rows\['b'\] holds 0.7.*uint8"),
        ({'a': [1], 'b': [[300, 2]]}, [0], r"rows\['b'\] holds 300.*uint8"),
    ],
)
def test_a_refused_add_changes_nothing(rows, buckets, message):
    buffer = et.HierarchicalReplayBuffer({'a': NUMBER, 'b': et.TensorSignature((2,), np.uint8)}, 1, 1)
    buffer.add({'b': [[3, 4]], 'a': [9]}, ['kept'])
    with pytest.raises(et.UsageError, match=message):
        buffer.add(rows, buckets)
    assert buffer.bucket_sizes() == {('kept',): 1}
    sample = buffer.sample(1)
    assert (sample['a'].tolist(), sample['b'].tolist(), sample['b'].dtype) == ([9], [[3, 4]], np.uint8)


def test_sampling_an_empty_buffer_says_so():
    with pytest.raises(et.UsageError, match='empty'):
        et.UniformReplayBuffer(NUMBER, 4).sample(1)


def test_the_buffer_shares_no_memory_with_its_caller():
    buffer = et.UniformReplayBuffer(NUMBER, 4)
    rows = np.array([1, 2])
    buffer.add(rows)
    rows[:] = 0
    buffer.sample(8)[:] = 0
    assert held(buffer) == [1, 2]


@pytest.mark.parametrize('eviction', ['fullest', 'oldest'])
@pytest.mark.parametrize('n_rows', [5, 10])
def test_a_buffer_saved_exactly_full_evicts_its_oldest_next(tmp_path, n_rows, eviction):
    buffer, restored = (et.UniformReplayBuffer(NUMBER, 5, eviction=eviction) for _ in range(2))
    buffer.add(np.arange(n_rows))
    buffer.save(tmp_path / 'buffer')
    restored.restore(tmp_path / 'buffer')
    assert len(restored) == 5
    restored.add([n_rows])
    assert held(restored) == list(range(n_rows - 4, n_rows + 1))


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [((NUMBER, 2, 0), '3 rows'), ((NUMBER, 9, 1), '0 levels'), ((et.TensorSignature((2,)), 9, 0), 'int64')],
)
def test_restoring_into_a_buffer_that_does_not_fit_is_refused(tmp_path, arguments, message):
    saved = et.UniformReplayBuffer(NUMBER, 9)
    saved.add([1, 2, 3])
    saved.save(tmp_path)
    with pytest.raises(et.UsageError, match=message):
        et.HierarchicalReplayBuffer(*arguments).restore(tmp_path)


def test_memory_is_taken_as_rows_arrive():
    tracemalloc.start()
    buffer = et.UniformReplayBuffer(et.TensorSignature((84, 84, 4), np.uint8), 10**9)
    buffer.add(np.ones((10, 84, 84, 4), np.uint8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 10 * 84 * 84 * 4


class ListModel:
    """The rules of the buffer, one row at a time, on a list of (path, number) from oldest to newest."""

    def __init__(self, capacity, eviction):
        self.capacity, self.eviction = capacity, eviction
        self.rows, self.changed, self.clock = [], {}, itertools.count()

    def touch(self, path):
        for depth in range(len(path)):
            self.changed[path[: depth + 1]] = next(self.clock)

    def add(self, path, number):
        self.rows.append((path, number))
        self.touch(path)
        if len(self.rows) > self.capacity:
            rows = self.rows
            for depth in range(1, len(path) + 1 if self.eviction == 'fullest' else 0):
                counts = collections.Counter(row[0][:depth] for row in rows)
                fullest = max(counts, key=lambda prefix: (counts[prefix], -self.changed[prefix]))
                rows = [row for row in rows if row[0][:depth] == fullest]
            self.touch(rows[0][0])
            self.rows.remove(rows[0])

    def probabilities(self, mass):
        result = {}
        for path, number in self.rows:
            result[number] = mass[number] / sum(mass[n] for p, n in self.rows if p == path)
            for depth in range(len(path)):
                result[number] /= len({p[depth] for p, _ in self.rows if p[:depth] == path[:depth]})
        return result


@settings(max_examples=200)
@given(
    capacity=st.integers(1, 24),
    depth=st.integers(0, 3),
    eviction=st.sampled_from(['fullest', 'oldest']),
    exponent=st.sampled_from([None, 0.5]),
    adds=st.lists(
        st.tuples(st.tuples(*[st.integers(0, 2)] * 3), st.integers(1, 30)), min_size=1, max_size=20
    ),
    reload_at=st.integers(0, 20),
)
def test_the_buffer_matches_a_list_model(capacity, depth, eviction, exponent, adds, reload_at):
    def build(seed):
        options = {'eviction': eviction, 'priority_exponent': exponent}
        return et.HierarchicalReplayBuffer(NUMBER, capacity, depth, seed, **options)

    buffers, model = [build(0)], ListModel(capacity, eviction)
    numbers, priority, largest = itertools.count(), {}, 1
    for step, (path, n) in enumerate(adds):
        if step == reload_at:
            buffers.append(build(1))
            buffers[1].set_state(buffers[0].get_state())
        rows = [next(numbers) for _ in range(n)]
        for number in rows:
            model.add(path[:depth], number)
            priority[number] = largest
        drawn = []
        for buffer in buffers:
            buffer.add(rows, path[:depth])
            assert held(buffer) == [number for _, number in model.rows]
            assert buffer.bucket_sizes() == collections.Counter(path for path, _ in model.rows)
            drawn.append(buffer.sample_with_info(3))
            if exponent:
                buffer.update_priorities(drawn[-1].info.key, 1 + drawn[-1].data % 7)
        np.testing.assert_equal(drawn[0], drawn[-1])
        if exponent:
            priority.update({number: 1 + number % 7 for number in drawn[0].data.tolist()})
            largest = max(largest, *priority.values())

    mass = {number: value ** (exponent or 0) for number, value in priority.items()}
    info, rows = buffers[-1].sample_with_info(20_000)
    seen = shares(rows)
    expected = model.probabilities(mass)
    assert {number: seen.get(number, 0) for number in {*seen, *expected}} == pytest.approx(expected, abs=0.02)
    path_of = {number: path for path, number in model.rows}
    for number, probability, size in zip(rows[:20], info.probability, info.table_size, strict=False):
        leaf = [n for n, path in path_of.items() if path == path_of[number]]
        assert (size, probability) == (len(leaf), pytest.approx(mass[number] / sum(mass[n] for n in leaf)))


IMAGE = {'image': et.TensorSignature((16, 16, 3), np.uint8), 'number': NUMBER}


def images(numbers):
    pixels = np.asarray(numbers)[:, None, None, None] + np.arange(16)[:, None, None] + np.zeros((16, 3), int)
    return {'image': pixels % 256, 'number': numbers}


@pytest.mark.parametrize('source', ['memory', 'disk', 'spilling', 'lz4'])
@pytest.mark.parametrize('destination', ['memory', 'disk', 'lz4'])
def test_every_kind_of_storage_draws_alike_and_restores_from_any_other(tmp_path, source, destination):
    options = {
        'memory': {},
        'disk': {'directory': tmp_path / 'rows'},
        'spilling': {'directory': tmp_path / 'rows', 'memory_limit': 20_000},
        'lz4': {'compression': 'lz4'},
    }
    buffers = [et.UniformReplayBuffer(IMAGE, 50, 0, **options[kind]) for kind in ('memory', source)]
    for start in range(0, 70, 7):
        for buffer in buffers:
            buffer.add(images(np.arange(start, start + 7)))
    buffers[1].save(tmp_path / 'saved')
    buffers.append(et.UniformReplayBuffer(IMAGE, 50, **options[destination]))
    buffers[2].restore(tmp_path / 'saved')
    expected = buffers[0].sample(300)
    np.testing.assert_equal(expected, images(expected['number']))
    for buffer in buffers[1:]:
        np.testing.assert_equal(buffer.sample(300), expected)


@pytest.mark.parametrize('kind', ['disk', 'lz4'])
def test_rows_on_disk_or_compressed_take_little_memory(tmp_path, kind):
    rows = {'image': np.ones((1000, 16, 16, 3), np.uint8), 'number': np.arange(1000)}
    options = {'directory': tmp_path} if kind == 'disk' else {'compression': 'lz4'}
    buffer = et.UniformReplayBuffer(IMAGE, 10**6, **options)
    tracemalloc.start()
    for _ in range(10):
        buffer.add(rows)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert taken < 0.25 * len(buffer) * buffer.row_bytes


def test_scratch_files_of_dead_buffers_go_and_those_of_live_ones_stay(tmp_path):
    (tmp_path / 'rows-killed.scratch').write_bytes(b'left behind')
    (tmp_path / 'notes.txt').write_text('mine')
    first, second = (et.UniformReplayBuffer(NUMBER, 9, directory=tmp_path) for _ in range(2))
    first.add([1])
    second.add([2])
    assert (held(first), held(second), len(list(tmp_path.iterdir()))) == ([1], [2], 3)
    del first, second
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ['notes.txt']


def test_rows_stay_whole_while_another_thread_adds():
    buffer = et.HierarchicalReplayBuffer(IMAGE, 64, 1)
    buffer.add(images([0]), [0])
    adder = threading.Thread(
        target=lambda: [buffer.add(images(n + np.arange(5)), [n % 9]) for n in range(300)]
    )
    adder.start()
    while adder.is_alive():
        sample = buffer.sample(16)
        np.testing.assert_equal(sample, images(sample['number']))
    assert len(buffer) == 64
