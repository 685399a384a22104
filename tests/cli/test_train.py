import json
import os
import pathlib
import subprocess
import sys
import types

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli.parser import train_configs
from episodic_trainer.runs.progress import ProgressDisplay

ROOT = pathlib.Path(__file__).parents[2]
SAMPLES = sorted(path.parent for path in (ROOT / 'tests/formats/samples').glob('*/truth.json'))
QUICK = ('SupervisedTrainer.n_steps_per_epoch=5', 'KerasNetwork.jit_compile=False')
TINY = (
    *QUICK,
    'Experiment.episodes_per_epoch=2',
    'Experiment.evaluation_episodes=2',
    'Experiment.max_steps=9',
)


def metrics(folder):
    lines = map(json.loads, pathlib.Path(folder, 'metrics.jsonl').read_text().splitlines())
    return [{name: value for name, value in line.items() if not name.startswith('time/')} for line in lines]


def python(*arguments):
    environment = {key: value for key, value in os.environ.items() if not key.startswith('TF_')}
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment | {'PYTHONPATH': str(ROOT)},
        capture_output=True,
        text=True,
    )


def save(episodes, path, env_id='CartPole-v1', **facts):
    env = gym.make('CartPole-v1' if ':' in env_id else env_id)
    spaces = {'observation_space': env.observation_space, 'action_space': env.action_space}
    et.write_episodes(
        episodes, path, source=et.Dataset(pathlib.Path(), 'test', list, env_id=env_id, **spaces | facts)
    )


def test_the_saved_config_alone_repeats_a_run_and_a_new_process_resumes_it_quietly(command):
    bindings = (*TINY, 'target_lambda_return.lambda_=0.5', 'mlp.dropout=0.1')
    printed = command('train', '--epochs', 4, '--seed', 3, bind=bindings)
    assert 'Finished after epoch 4' in printed.out
    command('train', 'runs/cartpole/config.gin', '--epochs', 2, '--output_dir', 'again')
    result = python(
        '-m', 'episodic_trainer', 'train', 'again/config.gin', '--epochs', '4', '--output_dir', 'again'
    )
    assert (result.returncode, result.stderr, printed.err) == (0, '', '')
    assert metrics('again') == metrics('runs/cartpole')
    np.testing.assert_equal(et.load_network('again').params, et.load_network('runs/cartpole').params)

    assert 'Resuming runs/cartpole\n' in command('train', '--epochs', 4, '--seed', 3, bind=bindings).out
    assert 'Training in runs/cartpole-2' in command('train', '--epochs', 1, '--seed', 4, bind=bindings).out
    assert (
        'Experiment.seed is 4, not 3'
        in command('train', '--seed', 4, '--output_dir', 'again', bind=bindings, status=2).err
    )


@pytest.mark.parametrize(
    'arguments', [['--help'], ['cartpol'], ['--gin_param', 'mlp.hiden_sizes=[3]'], ['--data', 'nowhere']]
)
def test_help_and_mistakes_need_no_tensorflow(arguments):
    program = 'import sys; sys.modules["tensorflow"] = None; import episodic_trainer.__main__'
    result = python('-c', program, 'train', *arguments)
    assert (result.returncode, 'Traceback' in result.stderr) == (0 if '--help' in arguments else 2, False)


def test_cloning_solved_episodes_beats_the_failures_around_them(command):
    good = et.play('CartPole-v1', et.BalancingAgent(epsilon=0.1), n_episodes=2)
    save([*et.play('CartPole-v1', et.RandomAgent(), n_episodes=100), *good], 'mixed')
    command(
        'train',
        'imitate_solved',
        '--data',
        'mixed',
        '--epochs',
        1,
        '--output_dir',
        'run',
        bind=['Experiment.evaluation_episodes=2'],
    )
    assert metrics('run')[0]['replay/bucket/True'] == 1000
    assert json.loads(command('evaluate', 'run', '--n_episodes', 5, '--json').out)['return_mean'] >= 475


def test_imitating_no_solved_episode_is_pointed_out(command):
    save(et.play('CartPole-v1', et.RandomAgent()), 'failures')
    printed = command('train', 'imitate_solved', '--data', 'failures', '--epochs', 1, bind=TINY)
    assert 'train/policy/loss is exactly 0' in printed.err


def test_cloning_continuous_actions_at_any_scale_with_a_value_in_real_units(command):
    observations = np.random.default_rng(0).normal(500, 0.01, size=(3000, 2))
    actions = (observations - 500) * [1e5, 0.1]
    np.savez(
        'data.npz',
        observations=observations,
        actions=actions,
        rewards=1e4 + actions[:, 0],
        terminals=np.ones(3000, bool),
    )
    command('train', '--data', 'data.npz', '--epochs', 2, '--output_dir', 'run')
    outputs = et.load_network('run').predictor().predict([[500.01, 499.99]])
    np.testing.assert_allclose(
        [*outputs['policy'][0], *outputs['value'][0]], [1000, -0.001, 11_000], rtol=0.05
    )


@pytest.mark.parametrize(('dtype', 'copy'), [(int, 'minari'), (float, 'copy.tfrecord')])
def test_actions_of_no_stated_space_are_still_classes_after_a_conversion(command, dtype, copy):
    actions = np.array([0, 2, 1, 2], dtype)
    np.savez(
        'data.npz', observations=np.eye(4), actions=actions, rewards=np.ones(4), terminals=np.ones(4, bool)
    )
    command('convert', 'data.npz', copy)
    command('train', '--data', copy, '--epochs', 1, '--output_dir', 'run', bind=QUICK)
    assert et.load_network('run').predict(np.eye(4))['policy'].argmax(1).tolist() == [0, 2, 1, 2]
    assert 'not written' in command('convert', 'data.npz', 'copy.csv', status=2).err


def test_discrete_observations_are_one_hot(command):
    save(et.play('FrozenLake-v1', et.RandomAgent(), n_episodes=3), 'lake', 'FrozenLake-v1')
    command('train', '--data', 'lake', '--epochs', 1, '--output_dir', 'run', bind=QUICK)
    assert et.load_network('run').signature.input.n_values == 16
    assert 'eval/solved_rate' in metrics('run')[0]


def test_nested_actions_get_a_head_each(command):
    actions = {
        'grip': np.array([True, False]),
        'arm': (np.array([[0, 2], [1, 1]]), np.array([[0.5], [-3.0]])),
    }
    et.write_episodes([et.Episode.from_arrays(np.eye(3), actions, [0, 1])], 'nested')
    command('train', '--data', 'nested', '--epochs', 3, '--output_dir', 'run')
    policy = et.load_network('run').predict(np.eye(3)[:2])['policy']
    assert (policy['grip'][:, 0] > 0.5).tolist() == [True, False]
    np.testing.assert_allclose(policy['arm'][1], [[0.5], [-3]], atol=0.1)


# Every kind of observation, and every family of files. tests/formats reads each sample against its truth.
TYPICAL = (
    'd3rlpy_dump',
    'd4rl_no_next_obs',
    'minari_hdf5_image',
    'rlds_nested_png',
    'rllib_json_plain',
    'tfagents_dict',
)


@pytest.mark.parametrize(
    'sample',
    [pytest.param(x, id=x.name, marks=[pytest.mark.exhaustive] * (x.name not in TYPICAL)) for x in SAMPLES],
)
def test_every_sample_trains_with_no_config(command, sample):
    command(
        'train',
        '--data',
        sample,
        '--epochs',
        1,
        '--output_dir',
        'run',
        bind=(*QUICK, 'Experiment.evaluation_episodes=0'),
    )
    [line] = metrics('run')
    assert line['replay/rows'] == sum(
        each['length'] for each in json.loads((sample / 'truth.json').read_text())['episodes']
    )
    assert line['train/value/loss'] < 3


def test_a_module_that_a_data_file_names_is_never_imported(command, tmp_path):
    (tmp_path / 'planted.py').write_text('open("imported", "w")')
    save(et.play('CartPole-v1', et.RandomAgent()), 'data', 'planted:CartPole-v1')
    save(et.play('CartPole-v1', et.RandomAgent()), 'unknown', 'planted:Planted-v0')
    command('train', '--data', 'data', '--epochs', 1, bind=TINY)
    assert 'not registered here' in command('train', '--data', 'unknown', '--epochs', 1, bind=QUICK).err
    assert not (tmp_path / 'imported').exists()


def test_data_beyond_the_capacity_is_never_dropped_in_silence(command):
    printed = command(
        'train', '--data', SAMPLES[0], bind=['SupervisedTrainer.replay_buffer_capacity=5'], status=2
    )
    assert all(
        option in printed.err for option in ('replay_buffer_directory', 'lz4', 'replay_buffer_capacity')
    )


def test_data_goes_into_a_buffer_that_the_config_gives(command):
    bind = ['SupervisedTrainer.replay_buffer=@UniformReplayBuffer()', 'UniformReplayBuffer.capacity=9999']
    bind += ['UniformReplayBuffer.datapoint_signature=None', 'Experiment.evaluation_episodes=0', *QUICK]
    command('train', '--data', SAMPLES[0], '--epochs', 1, '--output_dir', 'run', bind=bind)
    assert metrics('run')[0]['replay/rows'] > 0


def test_a_users_module_adds_a_head_and_a_layer(command, tmp_path):
    (tmp_path / 'my_heads.py').write_text(
        'import gin, keras, episodic_trainer as et\n'
        '@gin.configurable\n'
        'def target_tilt(episode): return episode.transition_batch.observation[:, 2:3]\n'
        '@gin.configurable\n'
        'def my_model(signature):\n'
        '    inputs = et.make_inputs(signature.input)\n'
        '    heads, masks = et.make_output_heads(keras.layers.Lambda(lambda x: 2 * x)(inputs), signature)\n'
        '    return keras.Model((inputs, masks), heads)\n'
    )
    (tmp_path / 'mine.gin').write_text(
        "import my_heads\nExperiment.env = 'CartPole-v1'\nExperiment.agent = @RandomAgent()\n"
        "SupervisedTrainer.target = {'angle': @target_tilt, 'policy': "
        '@target_action}\nKerasNetwork.model_fn = @my_model\n'
    )
    command('train', '--gin_file', 'mine.gin', '--epochs', 1, bind=TINY)
    assert metrics('runs/mine')[0]['train/angle/loss'] > 0
    assert 'Mean return' in command('evaluate', 'runs/mine', '--n_episodes', 2).out


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['train', 'imitate_solved'], '--data'),
        (['train', 'sweeps/sparse_reward'], 'describes a sweep'),
        (['train', '--workers', '-1'], '--workers'),
        (['train', '--epochs', '0'], '--epochs'),
        (['train', "--gin_param=Experiment.env='CartPol-v1'"], 'CartPole'),
        (['train', '--gin_param=Experiment.agent=@PUCTAgent'], r'@PolicyAgent()'),
        (['train', '--gin_param=SupervisedTrainer.batch_size=-1'], 'batch_size'),
        (['train', '--gin_param=SupervisedTrainer.transform=@windows'], 'length'),
        (['train', '--gin_param=mlp.hidden_sizes=64'], '(64,)'),
        (['evaluate', '.'], 'not a run folder'),
    ],
)
def test_mistakes_end_with_a_few_lines(command, arguments, message):
    error = command(*arguments, status=2).err
    assert message in error
    assert len(error.splitlines()) <= 4


TRAINED_ELSEWHERE = (
    'cartpole',
    'boxoban',
    'boxoban_hard',
    'fifteen_puzzle',
    'cube',
    'imitate_solved',
    'connect_four',
    'tic_tac_toe',
    'world_model',
    'muzero',
    'robot',
    'offline',
)


@pytest.mark.parametrize('name', [name for name in train_configs() if name not in TRAINED_ELSEWHERE])
def test_every_shipped_config_starts_learning(command, name):
    bind = (
        (*TINY, 'Experiment.episodes_per_epoch=8', 'Experiment.max_steps=None') if name == 'sokoban' else TINY
    )
    printed = command('train', name, '--epochs', 1, '--output_dir', 'run', bind=bind)
    [line] = metrics('run')
    assert (line['replay/episodes'], line['eval/n_episodes']) == (8 if name == 'sokoban' else 2, 2)
    assert np.isfinite(line['train/loss'])
    assert (
        name.startswith('baselines/') or not printed.err
    )  # A baseline leaves its feature's bindings unread.


@pytest.mark.skipif(sys.platform == 'win32', reason='needs a pseudo-terminal')
def test_a_terminal_gets_a_bar_with_the_return_and_the_losses(monkeypatch):
    reader, writer = os.openpty()
    termios = pytest.importorskip('termios')
    termios.tcsetwinsize(writer, (24, 120))
    with open(writer, 'w') as terminal:
        monkeypatch.setattr(sys, 'stderr', terminal)
        progress, run = (
            ProgressDisplay(),
            types.SimpleNamespace(epoch=0, n_epochs=2, ending=None, minutes=None),
        )
        progress.on_start(run)
        progress.on_epoch(run, {'eval/return_mean': 12.5, 'train/loss': 3.0, 'train/value/loss': 0.25})
        progress.on_end(run)
        print('end', file=terminal, flush=True)
        shown = ''
        while 'end' not in shown:  # A terminal hands its text over in pieces.
            shown += os.read(reader, 9999).decode()
    os.close(reader)
    assert 'epoch 1/2' in shown
    assert 'return 12.5  loss 3  value 0.25' in shown


def test_a_group_is_no_longer_than_the_epochs_budget(command):
    bind = ['Experiment.episodes_per_epoch=100', 'Experiment.group_size=100', 'Experiment.n_envs=1']
    bind += ['Experiment.group_steps=1000', 'Run.collect_steps=50', 'Experiment.max_steps=10']
    command('train', 'q_learning', '--epochs', 1, '--output_dir', 'run', bind=(*TINY, *bind))
    assert 50 <= metrics('run')[0]['collect/steps'] < 60
