import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import episodic_trainer as et
from tests.formats.arrays.helpers import LENGTHS, WRITTEN, numbers, same

pytestmark = pytest.mark.filterwarnings('error')
SHARD = WRITTEN / 'imitation/data-00000-of-00001.arrow'


def check(path, has_rewards=True):
    dataset = et.open_dataset(path)
    for i, (episode, n) in enumerate(zip(dataset, LENGTHS, strict=True)):
        same(episode.observations(), numbers(i, n + 1, 2, 2))
        same(episode.transition_batch.action, -numbers(i, n, 2))
        same(episode.transition_batch.reward, numbers(i, n) * has_rewards)
        assert episode.terminated == (i != 1)
    assert dataset.has_rewards == has_rewards
    return dataset


@pytest.mark.parametrize('name', ['imitation', 'imitation_no_rewards', 'imitation.pkl'])
def test_files_from_the_package(name):
    check(WRITTEN / name, has_rewards='no_rewards' not in name)


def test_the_same_rows_in_parquet(tmp_path):
    pq.write_table(pa.ipc.open_stream(SHARD.read_bytes()).read_all(), tmp_path / 'train.parquet')
    check(tmp_path)


def test_a_cache_beside_the_shards_is_not_more_data(tmp_path):
    folder = shutil.copytree(SHARD.parent, tmp_path / 'rollouts')
    shutil.copy(SHARD, folder / 'cache-5f1e.arrow')
    assert [file.name for file in check(folder).left_out_files] == ['cache-5f1e.arrow']


@pytest.mark.parametrize('has_rewards', [True, False])
def test_the_older_npz(tmp_path, has_rewards):
    def joined(extra, *shape):
        return np.concatenate([numbers(i, n + extra, *shape) for i, n in enumerate(LENGTHS)])

    arrays = {'obs': joined(1, 2, 2), 'acts': -joined(0, 2), 'infos': np.array([{'call': print}] * 9)}
    arrays |= {'rews': joined(0)} if has_rewards else {}
    np.savez(tmp_path / 'a.npz', **arrays, indices=[3, 5], terminal=[True, False, True])
    assert list(check(tmp_path / 'a.npz', has_rewards).left_out_columns) == ['infos']
