import json
import shutil

import numcodecs
import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.inventory import inventory, inventory_lines
from episodic_trainer.formats.read import open_dataset, read_episodes
from tests.formats.arrays.helpers import LENGTHS, WRITTEN, numbers, same

pytestmark = pytest.mark.filterwarnings('error')
STATE = numbers(1, 5, 70)


def save(root, name, array, codecs=(), **header):
    """Writes an array as one chunk, and returns that file. The last codec is the compressor."""
    (folder := root / name).mkdir(parents=True, exist_ok=True)
    configs = [codec.get_config() for codec in codecs] or [None]
    usual = {'zarr_format': 2, 'shape': array.shape, 'chunks': array.shape, 'dtype': array.dtype.str}
    usual |= {'compressor': configs[-1], 'filters': configs[:-1], 'fill_value': 0, 'order': 'C'}
    (folder / '.zarray').write_text(json.dumps(usual | header))
    data = array
    for codec in codecs:
        data = codec.encode(data)
    (chunk := folder / '.'.join('0' * array.ndim)).write_bytes(bytes(data))
    return chunk


@pytest.fixture
def store(tmp_path):
    save(root := tmp_path / 'a.zarr', 'data/state', STATE)
    save(root, 'data/action', numbers(2, 5, 2))
    save(root, 'meta/episode_ends', np.array([3, 5]))
    return root


def states(path, **options):
    return np.concatenate([e.transition_batch.observation['state'] for e in read_episodes(path, **options)])


@pytest.mark.parametrize('name', ['v2.zarr.zip', 'v3.zarr', 'unpacked', 'zipped'])
def test_stores_from_zarr_itself(name, tmp_path):
    shutil.unpack_archive(WRITTEN / 'v2.zarr.zip', tmp_path / 'unpacked/a.zarr')
    zipped = shutil.make_archive(tmp_path / 'b', 'zip', WRITTEN, 'v3.zarr')
    dataset = open_dataset({'unpacked': tmp_path / 'unpacked', 'zipped': zipped}.get(name, WRITTEN / name))
    for i, (episode, n) in enumerate(zip(dataset, LENGTHS, strict=True)):
        steps = episode.transition_batch
        same(steps.observation['state'], numbers(i, n, 3))
        same(steps.observation['img'], (4 * numbers(i, n, 2, 2, 3)).astype(np.uint8))
        same(steps.action, -numbers(i, n, 2))
        assert episode.truncated and not episode.has_final_observation and not steps.reward.any()
    lines = inventory_lines(inventory(dataset))
    assert lines[0].endswith(('.zarr', '.zarr.zip')) and 'no rewards' in lines[-1]


@pytest.mark.parametrize('name', ['blosc', 'zstd', 'lz4', 'zlib', 'gzip', 'bz2'])
def test_each_codec_is_read_and_held_to_the_size_of_a_chunk(store, name):
    codec = numcodecs.get_codec({'id': name})
    chunk = save(store, 'data/state', STATE, [numcodecs.Delta('<f4'), numcodecs.Shuffle(4), codec])
    same(states(store), STATE)
    for content in (chunk.read_bytes()[:-5], codec.encode(bytes(50_000)), codec.encode(bytes(400)), b''):
        chunk.write_bytes(content)
        with pytest.raises(DataError, match=r'a\.zarr.*data/state/0\.0'):
            states(store)


@pytest.mark.parametrize('header', [{'compressor': {'id': 'pickle'}}, {'filters': [{'id': 'pickle'}]}])
def test_other_codecs_are_refused_unless_their_array_is_left_out(store, header):
    save(store, 'data/img', numbers(0, 5, 2), **header)
    with pytest.raises(DataError, match="data/img.*codec 'pickle'"):
        states(store)
    same(states(store, inputs=['state']), STATE)


def test_what_follows_from_the_action_is_not_observed(store):
    save(store, 'data/gripper', numbers(7, 5))
    for name in ('action_abs', 'next_state', 'rewrad'):
        save(store, f'data/{name}', numbers(3, 5))
    save(store, 'data/done', np.arange(5) == 4)
    with pytest.raises(DataError, match="Did you mean 'rewrad'"):
        open_dataset(store)
    with pytest.warns(UserWarning, match="'next_state'.* kept out"):
        first, second = read_episodes(store, columns={'reward': 'rewrad'})
    assert first.transition_batch.observation.keys() == {'gripper', 'state'}
    assert (first.return_, first.terminated, second.terminated) == (93, False, True)


def test_missing_chunks_are_filled_with_a_warning_but_not_without_end(store):
    save(store, 'data/state', STATE, fill_value='NaN').unlink()
    with pytest.warns(UserWarning, match="lacks chunks of 'data/state'"):
        assert np.isnan(states(store)).all()
    save(store, 'data/state', STATE, shape=(5, 10**8), chunks=(5, 10**8)).unlink()
    with pytest.raises(DataError, match='far more data than the store holds'):
        states(store)


@pytest.mark.parametrize('ends', [[3, 4], [3, 6], [3, 3, 5], [4, 2, 5]])
def test_ends_that_do_not_fit_the_rows_are_refused(store, ends):
    save(store, 'meta/episode_ends', np.array(ends))
    with pytest.raises(DataError, match='episode_ends .* does not divide its 5 rows'):
        open_dataset(store)
