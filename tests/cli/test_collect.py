import gin
import numpy as np
import pytest

import episodic_trainer as et

RANDOM = ['Experiment.agent=@RandomAgent()']
QUICK = ['SupervisedTrainer.n_steps_per_epoch=20', 'KerasNetwork.jit_compile=False']


@pytest.mark.parametrize('output', ['data', 'data.tfrecord'])
def test_episodes_are_shared_among_seeds_with_no_remainder_dropped(command, output):
    command('collect', 'cartpole', '--output', output, '--n_episodes', 7, '--seeds', 5, 6, 7, bind=RANDOM)
    played = [et.play('CartPole-v1', et.RandomAgent(), seed=seed, n_episodes=3) for seed in (5, 6, 7)]
    expected = [played[turn % 3][turn // 3].observations() for turn in range(7)]
    np.testing.assert_equal([episode.observations() for episode in et.read_episodes(output)], expected)
    assert '--overwrite' in command('collect', 'cartpole', '--output', output, status=2).err
    assert len(list(et.read_episodes(output))) == 7


def test_a_budget_of_steps_is_met_with_whole_episodes_and_observers_see_each(command):
    seen = []
    gin.external_configurable(lambda episode: seen.append(len(episode)), 'note_length')
    command(
        'collect',
        'cartpole',
        '--output',
        'data',
        '--n_steps',
        100,
        '--seeds',
        1,
        2,
        bind=[*RANDOM, 'iter_episodes.observers=[@note_length]'],
    )
    dataset = et.open_dataset('data')
    assert [len(episode) for episode in dataset] == seen
    assert sum(seen[:-1]) < 100 <= sum(seen)
    assert (dataset.env_id, dataset.reward_threshold) == ('CartPole-v1', 475)


def test_a_run_plays_its_saved_network(command):
    command(
        'train',
        '--epochs',
        1,
        '--output_dir',
        'run',
        bind=['Experiment.episodes_per_epoch=1', 'Experiment.evaluation_episodes=0', *QUICK],
    )
    command('collect', 'run', '--output', 'data', '--n_episodes', 1)
    [episode] = et.read_episodes('data')
    steps = episode.transition_batch
    outputs = et.load_network('run').predictor().predict(steps.observation)
    np.testing.assert_array_equal(steps.action, outputs['policy'].argmax(1))
    np.testing.assert_allclose(steps.agent_info['value'], outputs['value'][:, 0], rtol=1e-4)
