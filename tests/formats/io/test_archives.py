import io
import zipfile

import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.inventory import inventory
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.read import open_dataset
from tests.formats.tables.helpers import plain

pytestmark = pytest.mark.filterwarnings('error')


def table(number):
    return f'episode,obs,action,reward\n{number},{number},0,1\n'


def pack(path, members):
    with zipfile.ZipFile(path, 'w', zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_a_folder_that_macos_has_zipped(tmp_path):
    litter = {'__MACOSX/runs/._2.csv': b'\0\5\26\7', 'runs/.DS_Store': b'\0\0\0\1Bud1', 'runs/README': 'Hi'}
    path = pack(tmp_path / 'runs.zip', {'runs/10.csv': table(10), 'runs/2.csv': table(2), **litter})
    assert [each[0] for each in plain(path)] == [[2], [10]]
    assert plain(tmp_path) == plain(path)
    dataset = open_dataset(path)
    assert (dataset.path, dataset.files) == (path, (path,))
    assert inventory(dataset)['files'] == [f'{path}/runs/2.csv', f'{path}/runs/10.csv']


def test_any_format_may_be_zipped(tmp_path):
    np.savez(arrays := io.BytesIO(), obs=[4, 5], action=[0, 1], reward=[1, 2], done=[0, 1])
    assert plain(pack(tmp_path / 'a.zip', {'a.npz': arrays.getvalue()})) == [([4, 5], [0, 1], [1, 2], True)]


def test_a_zip_beside_its_unpacked_files_is_not_read_again(tmp_path):
    pack(tmp_path / 'runs.zip', {'a.csv': table(1)})
    (tmp_path / 'a.csv').write_text(table(1))
    with pytest.warns(match='runs.zip'):
        assert len(plain(tmp_path)) == 1


def test_messages_name_the_member(tmp_path):
    with pytest.raises(DataError) as caught:
        plain(pack(tmp_path / 'runs.zip', {'a.csv': table(1) + '1,x,0,1\n'}))
    assert str(caught.value).startswith(f"{tmp_path}/runs.zip/a.csv, line 3, column 'obs'")


def test_no_member_leaves_its_folder(tmp_path):
    members = {f'{tmp_path}/a.csv': table(1), f'../../../../..{tmp_path}/b.csv': table(2)}
    assert len(plain(pack(tmp_path / 'runs.zip', members))) == 2
    assert [each.name for each in tmp_path.iterdir()] == ['runs.zip']


@pytest.mark.parametrize(('limit', 'value'), [('MAX_MEMBERS', 1), ('MAX_DECOMPRESSED_BYTES', 50)])
def test_a_zip_beyond_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(DataError, match='runs.zip: it unpacks to 68 bytes in 2 files, but the limits'):
        plain(pack(tmp_path / 'runs.zip', {'a.csv': table(1), 'b.csv': table(2)}))


def test_a_stray_array_does_not_hide_the_tables_of_a_zip(tmp_path):
    np.save(array := io.BytesIO(), np.ones(3))
    with pytest.warns(match='runs.zip/mean.npy is left out'):
        assert len(plain(pack(tmp_path / 'runs.zip', {'a.csv': table(1), 'mean.npy': array.getvalue()}))) == 1
