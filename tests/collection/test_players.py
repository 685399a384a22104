"""Agents, recorders and the check of environments, in a game that gives every player's reward."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import constant_network

MOVERS = [1, 2, 2, 0, 1]
REWARDS = np.array(
    [[[9, 1, 0], [0, 2, 5]], [[1, 4, 2]] * 2, [[0, 8, 3]] * 2, [[7, 0, 1]] * 2], float
)  # By time, action and player. Only the first move matters, and what is best for its mover is not for all.


class Script(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 4, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {'player': MOVERS[0], 'player_rewards': np.zeros(3)}

    def step(self, action):
        rewards, mover = REWARDS[self.time, action], MOVERS[self.time]
        self.time += 1
        info = {'player': MOVERS[self.time], 'player_rewards': rewards.copy()}
        return np.float32([self.time]), float(rewards[mover]), self.time == 4, False, info


@pytest.mark.parametrize('aggregate', ['mean', 'max'])
def test_shooting_chooses_for_the_mover_and_values_everyone(aggregate):
    env, network = Script(), constant_network({'value': [40, 80, 120]})
    agent = et.ShootingAgent(horizon=2, discount=0.5, aggregate=aggregate)
    action, info = et.decide(agent, env, *env.reset(), network)
    # Player 2 moves at the horizon, so the network's values are for players 2, 0 and 1.
    zero, one, two = REWARDS[0, 1] + 0.5 * REWARDS[1, 0] + 0.25 * np.array([80, 120, 40])
    assert (action, info['value'].tolist()) == (1, [one, two, zero])
    assert info['qualities'].tolist() == [one - 1, one]
    with pytest.raises(et.UsageError, match=r'shape \(3,\)'):
        et.decide(agent, env, *env.reset(), constant_network({'value': [40]}))


def test_agents_without_a_network_record_a_value_for_each_player():
    [episode] = et.play(Script, et.ShootingAgent(discount=1))
    assert et.target_value(episode).tolist() == et.target_return(episode).tolist()
    [episode] = et.play(Script, et.PolicyAgent(), max_steps=1)
    rewards = REWARDS[0, episode.transition_batch.action[0]]
    assert et.target_lambda_return(episode).tolist() == [rewards[[1, 2, 0]].tolist()]


@pytest.mark.parametrize('mode', ['NextStep', 'SameStep'])
def test_a_vector_records_the_players_and_their_rewards(mode):
    env = gym.vector.SyncVectorEnv([Script, lambda: gym.wrappers.TimeLimit(Script(), 3)], autoreset_mode=mode)
    episodes = et.play_vector(env, lambda observations: (np.array([0, 1]), {}), 10)
    assert {len(episode) for episode in episodes} >= {2, 3, 4}
    for episode in episodes:
        steps, length = episode.transition_batch, len(episode)
        assert steps.agent_info['player'].tolist() == MOVERS[:length]
        assert steps.agent_info['player_rewards'].tolist() == REWARDS[:length, steps.action[0]].tolist()
        assert episode.final_agent_info == (None if episode.terminated else {'player': MOVERS[length]})


class Altered(gym.Wrapper):
    def __init__(self, first, later):
        super().__init__(Script())
        self.first, self.later = first, later

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation, self.first(info)

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, self.later(info)


def only_player(info):
    return {'player': info['player']}


def from_one(info):
    return info | {'player': info['player'] + 1}


@pytest.mark.parametrize(
    ('env_fn', 'problem'),
    [
        (lambda: gym.wrappers.TransformReward(Script(), np.negative), "must be the mover's own"),
        (functools.partial(Altered, only_player, dict), 'reset must give 3 zeros'),
        (functools.partial(Altered, only_player, only_player), 'two of zero sum'),
        (functools.partial(Altered, from_one, from_one), 'from 0 to 2'),
    ],
)
def test_the_check_finds_players_and_rewards_that_do_not_agree(env_fn, problem):
    assert et.check_env(Script).ok
    [found] = et.check_env(env_fn).problems
    assert problem in found
