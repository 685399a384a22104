"""`--env` and `--minutes`, on each command."""

import argparse
import json
import pathlib
import shlex
import shutil
import types

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli import sweep, train
from episodic_trainer.cli.env_fit import data_misfit, network_misfit
from episodic_trainer.cli.env_flag import use_env
from episodic_trainer.cli.flags import flag_bindings
from episodic_trainer.cli.main import main
from episodic_trainer.cli.parser import parse
from episodic_trainer.config.active import written_values
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.saved_run import _names_no_code

ENDLESS = """
import gymnasium as gym
import numpy as np

class Endless(gym.Env):
    def __init__(self, reward=1.0, n_actions=2):
        self.observation_space = gym.spaces.Box(-1, 1, (4,))
        self.action_space, self.reward = gym.spaces.Discrete(n_actions), reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        return np.zeros(4, np.float32), self.reward, False, False, {}

def doubled(): return Endless(2.0)
def wider(): return Endless(n_actions=3)

class Old(Endless):
    def reset(self): return np.zeros(4, np.float32)
"""
CONFIG = """
Experiment.env = 'FrozenLake-v1'
make_env.kwargs = {'map_name': '8x8'}
Experiment.agent = @RandomAgent()
Experiment.max_steps = 5
Experiment.episodes_per_epoch = 1
Experiment.evaluation_episodes = 1
SupervisedTrainer.target = {'policy': @target_action}
SupervisedTrainer.n_steps_per_epoch = 1
KerasNetwork.jit_compile = False
mlp.hidden_sizes = ()
"""


@pytest.fixture(scope='module')
def project(tmp_path_factory):
    """A folder with `endless.py`, `lake.gin`, and that config's `run` of two epochs in `Endless`."""
    folder = tmp_path_factory.mktemp("my 'project'")
    (folder / 'endless.py').write_text(ENDLESS)
    (folder / 'lake.gin').write_text(CONFIG)
    flags = [f'--env={folder}/endless.py:Endless', f'--output_dir={folder}/run', '--epochs=2']
    assert main(['train', str(folder / 'lake.gin'), *flags]) == 0
    gin.clear_config()
    return folder


def mean_return(command, *arguments):
    return json.loads(command('evaluate', *arguments, '--n_episodes', 1, '--json').out)['return_mean']


def test_a_run_is_evaluated_in_its_own_endless_environment_or_in_another(command, project):
    assert 'make_env.kwargs' not in (project / 'run/config.gin').read_text()
    assert mean_return(command, project / 'run') == 5
    assert mean_return(command, project / 'run', '--env', f'{project}/endless.py:doubled') == 10
    command('collect', project / 'run', '--env', 'CartPole-v1', '--n_episodes', 1, '--output', 'poles')
    assert et.open_dataset('poles').env_id == 'CartPole-v1'


@pytest.mark.parametrize(
    ('key', 'text', 'is_kept'),
    [
        ('Experiment.env', "'Taxi-v4'", True),
        ('Experiment.env', r"'mine\x3aMaze-v0'", False),
        ('Experiment.env', "'my-module:1'", False),
        ('python_env.file', "'mine.py'", False),
        ('import mine\nExperiment.seed', '0', False),
    ],
)
def test_a_checkpoints_bindings_that_would_import_are_left_out(key, text, is_kept):
    assert _names_no_code(key, text) == is_kept


def test_a_lone_checkpoint_runs_no_file_until_it_is_named(command, project):
    shutil.copy(RunFolder(project / 'run').checkpoints.files()[0], 'lone.ckpt')
    assert '--env' in command('evaluate', 'lone.ckpt', status=2).err
    assert mean_return(command, 'lone.ckpt', '--env', f'{project}/endless.py:Endless') == 5


@pytest.mark.parametrize(
    ('env', 'message'),
    [
        ('Acrobot-v1', 'observations are float32[6], but the network takes float32[4]'),
        ('{}/endless.py:wider', 'actions are Discrete(3)'),
        ('{}/endless.py:Old', 'old Gym API'),
    ],
)
def test_an_environment_that_does_not_fit_the_network_is_refused(command, project, env, message):
    assert message in command('evaluate', project / 'run', '--env', env.format(project), status=2).err


@pytest.mark.parametrize(
    ('source', 'env', 'message'),
    [
        ('CartPole-v1', 'Acrobot-v1', "observations are float32[6], but the data's are float32[4]"),
        ('MountainCar-v0', 'MountainCarContinuous-v0', 'its actions are Box'),
        ('MountainCarContinuous-v0', 'MountainCar-v0', 'its actions are Discrete(3)'),
        ('Taxi-v4', 'FrozenLake-v1', 'does not fit the data'),
    ],
)
def test_one_that_does_not_fit_the_data_is_refused_before_training(command, source, env, message):
    et.write_episodes(et.play(source, et.RandomAgent(), max_steps=5), 'data')
    assert message in command('train', '--data', 'data', '--env', env, status=2).err
    assert not pathlib.Path('runs').exists()


@pytest.mark.parametrize('view', [{}, {'board': True, 'egocentric': True}])
def test_a_game_is_seen_as_it_was_in_the_data(tmp_path, view):
    [game] = et.play(lambda: et.open_spiel_env('tic_tac_toe', **view), et.RandomAgent())
    et.write_episodes([game], tmp_path / 'data')
    et.load_config((), [f"Experiment.data = '{tmp_path}/data'"])
    use_env(argparse.Namespace(env='tic_tac_toe', gin_param=[]), data_misfit)
    env, steps = et.Experiment().make_env(), game.transition_batch
    np.testing.assert_array_equal(env.step(steps.action[0])[0], steps.observation[1])


def bound(*arguments):
    args = parse(['train', *arguments])
    configs = train._load_configs(args)
    if args.env:
        use_env(args)
    return written_values(), train._run_name(args, configs)


def test_what_described_the_replaced_environment_goes_but_flags_stay():
    values, name = bound('cartpole', '--env', 'Acrobot-v1', '--gin_param', 'make_env.max_episode_steps=9')
    assert not {'Run.goal', 'SupervisedTrainer.transform', 'Symmetry.input'} & values.keys()
    assert (values['make_env.max_episode_steps'], values['Run.n_epochs']) == (9, 60)
    assert name == 'cartpole-Acrobot-v1'


@pytest.mark.parametrize(
    ('env', 'sizes'), [('Taxi-v4', [500]), ('CartPole-v1', [None]), ('Blackjack-v1', [32, 11, 2])]
)
def test_a_configs_one_hot_encoding_follows_the_environment(env, sizes):
    bound('frozen_lake', '--env', env)
    signature = et.infer_signature(et.play(env, et.RandomAgent(), max_steps=2)[0], target=et.target_action)
    assert [leaf.n_values for leaf in signature.inputs] == sizes


def test_a_curriculum_goes_with_its_environment_but_a_shared_macro_stays(tmp_path):
    (tmp_path / 'a.gin').write_text(
        "Experiment.env = 'Pendulum-v1'\nmake_env.kwargs = {'g': @from_curriculum()}\ntop = 9\n"
        'from_curriculum.stages = [2, %top]\nExperiment.max_steps = %top\n'
    )
    values, _ = bound(str(tmp_path / 'a.gin'), '--env', 'Taxi-v4')
    assert values.keys() == {'Experiment.env', 'Experiment.max_steps', 'top'}


def test_naming_the_configs_own_environment_changes_nothing():
    assert bound('frozen_lake', '--env', 'FrozenLake-v1')[0]['make_env.kwargs']['map_name'] == '8x8'


def test_only_the_flag_takes_the_place_of_the_default_config():
    assert bound('--env=Acrobot-v1') == ({'Experiment.env': 'Acrobot-v1'}, 'Acrobot-v1')
    values, name = bound("--gin_param=Experiment.env='CartPole-v0'")
    assert (values['PUCTAgent.n_simulations'], name) == (4, 'cartpole')


def test_a_sweep_is_open_ended_only_with_a_recipe_and_refuses_half_of_one():
    def added(*arguments):
        args = parse(['sweep', '--gin_param=Sweep.grid={"Experiment.n_envs": [1]}', *arguments])
        return sweep._bindings_over_the_base(args, [], flag_bindings(args))

    agent = '--gin_param=Experiment.agent=@RandomAgent()'
    assert 'Run.n_epochs = None' in added('--env=Taxi-v4')
    assert not added("--gin_param=Experiment.env='Taxi-v4'", agent)
    with pytest.raises(et.UsageError, match='train --env'):
        added('--env=Taxi-v4', agent)


def test_minutes_end_a_run_and_its_closing_command_goes_on(command, project):
    first = command('train', project / 'lake.gin', '--minutes', 1e-5, '--output_dir', 'my run').out
    assert 'Reached the time limit of 1e-05 min after epoch 1' in first
    [line] = [each for each in first.splitlines() if '--minutes' in each]
    words = shlex.split(line)
    words = words[words.index('train') :]
    assert 'Run.n_epochs = None' in pathlib.Path('my run/config.gin').read_text()
    second = command(*words, '--minutes', 9, '--epochs', 3).out
    assert 'Resuming' in second and 'limit of epochs, before that of time, after epoch 3' in second


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        *((['--minutes', each], 'finite number above 0') for each in ('0', '-1', 'nan', 'inf')),
        (['Acrobot-v1'], '--env Acrobot-v1'),
        (['--env', ''], "no environment ''"),
    ],
)
def test_mistakes(command, arguments, message):
    assert message in command('train', *arguments, status=2).err


def test_a_sweep_takes_the_environment_and_the_minutes_over_its_base(project):
    args = parse(['sweep', '--env=Taxi-v4', '--minutes=2', f'--gin_param=Sweep.base="{project}/lake.gin"'])
    bindings = flag_bindings(args)
    et.load_config(
        [str(project / 'lake.gin')], [*bindings, *sweep._bindings_over_the_base(args, [], bindings)]
    )
    assert et.Experiment().make_env().observation_space.n == 500
    assert (written_values()['Run.minutes'], written_values()['Run.n_epochs']) == (2, None)


def test_the_arena_takes_its_game_from_the_flag(command):
    result = json.loads(command('arena', 'random', 'random', '--env', 'nim', '--n_games', 4, '--json').out)
    assert (result['matches'][0]['games'], result['matches'][0]['drawn']) == (4, 0)


@pytest.mark.parametrize(
    ('sizes', 'degree', 'fits'), [([33], 4, True), ([33, 33], 4, False), ([33], None, False)]
)
def test_the_levels_of_a_continuous_action_fit_a_box_of_their_shape(sizes, degree, fits):
    head = et.ActionValues(sizes, degree=degree)
    output = {'qualities': head.output_signature(None)}
    signature = et.NetworkSignature(et.TensorSignature((3,)), output, kinds=head.output_kind())
    misfit = network_misfit(et.make_env('Pendulum-v1'), types.SimpleNamespace(signature=signature))
    assert (misfit == '') == fits
