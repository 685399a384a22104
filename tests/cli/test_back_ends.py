"""A run that moves between TensorFlow and JAX."""

import os
import subprocess
import sys

import numpy as np
import pytest

import episodic_trainer as et
from tests.cli.test_train import ROOT, metrics

WITHOUT_TENSORFLOW = 'import sys; sys.modules["tensorflow"] = None; import episodic_trainer.__main__'
CONFIG = """
Experiment.env = 'CartPole-v1'
Experiment.agent = @BalancingAgent()
Experiment.evaluation_agent = @PolicyAgent()
Experiment.episodes_per_epoch = 2
Experiment.evaluation_episodes = 2
Experiment.max_steps = 30
SupervisedTrainer.target = {'policy': @target_action, 'value': @target_return}
SupervisedTrainer.n_steps_per_epoch = 10
SupervisedTrainer.priority_exponent = 0.0
SupervisedTrainer.validation_fraction = 0.3
mlp.output_activation = {'policy': 'softmax'}
KerasNetwork.normalize_inputs = True
KerasNetwork.weight_decay = 0.1
KerasNetwork.optimizer = @Adam()
Adam.use_ema = True
Adam.global_clipnorm = 1.0
"""


@pytest.mark.tensorflow_only
def test_an_epoch_on_two_devices_of_jax_changes_only_the_rounding(command, tmp_path):
    (tmp_path / 'mine.gin').write_text(CONFIG)
    command('train', 'mine.gin', '--epochs=3', '--output_dir=whole')
    command('train', 'mine.gin', '--epochs=1', '--output_dir=moved')
    arguments = ['train', 'mine.gin', '--epochs=2', '--output_dir=moved', '--devices=2']
    assert 'needs KERAS_BACKEND=jax' in command(*arguments, status=2).err
    on_jax = {'KERAS_BACKEND': 'jax', 'JAX_NUM_CPU_DEVICES': '2', 'PYTHONPATH': str(ROOT)}
    done = subprocess.run(
        [sys.executable, '-c', WITHOUT_TENSORFLOW, *arguments], env=os.environ | on_jax, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert 'Mean return' in command('evaluate', 'moved', '--n_episodes=1').out
    command('train', 'mine.gin', '--epochs=3', '--output_dir=moved')

    for moved, whole in zip(metrics('moved'), metrics('whole'), strict=True):
        assert moved['train/loss'] == pytest.approx(whole['train/loss'], rel=1e-4)
    moved, whole = (et.load_network(name).get_state() for name in ('moved', 'whole'))
    for part in ('variables', 'optimizer'):
        for ours, theirs in zip(moved[part], whole[part], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
