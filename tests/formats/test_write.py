import pytest

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.write import write_episodes

TARGETS = [
    ('out', {}),
    ('out.tfrecord', {}),
    ('out.tfrecord', {'episodes_per_shard': 1}),
    ('out', {'format': 'tf_agents_transitions', 'episodes_per_shard': 1}),
]


def returns(path):
    return [episode.return_ for episode in read_episodes(path)]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob('*')}


@pytest.mark.parametrize(('name', 'options'), TARGETS)
def test_a_dataset_is_replaced_only_when_asked_and_only_by_a_whole_one(
    tmp_path, numbered_episode, name, options
):
    def failing():
        yield numbered_episode(7, 1)
        raise KeyboardInterrupt

    path = tmp_path / name
    assert write_episodes([numbered_episode(1, 1), numbered_episode(2, 1)], path, **options) == 2
    before = contents(tmp_path)
    with pytest.raises(UsageError, match='already exists.*--overwrite'):
        write_episodes([numbered_episode(3, 1)], path, **options)
    with pytest.raises(KeyboardInterrupt):
        write_episodes(failing(), path, overwrite=True, **options)
    with pytest.raises(UsageError, match='would replace the input'):
        write_episodes(open_dataset(tmp_path), path, overwrite=True, **options)
    assert contents(tmp_path) == before
    write_episodes([numbered_episode(3, 1)], path, overwrite=True, **options)
    assert returns(tmp_path) == [300.5]
    assert not list(tmp_path.glob('.*'))


@pytest.mark.parametrize('stray', ['thesis.txt', 'data/notes.txt', '.git/config', 'other/data/metadata.json'])
def test_a_folder_with_other_files_is_never_deleted(tmp_path, numbered_episode, stray):
    write_episodes([numbered_episode(1)], tmp_path)
    (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / stray).write_bytes((tmp_path / 'data' / 'metadata.json').read_bytes())
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f'{stray}, so it is not replaced'):
        write_episodes([numbered_episode(2)], tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_failed_conversion_leaves_nothing(copy_sample, tmp_path):
    folder = copy_sample('minari_arrow_box')
    (folder / '3' / 'part-0.arrow').write_bytes(b'ARROW1')
    with pytest.raises(DataError, match='episode_3'):
        write_episodes(open_dataset(folder), tmp_path / 'out')
    assert list(tmp_path.iterdir()) == [folder]


def test_the_suffix_picks_the_format(tmp_path, numbered_episode):
    for name, format in [('a.tfrecord', 'TF-Agents (trajectories)'), ('b', 'Minari (HDF5)')]:
        write_episodes([numbered_episode(1)], tmp_path / 'new' / name)
        assert open_dataset(tmp_path / 'new' / name).format == format


@pytest.mark.parametrize(
    ('episodes', 'options', 'message'),
    [
        ([], {}, 'no episodes'),
        (['text'], {}, 'not an Episode'),
        ([], {'format': 'minary'}, "Did you mean 'minari'"),
        ([], {'episodes_per_shard': 2}, "'minari' format has no option 'episodes_per_shard'"),
    ],
)
def test_mistakes_leave_nothing(tmp_path, episodes, options, message):
    with pytest.raises(UsageError, match=message):
        write_episodes(episodes, tmp_path / 'out', **options)
    assert not list(tmp_path.iterdir())


def test_an_unwritable_place_is_a_usage_error(tmp_path, numbered_episode):
    (tmp_path / 'file').write_text('text')
    with pytest.raises(UsageError, match='cannot be written'):
        write_episodes([numbered_episode(1)], tmp_path / 'file' / 'out')
