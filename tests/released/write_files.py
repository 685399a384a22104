"""Writes one of each thing that users keep, with the answers that the writing release gives for it.

At a release, store its files beside the others, and never edit one that is stored:

    python tests/released/write_files.py tests/released/files_COMMIT
"""

import json
import pathlib
import pickle
import shutil
import sys
import tempfile

import gin
import numpy as np

import episodic_trainer as et
from episodic_trainer.cli.main import main

RUNS = {
    'awr': ['mlp.hidden_sizes=(8,)', 'make_env.max_episode_steps=20'],
    'q_learning': ['mlp.hidden_sizes=(8,)', 'BootstrapTargets.period=4'],
    'recall': ['recurrent.hidden_sizes=(4,)', 'input_state.size=8'],
    'world_model': ['mlp.hidden_sizes=(8,)', 'Experiment.max_steps=15'],
}
SMALL = [
    'Experiment.episodes_per_epoch=4',
    'Experiment.evaluation_episodes=2',
    'SupervisedTrainer.n_steps_per_epoch=10',
    'Run.tensorboard=False',
]


def train(config, folder, n_epochs, bindings=()):
    """Returns the last epoch's metrics, without its times."""
    gin.clear_config()
    flags = [f'--output_dir={folder}', f'--epochs={n_epochs}', *(f'--gin_param={each}' for each in bindings)]
    assert main(['train', str(config), *flags]) == 0
    gin.clear_config()
    metrics = json.loads((folder / 'metrics.jsonl').read_text().splitlines()[-1])
    return {name: value for name, value in metrics.items() if not name.startswith('time/')}


def outputs(model):
    """Returns each head's output for a few fixed rows."""
    rng = np.random.default_rng(0)
    signature = model.signature
    rows = [rng.random((3, *leaf.shape)).astype(leaf.dtype) for leaf in signature.inputs]
    given = model.predict(signature.input_structure.unflatten(rows))
    return [each.tolist() for each in signature.output_structure.flatten(given)]


def steps(episode):
    batch = episode.transition_batch
    return [batch.observation.tolist(), batch.action.tolist(), batch.reward.tolist(), episode.terminated]


def write(folder):
    expected = {}
    for name, bindings in RUNS.items():
        run = folder / 'runs' / name
        train(name, run, 1, SMALL + bindings)
        network = et.load_network(run, 'agent' if name == 'world_model' else None)
        (folder / f'{name}_predictor.pickle').write_bytes(pickle.dumps(network.predictor()))
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(run, pathlib.Path(scratch, name))
            expected[name] = {
                'network': outputs(network),
                'predictor': outputs(network.predictor()),  # It has the averaged weights, if there are any.
                'next_epoch': train(copy / 'config.gin', copy, 2),
            }
        for extra in ('report.html', '.lock'):
            (run / extra).unlink(missing_ok=True)

    episodes = et.play('CartPole-v1', et.RandomAgent(), n_episodes=2, seed=0)
    expected['episodes'] = [steps(episode) for episode in episodes]
    (folder / 'episodes.pickle').write_bytes(pickle.dumps([episodes[0], et.CompressedEpisode(episodes[1])]))
    for format in ('minari', 'tf_agents', 'tf_agents_transitions'):
        et.write_episodes(episodes, folder / 'recordings' / format, format=format)
    (folder / 'expected.json').write_text(json.dumps(expected))


if __name__ == '__main__':
    write(pathlib.Path(sys.argv[1]))
