import dataclasses
import signal
import subprocess
import sys
import tempfile

import gymnasium as gym
import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.write import write_episodes

KEYS = st.text('ab0/é $', min_size=1, max_size=3)
DTYPES = st.sampled_from(['bool', 'uint8', 'int32', 'int64', 'float16', 'float32', 'float64'])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=2, max_side=3)
LAYOUTS = st.recursive(
    st.builds(np.zeros, SHAPES, DTYPES),
    lambda inner: st.dictionaries(KEYS, inner, min_size=1, max_size=2) | st.tuples(inner, inner),
    max_leaves=3,
)
FACTS = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.binary() | arrays.arrays(DTYPES, SHAPES),
    lambda inner: st.dictionaries(KEYS | st.integers(), inner) | st.lists(inner) | st.tuples(inner),
    max_leaves=3,
)


@st.composite
def datasets(draw):
    def rows(layout, *leading):
        return pytree.tree_map(lambda x: draw(arrays.arrays(x.dtype, (*leading, *x.shape))), layout)

    observation, action = draw(LAYOUTS), draw(LAYOUTS)
    agent_info = draw(st.dictionaries(KEYS, LAYOUTS, max_size=2))
    return [
        Episode.from_arrays(
            rows(observation, length + draw(st.booleans())),
            rows(action, length),
            rows(np.float32(0), length),
            terminated=draw(st.booleans()),
            agent_info=rows(agent_info, length),
            discount=rows(draw(st.sampled_from([None, np.float32(0)])), length),
            solved=draw(st.none() | st.booleans()),
            return_=draw(st.none() | st.floats()),
            info=draw(st.dictionaries(KEYS, FACTS, max_size=2)),
            final_agent_info=rows(draw(st.sampled_from([None, agent_info]))),
        )
        for length in draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    ]


@pytest.mark.filterwarnings('ignore')
@given(datasets())
def test_round_trip_loses_nothing(assert_same_steps, episodes):
    with tempfile.TemporaryDirectory() as folder:
        assert write_episodes(episodes, folder) == len(episodes)
        copies = list(read_episodes(folder))
        assert len(list(minari.MinariDataset(f'{folder}/data'))) == len(episodes)
    assert_same_steps(copies, episodes)
    for copy, episode in zip(copies, episodes, strict=True):
        for name in ('solved', 'return_', 'info', 'final_agent_info'):
            np.testing.assert_equal(getattr(copy, name), getattr(episode, name))


def test_minari_loads_what_is_written(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(4, 90, 80, 3), dtype=np.uint8)
    episode = Episode.from_arrays(
        {'pixels': frames, 'mission': np.array(['a', 'b', 'ç', 'd'])},
        [2, 0, 1],
        [1.0, 2.0, 4.0],
        terminated=False,
        agent_info={'value': np.array([5.0, 6.0, 7.0])},
        final_agent_info={'value': 8.0},
        action_space_size=3,
        info={'seed': 12},
    )
    write_episodes([episode, episode], tmp_path / 'maze' / 'mine-v2')
    monkeypatch.setenv('MINARI_DATASETS_PATH', str(tmp_path))
    dataset = minari.load_dataset('maze/mine-v2')
    assert (dataset.total_episodes, dataset.total_steps, dataset.action_space) == (
        2,
        6,
        gym.spaces.Discrete(3),
    )
    loaded = dataset[1]
    np.testing.assert_array_equal(loaded.observations['pixels'], frames)
    assert loaded.observations['mission'] == ['a', 'b', 'ç', 'd']
    assert (loaded.actions.tolist(), loaded.rewards.tolist()) == ([2, 0, 1], [1, 2, 4])
    assert (loaded.terminations.tolist(), loaded.truncations.tolist()) == ([0, 0, 0], [0, 0, 1])
    assert loaded.infos['value'].tolist() == [5, 6, 7, 8]
    (metadata,) = dataset.storage.get_episode_metadata([0])
    assert (metadata['seed'], metadata['rewards_sum']) == (12, 7)


def test_spaces_and_environment_come_from_the_source(samples, tmp_path):
    source = open_dataset(samples / 'minari_parquet_box')
    write_episodes(source, tmp_path / 'copy')
    copy = open_dataset(tmp_path / 'copy')
    for name in ('observation_space', 'action_space', 'env_id', 'max_episode_steps', 'reward_threshold'):
        assert getattr(copy, name) == getattr(source, name) is not None
    env = minari.MinariDataset(tmp_path / 'copy' / 'data').recover_environment()
    assert (env.spec.id, env.spec.max_episode_steps) == ('CartPole-v1', 18)


def test_a_stand_in_final_observation_is_announced_and_never_read_back(tmp_path):
    with pytest.warns(UserWarning, match='1 episodes have no final observation'):
        write_episodes([Episode.from_arrays([1, 2], [0, 0], [0, 0], terminated=False)], tmp_path)
    (episode,) = read_episodes(tmp_path)
    assert (episode.has_final_observation, episode.observations().tolist()) == (False, [1, 2])


def test_a_killed_recording_keeps_its_whole_episodes(tmp_path):
    code = """
import os, signal, sys
from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.write import write_episodes
def play():
    yield from (Episode.from_arrays([0, 1], [0], [number]) for number in range(40))
    os.kill(os.getpid(), signal.SIGKILL)
write_episodes(play(), sys.argv[1])
"""
    assert subprocess.run([sys.executable, '-c', code, tmp_path / 'out']).returncode == -signal.SIGKILL
    with pytest.warns(UserWarning, match='40 whole episodes'):
        assert [episode.return_ for episode in read_episodes(tmp_path / 'out')] == list(range(40))
    # A kill can also land while the index of names, the file's first heap, is being rewritten.
    path = tmp_path / 'out' / 'data' / 'main_data.hdf5'
    path.write_bytes(path.read_bytes().replace(b'HEAP', b'????', 1))
    with pytest.warns(UserWarning, match='40 whole episodes'):
        assert [episode.return_ for episode in read_episodes(tmp_path / 'out')] == list(range(40))


@pytest.mark.parametrize(
    ('spoil', 'cause'),
    [
        (lambda e: e.with_steps(action=np.zeros((3, 2))), r'actions is \(2,\), not \(\)'),
        (lambda e: e.with_steps(next_observation=e.transition_batch.observation), 'next observations'),
        (
            lambda e: e.with_steps(agent_info={'tree': np.array([None] * 3)}),
            r"\['tree'\] has the dtype object",
        ),
        (lambda e: e.with_steps(agent_info={3: np.zeros(3)}), 'the key 3'),
        (lambda e: dataclasses.replace(e, info={'env': object()}), r"info\['env'\] is a object"),
    ],
)
def test_an_episode_that_cannot_be_stored_is_named_and_the_others_stay(
    tmp_path, numbered_episode, spoil, cause
):
    with pytest.raises(UsageError, match=f'Episode 1 .*{cause}'):
        write_episodes([numbered_episode(0), spoil(numbered_episode(1))], tmp_path)
    with pytest.warns(UserWarning, match='1 whole episodes'):
        assert [episode.return_ for episode in read_episodes(tmp_path)] == [4.5]
