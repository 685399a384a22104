"""What searches carry from step to step: a recurrent network's state, and a move that is held."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter, FunctionNetwork

Leaf = et.TensorSignature
STATE = {'sum': Leaf((2,)), 'count': Leaf(())}


def cell(inputs):
    """Its state depends on the order of all the observations."""
    seen = inputs['observation'].reshape(len(inputs['observation']), -1)
    total = np.sin(
        1.7 * inputs['state']['sum'] + (seen @ np.arange(1, seen.shape[1] + 1))[:, None] * [1, 0.3]
    )
    count = inputs['state']['count'] + 1
    return {'value': total[:, :1] + total[:, 1:] / count[:, None], 'state': {'sum': total, 'count': count}}


def recurrent(shape):
    inputs, outputs = {'observation': Leaf(shape), 'state': STATE}, {'value': Leaf((1,)), 'state': STATE}
    return FunctionNetwork(et.NetworkSignature(inputs, outputs), cell)


def step_by_step(observations):
    outputs = {'state': {'sum': np.zeros((1, 2)), 'count': np.zeros(1)}}
    for observation in observations:
        outputs = cell({'observation': observation[None], 'state': outputs['state']})
    return outputs


class Echo(gym.Env):
    """Shows only the latest action, or all of them so far."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gym.spaces.Box(-1, 1, (size,))

    def reset(self, *, seed=None, options=None):
        self.seen = np.float32([0, -1, -1, -1, -1, -1, -1])
        return self.seen[: self.observation_space.shape[0]], {}

    def step(self, action):
        self.seen = np.float32([action, *self.seen[:-1]])
        return self.seen[: self.observation_space.shape[0]], 0.1 * action, self.seen[-1] >= 0, False, {}


@pytest.mark.parametrize(
    'agent',
    [et.GumbelAgent(), et.PUCTAgent(reuse_subtree=True), et.ShootingAgent(horizon=3)],
    ids=lambda agent: type(agent).__name__,
)
def test_a_recurrent_network_is_searched_as_one_that_sees_the_whole_history(agent):
    def values(histories):
        return {'value': np.vstack([step_by_step(x[x >= 0][::-1, None])['value'] for x in histories])}

    plain = FunctionNetwork(et.NetworkSignature(Leaf((7,)), {'value': Leaf((1,))}), values)
    carried = et.play(lambda: Echo(1), agent, recurrent((1,)), n_episodes=3)
    for ours, theirs in zip(carried, et.play(lambda: Echo(7), agent, plain, n_episodes=3), strict=True):
        steps, info = ours.transition_batch, theirs.transition_batch.agent_info
        np.testing.assert_allclose(steps.agent_info['qualities'], info['qualities'], atol=1e-5)
        held = [step_by_step(steps.observation[:time])['state']['sum'][0] for time in range(len(ours))]
        np.testing.assert_allclose(steps.agent_info['state']['sum'], held, atol=1e-5)


def test_each_node_has_its_parents_state_where_states_are_stepped_as_arrays():
    env, agent, network = et.in_a_row_env(), et.PUCTAgent(n_simulations=30), recurrent((3, 3, 2))
    tree = et.search_tree(agent, env, *env.reset(), network)
    lines = [[]]
    for parent, action in zip(tree.parents[1:], tree.actions[1:], strict=True):
        lines.append([*lines[parent], action])
    assert max(map(len, lines)) > 2
    for line, value in itertools.compress(zip(lines, tree.values, strict=True), ~tree.terminated):
        observations = [env.reset()[0], *(env.step(action)[0] for action in line)]
        assert value == pytest.approx(step_by_step(observations)['value'].item(), abs=1e-4)
    [episode] = et.play(et.in_a_row_env, agent, network)
    assert episode.transition_batch.agent_info['state']['count'].tolist() == [*range(len(episode))]


def test_a_random_move_is_held_for_a_while_and_only_while_it_is_legal():
    def repeats(agent):
        episodes = et.play(lambda: Counter(40, gym.spaces.Discrete(50)), agent, n_episodes=16)
        return np.mean([np.diff(each.transition_batch.action) == 0 for each in episodes])

    agent = et.GumbelAgent(n_simulations=1, epsilon=1.0, longest_hold=16)
    assert repeats(agent) > 0.12 > 0.05 > repeats(et.GumbelAgent(n_simulations=1, epsilon=1.0))
    for game in et.play(et.in_a_row_env, agent, n_episodes=8):
        assert len(set(game.transition_batch.action)) == len(game)
