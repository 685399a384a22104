"""The commands `arena` and `play`."""

import functools
import io
import json
import re
import shutil

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli.boards import board_text, move_name
from episodic_trainer.cli.live_game import LiveGame
from episodic_trainer.cli.main import main
from episodic_trainer.runs.saved_run import saved_run_agent
from tests.collection.nim import Nim, Takes


@pytest.fixture(scope='module')
def run(tmp_path_factory):
    """A barely trained run of tic-tac-toe, whose agent moves at random half the time."""
    folder = tmp_path_factory.mktemp('games') / 'run'
    tiny = ['Experiment.episodes_per_epoch=2', 'Experiment.evaluation_episodes=2', 'mlp.hidden_sizes=(4,)']
    tiny += ['SupervisedTrainer.n_steps_per_epoch=1', 'GumbelAgent.epsilon=0.5', 'SelfRating.n_games=0']
    flags = [f'--output_dir={folder}', '--epochs=2', *(f'--gin_param={each}' for each in tiny)]
    assert main(['train', 'tic_tac_toe', *flags]) == 0
    gin.clear_config()
    return folder


def test_a_saved_agent_does_not_explore(run):
    agent, predictor, experiment = saved_run_agent(run, 32)
    env = experiment.make_env()
    for action in (0, 3, 1, 4):
        observation, *_, info = env.step(action)
    assert {et.decide(agent, env, observation, info, predictor, seed=seed)[0] for seed in range(12)} == {2}


def test_arena_rates_runs_checkpoints_and_plain_agents(command, run):
    players = ['random', f'{run}:1@0', f'{run}:best@200', 'search@200', '@wild/PolicyAgent()']
    result = json.loads(command('arena', *players, '--n_games', 24, '--json').out)
    assert {each['name'] for each in result['players'][:2]} == set(players[2:4])
    assert result['players'][1]['low'] > 0 and result['anchor'] == 'random' and len(result['matches']) == 10


def test_arena_prints_the_cross_table_from_each_rows_side(command):
    arguments = 'arena', 'random', 'search@100', '--gin_file', 'tic_tac_toe', '--n_games', 20
    (match,) = json.loads(command(*arguments, '--json').out)['matches']
    text = command(*arguments).out
    assert re.search(r'1 search@100 +· +{lost}-{drawn}-{won}\n2 random +{won}-'.format(**match), text)
    assert re.search('2 random +0 +anchor', text) and match['lost'] > match['won']


def test_arena_refuses_another_game_on_the_same_board(command, run, tmp_path):
    other = shutil.copytree(run, tmp_path / 'other')
    with (other / 'config.gin').open('a') as file:
        file.write('in_a_row_env.length = 2\n')
    assert 'same moves have other results' in command('arena', run, other, status=2).err


@pytest.mark.parametrize(
    ('players', 'message'),
    [
        (['random'], 'two or more'),
        (['random', 'randon'], "Did you mean 'random'"),
        (['random', 'search'], 'search@100'),
        (['random', 'random'], '--gin_file'),
        (['random', '{}:7'], 'epochs [1, 2], but not of 7'),
        (['random', '{}', '--anchor=search'], '--anchor must be one of'),
    ],
)
def test_arena_explains_mistakes(command, run, players, message):
    assert message in command('arena', *(each.format(run) for each in players), status=2).err


def test_a_person_errs_takes_a_move_back_and_loses(command, run, monkeypatch):
    typed = ['', 'undo', 'nine', '9', ' 1 ', '1', 'UNDO', 'Hnt', 'H', *'0123456780123']
    monkeypatch.setattr('sys.stdin', io.StringIO('\n'.join(typed)))
    text = command('play', run, '--n_simulations', 300).out
    assert 'no move to take back' in text and "Did you mean 'hint'" in text
    assert all(f"'{word}' is not a legal move" in text for word in ('nine', '9', '1'))
    assert text.count(' 0  1  2\n 3  4  5\n 6  7  8') == 2 and ' 0  X  2\n' in text
    assert 'The agent would play' in text and 'You lost. Your return is -1.' in text
    # Its last move won, and it knew so.
    assert re.findall(r'Expected result\n +\d +\d+% +(\S+)', text)[-1] == '+1.00'


def test_the_agent_can_move_first_with_the_network_alone(command, run, monkeypatch):
    monkeypatch.setattr('sys.stdin', io.StringIO('quit\n4\n'))
    text = command('play', run, '--side', 'Second', '--n_simulations', 0, '--hints').out
    assert text.count('The agent plays') == text.count('The agent would play') == 1
    assert text.count('11%') == 9 and text.endswith('quit\n')
    assert 'at most 1' in command('play', run, '--side', 2, '--n_simulations', 0, status=2).err


@pytest.mark.parametrize(
    ('make', 'returns'),
    [(functools.partial(Nim, 3, 4), (1, [0, -1])), (functools.partial(Nim, 2, 4, ('b', 'a')), (1, [-1]))],
)
def test_a_live_game_keeps_each_seats_return(make, returns):
    game = LiveGame(make(), Takes(2), None, seed=0)
    for action in (1, 1, 2):
        game.play(action)
    game.rewind(1)
    assert (game.seat, game.is_over) == (1, False)
    game.rewind(0)
    game.play(2)
    game.play(game.choice())
    assert game.is_over and game.returns(1) == returns


def test_boards_come_from_the_game_or_else_from_the_observation():
    class Drawn(Nim):
        def render(self):
            print('|' * self.stones)

        def action_name(self, action):
            return f'take {action}'

    def board(env):
        return board_text(env, env.reset()[0])

    assert (board(Drawn()), move_name(Drawn(), 2)) == ('|||||||', 'take 2')
    assert (board(Nim()), move_name(Nim(), 2)) == ('[  7]', '')
    assert board(et.in_a_row_env(rows=2, gravity=True)) == ' .  .  .\n .  .  .\n 0  1  2'
    assert board_text(Nim(), np.eye(3)[[[0, 1], [2, 1]]][..., 1:]).startswith('. a\nb a\n')
    pytest.importorskip('pyspiel')
    env = et.open_spiel_env('tic_tac_toe')
    assert (board(env), move_name(env, 5)) == ('...\n...\n...', 'x(1,2)')
