import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter, Graph, constant_network


class Aim(Counter):
    """One step, which earns more the nearer the action is to 1 in every element."""

    def step(self, action):
        assert self.action_space.contains(action)
        return self.time, -np.abs(action - 1).sum(), True, False, {}


@pytest.mark.parametrize('space', [gym.spaces.Box(-1, 3, (2,)), gym.spaces.MultiDiscrete([3, 4])])
def test_it_takes_the_best_sampled_action_in_other_spaces(space):
    (episode,) = et.play(lambda: Aim(1, space), et.ShootingAgent(n_rollouts=500))
    np.testing.assert_allclose(episode.transition_batch.action, [[1, 1]], atol=0.25)
    assert episode.transition_batch.agent_info['value'] == pytest.approx([episode.return_])


@pytest.mark.parametrize(('horizon', 'value'), [(2, 1 + 0.5 * 2 + 0.25 * 40), (5, 1 + 0.5 * 2 + 0.25 * 3)])
def test_only_an_unfinished_rollout_ends_with_the_value(horizon, value):
    env, network = Counter(3), constant_network({'value': [40]})
    _, info = et.decide(et.ShootingAgent(horizon=horizon, discount=0.5), env, *env.reset(), network)
    assert (info['value'], info['qualities'].tolist()) == (value, [value] * 3)


@pytest.mark.parametrize(('aggregate', 'best'), [('mean', 0), ('max', 1)])
def test_a_move_is_worth_the_mean_or_the_best_of_its_rollouts(aggregate, best):
    env = Graph({0: [[(9, 6)], [(1, 0)]], 1: [[(9, 0)], [(9, 8)]]})
    assert et.decide(et.ShootingAgent(n_rollouts=100, aggregate=aggregate), env, *env.reset())[0] == best


def test_a_value_of_nan_is_an_error():
    with pytest.raises(et.DivergenceError):
        et.play(Counter, et.ShootingAgent(horizon=1), constant_network({'value': [np.nan]}))
