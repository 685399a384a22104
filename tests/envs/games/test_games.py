import copy
import re

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import episodic_trainer as et


@pytest.fixture
def pyspiel():
    return pytest.importorskip('pyspiel')


@pytest.mark.parametrize(
    ('name', 'options'),
    [('tic_tac_toe', {}), ('connect_four', {'rows': 6, 'columns': 7, 'length': 4, 'gravity': True})],
)
def test_both_kinds_of_environment_keep_open_spiels_rules(pyspiel, name, options):
    rng, envs = np.random.default_rng(0), [et.in_a_row_env(**options), et.open_spiel_env(name)]
    for _ in range(200):
        state, infos = envs[1].game.new_initial_state(), [env.reset()[1] for env in envs]
        while not state.is_terminal():
            mover, action = state.current_player(), rng.choice(state.legal_actions())
            for info in infos:
                assert (info['player'], info['action_mask'].tolist()) == (mover, state.legal_actions_mask())
            state.apply_action(action)
            steps = [env.step(action) for env in envs]
            assert [step[1:3] for step in steps] == [(state.returns()[mover], state.is_terminal())] * 2
            infos = [step[4] for step in steps]


def test_the_board_is_seen_from_the_movers_side():
    env = et.in_a_row_env(rows=2, columns=3, length=3, gravity=True, render_mode='ansi')
    for action in (0, 0, 2):
        observation = env.step(action)[0]
    assert observation.transpose(2, 0, 1).tolist() == [[[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [1, 0, 1]]]
    assert env.render() == 'o..\nx.x'
    env.render_mode = 'rgb_array'
    centres = env.render()[16::32, 16::32].tolist()
    assert centres[1][0] == centres[1][2] != centres[0][0] != centres[0][1]
    for action in (0, 3, -1):
        with pytest.raises(et.UsageError, match=r'legal moves, \[1, 2\]'):
            env.step(action)


def test_open_spiels_planes_come_last_with_the_mover(pyspiel):
    env = et.open_spiel_env(pyspiel.load_game('connect_four'))
    env.reset()
    observation = env.step(3)[0]
    planes = np.reshape(env.state.observation_tensor(1), (3, 6, 7))
    np.testing.assert_array_equal(observation.transpose(2, 0, 1), [*planes, np.ones((6, 7))])
    assert env.observation_space.contains(observation) and data_equivalence(
        env.observe(env.state), observation
    )
    copy.deepcopy(env).step(3)
    assert env.state.history() == [3]
    with pytest.raises(et.UsageError, match='not among the legal moves'):
        env.step(7)


def test_chance_moves_come_from_the_environments_generator(pyspiel):
    env = et.open_spiel_env('pig')

    def roll(seed):
        env.reset(seed=seed)
        env.step(0)
        return env.state.history()[1]

    rolls = [roll(seed) for seed in range(600)]
    assert rolls[:50] == [roll(seed) for seed in range(50)]
    np.testing.assert_allclose(np.bincount(rolls), [100] * 6, atol=35)


@pytest.mark.parametrize('name', ['pig(winscore=8)', 'catch', 'tic_tac_toe'])
def test_a_search_beats_chance(pyspiel, name):
    agent, env_fn = et.GumbelAgent(n_simulations=48, value_scale=1), lambda: et.open_spiel_env(name)
    if name == 'catch':
        ours, chance = (et.play(env_fn, each, n_episodes=20) for each in (agent, et.RandomAgent()))
        assert 'player' not in ours[0].transition_batch.agent_info
        assert et.summarize(ours)['return_mean'] > et.summarize(chance)['return_mean']
    else:
        assert (
            et.summarize(et.play_match(env_fn, agent, et.RandomAgent(), n_episodes=30))['return_mean'] > 0.2
        )


@pytest.mark.parametrize(
    ('game', 'message'),
    [
        ('conect_four', "Did you mean 'connect_four'"),
        ('go(size=3)', 'cannot load'),
        ('matrix_rps', 'do not take turns'),
        ('kuhn_poker', 'hidden information'),
        ('hex(num_rows=3,num_cols=5,plain_obs_tensor=true)', 'Leave out plain_obs_tensor'),
        (3, 'must be a name'),
    ],
)
def test_unsupported_games_are_refused(pyspiel, game, message):
    with pytest.raises(et.UsageError, match=message):
        et.open_spiel_env(game)


@pytest.mark.parametrize('name', ['pig(players=3,winscore=8)', 'quoridor(players=4,board_size=3)'])
def test_more_players_get_everyones_rewards(pyspiel, name):
    env = et.open_spiel_env(name)
    [episode] = et.play(lambda: env, et.RandomAgent())
    steps, returns = episode.transition_batch, env.state.returns()
    players, size = steps.agent_info['player'], len(returns)
    assert any(returns) and set(players) == set(range(size))
    np.testing.assert_allclose(et.target_return(episode), [np.roll(returns, -each) for each in players], 1e-6)
    for observation, player in zip(steps.observation, players, strict=True):
        assert (observation[..., -size:] == np.eye(size)[player]).all()
    assert env.reset()[1]['player_rewards'].tolist() == [0] * size


@pytest.mark.parametrize(
    ('name', 'shape', 'default', 'cells'),
    [
        ('2048', (4, 4, 1), (16,), r'\d+'),
        ('catch', (10, 5, 1), (50,), r'[.ox]'),
        ('gomoku(size=5,connect=4)', (5, 5, 4), (76,), r'[.bw]'),
        ('ultimate_tic_tac_toe', (9, 9, 15), (255,), r'[.ox]'),
        ('banqi', (4, 8, 19), (515,), r'\S'),
        ('einstein_wurfelt_nicht', (5, 5, 13), (301,), r'[bw_][\d_]'),
        ('mnk(m=3,n=5)', (5, 3, 4), (5, 3, 4), r'[.ox]'),
    ],
)
def test_a_board_is_laid_out_as_open_spiel_draws_it(pyspiel, name, shape, default, cells):
    env, rng = et.open_spiel_env(name, board=True), np.random.default_rng(0)
    info = env.reset(seed=0)[1]
    for _ in range(6):
        observation, *_, info = env.step(rng.choice(np.flatnonzero(info['action_mask'])))
    plain = et.open_spiel_env(name).observe(env.state)
    assert (observation.shape, plain.shape) == (shape, default)
    drawn = re.findall(cells, str(env.state))[: shape[0] * shape[1]]
    contents = [cell.tobytes() for cell in observation.reshape(len(drawn), -1)]
    # Cells that are drawn alike hold the same, and they do not all hold the same.
    assert len(set(zip(drawn, contents, strict=True))) == len(set(drawn)) and len(set(contents)) > 1


@pytest.mark.parametrize(
    ('name', 'shape'),
    [('dots_and_boxes(num_rows=2,num_cols=3)', (3, 4, 10)), ('hex(num_rows=5,num_cols=3)', (5, 3, 10))],
)
def test_a_move_changes_its_own_cell_of_an_oblong_board(pyspiel, name, shape):
    env = et.open_spiel_env(name, board=True)
    before, after = env.reset()[0], env.step(5)[0]  # There are three moves to a row.
    assert after.shape == shape and np.argwhere((before != after)[..., :-1].any(-1)).tolist() == [[1, 2]]


def test_a_game_without_a_board_is_refused_one(pyspiel):
    with pytest.raises(et.UsageError, match='No board'):
        et.open_spiel_env('nim', board=True)
