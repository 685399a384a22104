import gzip
import io
import pickle
import tarfile
import zipfile

import h5py
import numpy as np
import PIL.Image
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.read import read_episodes

TABLE = b'episode,obs,action,reward\n0,1,0,0\n0,2,1,1\n'


def written(write):
    write(content := io.BytesIO())
    return content.getvalue()


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), 'w') as archive:
        archive.writestr(name, '')
    return content.getvalue()


def save_tar(file):
    with tarfile.open(fileobj=file, mode='w:gz') as archive:
        archive.addfile(tarfile.TarInfo('steps.csv'))


def save_weights(file):
    with h5py.File(file, 'w') as weights:
        weights['layers/dense/kernel'] = np.ones(3)


FILES = {
    r'old Office file \(.xls\).*Save': b'\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1' + bytes(600),
    r'\(.ods\).*Save': zipped('META-INF/manifest.xml'),
    'a PyTorch file': zipped('archive/data.pkl'),
    'a pickle.*np.savez': gzip.compress(pickle.dumps({'obs': np.arange(3)})),
    r'\(.npy\).*np.savez': written(lambda file: np.save(file, np.arange(3))),
    'a picture': written(lambda file: PIL.Image.new('L', (4, 4)).save(file, 'png')),
    'a tar archive': written(save_tar),
    'HDF5 with no arrays of steps': written(save_weights),
    'not an episode file of any known format': bytes(range(256)),
    'UTF-16 text without': TABLE.decode().encode('utf-16-le'),
    'a web page': b'<!DOCTYPE html>\n<html></html>\n',
    'git lfs pull': b'version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n',
    "JSON, but holds no steps: its keys are .'seed'.": b'{"seed": 1}',
    'JSON, but holds no steps. Write': b'[[0, 1, 0, 0], [0, 2, 1, 1]]',
    'no header .* first 100 lines': b'note\n' * 120 + TABLE,
    'no header': b'1\n2\n3\n',
    'nested beyond the limit of 32': (b'{"obs":' + b'{"a":' * 40 + b'1' + b'}' * 41 + b'\n') * 3,
}


@pytest.mark.parametrize('kind', FILES)
@pytest.mark.parametrize('in_folder', [False, True])
def test_a_sound_file_is_named_for_what_it_is(tmp_path, kind, in_folder):
    (tmp_path / 'steps').write_bytes(FILES[kind])
    with pytest.raises(DataError, match=f'steps.*{kind}') as caught:
        list(read_episodes(tmp_path if in_folder else tmp_path / 'steps'))
    assert 'damaged' not in str(caught.value)
