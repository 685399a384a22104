"""What holds for every planner."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter, Graph, constant_network

PLANNERS = {
    'puct': functools.partial(et.PUCTAgent, n_simulations=300, exploration=1.0),
    'gumbel': functools.partial(et.GumbelAgent, n_simulations=300, value_scale=1.0, root_noise=0),
    'shooting': functools.partial(et.ShootingAgent, n_rollouts=300),
}


@pytest.fixture(params=PLANNERS)
def planner(request):
    return PLANNERS[request.param]


class Turns(Graph):
    """A graph in which player 1 moves in the given states."""

    def __init__(self, moves, theirs):
        self.moves, self.theirs = moves, theirs

    def reset(self, **options):
        return super().reset(**options)[0], {'player': 0}

    def step(self, action):
        return *super().step(action)[:4], {'player': int(self.state in self.theirs)}


def first_decision(agent, env, network=None):
    return et.decide(agent, env, *env.reset(seed=0), network)


@pytest.mark.parametrize(('theirs', 'quality'), [({1}, 1 - 0.5 * 4), (set(), 1 + 0.5 * 4)])
def test_a_reward_counts_against_us_only_if_the_opponent_moved(planner, theirs, quality):
    moves = {0: [[(1, 1)], [(9, 0.5)]], 1: [[(9, 4)], [(9, 4)]]}
    action, info = first_decision(planner(discount=0.5), Turns(moves, theirs))
    assert action == bool(theirs) == info['action_histogram'].argmax()
    # A tree's first visit ends at the value 0, which stays in the mean.
    np.testing.assert_allclose(info['qualities'], [quality, 0.5], atol=0.2)


def test_the_value_of_the_opponents_state_is_negated(planner):
    env = gym.wrappers.TimeLimit(Turns({0: [[(1, 0)], [(2, 0)]], 1: [], 2: []}, theirs={1}), 1)
    network = constant_network({'value': [6], 'policy': [0.5, 0.5]})
    action, info = first_decision(planner(discount=0.5), env, network)
    assert (action, info['qualities'].tolist()) == (1, [-3, 3])


@pytest.mark.parametrize(('moves', 'best'), [((0, 3, 1, 4), 2), ((0, 4, 1), 2), ((4, 0, 8, 2), 1)])
def test_it_wins_or_blocks_in_tic_tac_toe(planner, moves, best):
    env = et.in_a_row_env()
    for move in moves:
        observation, _, _, _, info = env.step(move)
    action, recorded = et.decide(planner(), env, observation, info)
    assert (action, env.moves, recorded['player']) == (best, moves, len(moves) % 2)
    assert np.flatnonzero(~recorded['legal_actions']).tolist() == sorted(moves)
    assert recorded['action_histogram'] @ recorded['legal_actions'] == pytest.approx(1)


def test_a_gamble_is_judged_by_its_mean(planner):
    moves = {0: [[(9, 4)], [(8, 10), (8, 0), (8, 0), (8, 0), (8, 0)]]}
    assert [each.return_ for each in et.play(lambda: Graph(moves), planner(), n_episodes=5)] == [4] * 5


def test_a_third_player_and_a_class_for_a_model_are_refused(planner):
    with pytest.raises(et.UsageError, match=r'names the players \[0, 1, 2\]'):
        first_decision(planner(), Counter(info=lambda time: {'player': time}))
    with pytest.raises(et.UsageError, match='with parentheses'):
        planner(model=et.LearnedModel)


@pytest.mark.parametrize('kind', [et.GumbelAgent, et.ShootingAgent])
def test_epsilon_changes_the_move_and_not_the_record(kind):
    episodes = et.play(lambda: Graph({0: [[(9, 0)], [(9, 1)]]}), kind(epsilon=0.5), n_episodes=200)
    assert et.summarize(episodes)['return_mean'] == pytest.approx(0.75, abs=0.1)
    assert all(each.transition_batch.agent_info['action_histogram'][0, 1] > 0.99 for each in episodes)


class Branches(Graph):
    """A graph of three actions, of which the first is never legal."""

    action_space = gym.spaces.Discrete(3)

    def reset(self, **options):
        return super().reset(**options)[0], {'action_mask': [0, 1, 1]}

    def step(self, action):
        return *super().step(action)[:4], {'action_mask': [0, 1, 1]}


@pytest.mark.parametrize(
    'agent', [et.PUCTAgent(), et.GumbelAgent(), et.BestFirstAgent(rule='levin', max_expansions=12)]
)
def test_a_search_reads_the_policy_by_its_kind(agent):
    moves = {state: [[], [(2 * state + 1, 0)], [(2 * state + 2, 0)]] for state in range(1000)}

    def states_searched(policy, kind):
        network = constant_network({'policy': policy, 'value': [0]})
        network.signature = network.signature.with_kinds([kind, None])
        first_decision(agent, Branches(moves), network)
        return [row.item() for inputs, _ in network.calls for row in inputs]

    searched = states_searched([-np.inf, np.log(17) - 5, np.log(83) - 5], et.ValueKind())
    assert searched == states_searched([0, 0.17, 0.83], et.CategoricalKind())
    assert searched != states_searched([0, 0.5, 0.5], et.CategoricalKind())
    with pytest.raises(et.UsageError, match='NormalKind does not choose among discrete actions'):
        states_searched([0, 0.5, 0.5], et.NormalKind())
