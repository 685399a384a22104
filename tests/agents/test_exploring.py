import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et

SPACES = {
    'discrete': (gym.spaces.Discrete(4, start=-1), et.ActionValues(4, -1), 1),
    'ragged': (gym.spaces.MultiDiscrete([2, 4], start=[5, 0]), et.ActionValues([2, 4], [5, 0]), [6, 2]),
    'binary': (gym.spaces.MultiBinary(2), et.ActionValues([2, 2]), [1, 1]),
    'box': (gym.spaces.Box(100, 300, (1,)), et.ActionValues([5], 100, 300, degree=2), [200]),
    'whole': (gym.spaces.Box(1, 4, (1,), int), et.ActionValues([4], 1, 4, degree=2), [3]),
}


class Clock(gym.Env):
    observation_space = gym.spaces.Box(0, 50, ())

    def __init__(self, space, mask=None):
        self.action_space, self.info = space, {} if mask is None else {'action_mask': np.array(mask, bool)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.array(0, np.float32), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return np.array(self.time, np.float32), 0.0, self.time == 20, False, self.info


class Fixed:
    """Values the choice of index 2, or else the last, at `height`. For novelty it prefers the first."""

    def __init__(self, head, height=7.0):
        output = head.output_signature(None)
        self.signature = et.NetworkSignature(
            et.TensorSignature(()), dict.fromkeys(('qualities', 'novelty'), output), kinds=head.output_kind()
        )
        index = np.minimum(np.arange(output.shape[-1]), np.expand_dims(head.sizes, -1) - 1)
        self.rows = {'qualities': height * (index == np.minimum(2, index[..., -1:])), 'novelty': 1.0 - index}

    def predict(self, inputs, masks=None):
        return {name: np.broadcast_to(row, (len(inputs), *row.shape)) for name, row in self.rows.items()}


def steps(name, agent, height=7.0, mask=None, n_episodes=30):
    space, head, _ = SPACES[name]
    episodes = et.play(lambda: Clock(space, mask), agent, Fixed(head, height), n_episodes=n_episodes)
    parts = [(each.transition_batch.action, each.transition_batch.agent_info) for each in episodes]
    info = {key: np.concatenate([each[key] for _, each in parts]) for key in parts[0][1]}
    return np.concatenate([actions for actions, _ in parts]), info


@pytest.mark.parametrize('name', SPACES)
def test_without_exploring_it_acts_as_the_network_alone_does(name):
    actions, info = steps(name, et.ExploringAgent(epsilon=0, curiosity=0, noise=0), n_episodes=1)
    assert (actions == SPACES[name][2]).all()
    assert (steps(name, et.PolicyAgent(), n_episodes=1)[0] == actions).all()
    assert (info['value'] == 7).all()
    assert not info['explored'].any()


@pytest.mark.parametrize(('name', 'n_actions'), [('discrete', 4), ('ragged', 8), ('binary', 4), ('whole', 4)])
def test_it_tries_every_action_and_marks_the_others_than_the_best(name, n_actions):
    actions, info = steps(name, et.ExploringAgent(epsilon=1))
    assert len(np.unique(actions, axis=0)) == n_actions
    if name != 'whole':
        assert (info['explored'] == (actions != SPACES[name][2]).reshape(len(actions), -1).any(1)).all()


def test_it_keeps_to_legal_moves():
    actions, info = steps('discrete', et.ExploringAgent(epsilon=1), mask=[0, 1, 0, 1])
    assert set(actions) == {0, 2}
    assert not info['value'].any()


def test_it_follows_novelty_until_there_is_a_reward_to_go_by():
    assert (steps('discrete', et.ExploringAgent(epsilon=0, curiosity=0), height=0.0)[0] == -1).all()
    actions, _ = steps('discrete', et.ExploringAgent(epsilon=0, curiosity=0.1))
    assert set(actions) == {-1, 1}


def test_a_head_for_another_space_is_refused():
    with pytest.raises(et.UsageError, match=r'cannot act in Discrete\(3\) .* sizes=4'):
        et.play(lambda: Clock(gym.spaces.Discrete(3)), et.ExploringAgent(), Fixed(et.ActionValues(4)))


def test_a_budget_of_steps_lets_the_episodes_that_began_end():
    def lengths(n_envs):
        space, head, _ = SPACES['binary']
        episodes = et.iter_episodes(
            lambda: Clock(space), et.PolicyAgent(), Fixed(head), n_steps=50, n_envs=n_envs
        )
        return [*map(len, episodes)]

    assert (lengths(1), lengths(2)) == ([20] * 3, [20] * 4)
