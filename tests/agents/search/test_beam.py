"""The searches that step many states at once: beams, and best-first in batches."""

import functools

import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.pancakes import Pancakes, distances, sliding

DISTANCES = distances()
EITHER_WAY = pytest.mark.parametrize('env_fn', [sliding, functools.partial(sliding, plain=True)])


class Perfect:
    """Knows the way in a 2 × 3 puzzle."""

    def __init__(self, *heads):
        shapes = {name: et.TensorSignature((4 if name == 'policy' else 1,)) for name in heads}
        self.signature, self.batches = et.NetworkSignature(et.TensorSignature((6,), np.uint8), shapes), []

    def predict(self, inputs, masks=None):
        self.batches.append([*map(tuple, inputs.tolist())])
        step, moves = sliding().unwrapped.array_step, np.arange(4 * len(inputs)) % 4
        after = [DISTANCES[tuple(board)] for board in step(inputs.repeat(4, 0), moves, moves).states.tolist()]
        odds = 10.0 ** -np.reshape(after, (-1, 4))
        to_go = np.array([[DISTANCES[board]] for board in self.batches[-1]], float)
        outputs = {'policy': odds / odds.sum(1, keepdims=True), 'steps_to_go': to_go}
        return {name: outputs[name] for name in self.signature.output}


def assert_shortest(episodes):
    for episode in episodes:
        assert episode.solved and len(episode) == DISTANCES[tuple(episode.transition_batch.observation[0])]
        assert not episode.transition_batch.agent_info['expansions'][1:].any()


@EITHER_WAY
@pytest.mark.parametrize(
    'agent',
    [
        et.BeamAgent(),
        et.BeamAgent(goal_radius=8),
        et.BeamAgent(width=1, goal_radius=30),
        et.BestFirstAgent(batch_size=7),
        et.BestFirstAgent(batch_size=7, cost='reward'),
    ],
)
def test_without_a_network_the_shortest_way_is_found(env_fn, agent):
    assert_shortest(et.play(env_fn, agent, n_episodes=2, seed=1))


@EITHER_WAY
@pytest.mark.parametrize('heads', [('policy',), ('steps_to_go',), ('policy', 'steps_to_go')])
def test_a_narrow_beam_follows_a_perfect_network(env_fn, heads):
    agent = et.BeamAgent(width=1, weight=len(heads) - 1)
    assert_shortest(et.play(env_fn, agent, Perfect(*heads), n_episodes=2, seed=1))


def test_a_depth_is_one_call_and_no_state_is_asked_about_twice():
    network = Perfect('policy')
    [episode] = et.play(sliding, et.BeamAgent(width=3), network, seed=1)
    asked = [board for batch in network.batches for board in batch]
    assert (len(network.batches), max(map(len, network.batches))) == (len(episode), 3)
    assert len(asked) == len({*asked}) == episode.transition_batch.agent_info['expansions'].sum()


@EITHER_WAY
@pytest.mark.parametrize('lazy', [False, True])
def test_best_first_asks_about_a_batch_at_once(env_fn, lazy):
    network, agent = Perfect('steps_to_go'), et.BestFirstAgent(rule='astar', batch_size=4, lazy=lazy)
    [episode] = episodes = et.play(env_fn, agent, network, seed=1)
    assert_shortest(episodes)
    assert len(network.batches) < episode.transition_batch.agent_info['expansions'].sum() / 2


def test_batches_keep_to_max_expansions_and_find_the_cheapest_way():
    [episode] = et.play(sliding, et.BestFirstAgent(max_expansions=9, batch_size=7), seed=1, max_steps=1)
    assert episode.transition_batch.agent_info['expansions'].tolist() == [9]
    agents = [et.BestFirstAgent(cost='reward', batch_size=size) for size in (1, 50)]
    one, many = ([x.return_ for x in et.play(Pancakes, agent, n_episodes=6)] for agent in agents)
    assert one == many


class Flips:
    """A user's model of `Pancakes`."""

    def start(self, situation):
        return situation.observation['stack']

    def step(self, situation, states, actions):
        yield from ()
        stacks = [np.r_[stack[:k][::-1], stack[k:]] for stack, k in zip(states, actions, strict=True)]
        return [et.Outcome(x, {'stack': x}, 1.0, (x == range(5)).all(), False, {}) for x in stacks]


def test_a_users_environment_and_model_give_the_lengths_of_breadth_first_search():
    agents = et.BestFirstAgent(), et.BeamAgent(), et.BeamAgent(model=Flips()), et.BeamAgent(goal_radius=2)
    lengths = [[*map(len, et.play(Pancakes, agent, n_episodes=4))] for agent in agents]
    assert lengths == lengths[:1] * 4


def test_goals_are_those_of_best_first_search():
    with pytest.warns(UserWarning, match='BeamAgent.is_goal'):
        et.play('CliffWalking-v1', et.BeamAgent(), max_steps=1)
    assert len(et.play('CliffWalking-v1', et.BeamAgent(is_goal=et.goal_terminated))[0]) == 13
    agent = et.BeamAgent(is_goal=lambda outcome: outcome.observation[5] == 0)
    [episode] = et.play(sliding, agent, seed=1, max_steps=3)
    assert (episode.observations()[:, 5] == 0).any()


def test_a_failed_search_goes_on_or_gives_up():
    [episode] = et.play(sliding, et.BeamAgent(max_depth=2), Perfect('policy'), seed=1)
    assert episode.solved and episode.transition_batch.agent_info['expansions'][::2].all()
    [episode] = et.play('episodic_trainer/Sokoban-v0', et.BeamAgent(width=1, max_depth=2))
    assert episode.truncated and len(episode) == 2


def test_a_goal_radius_needs_a_goal_and_moves_that_can_be_undone():
    class Ring(Pancakes):
        """Two actions put the top pancake underneath, which no action undoes."""

        def step(self, action):
            if action < 4:
                self.stack = self.stack[1:] + self.stack[:1]
            return super().step(2 if action == 5 else 0)

    with pytest.raises(et.UsageError, match='must start at the goal'):
        et.play(Pancakes, et.BeamAgent(goal_radius=2, goal_options={}))
    with pytest.raises(et.UsageError, match='moves that can be undone'):
        et.play(Ring, et.BeamAgent(goal_radius=3), n_episodes=8)
