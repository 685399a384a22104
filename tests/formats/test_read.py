import shutil
import subprocess
import sys
import warnings

import gin
import pytest

from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.read import open_dataset, read_episodes

TABLE = 'episode,observation_0,action,reward,terminated\n0,1,0,5,0\n0,2,1,6,1\n'


def returns(path, **options):
    return [episode.return_ for episode in read_episodes(path, **options)]


def test_detection_ignores_the_suffix(samples, tmp_path):
    for name, pattern in [('rllib_json_plain', '*.json'), ('minari_hdf5_box', '*.hdf5')]:
        disguised = shutil.copy(next((samples / name / 'data').glob(pattern)), tmp_path / f'{name}.csv')
        assert returns(disguised) == returns(samples / name)


def test_a_list_is_read_in_turn_and_nothing_twice(samples):
    box, arrow = samples / 'minari_hdf5_box', samples / 'minari_arrow_dict'
    rllib = samples / 'rllib_json_plain'
    paths = [box, box / 'data' / 'main_data.hdf5', arrow, rllib, str(rllib / 'data' / '*')]
    assert returns(paths) == returns(box) + returns(arrow) + returns(rllib)


def test_datasets_together_keep_only_the_facts_they_share(samples):
    alike = open_dataset([samples / 'minari_hdf5_box', samples / 'minari_parquet_box'])
    assert (alike.env_id, alike.n_episodes, alike.action_space.n) == ('CartPole-v1', 11, 2)
    mixed = open_dataset([samples / 'minari_hdf5_box', samples / 'minari_arrow_dict'])
    assert (mixed.env_id, mixed.n_episodes, mixed.action_space) == (None, 12, None)


def test_stray_files_are_not_data(copy_sample, samples):
    folder = copy_sample('rllib_json_plain')
    shutil.copy(samples / 'rllib_json_plain' / 'truth.json', folder)
    (folder / '.DS_Store').write_bytes(b'\0\0\0\1Bud1')
    (folder / 'README.txt').write_text(TABLE)
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        assert returns(folder) == [18, 18, 15, 12, 18, 9]
    (folder / 'more.csv').write_text(TABLE)
    with pytest.warns(UserWarning, match='more.csv is left out'):
        assert returns(folder) == [18, 18, 15, 12, 18, 9]


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'module': 'a'}, "no option 'module'. Did you mean 'module_id'"),
        ({'format': 'rlib'}, "Did you mean 'rllib'"),
        ({'format': 'minari'}, 'holds no Minari files'),
    ],
)
def test_wrong_options_are_refused(samples, options, message):
    with pytest.raises(UsageError, match=message):
        returns(samples / 'rllib_json_plain', **options)


@pytest.mark.parametrize('function', ['open_dataset', 'read_episodes'])
def test_options_can_be_bound_in_gin(samples, function):
    gin.parse_config(f"{function}.module_id = 'absent'")
    with pytest.raises(UsageError, match="no module_id 'absent'"):
        returns(samples / 'rllib_json_plain')


def test_a_missing_extra_says_how_to_install_it(samples, monkeypatch):
    monkeypatch.setitem(sys.modules, 'lz4.frame', None)
    with pytest.raises(UsageError, match=r'^Reading .* pip install .*\[formats\]"'):
        returns(samples / 'rllib_json_compressed')


def test_importing_loads_no_parser():
    code = 'import sys, episodic_trainer.formats.read, episodic_trainer.formats.write; print(*sys.modules)'
    loaded = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True, check=True).stdout
    assert not {'h5py', 'pyarrow', 'gymnasium', 'tensorflow', 'PIL'} & set(loaded.split())
