import shutil

import pytest

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.write import write_episodes


def returns(path, **options):
    return [episode.return_ for episode in read_episodes(path, **options)]


def test_datasets_in_one_folder_come_in_natural_order(tmp_path, numbered_episode):
    for number in (10, 2):
        write_episodes([numbered_episode(number, 1)], tmp_path / f'run_{number}')
    (tmp_path / 'loop').symlink_to(tmp_path)
    assert returns(tmp_path / 'run_*') == [200.5, 1000.5]
    assert sorted(returns(tmp_path)) == [200.5, 1000.5]


def test_a_minari_id_is_looked_up_locally(samples, tmp_path, monkeypatch):
    shutil.copytree(samples / 'minari_hdf5_box', tmp_path / 'cartpole' / 'random-v0')
    monkeypatch.setenv('MINARI_DATASETS_PATH', str(tmp_path))
    assert returns('cartpole/random-v0') == [18, 11, 18, 18, 11, 2]
    with pytest.raises(DataError, match='minari download cartpole/other-v0'):
        open_dataset('cartpole/other-v0')


def test_a_damaged_shard_is_never_lost_in_silence(copy_sample):
    folder = copy_sample('rllib_parquet_columns')
    first, _, last = sorted(folder.rglob('*.parquet'))
    last.write_bytes(last.read_bytes()[:500])
    with pytest.warns(UserWarning, match=f'{last.name}.*left out'):
        assert returns(folder) == [10, 18, 11, 13, 13, 15]
    first.write_bytes(b'\0' * 500)
    with pytest.raises(DataError, match=f'{first.name}.*damaged'):
        returns(folder)


@pytest.mark.parametrize(
    ('name', 'cause'),
    [
        ('empty.h5', 'is empty'),
        ('noise.bin', 'not an episode file'),
        ('noise.bim', "does not exist. Did you mean '.*noise.bin'"),
        ('*.npz', 'matches no file'),
        ('folder', 'holds no episode files'),
        ('', 'empty.h5, noise.bin'),
    ],
)
def test_what_is_no_dataset_gets_the_list_of_formats(tmp_path, name, cause):
    (tmp_path / 'empty.h5').touch()
    (tmp_path / 'noise.bin').write_bytes(bytes(range(256)))
    (tmp_path / 'folder').mkdir()
    with pytest.raises(DataError, match=f'{tmp_path}.*{cause}.*Minari, LeRobot, RLDS'):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize('path', [None, 3, '', []])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(UsageError, match='path'):
        open_dataset(path)
