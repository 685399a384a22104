import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et

MODES = gym.vector.AutoresetMode


class Counter(gym.Env):
    """Counts from 0, 10, 20... in its successive episodes, which end after `length` steps."""

    observation_space, action_space = gym.spaces.Discrete(99), gym.spaces.Discrete(99)

    def __init__(self, length, is_cut=False):
        self.length, self.is_cut, self.count = length, is_cut, -10

    def reset(self, **options):
        self.count += 10 - self.count % 10
        return self.count, {}

    def step(self, action):
        self.count += 1
        is_over = self.count % 10 == self.length
        return self.count, float(action), is_over and not self.is_cut, is_over and self.is_cut, {}


def echo(observations):
    return [50 + each for each in observations], {'value': -observations}


@pytest.mark.parametrize(('mode', 'n_steps'), [(MODES.NEXT_STEP, 4), (MODES.SAME_STEP, 3)])
def test_a_reset_is_never_a_transition(mode, n_steps):
    makers = [lambda: Counter(2), lambda: Counter(3, is_cut=True)]
    episodes = et.play_vector(
        gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode), echo, n_steps
    )
    assert [(each.observations().tolist(), each.terminated) for each in episodes] == [
        ([0, 1, 2], True),
        ([0, 1, 2, 3], False),
        ([10, 11], False),
    ]
    for steps in (each.transition_batch for each in episodes):
        np.testing.assert_equal([steps.action, steps.reward], [50 + steps.observation] * 2)
        np.testing.assert_equal(steps.agent_info['value'], -steps.observation)


def test_gymnasiums_own_vectorised_cartpole_obeys_its_physics():
    episodes = et.play_vector(gym.make_vec('CartPole-v1', 3), lambda x: (np.ones(3, int), {}), 40)
    assert sum(each.terminated for each in episodes) >= 9
    for steps in (each.transition_batch for each in episodes):
        moved = steps.observation[:, 0] + 0.02 * steps.observation[:, 1]
        np.testing.assert_allclose(steps.next_observation[:, 0], moved, atol=1e-6)


def test_mistakes_are_named():
    with pytest.raises(et.UsageError, match='use play'):
        et.play_vector(gym.make('CartPole-v1'), echo, 1)
    with pytest.raises(et.UsageError, match=r'\(actions, agent_info\)'):
        et.play_vector(gym.make_vec('CartPole-v1', 2), lambda x: np.ones(2, int), 1)
