import copy
import functools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.envs.games.factories import pettingzoo_env

pettingzoo = pytest.importorskip('pettingzoo')


class Dice(pettingzoo.AECEnv, gym.utils.EzPickle):
    """Action 0 rolls a die, for the mover to gain and the next to lose half of. Action 1 drops out for 10."""

    metadata = {'name': 'dice'}  # noqa: RUF012

    def __init__(self, names='abc', limit=100):
        gym.utils.EzPickle.__init__(self, names, limit)
        self.possible_agents, self.limit = list(names), limit

    def observation_space(self, agent):
        return gym.spaces.Discrete(5 if agent == 'z' else 101)

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.np_random, self.time = np.random.default_rng(seed), 0
        self.agents, self.agent_selection = self.possible_agents[:], self.possible_agents[0]
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {'action_mask': np.array([1, 1, 0], np.int8)} for agent in self.agents}

    def observe(self, agent):
        return self.time

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self._clear_rewards()
        self.time += 1
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        if action:
            self.rewards[mover], self.terminations[mover] = 10, True
        else:
            roll = int(self.np_random.integers(1, 7))
            self.rewards[self.agent_selection] -= roll / 2
            self.rewards[mover] += roll
        self.truncations = dict.fromkeys(self.agents, self.time >= self.limit)
        self._accumulate_rewards()
        if action:
            self._deads_step_first()


def test_connect_four_is_the_built_in_game():
    rng = np.random.default_rng(0)
    envs = pettingzoo_env('connect_four_v3'), et.in_a_row_env(rows=6, columns=7, length=4, gravity=True)
    for _ in range(10):
        ours, expected = (env.reset(seed=0) for env in envs)
        while len(ours) == 2 or not ours[2]:
            np.testing.assert_equal(ours[-1], expected[-1])
            action = rng.choice(np.flatnonzero(ours[-1]['action_mask']))
            ours, expected = (env.step(action) for env in envs)
            np.testing.assert_equal(ours[:4], expected[:4])
        assert envs[0].observation_space.contains(ours[0])
        with pytest.raises(et.UsageError, match='reset once the game is over'):
            envs[0].step(0)


@pytest.mark.parametrize('agent', [et.GumbelAgent, et.PUCTAgent])
@pytest.mark.parametrize(
    ('name', 'moves', 'win'),
    [('tictactoe_v3', [0, 3, 8, 4, 1], 5), ('classic/connect_four_v3', [5, 0] * 3, 5)],
)
def test_a_search_sees_the_present_position(agent, name, moves, win):
    env = pettingzoo_env(name, render_mode='rgb_array')
    env.reset(seed=0)
    for move in moves:
        observation, *_, info = env.step(move)
    picture = env.render()
    assert et.decide(agent(n_simulations=32), env, observation, info)[0] == win
    assert copy.deepcopy(env).step(win)[1:3] == (1, True)
    assert np.array_equal(env.render(), picture) and picture.shape[2] == 3


def test_those_who_drop_out_are_skipped():
    env = pettingzoo_env(Dice)
    assert env.reset(seed=3)[1]['player_rewards'].tolist() == [0, 0, 0]
    first, second = np.random.default_rng(3).integers(1, 7, 2)
    steps = [env.step(action) for action in (0, 1, 0, 1, 1)]
    assert [step[4]['player'] for step in steps[:-1]] == [1, 2, 0, 2]
    assert [step[4]['player_rewards'].tolist() for step in steps] == [
        [first, -first / 2, 0],
        [0, 10, 0],
        [-second / 2, 0, second],
        [10, 0, 0],
        [0, 0, 10],
    ]
    assert [step[1] for step in steps] == [first, 10, second, 10, 10]
    assert [step[2:4] for step in steps] == [(False, False)] * 4 + [(True, False)]


def test_a_game_that_runs_out_of_time_is_truncated():
    env_fn = functools.partial(pettingzoo_env, Dice, kwargs={'limit': 2})
    [episode] = et.play(env_fn, et.ShootingAgent(horizon=1))
    assert episode.truncated and episode.final_agent_info['player'] == 2
    assert et.target_lambda_return(episode, lambda_=1).tolist() == [[10, 10, 0], [10, 0, 0]]


def test_a_copy_draws_from_the_planners_generator():
    env = pettingzoo_env(Dice)
    env.reset(seed=0)
    rolls = [et.copy_env(env, np.random.default_rng(seed)).step(0)[1] for seed in range(10)]
    assert rolls == [np.random.default_rng(seed).integers(1, 7) for seed in range(10)]
    assert env.step(0)[:2] == (1, rolls[0])
    report = et.check_env(env)
    assert report.ok and 'a copy steps as the original does' in str(report)


def test_two_players_must_be_zero_sum_unless_each_has_rewards():
    plain, general = (pettingzoo_env(lambda: Dice('ab'), player_rewards=each) for each in (False, True))
    assert 'player_rewards' not in plain.reset()[1]
    with pytest.raises(et.UsageError, match=r'legal moves, \[0, 1\]'):
        plain.step(2)
    with pytest.raises(et.UsageError, match='Set player_rewards=True'):
        plain.step(1)
    general.reset()
    assert general.step(1)[4]['player_rewards'].tolist() == [10, 0]


@pytest.mark.parametrize(
    ('game', 'options', 'message'),
    [
        ('tictactoe_v2', {}, "Did you mean 'tictactoe_v3'"),
        ('tictactoe_v3', {'kwargs': {'size': 4}}, 'cannot make'),
        (lambda: pettingzoo.make('parallel', 'classic/rps_v2'), {}, 'move at the same time'),
        (lambda: Dice('az'), {}, "observation space of 'a' is Discrete.101. and that of 'z'"),
        (Dice(), {}, 'a function that makes a new AECEnv'),
        (et.in_a_row_env, {}, 'must make a pettingzoo.AECEnv'),
    ],
)
def test_unsupported_games_are_refused(game, options, message):
    with pytest.raises(et.UsageError, match=message):
        pettingzoo_env(game, **options)
