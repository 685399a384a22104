import json
import os
import shutil

import gin
import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.adjustments import adjustable_keys
from episodic_trainer.config.bindings import Config
from episodic_trainer.runs.folder.change_log import read_changes
from episodic_trainer.runs.folder.run_folder import RunFolder, settings
from episodic_trainer.support.archive import write_archive
from tests.runs.test_run import SIGNATURE, collect, parts

QUICK = ['SupervisedTrainer.n_steps_per_epoch=2', 'KerasNetwork.jit_compile=False', 'mlp.hidden_sizes=(4,)']


def write_table(path, episodes):
    """Each step's observation is ten times its episode's number, plus its own."""
    rows = (f'{e},{10 * e + t},{t % 2},{e},{int(t == 2)}\n' for e in episodes for t in range(3))
    path.parent.mkdir(exist_ok=True)
    path.write_text('episode,obs_0,action,reward,done\n' + ''.join(rows))


def episodes_held(folder):
    gin.clear_config()
    et.load_config([f'{folder}/config.gin'])
    run = et.Experiment().build_run(folder)
    run.run()
    rows = np.concatenate([part['input'] for part in run.trainer.replay_buffer.scan(999)]).ravel()
    return sorted(int(row) // 10 for row in rows if row % 10 == 0)


def test_each_episode_is_taken_in_once_however_the_files_grow_or_move(command, tmp_path):
    def train(data, epochs, status=0):
        return command(
            'train', '--data', data, '--output_dir', 'run', '--epochs', epochs, bind=QUICK, status=status
        )

    write_table(tmp_path / 'logs/b.csv', [1, 2])
    train('logs', 1)
    write_table(tmp_path / 'logs/a.csv', [7])
    write_table(tmp_path / 'logs/b.csv', [1, 2, 3])
    assert 'From epoch 2, the stored data is 4 episodes (it was 2 episodes).' in train('logs', 2).out
    shutil.move('logs', 'moved')
    os.utime('moved/a.csv')
    printed = train('moved', 3)
    assert ('From epoch' in printed.out, printed.err) == (False, '')
    assert episodes_held('run') == [1, 2, 3, 7]

    write_table(tmp_path / 'moved/b.csv', [1, 2, 4])
    error = train('moved', 4, status=2).err
    assert all(part in error for part in ('altered 1 of the 4', 'b.csv', '--init_from run'))
    assert 'a.csv' not in error
    assert [change['epoch'] for change in read_changes(tmp_path / 'run')] == [2]


@pytest.mark.parametrize('last_row', ['0,1,1,1,2,0', '0,1,1,1,3,1'])
def test_a_changed_outcome_or_final_observation_is_noticed(command, tmp_path, last_row):
    arguments = ['train', '--data', 'log.csv', '--output_dir', 'run', '--epochs']
    first_rows = 'episode,obs_0,action,reward,next_obs_0,solved\n0,0,0,0,1,0\n'
    (tmp_path / 'log.csv').write_text(f'{first_rows}0,1,1,1,2,1\n')
    command(*arguments, 1, bind=QUICK)
    (tmp_path / 'log.csv').write_text(f'{first_rows}{last_row}\n')
    assert 'altered 1 of the 1' in command(*arguments, 2, bind=QUICK, status=2).err


def test_a_run_that_is_passed_over_is_offered_with_the_files_that_differ(command, tmp_path):
    write_table(tmp_path / 'logs/a.csv', [1, 2])
    command('train', '--data', 'logs', '--epochs', 1, bind=QUICK)
    write_table(tmp_path / 'logs/b.csv', [3])
    said = command('train', '--data', 'logs', '--epochs', 1, bind=QUICK).out
    parts = (f'New: {tmp_path}/logs/b.csv', '--output_dir runs/logs\n', '--init_from runs/logs\n', 'logs-2')
    assert all(part in said for part in parts)
    command('train', '--data', 'logs', '--epochs', 2, '--output_dir', 'runs/logs', bind=QUICK)
    assert episodes_held('runs/logs') == [1, 2, 3]


def test_a_new_word_for_an_action_is_refused_with_the_way_on(command, tmp_path):
    arguments = ['train', '--data', 'logs', '--output_dir', 'run', '--epochs']
    (tmp_path / 'logs').mkdir()
    (tmp_path / 'logs/a.csv').write_text('obs_0,action,reward,done\n0,left,0,0\n1,right,1,1\n')
    command(*arguments, 1, bind=QUICK)
    (tmp_path / 'logs/b.csv').write_text('obs_0,action,reward,done\n0,jump,0,0\n1,right,1,1\n')
    error = command(*arguments, 2, bind=QUICK, status=2).err
    assert "'jump'" in error
    assert error.count('--init_from run') == 1


def test_an_old_run_keeps_its_defaults_and_says_that_it_cannot_place_new_data(command, tmp_path):
    write_table(tmp_path / 'logs/a.csv', [1, 2])
    arguments = ['train', '--data', 'logs', '--output_dir', 'run']
    bind = [*QUICK, 'model=@mlp', 'KerasNetwork.model_fn=%model']
    command(*arguments, '--epochs', 1, bind=bind)
    assert et.load_network('run').predict([[10.0]])['policy'].sum() == pytest.approx(1)  # Through the macro.
    folder = RunFolder('run')
    state = {key: value for key, value in folder.checkpoints.read().items() if key not in ('data', 'uses')}
    del state['settings']['mlp.output_zero_init']
    run = et.Experiment().build_run('run')
    run.run()
    state['trainers'][''] = run.trainer.get_state()  # It held its rows.
    write_archive(folder.checkpoints.files()[0], 'checkpoint', state)
    folder.write_config(folder.read_config().without(['mlp.output_zero_init']))
    write_table(tmp_path / 'logs/b.csv', [3])
    assert 'has 3 episodes, but the run took 2' in command(*arguments, '--epochs', 2, bind=bind).err


def test_a_new_learning_rate_or_schedule_moves_the_weights_by_that_much(tmp_path):
    def step(n_epochs, rate):
        trainer = et.SupervisedTrainer(SIGNATURE, target=et.target_reward, n_steps_per_epoch=1, seed=0)
        optimizer = keras.optimizers.Lion(rate)  # It moves a weight by exactly the rate.
        network = et.KerasNetwork(SIGNATURE, optimizer=optimizer, jit_compile=False, seed=0)
        before = (et.load_network(tmp_path) if n_epochs > 1 else network).params[-1]
        et.Run(trainer, network, lambda _, seed: collect(player, seed), tmp_path, n_epochs=n_epochs).run()
        return np.abs(network.params[-1] - before).max()

    player = parts()[1]
    halving = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    moves = [step(epoch, rate) for epoch, rate in enumerate([0.01, 0.02, halving, 0.03], 1)]
    assert moves == pytest.approx([0.01, 0.02, 0.125, 0.03], rel=1e-3)
    assert [(each['epoch'], each['after'][:16]) for each in read_changes(tmp_path)] == [
        (2, '0.02'),
        (3, 'ExponentialDecay'),
        (4, '0.03'),
    ]


@pytest.mark.parametrize('wrapper', ['scaled', 'multi'])
def test_new_rates_hold_inside_wrappers(wrapper):
    def network(rate):
        optimizer = keras.optimizers.Adam(rate)
        if wrapper == 'multi':
            parts = keras.optimizers.OptimizerMap(optimizer, {'.*bias': keras.optimizers.SGD(0.5)})
            return et.KerasNetwork(SIGNATURE, optimizer=keras.optimizers.MultiOptimizer(parts)), optimizer
        return et.KerasNetwork(SIGNATURE, optimizer=keras.optimizers.LossScaleOptimizer(optimizer)), optimizer

    state = network(0.125)[0].get_state()
    for rate, expected in [(0.25, 0.25), (keras.optimizers.schedules.CosineDecay(1.0, 9), 1), (0.75, 0.75)]:
        resumed, optimizer = network(rate)
        resumed.set_state(state)
        assert float(optimizer.learning_rate) == expected
        state = resumed.get_state()


def test_a_resume_records_a_new_rate_and_agent_option_for_the_report(command, tmp_path):
    (tmp_path / 'mine.gin').write_text(
        "Experiment.env = 'CartPole-v1'\nExperiment.agent = @BalancingAgent()\nBalancingAgent.epsilon = 1.0\n"
        'Experiment.episodes_per_epoch = 1\nExperiment.evaluation_episodes = 0\n'
    )
    train = ['train', 'mine.gin', '--output_dir', 'run', '--epochs']
    command(*train, 1, bind=QUICK)
    changed = [*QUICK, 'BalancingAgent.epsilon=0', 'Adam.learning_rate=0.25']
    assert '@Adam()' in command(*train, 2, bind=changed, status=2).err
    assert not command(*train, 2, bind=[*changed, 'KerasNetwork.optimizer=@Adam()']).err
    assert float(et.load_network('run').optimizer.learning_rate) == 0.25
    assert RunFolder('run').read_metrics()[-1]['collect/steps'] == 500
    assert json.loads(command('report', 'run', '--json', '--output', 'page.html').out)['changes'] == [
        {'epoch': 2, 'what': 'BalancingAgent.epsilon', 'before': '1.0', 'after': '0'},
        {'epoch': 2, 'what': 'Adam.learning_rate', 'before': 'the default', 'after': '0.25'},
    ]
    assert 'From epoch 2' in (tmp_path / 'page.html').read_text()


def test_only_what_rates_and_agents_alone_refer_to_may_change():
    config = settings(
        Config.parse(
            'gamma = 0.9\nrate = 0.1\nPUCTAgent.discount = %gamma\ntarget_return.discount = %gamma\n'
            'Adam.learning_rate = @CosineDecay()\nCosineDecay.initial_learning_rate = %rate\n'
            'Adam.beta_1 = 0\nExperiment.agent = @play/my_factory()\nplay/my_factory.noise = 1\n'
        )
    )
    assert adjustable_keys(config, config) == {
        'rate',
        'PUCTAgent.discount',
        'Adam.learning_rate',
        'CosineDecay.initial_learning_rate',
        'play/my_factory.noise',
    }
