import json
import pathlib
import shutil
import subprocess
import sys

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.agents.deployed import Policy
from episodic_trainer.runs.saved_interface import with_settings
from episodic_trainer.runs.saved_policy import load_policy
from tests.agents.doubles import constant_network

# version_4.tflite plans two steps: the present value of 'state', and ten times the one before, within ±50.
# version_2.tflite has no interface. Its action values are the observation.
STORED = pathlib.Path(__file__).parent / 'policies'
WORDS = ['<b>left</b>', 'right']


def test_an_export_acts_without_tensorflow():
    program = f"""
import sys
sys.modules.update(tensorflow=None, keras=None)
from episodic_trainer.runs.saved_policy import load_policy
policy = load_policy({str(STORED / 'version_4.tflite')!r})
print([policy.act({{'state': [x], 'more': 'text'}}).item() for x in (1, 2, 5, 6, 70, 0)])
"""
    printed = subprocess.run([sys.executable, '-c', program], capture_output=True, text=True, check=True)
    assert json.loads(printed.stdout) == [1, 10, 5, 20, 50, 50]


def test_older_files_act_by_their_heads_and_bindings():
    assert [load_policy(STORED / 'version_2.tflite').act(x) for x in ([3, 1], [1, 3])] == [0, 1]
    network = constant_network({'policy': [0.1, 0.2, 0.7]})
    signature = network.signature.with_kinds([et.CategoricalKind()])
    network.signature = with_settings(signature, {'target_action.start': '-1'}, '')
    assert Policy(network).act(np.zeros(signature.input.shape)) == 1
    network.signature = with_settings(signature, {'agent/SupervisedTrainer.input': "'@a/mine'"}, 'agent')
    with pytest.raises(et.UsageError, match='function mine'):
        Policy(network)


def test_repeating_holds_the_last_action_before_each_chunk(command):
    states, actions = [1, 2, 5, 6, 7], [0.5, 4.5, 7.5, 20.5, 10.5]
    np.savez(
        'one.npz',
        observations=np.c_[states] * 1.0,
        actions=np.c_[actions],
        terminals=np.arange(5) == 4,
        rewards=np.zeros(5),
    )
    arguments = 'evaluate', STORED / 'version_4.tflite', '--data', 'one.npz'
    result = json.loads(command(*arguments, '--json').out)
    [scores] = result['groups']['unknown']['dimensions']
    assert scores['policy']['mean_absolute_error'] == pytest.approx((2.5 + 0.5 + 3.5) / 3)
    assert scores['repeat']['rms_error'] == pytest.approx(np.sqrt((3**2 + 16**2 + 10**2) / 3))
    assert 'plans 2 steps at a time' in command(*arguments).out
    np.savez('short.npz', observations=[[1.0]], actions=[[0.5]], terminals=[True], rewards=[0.0])
    assert json.loads(command(*arguments[:-1], 'short.npz', '--json').out)['n_played'] == 2
    assert 'plays none' in command(*arguments, '--env', 'CartPole-v1', status=2).err
    wrong = command('evaluate', STORED / 'version_2.tflite', '--data', 'one.npz', status=2).err
    assert 'Episode 0 of one.npz: The observation has shape (1,), but the network takes (2,)' in wrong
    assert 'trained with --inputs' in wrong


def write_table(path, episodes):
    rows = [f'{n},{x},{WORDS[int(x > 0)]},1' for n, episode in enumerate(episodes) for x in episode]
    pathlib.Path(path).write_text('\n'.join(['episode,obs,action,reward', *rows]))


def test_a_run_on_data_is_deployed_scored_and_reported(command):
    episodes = np.random.default_rng(0).choice([-1, 1], (24, 6)) * (1 + np.arange(24)[:, None] / 100)
    write_table('steps.csv', episodes)
    small = ['SupervisedTrainer.n_steps_per_epoch=40', 'SupervisedTrainer.validation_fraction=0.3']
    printed = command('train', '--data', 'steps.csv', '--output_dir', 'run', '--epochs', 1, bind=small).out
    assert "et.load_policy('run')" in printed
    n_held_out = json.loads(pathlib.Path('run/metrics.jsonl').read_text())['replay/validation_rows'] // 6

    gin.clear_config()
    gin.parse_config('PolicyAgent.epsilon = 1.0\nKerasNetwork.input_clip = 1e-9')
    before = gin.config_str()
    policy = load_policy('run')
    assert gin.config_str() == before
    assert [policy.action_words[policy.act([x])] for x in (-1.0, 1.0) * 4] == WORDS * 4

    write_table('more.csv', [[2, 2, -2], *episodes])  # Its words come in another order.
    groups = json.loads(command('evaluate', 'run', '--data', 'more.csv', '--json').out)['groups']
    counts = {key: group['n_episodes'] for key, group in groups.items()}
    assert counts == {'new': 1, 'held_out': n_held_out, 'trained': 24 - n_held_out}
    assert groups['new']['dimensions'] == [
        {'name': 'action', 'policy': {'accuracy': 1}, 'repeat': {'accuracy': 0.5}}
    ]

    pathlib.Path('steps.csv').unlink()
    shown = et.report_facts('run')['predictions']
    assert shown['group'] == 'held_out' and len(shown['episodes']) == 3
    for episode in shown['episodes']:
        [actions] = episode['actions']
        assert actions['predicted'] == actions['demonstrated'] == (episodes[episode['index']] > 0).tolist()
    page = et.write_report('run').read_text()
    assert '&lt;b&gt;left' in page and '<b>left' not in page


def test_stored_predictions_are_shown_and_damaged_ones_are_not(tmp_path):
    shutil.copy(STORED / 'predictions.json', tmp_path)
    (tmp_path / 'metrics.jsonl').write_text('{"epoch": 1}')
    page = et.write_report(tmp_path).read_text()
    assert 'The mean absolute error is 0.75.' in page and 'the first 2 of 900 steps' in page
    (tmp_path / 'predictions.json').write_text((STORED / 'predictions.json').read_text().replace('0.5, ', ''))
    with pytest.warns(UserWarning, match='predictions.json is damaged'):
        assert et.report_facts(tmp_path)['predictions'] is None


def test_a_run_in_python_notes_the_functions_before_its_network(tmp_path):
    def scaled(episode):
        return episode

    signature = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((1,)))
    network = et.KerasNetwork(signature)
    et.Run(et.SupervisedTrainer(signature, prepare=et.chain([scaled])), network, None, tmp_path)
    with pytest.warns(UserWarning, match='through the function scaled'):
        Policy(network)
    et.Run(et.SupervisedTrainer(signature, input=scaled), network, None, tmp_path)
    with pytest.raises(et.UsageError, match='made by the function scaled'):
        Policy(network)


@pytest.mark.parametrize(
    ('path', 'options', 'message'),
    [('absent', {}, 'no run, checkpoint or export'), ('version_2.tflite', {'best': True}, 'when you export')],
)
def test_mistakes_are_explained(path, options, message):
    with pytest.raises(et.UsageError, match=message):
        load_policy(STORED / path, **options)
