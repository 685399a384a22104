import collections
import io
import json
import pickle
import zipfile

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.support.archive import read_archive, write_archive

Point = collections.namedtuple('Point', 'x y')
STATE = {
    'arrays': [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array(1.5), np.zeros((0, 3), bool)],
    (1, 'key'): (None, True, 2**100, float('inf'), b'\xff', Point(1, et.TensorSignature((2,), 'int32', 5))),
}


def test_a_state_comes_back_as_it_was(tmp_path):
    write_archive(tmp_path / 'file', 'thing', STATE)
    loaded = read_archive(tmp_path / 'file', 'thing')
    np.testing.assert_equal(loaded, STATE)
    assert [(each.dtype, each.shape) for each in loaded['arrays']] == [
        (x.dtype, x.shape) for x in STATE['arrays']
    ]
    assert pickle.loads(pickle.dumps(loaded[1, 'key'][-1])).x == 1


def test_a_large_array_is_mapped_and_still_checked(tmp_path):
    path, large = tmp_path / 'file', np.arange(3_000_000)
    write_archive(path, 'thing', {'large': large})
    loaded = read_archive(path, 'thing', ('large',))
    assert isinstance(loaded, np.memmap)
    np.testing.assert_array_equal(loaded, large)
    with path.open('r+b') as file:
        file.seek(20_000_003)
        file.write(b'\xff')
    with pytest.raises(et.DataError, match='damaged'):
        read_archive(path, 'thing')


def test_damage_anywhere_is_noticed_or_harmless(tmp_path):
    path = tmp_path / 'file'
    write_archive(path, 'thing', STATE)
    whole = path.read_bytes()
    for place in range(0, len(whole), 5):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x14]) + whole[place + 1 :]):
            path.write_bytes(content)
            try:
                np.testing.assert_equal(read_archive(path, 'thing'), STATE)
            except et.DataError as error:
                assert str(path) in str(error)


def test_a_failed_save_leaves_the_previous_file(tmp_path):
    write_archive(tmp_path / 'file', 'thing', {'n': 1})
    with pytest.raises(ValueError, match='pickle'):
        write_archive(tmp_path / 'file', 'thing', {'n': np.array([print])})
    assert read_archive(tmp_path / 'file', 'thing') == {'n': 1}
    assert [path.name for path in tmp_path.iterdir()] == ['file']


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        ({'version': 99}, 'version 99'),
        ({'kind': 'network'}, 'a saved network'),
        ({}, 'does not match its header'),
    ],
)
def test_foreign_archives_are_refused_and_pickles_never_loaded(tmp_path, changes, message):
    pickled = io.BytesIO()
    np.lib.format.write_array(pickled, np.array([print]), version=(2, 0))
    with zipfile.ZipFile(tmp_path / 'file', 'w') as archive:
        archive.writestr(
            'manifest.json', json.dumps({'kind': 'thing', 'version': 1, 'state': {'array': 0}} | changes)
        )
        archive.writestr('0.npy', pickled.getvalue())
    with pytest.raises(et.UsageError, match=message):
        read_archive(tmp_path / 'file', 'thing')
