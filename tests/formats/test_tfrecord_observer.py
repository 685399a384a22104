import collections
import sys

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.read import read_episodes
from episodic_trainer.formats.tfrecord import protos, record_files
from episodic_trainer.formats.tfrecord_observer import TFRecordObserver, read_records, read_signature

Pair = collections.namedtuple('Pair', 'right left')
DISTANCES = (TensorSignature((2,)), TensorSignature((2,)), TensorSignature((), np.uint8))

signatures = st.recursive(
    st.builds(
        TensorSignature,
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
        st.sampled_from(sorted(protos.DTYPE_NUMBERS)),
    ),
    lambda children: st.one_of(
        st.dictionaries(st.text('abé _.', min_size=1, max_size=3), children, min_size=1, max_size=3),
        st.lists(children, min_size=1, max_size=3),
        st.tuples(children, st.just(()), children),
        st.builds(Pair, children, children),
    ),
    max_leaves=6,
)


@hypothesis.settings(max_examples=100)
@hypothesis.given(signatures, st.integers(0, 3), st.data())
def test_any_pytree_comes_back_bit_for_bit(tmp_path, signature, count, data):
    rows = pytree.tree_map(lambda leaf: data.draw(arrays.arrays(leaf.dtype, (count, *leaf.shape))), signature)
    path = tmp_path / 'any.tfrecord'
    with TFRecordObserver(path, signature, overwrite=True) as observer:
        observer(rows)
        for index in range(count):
            observer.write(pytree.take(rows, index))
    assert read_signature(path) == signature
    records = list(read_records(path))
    assert len(records) == observer.n_records == 2 * count
    for index, record in enumerate(records):
        expected = pytree.named_leaves(pytree.take(rows, index % count))
        assert pytree.named_leaves(record).keys() == expected.keys()
        for name, leaf in pytree.named_leaves(record).items():
            assert (leaf.dtype, leaf.shape) == (expected[name].dtype, expected[name].shape)
            np.testing.assert_array_equal(leaf, expected[name])


def test_n_values_is_kept(tmp_path):
    signature = {'move': TensorSignature((), np.uint8, n_values=9), 'count': TensorSignature((), np.int64)}
    TFRecordObserver(tmp_path / 'a', signature).close()
    assert read_signature(tmp_path / 'a') == signature


@pytest.mark.parametrize(
    ('record', 'message'),
    [
        (([1, 2], [3, 4]), 'should be a sequence of 3'),
        (([1, 2], [3, 4, 5], 6), r'record\[1\] has shape \(3,\), but the signature needs \(2,\)'),
        (([1, 2], [3, 4], 300), r'record\[2\] holds 300'),
        (([[1, 2], [1, 2]], [[3, 4], [3, 4]], [5]), r'record\[2\] has shape \(1,\)'),
        (([1, 2], [3, 4], 'far'), 'array of numbers'),
    ],
)
def test_a_wrong_record_is_refused_and_nothing_of_it_is_written(tmp_path, record, message):
    with TFRecordObserver(tmp_path / 'a', DISTANCES) as observer:
        with pytest.raises(UsageError, match=message):
            observer(record)
        observer(([1, 2], [3, 4], 5))
    assert [distance for _, _, distance in read_records(tmp_path / 'a')] == [5]


def test_flush_shows_the_records_and_close_ends_the_writing(tmp_path):
    observer = TFRecordObserver(tmp_path / 'new' / 'a', DISTANCES)
    observer(([1, 2], [3, 4], 5))
    observer.flush()
    assert len(list(read_records(tmp_path / 'new'))) == 1
    observer.close()
    observer.close()
    with pytest.raises(UsageError, match='is closed'):
        observer(([1, 2], [3, 4], 5))


def test_nothing_is_overwritten_unasked_or_for_a_bad_signature(tmp_path):
    with TFRecordObserver(tmp_path / 'a', DISTANCES) as observer:
        observer(([1, 2], [3, 4], 5))
    with pytest.raises(UsageError, match='overwrite=True'):
        TFRecordObserver(tmp_path / 'a', DISTANCES)
    for signature, message in [({1: DISTANCES}, 'keys that are strings'), ((2,), 'TensorSignature')]:
        with pytest.raises(UsageError, match=message):
            TFRecordObserver(tmp_path / 'a', signature, overwrite=True)
    assert len(list(read_records(tmp_path / 'a'))) == 1


def test_whatever_nesting_is_written_can_be_read(tmp_path):
    signature = TensorSignature((), np.int32, n_values=2)
    for _ in range(30):
        signature = {'a': signature}
    TFRecordObserver(tmp_path / 'a', signature).close()
    assert read_signature(tmp_path / 'a') == signature
    with pytest.raises(UsageError, match='nested'):
        TFRecordObserver(tmp_path / 'b', {'a': {'a': {'a': signature}}})


def test_shards_are_read_in_order_and_must_agree(tmp_path):
    for number in (10, 2):
        with TFRecordObserver(tmp_path / f'{number}.tfrecord', DISTANCES) as observer:
            observer(([1, 2], [3, 4], number))
    assert [record[2] for record in read_records(tmp_path)] == [2, 10]
    with pytest.raises(DataError, match='holds no episodes.*read_records'):
        read_episodes(tmp_path)
    with TFRecordObserver(tmp_path / '11.tfrecord', DISTANCES[:2]) as observer:
        observer(([1, 2], [3, 4]))
    with pytest.raises(DataError, match='different signatures'):
        read_records(tmp_path)


def test_a_cut_off_file_yields_its_whole_records(tmp_path):
    path = tmp_path / 'a'
    with TFRecordObserver(path, TensorSignature(())) as observer:
        observer([1, 2, 3])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match='cut off after 2 records'):
        assert list(read_records(path)) == [1, 2]


@pytest.mark.parametrize('dtype', [np.float32, np.int64, np.int16])
def test_a_short_record_beside_a_long_one_is_named(tmp_path, dtype):
    content = b''
    for size in (2, 1, 3, 2):
        with TFRecordObserver(
            tmp_path / 'a', {'x': TensorSignature((size,), dtype)}, overwrite=True
        ) as observer:
            observer({'x': np.ones(size)})
        content += (tmp_path / 'a').read_bytes()
    (tmp_path / 'a').write_bytes(content)
    records = read_records(tmp_path / 'a')
    assert next(records)['x'].tolist() == [1, 1]
    with pytest.raises(
        DataError, match="a, record 1, which does not fit its .spec file: the feature 'x' has"
    ):
        next(records)


@pytest.mark.parametrize('name', ['this', 'this.s', 'print("run")'])
def test_a_spec_imports_and_runs_nothing(tmp_path, capsys, name):
    pairs = [{'key': name, 'value': {'spec': {'dtype': 1}}}]
    value = protos.serialize('StructuredValue', named_tuple={'name': name, 'pairs': pairs})
    (tmp_path / 'a.spec').write_bytes(record_files.frame([value]))
    assert pytree.children(read_signature(tmp_path / 'a.spec')) == {name: TensorSignature(())}
    assert 'this' not in sys.modules
    assert not capsys.readouterr().out


def test_a_spec_of_a_later_version_is_refused(tmp_path):
    TFRecordObserver(tmp_path / 'a', DISTANCES).close()
    value, _ = record_files.RecordReader(tmp_path / 'a.spec')
    (tmp_path / 'a.spec').write_bytes(record_files.frame([value, b'{"version": 2}']))
    with pytest.raises(DataError, match='version 2'):
        read_signature(tmp_path / 'a')
