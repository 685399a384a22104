import pathlib
import shutil
import tracemalloc
import warnings

import gymnasium
import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.tf_agents.writer import write
from episodic_trainer.formats.tfrecord import protos
from episodic_trainer.formats.tfrecord_observer import read_records

pytestmark = pytest.mark.filterwarnings('error')


def numbered(number, length=2, **fields):
    return Episode.from_arrays(
        number + np.arange(length + 1.0), np.arange(1, length + 1), [number] * length, **fields
    )


@st.composite
def episode_lists(draw):
    dtypes = [draw(st.sampled_from(sorted(protos.DTYPE_NUMBERS))) for _ in range(3)]
    episodes = []
    for length in draw(st.lists(st.integers(1, 4), min_size=1, max_size=5)):
        count, terminated = length + draw(st.booleans()), draw(st.booleans())
        discount = (
            draw(st.sampled_from([None, np.float32([0.25, 0, 0.9, 0.5])[-length:]])) if length > 1 else None
        )
        if discount is not None and terminated:
            discount = np.append(discount[:-1], np.float32(0))
        episodes.append(
            Episode.from_arrays(
                {
                    'a': draw(arrays.arrays(dtypes[0], (count, 2, 1))),
                    'b': (draw(arrays.arrays(dtypes[1], count)),),
                },
                draw(arrays.arrays(np.int64, length, elements=st.integers(0, 4))),
                draw(arrays.arrays(np.float32, length, elements=st.floats(-9, 9, width=32))),
                terminated=terminated,
                agent_info={'value': draw(arrays.arrays(dtypes[2], length))},
                discount=discount,
                action_space_size=5,
            )
        )
    return episodes


@hypothesis.settings(max_examples=100)
@hypothesis.given(episode_lists(), st.booleans(), st.sampled_from([None, 1, 2]))
def test_episodes_come_back_with_nothing_invented(tmp_path, episodes, transitions, per_shard):
    shutil.rmtree(tmp_path / 'out', ignore_errors=True)
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', '.*cannot hold the absence of a final observation')
        count = write(iter(episodes), tmp_path / 'out', transitions=transitions, episodes_per_shard=per_shard)
    assert count == len(episodes)
    for actual, expected in zip(read_episodes(tmp_path / 'out'), episodes, strict=True):
        for name in ('terminated', 'truncated', 'has_final_observation', 'action_space_size', 'return_'):
            assert getattr(actual, name) == getattr(expected, name)
        found, wanted = (pytree.named_leaves(each.transition_batch) for each in (actual, expected))
        assert found.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(found[name], wanted[name], strict=True)


def test_trajectories_are_laid_out_as_tf_agents_expects(tmp_path):
    write([numbered(10), numbered(20, 1, terminated=False)], tmp_path / 'a.tfrecord')
    rows = pytree.stack(list(read_records(tmp_path / 'a.tfrecord')))
    assert rows.step_type.tolist() == [0, 1, 2, 0, 2]
    assert rows.next_step_type.tolist() == [1, 2, 0, 2, 0]
    assert rows.observation.tolist() == [10, 11, 12, 20, 21]
    assert rows.action.tolist() == [1, 2, 0, 1, 0]
    assert rows.reward.tolist() == [10, 10, 0, 20, 0]
    assert rows.discount.tolist() == [1, 0, 1, 1, 1]


def test_transitions_are_laid_out_as_tf_agents_expects(tmp_path):
    write([numbered(10)], tmp_path / 'a.tfrecord', transitions=True)
    before, action, after = pytree.stack(list(read_records(tmp_path / 'a.tfrecord')))
    assert [column.tolist() for column in before] == [[0, 1], [0, 10], [1, 1], [10, 11]]
    assert [column.tolist() for column in after] == [[1, 2], [10, 10], [1, 0], [11, 12]]
    assert action.action.tolist() == [1, 2]


def test_shards_are_named_by_their_episodes_even_after_an_interruption(tmp_path):
    def interrupted():
        yield from map(numbered, range(5))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(interrupted(), tmp_path / 'run.tfrecord', episodes_per_shard=3)
    names = ['run_000000-000002.tfrecord', 'run_000003-000004.tfrecord']
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        n + end for n in names for end in ('', '.spec')
    ]
    assert [episode.return_ for episode in read_episodes(tmp_path)] == [0, 2, 4, 6, 8]
    with pytest.raises(UsageError, match='would mix with the new shards'):
        write([numbered(0)], tmp_path / 'run.tfrecord', episodes_per_shard=100)


def test_an_episode_unlike_the_first_is_named_and_the_earlier_ones_stay(tmp_path):
    with pytest.raises(UsageError, match=r"episode 1\['policy_info'\]"):
        write([numbered(1), numbered(2, agent_info={'value': [0, 0]})], tmp_path)
    assert len(list(read_episodes(tmp_path))) == 1


def test_one_warning_lists_what_is_left_out(tmp_path):
    episode = numbered(1, solved=True, info={'level': 3}, agent_info={'say': ['a', 'b'], 'value': [4, 5]})
    with pytest.warns(UserWarning, match=r"solved.*info.*agent_info\['say'\]") as caught:
        write([episode, episode], tmp_path)
    assert len(caught) == 1
    assert list(next(read_episodes(tmp_path)).transition_batch.agent_info) == ['value']


def test_the_spaces_and_the_environment_of_the_source_are_kept(tmp_path):
    facts = {
        'observation_space': gymnasium.spaces.Box(-1, 50, (), np.float64),
        'action_space': gymnasium.spaces.Discrete(7),
        'env_id': 'Line-v0',
        'env_kwargs': {'size': 50},
        'env_wrappers': ('Clip',),
        'max_episode_steps': 9,
    }
    write([numbered(1)], tmp_path, transitions=True, source=Dataset(pathlib.Path(), '', list, **facts))
    dataset = open_dataset(tmp_path)
    assert {name: getattr(dataset, name) for name in facts} == facts


def test_ten_times_the_episodes_take_no_more_memory_to_read(tmp_path):
    episode = Episode.from_arrays(np.zeros((101, 200), np.float32), np.zeros(100, np.int64), np.ones(100))
    peaks = []
    for count in (30, 300):
        write([episode] * count, tmp_path / str(count))
        episodes = read_episodes(tmp_path / str(count))
        tracemalloc.start()
        try:
            assert sum(map(len, episodes)) == 100 * count
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize('transitions', [False, True])
def test_rewards_and_discounts_are_float32_as_agents_need(tmp_path, transitions):
    episode = Episode.from_arrays([0.0, 1, 2], [0, 1], np.float64([0.1, 7]), discount=np.float64([0.9, 1]))
    write([episode], tmp_path / 'a.tfrecord', transitions=transitions)
    rows = pytree.named_leaves(pytree.stack(list(read_records(tmp_path / 'a.tfrecord'))))
    assert {rows[path].dtype.name for path in rows if path.endswith(('reward', 'discount'))} == {'float32'}
    [read] = read_episodes(tmp_path / 'a.tfrecord')
    np.testing.assert_array_equal(read.transition_batch.reward, np.float32([0.1, 7]))
    with pytest.raises(UsageError, match='1e.300.*float32'):
        write([numbered(1e300)], tmp_path / 'b.tfrecord', transitions=transitions)
