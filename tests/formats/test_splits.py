import pathlib

import pytest

import episodic_trainer as et
from episodic_trainer.formats.inventory import inventory, inventory_lines
from episodic_trainer.formats.splits import choose_split

ROBOMIMIC = pathlib.Path(__file__).parent / 'arrays/written/robomimic.hdf5'
RLDS = pathlib.Path(__file__).parent / 'tfrecord_samples/rlds'


def marks(path, **options):
    return [(len(each), each.info.get('source_split')) for each in et.read_episodes(path, **options)]


def test_every_episode_is_read_once_unless_a_split_is_chosen():
    assert (
        marks(ROBOMIMIC) == marks(ROBOMIMIC, split='all') == [(3, 'train'), (2, 'validation'), (4, 'train')]
    )
    assert marks(ROBOMIMIC, split='train') == [(3, None), (4, None)]
    assert marks(ROBOMIMIC, split='valid') == [(2, None)]
    assert inventory_lines(inventory(et.open_dataset(ROBOMIMIC)))[-1] == 'Splits: train (2), valid (1)'
    with pytest.raises(et.UsageError, match="no split 'val'. Did you mean 'valid'"):
        marks(ROBOMIMIC, split='val')


def test_splits_may_overlap():
    splits = {'train': 'ab', 'valid': 'c', 'test': 'd', 'best': 'ca', 'best_valid': 'a'}
    kinds = {key: info['source_split'] for key, info in choose_split('abcde', splits, None, '').items()}
    assert kinds == {'a': 'train', 'b': 'train', 'c': 'validation', 'd': 'test', 'e': 'train'}
    assert list(choose_split('abcde', splits, 'best', '')) == ['a', 'c']
    assert choose_split('ab', {'train': 'ab'}, None, '') == {'a': {}, 'b': {}}


@pytest.mark.filterwarnings('ignore')
def test_rlds_reads_its_other_splits_only_when_asked():
    training = marks(RLDS)
    assert [mark for _, mark in training] == [None] * 3
    assert [file.name for file in et.open_dataset(RLDS).left_out_files] == ['rich-val_seen.tfrecord-00000']
    assert marks(RLDS, split='all') == [*((n, 'train') for n, _ in training), (3, 'validation')]


@pytest.mark.parametrize(('fraction', 'expected'), [(0, []), (0.01, [10, 11]), (0.99, [10, 11])])
def test_a_trainer_holds_out_what_the_files_do(fraction, expected):
    signature = et.NetworkSignature({'eef_pos': et.TensorSignature((1,))}, et.TensorSignature((1,)))
    trainer = et.SupervisedTrainer(signature, target=et.target_reward, validation_fraction=fraction)
    for episode in et.read_episodes(ROBOMIMIC, inputs=['eef_pos[0]']):
        trainer.add_episode(episode)
    assert [
        x for rows in trainer.validation_buffer.scan(9) for x in rows['input']['eef_pos'].ravel()
    ] == expected
    assert len(trainer.replay_buffer) == 9 - len(expected)
