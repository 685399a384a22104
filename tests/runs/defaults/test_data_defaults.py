import os

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults


def defaults(data, survey_dir=None, *bindings):
    gin.clear_config()
    gin.parse_config([f'Experiment.data = {str(data)!r}', *bindings])
    bind_data_defaults(et.Experiment(), survey_dir=survey_dir)
    return gin.config_str()


def save_steps(path, reward):
    path.write_text(f'obs,action,reward,done,bonus\n1,0,1,0,5\n2,2,{reward},1,5\n3,1,2,1,5\n')
    return path


def test_a_kept_survey_gives_the_same_config_as_a_new_one(tmp_path):
    rng = np.random.default_rng(0)
    observations = {'at': (rng.random((4, 2)), np.arange(4)), 'name': np.array(list('abcd'))}
    actions = {'move': np.array([0, 4, 1]), 'force': rng.normal(size=(3, 2)), 'on': np.ones(3, bool)}
    et.write_episodes([et.Episode.from_arrays(observations, actions, [1, 2, 3])], tmp_path / 'data')
    configs = [defaults(tmp_path / 'data', folder) for folder in (None, tmp_path / 'run', tmp_path / 'run')]
    assert configs[0] == configs[1] == configs[2]
    assert 'n_values = 5' in configs[0]


@pytest.mark.parametrize('bindings', [[], ['SupervisedTrainer.target = @target_return']])
def test_the_config_keeps_the_numbers_of_words(tmp_path, bindings):
    (data := tmp_path / 'steps.csv').write_text('obs,action,reward,done\n1,up,1,0\n2,left,0,1\n')
    for _ in range(2):  # The second time, the survey has been kept.
        assert "open_dataset.action_words = ['left', 'up']" in defaults(data, tmp_path / 'run', *bindings)
    data.write_text('obs,action,reward,done\n1,up,1,1\n')
    assert next(et.read_episodes(data)).transition_batch.action.tolist() == [1]


def test_unchanged_data_is_not_read_again(tmp_path):
    data = save_steps(tmp_path / 'steps.csv', 3)
    config, status = defaults(data, tmp_path / 'run'), data.stat()
    save_steps(data, '?')  # Reading this would fail.
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert defaults(data, tmp_path / 'run') == config
    with pytest.raises(et.DataError, match='not a number'):
        defaults(data)


@pytest.mark.parametrize(
    ('reward', 'bindings', 'returns'),
    [
        (30, [], [1 + 0.99 * 30, 30, 2]),
        (3, ['target_return.discount = 0.5'], [2.5, 3, 2]),
        (3, ['Experiment.max_data_episodes = 1'], [1 + 0.99 * 3, 3]),
        (3, ["open_dataset.columns = {'reward': 'bonus'}"], [5 + 0.99 * 5, 5, 5]),
    ],
)
def test_other_data_or_settings_are_surveyed_again(tmp_path, reward, bindings, returns):
    data = save_steps(tmp_path / 'steps.csv', 3)
    defaults(data, tmp_path / 'run')
    if not bindings:
        save_steps(data, reward)
    defaults(data, tmp_path / 'run', *bindings)
    assert gin.query_parameter('value/Standardized.mean') == pytest.approx(np.mean(returns))


def test_a_damaged_survey_is_made_again(tmp_path):
    data = save_steps(tmp_path / 'steps.csv', 3)
    config = defaults(data, tmp_path / 'run')
    [file] = (tmp_path / 'run').iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert defaults(data, tmp_path / 'run') == config


def test_text_observations_are_left_to_an_input_function_of_the_users(tmp_path):
    et.write_episodes([et.Episode.from_arrays(np.array(['a', 'b']), [1], [1.0])], tmp_path / 'data')
    with pytest.raises(et.UsageError, match='hold no numbers. Bind SupervisedTrainer.input'):
        defaults(tmp_path / 'data')
    assert 'normalize_inputs = True' in defaults(
        tmp_path / 'data', None, 'SupervisedTrainer.input = @target_reward'
    )


@pytest.mark.filterwarnings('error')
@pytest.mark.parametrize('name', ['steps.csv', 'steps.npz', 'minari'])
def test_the_user_says_whether_whole_numbers_are_classes(tmp_path, name):
    (tmp_path / 'steps.csv').write_text('obs,action,reward,done\n1,20,0,0\n2,30,0,0\n3,70,1,1\n')
    np.savez(tmp_path / 'steps.npz', obs=[1, 2, 3], action=[20.0, 30, 70], reward=[0, 0, 1], done=[0, 0, 1])
    et.write_episodes([et.Episode.from_arrays(np.arange(4.0), [20, 30, 70], [0, 0, 1])], tmp_path / 'minari')
    config = defaults(tmp_path / name, None, 'open_dataset.discrete_actions = False')
    assert 'softmax' not in config
    assert gin.query_parameter('policy/GaussianMixture.mean') == 40
    assert 'n_actions = 71' in defaults(tmp_path / name, None, 'open_dataset.discrete_actions = True')
    with pytest.warns(match='from 20 to 70, so they are taken for 71 classes, of which 3 occur'):
        defaults(tmp_path / name)
