"""The Boxoban config and its benchmarks, on a few generated levels."""

import json

import gin
import numpy as np
import pytest

import episodic_trainer as et
from benchmarks import boxoban, curves
from episodic_trainer.envs.sokoban.level_arrays import as_text

LEVELS = [et.generate_sokoban_level(np.random.default_rng(seed), (6, 6), 2) for seed in range(6)]


class Uniform:
    heads = {'policy': et.TensorSignature((4,))}  # noqa: RUF012
    signature = et.NetworkSignature(et.TensorSignature((6, 6, 4), np.uint8), heads)

    def predict(self, inputs, masks=None):
        return {'policy': np.full((len(inputs), 4), 0.25)}


def test_the_config_asks_for_its_levels(command):
    assert 'sokoban_from_files.levels=' in command('train', 'boxoban', status=2).err


def test_a_tiny_run_is_measured(command, tmp_path, capfd):
    (tmp_path / 'levels.txt').write_text(
        ''.join(f'; {i}\n{as_text(each)}\n' for i, each in enumerate(LEVELS))
    )
    tiny = [
        "sokoban_from_files.levels='levels.txt'",
        'Experiment.episodes_per_epoch=8',
        'BestFirstAgent.max_expansions=20',
        'board_resnet.n_blocks=1',
        'SupervisedTrainer.batch_size=32',
        'SupervisedTrainer.n_steps_per_epoch=20',
    ]
    command('train', 'boxoban', '--epochs', 2, '--output_dir', 'run', bind=tiny)
    first, second = curves.read_metrics('run')
    assert second['train/loss'] < first['train/loss']

    gin.clear_config()
    breadth_first = et.BestFirstAgent(rule='levin', max_expansions=2000)
    shortest = [len(each.actions) for each in boxoban.search(LEVELS, breadth_first, Uniform())]
    (tmp_path / 'shortest.txt').write_text('\n'.join(map(str, shortest)))

    def measure(cap, *more):
        gin.clear_config()
        files = ['--levels', 'levels.txt', '--shortest', 'shortest.txt']
        assert boxoban.main(['run', *files, '--max_expansions', cap, *more, '--json']) == 0
        return json.loads(capfd.readouterr().out)

    ample = measure('2000', '--within', '12')  # A level has fewer than 2,000 states.
    starved, lower = measure('1'), measure('12')
    assert 0 < lower['solved'] < 6 and ample['within'].items() <= lower.items()
    assert ample['solved'] == ample['levels'] == 6 and 2 <= ample['mean_length'] <= ample['mean_expansions']
    assert ample['length_over_shortest'] == pytest.approx(6 * ample['mean_length'] / sum(shortest))
    assert (starved['solved'], starved['mean_expansions'], starved['mean_length']) == (0, 1, None)

    gin.clear_config()
    early = [f'{scope}/from_schedule.points={{1: 20, 2: 50}}' for scope in ('cap', 'solved_weight')]
    bind = [each for each in tiny if 'max_expansions' not in each] + early
    command('train', 'boxoban_hard', '--init_from', 'run', '--epochs', 2, '--output_dir', 'hard', bind=bind)
    lines = curves.read_metrics('hard')
    assert [line['schedule/cap'] for line in lines] == [20, 50]
    assert lines[0]['train/routes/loss'] < first['train/routes/loss']  # It did not start again from nothing.


def test_the_search_keeps_the_levels_in_order_and_wrong_solutions_are_caught():
    results = boxoban.search(LEVELS, et.BestFirstAgent(rule='levin'), Uniform())
    for level, result in zip(LEVELS, results, strict=True):
        assert boxoban.replays(level, result.actions)
        assert not boxoban.replays(level, result.actions[:-1])


@pytest.mark.parametrize('count', [1, 2, 4, 8])
def test_averaging_over_symmetries_leaves_a_symmetric_predictor_alone(count):
    class Neighbours:
        """Its policy is the squares above, right of, below and left of the centre."""

        heads = {'policy': et.TensorSignature((4,)), 'steps_to_go': et.TensorSignature((1,))}  # noqa: RUF012
        signature = et.NetworkSignature(et.TensorSignature((3, 3, 1)), heads)

        def predict(self, inputs, masks=None):
            self.n_different = len(np.unique(inputs, axis=0))
            return {'policy': inputs[:, [0, 1, 2, 1], [1, 2, 1, 0], 0], 'steps_to_go': inputs[:, 1, 1]}

    boards, inner = np.random.default_rng(0).random((5, 3, 3, 1)), Neighbours()
    averaged = boxoban.averaged(inner, count).predict(boards)
    assert inner.n_different == 5 * count
    for name, expected in inner.predict(boards).items():
        np.testing.assert_allclose(averaged[name], expected)


def test_curves_count_minutes_smooth_and_skip_gaps(tmp_path):
    rows = [{'time/epoch': 30, 'a': 1}, {'time/epoch': 30}, {'time/epoch': 60, 'a': 3}]
    (tmp_path / 'metrics.jsonl').write_text(''.join(f'{json.dumps(row)}\n' for row in rows) + '{"a": ')
    assert curves.curve(curves.read_metrics(tmp_path), 'minutes', 'a', smooth=2) == ([0.5, 2], [1, 2])
