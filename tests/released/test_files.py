"""What a release wrote keeps opening, and gives what it gave then."""

import importlib
import json
import pathlib
import pickle
import shutil

import numpy as np
import pytest

import episodic_trainer as et
from tests.released.write_files import RUNS, outputs, steps, train

RELEASES = sorted(pathlib.Path(__file__).parent.glob('files_*'))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def files(request):
    return request.param


@pytest.fixture
def expected(files):
    return json.loads((files / 'expected.json').read_text())


@pytest.mark.parametrize('name', RUNS)
def test_networks_and_pickled_predictors_predict_the_same(files, expected, name):
    predictor = pickle.loads((files / f'{name}_predictor.pickle').read_bytes())
    network = et.load_network(files / 'runs' / name, 'agent' if name == 'world_model' else None)
    for model, role in [(network, 'network'), (network.predictor(), 'predictor'), (predictor, 'predictor')]:
        for actual, then in zip(outputs(model), expected[name][role], strict=True):
            np.testing.assert_allclose(actual, then, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize('name', RUNS)
def test_runs_resume_into_the_same_next_epoch(files, expected, name, tmp_path):
    run = shutil.copytree(files / 'runs' / name, tmp_path / name)
    metrics, then = train(run / 'config.gin', run, 2), expected[name]['next_epoch']
    if name == 'world_model':  # The tree search has been corrected since, so it plays other episodes.
        for part, rows_a_step in (('agent', 2), ('model', 1)):
            rows, loss = f'replay/{part}/rows', f'train/{part}/loss'
            assert metrics[rows] - then[rows] == rows_a_step * (
                metrics['collect/steps'] - then['collect/steps']
            )
            assert metrics[loss] == pytest.approx(then[loss], rel=0.2)
        then = {key: value for key, value in then.items() if key == 'epoch' or key.endswith('episodes')}
    assert {key: metrics[key] for key in then} == pytest.approx(then, rel=1e-3, abs=1e-5)


def test_pickled_episodes_load(files, expected):
    plain, compressed = pickle.loads((files / 'episodes.pickle').read_bytes())
    assert [steps(plain), steps(compressed.decompress())] == expected['episodes']


@pytest.mark.parametrize('format', ['minari', 'tf_agents', 'tf_agents_transitions'])
def test_recordings_read_the_same(files, expected, format):
    assert [steps(each) for each in et.read_episodes(files / 'recordings' / format)] == expected['episodes']


@pytest.mark.parametrize(
    ('old', 'new'),
    [
        ('data.episodes:Episode', 'core.episodes:Episode'),
        ('envs.games:in_a_row_env', 'envs.games.factories:in_a_row_env'),
        ('envs.sokoban:SokobanEnv', 'envs.sokoban.env:SokobanEnv'),
        ('networks.layers:AddMask', 'networks.models.layers:AddMask'),
        ('networks.models:mlp', 'networks.models.architectures:mlp'),
        ('replay.service:ReplayService', 'replay.service.client:ReplayService'),
        ('runs.sweeps.sweep:Sweep', 'sweeps.sweep:Sweep'),
    ],
)
def test_old_module_paths_lead_to_the_same_things(old, new):
    def find(path):
        module, name = path.split(':')
        return getattr(importlib.import_module(f'episodic_trainer.{module}'), name)

    assert find(old) is find(new)
    with pytest.raises(AttributeError):
        find(f'{old}_misspelt')
