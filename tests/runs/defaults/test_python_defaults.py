import dataclasses
import pathlib
import warnings

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.bindings import Reference
from episodic_trainer.runs.folder.run_folder import RunFolder

QUICK = [
    'SupervisedTrainer.n_steps_per_epoch=2',
    'KerasNetwork.jit_compile=False',
    'mlp.hidden_sizes=(4,)',
    'Run.n_epochs=1',
    'Run.tensorboard=False',
]


def write(path, actions):
    rows = (f'{t},{-t},{action},{t},{t % 2}\n' for t, action in enumerate(actions))
    pathlib.Path(path).write_text('obs_0,obs_1,action,reward,done\n' + ''.join(rows))
    return path


def test_python_trains_as_the_command_does_whatever_is_built_or_bound_meanwhile(command):
    command(
        'train', '--data', write('a.csv', [0, 2, 1, 1]), '--output_dir', 'command', '--seed', 3, bind=QUICK
    )
    gin.clear_config()
    et.load_config([], QUICK)
    before = gin.config_str()
    experiment = et.Experiment(data=pathlib.Path('a.csv'), seed=3)
    first, alone = experiment.build_run('python'), experiment.build_network()
    np.testing.assert_equal(alone.params, first.network.params)
    assert gin.config_str() == before

    et.load_config([], ['target_return.discount = 0.5', f'Experiment.data = {write("b.csv", [9.5, 8.5])!r}'])
    second = et.Experiment().build_run('other')
    assert second.network.predict([[0, 0]])['policy'].shape == (1, 1)
    with warnings.catch_warnings(action='error', category=UserWarning):
        first.run()
    assert RunFolder('python').config.read_text() == RunFolder('command').config.read_text()
    np.testing.assert_equal(et.load_network('python').params, et.load_network('command').params)

    gin.clear_config()
    first.trainer.add_episode(et.Episode.from_arrays(np.zeros((3, 2)), [0, 0], [0, 1]))
    [targets] = (rows['target'] for rows in first.trainer.replay_buffer.scan(9, since=4))
    assert (targets['policy'].shape, targets['value'][0]) == ((2, 3), pytest.approx(0.99))
    np.testing.assert_equal(first.network.clone().predict([[1, 2]]), first.network.predict([[1, 2]]))


def test_a_recipe_may_change_how_the_files_are_read_and_needs_some(tmp_path):
    def recipe(config, dataset, survey):
        config = config.with_default('open_dataset.columns', {'observation': ['obs_1']})
        return config.with_default('SupervisedTrainer.target', Reference('@target_reward'))

    experiment = et.Experiment(data=write(tmp_path / 'a.csv', [0, 1]), data_recipe=recipe)
    assert next(iter(experiment.dataset)).transition_batch.observation.shape == (2, 2)
    assert np.prod(experiment.build_network().signature.input.shape) == 1
    with pytest.raises(et.UsageError, match='--data'):
        et.Experiment(env='CartPole-v1', data_recipe=recipe).build_run(tmp_path / 'run')


def test_a_subclass_takes_the_defaults_too(tmp_path):
    @dataclasses.dataclass(kw_only=True)
    class Labelled(et.Experiment):
        label: str = ''

    et.load_config([], QUICK)
    network = Labelled(data=write(tmp_path / 'a.csv', [0, 2]), label='mine').build_network()
    assert network.signature.output['policy'].shape == (3,)


def test_a_run_from_before_the_defaults_resumes_without_them(tmp_path):
    et.load_config([], QUICK)
    (data := tmp_path / 'a.csv').write_text('obs,action,reward,done\n1,0,1,0\n2,1,1,1\n')
    experiment = et.Experiment(data=data, solved_threshold=1)
    experiment.as_bound().build_run(tmp_path / 'run').run()
    config = RunFolder(tmp_path / 'run').config.read_text()
    assert experiment.build_run(tmp_path / 'run', n_epochs=2).run()['epoch'] == 2
    assert RunFolder(tmp_path / 'run').config.read_text() == config
    assert 'target' not in config
