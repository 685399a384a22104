import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.choices import EXPORT_FORMATS
from episodic_trainer.networks.export.file_formats import FORMATS

ROWS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
TINY = [
    'Experiment.episodes_per_epoch=2',
    'Experiment.max_steps=10',
    'Experiment.evaluation_episodes=0',
    'SupervisedTrainer.n_steps_per_epoch=20',
    'KerasNetwork.jit_compile=False',
    "Run.best_metric='-epoch'",
]


def assert_same(path, network):
    actual, expected = et.load_predictor(path).predict(ROWS), network.predictor().predict(ROWS)
    for head in expected:
        np.testing.assert_allclose(actual[head], expected[head], atol=1e-5)


def test_it_exports_the_latest_or_the_best_of_a_named_network(command, tmp_path):
    command('train', 'world_model', '--epochs', 2, '--output_dir', 'run', bind=TINY)
    latest, best = (et.load_network('run', 'agent', best=each) for each in (False, True))
    assert (latest.n_steps, best.n_steps) == (40, 20)

    printed = command('export', 'run', '--format', 'litert', '--network', 'agent')
    assert printed.err == ''
    assert 'run/exports/agent.tflite' in printed.out
    assert 'output  policy: float32[2]' in printed.out
    assert_same(tmp_path / 'run/exports/agent.tflite', latest)
    command('export', 'run', '--output', 'first.onnx', '--network', 'agent', '--best')
    assert_same(tmp_path / 'first.onnx', best)

    assert "['agent', 'model']" in command('export', 'run', '--format', 'onnx', status=2).err
    taken = command('export', 'run', '--format=keras', '--network=agent', '--output=run/config.gin', status=2)
    assert 'is not replaced' in taken.err


@pytest.mark.parametrize(
    ('arguments', 'message'), [(['nowhere', '--format', 'onnx'], 'nowhere'), (['run'], '--format keras|')]
)
def test_a_mistake_is_named(command, arguments, message):
    assert message in command('export', *arguments, status=2).err


def test_the_flag_offers_every_format():
    assert tuple(FORMATS) == EXPORT_FORMATS
