"""The configs for puzzles and their benchmark, at a tiny size."""

import json

import gin
import pytest

import episodic_trainer as et
from benchmarks import curves, puzzle
from tests.agents.pancakes import distances

TINY = [
    "make_env.kwargs={'rows': 2, 'columns': 3}",
    'infer_signature.n_values=6',
    'ReversedWalks.length=20',
    'Experiment.episodes_per_epoch=64',
    'SupervisedTrainer.batch_size=64',
    'SupervisedTrainer.n_steps_per_epoch=15',
    'gated_mlp.width=16',
    'gated_mlp.n_blocks=1',
    'Muon.ns_steps=1',
    'KerasNetwork.jit_compile=False',
    'BeamAgent.goal_radius=3',
]


def test_a_tiny_run_resumes_exactly_and_is_measured(command, tmp_path, capfd):
    for folder, n_epochs in (('run', 1), ('run', 2), ('unbroken', 2)):
        printed = command('train', 'fifteen_puzzle', '--epochs', n_epochs, '--output_dir', folder, bind=TINY)
        assert not printed.err
    resumed, unbroken = ([x['train/loss'] for x in curves.read_metrics(run)] for run in ('run', 'unbroken'))
    assert resumed == unbroken and resumed[1] < resumed[0]

    boards = [*distances().items()][100::100]
    (tmp_path / 'boards.txt').write_text(''.join(f'{" ".join(map(str, x))} {n}\n' for x, n in boards))
    gin.clear_config()
    assert puzzle.main(['run', '--boards', 'boards.txt', '--json']) == 0
    figures = json.loads(capfd.readouterr().out)
    assert figures['solved'] == figures['solved_in_fewest'] == 3 and 10 < figures['mean_rows'] < 360
    assert figures['mean_length'] == pytest.approx(sum(n for _, n in boards) / 3)


def test_the_two_configs_differ_only_in_the_environment_and_numbers():
    texts = []
    for name in ('fifteen_puzzle', 'cube'):
        gin.clear_config()
        et.load_config([name])
        texts.append(gin.config_str().translate(dict.fromkeys(b'0123456789')))
    assert texts[0].replace('SlidingPuzzle', 'Cube') == texts[1]


def test_scrambles_are_read_and_wrong_solutions_are_caught(tmp_path):
    experiment = et.Experiment(env='episodic_trainer/Cube-v0', evaluation_agent=et.BeamAgent(goal_radius=3))
    (path := tmp_path / 'cubes.txt').write_text("R U' F\n\nD D D\n")
    boards = puzzle.read_boards(path, env := experiment.make_env())
    unused = type('Unused', (), {'signature': et.NetworkSignature(*[et.TensorSignature((1,))] * 2)})
    assert [puzzle.search(experiment, unused, board) for board in boards] == [(0, [5, 0, 3]), (0, [6])]
    assert not puzzle.replays(env, boards[0], [5, 0]) and not puzzle.replays(env, boards[1], [6, 0, 1])
    path.write_text('R\nR Q\n')
    with pytest.raises(et.UsageError, match='line 2'):
        puzzle.read_boards(path, env)
