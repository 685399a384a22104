import pathlib

import pytest

from episodic_trainer.cli import convert
from episodic_trainer.cli.parser import parse
from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.read import open_dataset

SAMPLE = pathlib.Path(__file__).parents[1] / 'formats' / 'samples' / 'minari_hdf5_box'


def run(*arguments):
    convert.main(parse(['convert', *map(str, arguments)]))


@pytest.mark.filterwarnings('ignore:TF-Agents')
def test_there_and_back(tmp_path, capsys):
    run(SAMPLE, tmp_path / 'shards', '--format', 'tf_agents_transitions', '--episodes_per_shard', 4)
    assert 'Wrote 6 episodes (78 steps) from Minari (HDF5)' in capsys.readouterr().out
    assert len(list(tmp_path.glob('shards/*.tfrecord'))) == 2
    run(tmp_path / 'shards', tmp_path / 'back')
    back = open_dataset(tmp_path / 'back')
    assert (back.format, back.env_id) == ('Minari (HDF5)', 'CartPole-v1')
    assert [e.observations().tolist() for e in back] == [
        e.observations().tolist() for e in open_dataset(SAMPLE)
    ]


def test_overwriting_must_be_asked_for_and_spares_the_input(tmp_path):
    run(SAMPLE, tmp_path / 'out')
    with pytest.raises(UsageError, match='--overwrite'):
        run(SAMPLE, tmp_path / 'out')
    with pytest.raises(UsageError, match='replace the input'):
        run(tmp_path / 'out', tmp_path / 'out', '--overwrite')
    run(SAMPLE.with_name('minari_parquet_box'), tmp_path / 'out', '--overwrite')
    assert open_dataset(tmp_path / 'out').n_episodes == 5
