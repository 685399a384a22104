import gymnasium as gym
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter, constant_network


class Bandit(Counter):
    def __init__(self, rewards):
        super().__init__(length=1)
        self.rewards = rewards

    def step(self, action):
        return self.time, self.rewards[action], True, False, {}


def root_visits(n_actions, n_simulations):
    env = Bandit(np.arange(n_actions))
    env.action_space = gym.spaces.Discrete(n_actions)
    tree = et.search_tree(et.GumbelAgent(n_simulations=n_simulations), env, *env.reset())
    return sorted(tree.visits[1:].tolist())


def test_each_round_gets_an_equal_share_of_the_simulations():
    # Four rounds of at most 50: 16 candidates get 3 visits each, 8 get 6 more, 4 get 12, and 2 get the rest.
    assert root_visits(20, 200) == [3] * 8 + [9] * 4 + [21] * 2 + [49] * 2


@hypothesis.given(st.integers(1, 16), st.integers(0, 200))
def test_the_schedule_spends_every_simulation_and_tries_every_candidate(n_candidates, extra):
    visits = root_visits(n_candidates, n_candidates + extra)
    assert (len(visits), sum(visits)) == (n_candidates, n_candidates + extra)


def test_it_records_the_improved_policy_of_the_completed_qualities():
    network, env = constant_network({'value': [0.4], 'policy': [0.5, 0.3, 0.2]}), Bandit([0, 1, 100])
    agent = et.GumbelAgent(n_simulations=2, root_noise=0, value_scale=0.02)
    action, info = et.decide(agent, env, *env.reset(), network)
    qualities = np.array([0, 1, (0.4 + 2 * 0.3 / 0.8) / 3])
    weights = [0.5, 0.3, 0.2] * np.exp(51 * 0.02 * qualities)
    np.testing.assert_allclose(info['qualities'], qualities, rtol=1e-5)
    np.testing.assert_allclose(info['action_histogram'], weights / weights.sum(), rtol=1e-5)
    assert (action, info['value']) == (1, pytest.approx(weights @ qualities / weights.sum()))


@pytest.mark.parametrize(
    ('rewards', 'shares'), [([0, 0, 0], [0.5, 0.3, 0.2]), ([0, 0, 1], [None, None, 0.486])]
)
def test_moves_are_drawn_from_the_policy_and_the_better_of_two_is_kept(rewards, shares):
    # The third action is among two drawn with probability 0.2 + 0.5 * 0.2 / 0.5 + 0.3 * 0.2 / 0.7.
    network = constant_network({'value': [0], 'policy': [0.5, 0.3, 0.2]})
    agent = et.GumbelAgent(n_simulations=2, value_scale=1)
    episodes = et.play(lambda: Bandit(rewards), agent, network, n_episodes=1000)
    counts = np.bincount([episode.transition_batch.action[0] for episode in episodes])
    assert all(share is None or abs(n / 1000 - share) < 0.05 for n, share in zip(counts, shares, strict=True))


def test_a_prior_of_zero_and_the_scale_of_the_rewards_do_no_harm():
    def histogram(scale):
        network, env = (
            constant_network({'value': [0], 'policy': [0, 0.5, 0.5]}),
            Bandit([0, scale, 3 * scale]),
        )
        return et.decide(et.GumbelAgent(), env, *env.reset(), network)[1]['action_histogram']

    assert histogram(1).argmax() == 2
    np.testing.assert_allclose(histogram(1e-3), histogram(1e3), rtol=1e-4)


class Fork(Counter):
    """Forces the first move, then observes the second for ever. Nothing is ever earned."""

    def __init__(self):
        super().__init__(info=lambda time: {'action_mask': np.array([True, time > 0, time > 0])})
        self.moves = []

    def step(self, action):
        self.moves = [*self.moves, action]
        second = self.moves[1] if len(self.moves) > 1 else -1
        return np.array([second], np.float32), 0.0, False, False, self.info(1)


def test_below_the_root_visits_are_shared_as_the_policy_is():
    # With equal values the improved policy is the prior. Each simulation shows the network one new state.
    network, env = constant_network({'value': [0], 'policy': [0.5, 0.3, 0.2]}), Fork()
    et.decide(et.GumbelAgent(n_simulations=101, cache_size=0), env, *env.reset(), network)
    second_moves = [int(inputs[0, 0]) for inputs, _ in network.calls[2:]]
    assert np.bincount(second_moves).tolist() == [50, 30, 20]
