import json
import pathlib
import shutil
import zlib

import numpy as np
import pytest

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.tfrecord import record_files
from tests.formats.tfrecord_examples import write_examples

RICH = pathlib.Path(__file__).parents[1] / 'tfrecord_samples/rlds'
BOX = pathlib.Path(__file__).parents[1] / 'samples/rlds_box/data'
BOX_LENGTHS = [14, 18, 13, 18, 11, 18, 3]
MODULE = 'tensorflow_datasets.core.features'

pytestmark = pytest.mark.filterwarnings('error', "ignore:.*'steps/ragged'")


@pytest.fixture
def box(tmp_path):
    for file in BOX.iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    return tmp_path


def lengths(path, **options):
    return [len(episode) for episode in read_episodes(path, **options)]


def old_style(folder, examples, encoding='none'):
    """Writes a dataset whose features.json has the layout of TFDS 4.4 and earlier."""

    def node(kind, content):
        return {'type': f'{MODULE}.{kind}', 'content': content}

    steps = {
        'observation': node('Tensor', {'shape': [2], 'dtype': 'float32', 'encoding': encoding}),
        'action': node('Tensor', {'shape': [], 'dtype': 'int32'}),
        'reward': node('Tensor', {'shape': [], 'dtype': 'float32'}),
        'is_terminal': node('Tensor', {'shape': [], 'dtype': 'bool'}),
    }
    features = node(
        'FeaturesDict', {'steps': node('Dataset', {'feature': node('FeaturesDict', steps), 'length': None})}
    )
    (folder / 'features.json').write_text(json.dumps(features))
    usual = {
        'observation': np.arange(6.0),
        'action': [4, 5, 0],
        'reward': [1.0, 2.0, 0.0],
        'is_terminal': [0, 0, 1],
    }
    examples = [{f'steps/{key}': value for key, value in (usual | each).items()} for each in examples]
    write_examples(folder / 'old-train.tfrecord-00000-of-00001', examples)
    return folder


def test_every_kind_of_feature_is_decoded():
    with pytest.warns(UserWarning, match="'steps/ragged' differs in size") as caught:
        episodes = list(read_episodes(RICH))
    assert len(caught) == 1
    assert [(len(each), each.terminated) for each in episodes] == [(2, True), (3, False), (2, True)]
    episode = episodes[1]
    time = np.arange(4).reshape(4, 1, 1, 1)
    expected = {
        'any': np.tile(time, (1, 2, 3, 3)).astype(np.uint8),
        'byte': np.uint8([[200, t] for t in range(4)]),
        'cloud': np.tile(time[..., 0], (1, 3, 2)).astype(np.float32),
        'deep': np.tile(1000 + time, (1, 2, 2, 1)).astype(np.uint16),
        'depth': np.tile(1 + time / 4, (1, 2, 2, 1)).astype(np.float32),
        'free': np.tile(-time[..., 0], (1, 1, 2)).astype(np.int16),
        'grid': np.eye(2) == time[..., 0],
        'rgb': np.tile(10 + time, (1, 8, 8, 3)).astype(np.uint8),
    }
    assert episode.observations().keys() == expected.keys()
    for key, observations in episode.observations().items():
        np.testing.assert_array_equal(observations, expected[key], strict=True)
    steps = episode.transition_batch
    assert (steps.action.tolist(), episode.action_space_size) == ([1, 2, 0], 3)
    assert (steps.reward.tolist(), steps.discount.tolist()) == ([10, 11, 12], [0.5] * 3)
    assert steps.agent_info['language_instruction'].tolist() == ['go 1'] * 3
    assert steps.agent_info['observation']['goal'].tolist() == ['café'] * 3
    metadata = episode.info['episode_metadata']
    assert (metadata['file_path'], metadata['success'], metadata['seeds'].tolist()) == ('1.npy', True, [1, 7])


def test_splits():
    assert open_dataset(RICH).n_episodes == 3
    assert [episode.return_ for episode in read_episodes(RICH, split='val_seen')] == [93]
    assert lengths(RICH / 'rich-val_seen.tfrecord-00000') == [3]
    with pytest.raises(UsageError, match="no split 'val_sen'. Did you mean 'val_seen'"):
        lengths(RICH, split='val_sen')


def test_a_sidecar_stands_for_the_dataset_and_a_shard_for_itself():
    assert lengths(BOX / 'features.json') == lengths(BOX / 'dataset_info.json') == BOX_LENGTHS
    assert lengths(BOX / 'sample-train.tfrecord-00001') == BOX_LENGTHS[3:6]


def test_shards_may_lie_in_a_folder_for_each_split(box):
    info = json.loads((box / 'dataset_info.json').read_text())
    info['splits'] = [{'name': 'train', 'filepathTemplate': '{SPLIT}/part.{FILEFORMAT}-{SHARD_INDEX}'}]
    (box / 'dataset_info.json').write_text(json.dumps(info))
    for index, split in enumerate(['train', 'train', 'test']):
        (box / split).mkdir(exist_ok=True)
        (box / f'sample-train.tfrecord-0000{index}').rename(box / split / f'part.tfrecord-0000{index}')
    assert (lengths(box), lengths(box, split='test')) == (BOX_LENGTHS[:6], [3])


@pytest.mark.parametrize('surplus', [0, 30])
def test_a_shard_with_fewer_episodes_than_stated_is_cut_off(box, surplus):
    shard = box / 'sample-train.tfrecord-00001'
    shard.write_bytes(
        shard.read_bytes()[: len(record_files.frame(list(record_files.RecordReader(shard))[:2])) + surplus]
    )
    with pytest.warns(UserWarning, match='00001 is cut off after 2 records'):
        assert lengths(box) == [14, 18, 13, 18, 11, 3]


def test_missing_files_are_noticed(box):
    (box / 'sample-train.tfrecord-00001').unlink()
    with pytest.warns(UserWarning, match='lacks 1 of the 3 shards'):
        assert lengths(box) == [14, 18, 13, 3]
    (box / 'dataset_info.json').unlink()
    assert lengths(box) == [14, 18, 13, 3]
    (box / 'features.json').unlink()
    with pytest.raises(DataError, match='needs its features.json'):
        lengths(box)


def test_a_real_action_on_the_last_step_is_pointed_out_and_can_be_kept(tmp_path):
    old_style(tmp_path, [{'action': [4, 5, 6], 'reward': [0.0, 0.0, 1.0]}])
    with pytest.warns(UserWarning, match='keep_last_action=True'):
        (episode,) = read_episodes(tmp_path)
    assert (episode.transition_batch.action.tolist(), episode.has_final_observation) == ([4, 5], True)
    (episode,) = read_episodes(tmp_path, keep_last_action=True)
    assert (episode.return_, episode.terminated, episode.has_final_observation) == (1, True, False)


def test_an_episode_without_an_action_is_left_out(tmp_path):
    old_style(tmp_path, [{'observation': [0.0, 1.0], 'action': [0], 'reward': [0.0], 'is_terminal': [0]}, {}])
    with pytest.warns(UserWarning, match='episode 0: episodes without an action'):
        assert lengths(tmp_path) == [2]


@pytest.mark.parametrize(
    ('odd', 'message'),
    [
        ({'observation': np.arange(4.0)}, "'steps/observation' has 4 values"),
        ({'action': [b'a', b'b', b'c']}, "'steps/action' is not stored in the way"),
    ],
)
def test_an_episode_that_does_not_fit_its_features_is_named(tmp_path, odd, message):
    with pytest.raises(DataError, match=f'00001, episode 1: {message}'):
        lengths(old_style(tmp_path, [{}, odd]))


def test_a_tensor_may_not_inflate_beyond_its_shape(tmp_path):
    with pytest.raises(DataError, match='more than its limit of 8 bytes'):
        lengths(old_style(tmp_path, [{'observation': [zlib.compress(bytes(10**6))] * 3}], 'zlib'))
