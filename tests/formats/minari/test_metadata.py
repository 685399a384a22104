"""What we write, as Minari's own tools see it."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import episodic_trainer as et


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv('MINARI_DATASETS_PATH', str(tmp_path / 'store'))
    return tmp_path / 'store'


def wrapped():
    env = gym.make('Pendulum-v1', g=3.0, max_episode_steps=5)
    return gym.wrappers.FrameStackObservation(gym.wrappers.ClipReward(env, np.float32(-1), 0), 2)


def play(make):
    return et.play(make, et.RandomAgent(), seed=0)


def test_minari_lists_datasets_under_their_paths(store):
    episodes = play('CartPole-v1')
    for name in ('plain-v0', 'lab/arm/expert-v12', 'plain-v0'):
        et.write_episodes(episodes, store / name, overwrite=True)
    with pytest.raises(et.UsageError, match="stop Minari from listing.*'expert-v0'"):
        et.write_episodes(episodes, store / 'expert')
    assert sorted(minari.list_local_datasets()) == ['lab/arm/expert-v12', 'plain-v0']


def test_minari_recovers_a_wrapped_environment_that_repeats_the_episode(store):
    [episode] = play(wrapped)
    et.write_episodes([episode], store / 'wrapped-v0', source=wrapped())
    env = minari.load_dataset('wrapped-v0').recover_environment()
    env.reset(seed=episode.info['seed'])
    observations, rewards, _, truncations, _ = zip(
        *map(env.step, episode.transition_batch.action), strict=True
    )
    np.testing.assert_allclose(observations, episode.transition_batch.next_observation)
    np.testing.assert_allclose(rewards, episode.transition_batch.reward)
    assert truncations == (False, False, False, False, True)


def test_a_wrapper_that_cannot_be_rebuilt_is_named(store):
    def make():
        return gym.wrappers.TransformReward(gym.make('CartPole-v1'), lambda reward: -reward)

    with pytest.warns(UserWarning, match='not be able to recover.*TransformReward'):
        et.write_episodes(play(make), store / 'lambda-v0', source=make())
    with pytest.raises(ValueError, match='TransformReward'):
        minari.load_dataset('lambda-v0').recover_environment()


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('between', ['minari', 'tf_agents'])
def test_conversions_keep_the_metadata(store, tmp_path, between):
    env = gym.wrappers.ClipReward(gym.make('CartPole-v1', max_episode_steps=3), 0, 0.5)
    steps = [np.zeros((2, 4), np.float32), [0], [0.5], [True], [False]]
    buffers = [EpisodeBuffer(0, 3, {'low': -0.01}, *steps)]
    facts = {
        'author': 'A',
        'description': 'Größe',
        'algorithm_name': 'left',
        'ref_min_score': 1.0,
        'ref_max_score': 9.0,
    }
    original = minari.create_dataset_from_buffers(
        'first-v0', buffers, env, eval_env='CartPole-v1', requirements=['numpy'], **facts
    )
    et.write_episodes(et.open_dataset('first-v0'), tmp_path / 'between', format=between)
    et.write_episodes(et.open_dataset(tmp_path / 'between'), store / 'second-v0')
    copy = minari.load_dataset('second-v0')
    for key in (*facts, 'requirements', 'eval_env_spec'):
        assert copy.storage.metadata[key] == original.storage.metadata[key]
    assert copy.env_spec == original.env_spec
    if between == 'minari':
        [stored] = copy.storage.get_episode_metadata([0])
        assert (stored['seed'], stored['options']) == (3, {'low': -0.01})
