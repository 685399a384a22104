import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.envs.sokoban.env import SokobanEnv


class Maze(gym.Env):
    """A graph. `edges[state]` says where each of two actions leads, and 9 is the goal, 8 a bad ending."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,), np.int64), gym.spaces.Discrete(2)

    def __init__(self, edges, masks=None):
        self.edges, self.masks, self.array = edges, masks or {}, np.zeros(1, np.int64)

    def reset(self, *, seed=None, options=None):
        self.array[0] = 0
        return self.array, {'action_mask': self.masks.get(0)}

    def step(self, action):
        state = int(self.array[0])
        self.array[0] = state = self.edges.get(state, (state, state))[action]  # Always the same array.
        return self.array, float(state == 9), state >= 8, False, {'action_mask': self.masks.get(state)}


class RestoringMaze(Maze):
    def clone_state(self):
        return int(self.array[0])

    def restore_state(self, state):
        self.array[0] = state


class Table:
    """A predictor that looks states up, and lists those that it is asked about."""

    def __init__(self, **heads):
        defaults = {'policy': [0.5, 0.5], 'steps_to_go': [0.0], 'solved': [1.0]}
        self.heads, self.asked = {name: (table, defaults[name]) for name, table in heads.items()}, []
        outputs = {name: et.TensorSignature((len(defaults[name]),)) for name in heads}
        self.signature = et.NetworkSignature(et.TensorSignature((1,), np.int64), outputs)

    def predict(self, inputs, masks=None):
        states = inputs[:, 0].tolist()
        self.asked += states
        return {
            name: np.array([np.atleast_1d(table.get(state, default)) for state in states], np.float32)
            for name, (table, default) in self.heads.items()
        }


def play(env, predictor=None, max_steps=20, **options):
    [episode] = et.play(lambda: env, et.BestFirstAgent(**options), predictor, max_steps=max_steps)
    return episode.observations()[:, 0].tolist(), episode.transition_batch.agent_info


FORK = {0: (1, 2), 1: (3, 3), 3: (9, 3), 2: (9, 2)}  # A long way through 1, and a short one through 2.
LONG, SHORT = [0, 1, 3, 9], [0, 2, 9]


@pytest.mark.parametrize('kind', [Maze, RestoringMaze])
@pytest.mark.parametrize(
    ('options', 'heads', 'path', 'expansions'),
    [
        # g / π is 1.1 for state 1, then 2 / 0.9 for state 3 against 10 for state 2.
        ({'rule': 'levin'}, {'policy': {0: [0.9, 0.1], 1: [1, 0]}}, LONG, 3),
        # Now state 3 has 2 / 0.6 against 2.5.
        ({'rule': 'levin'}, {'policy': {0: [0.6, 0.4], 1: [1, 0]}}, SHORT, 3),
        # (g + h) / π^(1 + h / g) is 3 / 0.6³ = 13.9 for state 1, and 2 / 0.4² = 12.5 for state 2.
        ({}, {'policy': {0: [0.6, 0.4]}, 'steps_to_go': {1: 2, 2: 1}}, SHORT, 2),
        # Now 3 / 0.62³ = 12.6 against 13.9, and then 2 / 0.31 for state 3.
        ({}, {'policy': {0: [0.62, 0.38]}, 'steps_to_go': {1: 2, 2: 1}}, LONG, 3),
        # State 3 has 2 + 0w, and state 2 has 1 + 0.6w.
        ({'rule': 'astar'}, {'steps_to_go': {2: 0.6}}, SHORT, 3),
        ({'rule': 'astar', 'weight': 2}, {'steps_to_go': {2: 0.6}}, LONG, 3),
        ({'rule': 'astar', 'policy_weight': 1}, {'steps_to_go': {}, 'policy': {0: [0.4, 0.6]}}, SHORT, 2),
        ({'rule': 'astar', 'solved_weight': 1}, {'steps_to_go': {}, 'solved': {2: 0.1}}, LONG, 3),
        ({'rule': 'astar', 'weight': 2, 'lazy': True}, {'steps_to_go': {2: 0.6}}, SHORT, 3),
    ],
)
def test_priorities_worked_by_hand(kind, options, heads, path, expansions):
    played, recorded = play(kind(FORK), Table(**heads), **options)
    assert played == path
    assert recorded['expansions'].tolist() == [expansions] + [0] * (len(path) - 2)


@pytest.mark.parametrize(('lazy', 'asked'), [(False, [0, 1, 2, 3]), (True, [0, 1, 3])])
def test_the_network_is_asked_once_about_a_state(lazy, asked):
    table = Table(policy={0: [0.99, 0.01]}, steps_to_go={})
    play(Maze(FORK), table, lazy=lazy)
    assert table.asked == asked


def test_the_path_is_shortened_within_the_graph():
    # State 3 is first reached the long way, through 1 and 4, and only later from 2.
    edges = {0: (1, 2), 1: (4, 4), 4: (3, 3), 2: (3, 3), 3: (5, 5), 5: (9, 9)}
    table = Table(steps_to_go={2: 10, 5: 20})
    assert play(Maze(edges), table, rule='astar')[0] == [0, 2, 3, 5, 9]


def test_dead_ends_are_the_expanded_states_with_no_way_on():
    # State 3 is off the path but leads back to it, whereas 4 leads only to a bad ending.
    edges = {0: (1, 4), 1: (3, 2), 3: (1, 1), 4: (8, 8), 2: (5, 5), 5: (9, 9)}
    played, recorded = play(Maze(edges))
    assert played == [0, 1, 2, 5, 9]
    assert recorded['dead_end'][recorded['has_dead_end']].tolist() == [[4]]


def test_illegal_moves_are_never_tried():
    played, recorded = play(Maze(FORK, masks={0: [1, 0]}))
    assert played == LONG
    assert recorded['legal_actions'].tolist() == [[True, False], [True, True], [True, True]]


def test_legal_moves_are_kept_when_a_rewound_environment_reuses_its_mask():
    class Reusing(RestoringMaze):
        def step(self, action):
            *result, _ = super().step(action)
            self.mask[:] = self.masks.get(int(self.array[0]), True)
            return *result, {'action_mask': self.mask}

    env = Reusing({0: (1, 2), 1: (9, 3), 3: (9, 9)}, masks={1: [False, True]})
    env.mask = np.ones(2, bool)
    assert play(env)[0] == [0, 1, 3, 9]


def test_without_give_up_it_searches_again():
    played, recorded = play(Maze({state: (state, state + 3) for state in (0, 3, 6)}), max_expansions=2)
    assert (played, recorded['expansions'].tolist()) == ([0, 3, 6, 9], [2, 2, 0])
    assert play(Maze({}), max_steps=3)[0] == [0] * 4
    assert play(Maze({0: (8, 8)}))[0] == [0, 8]


def test_a_failed_search_ends_the_episode_at_a_far_state(tmp_path):
    (tmp_path / 'level.xsb').write_text('#########\n#.   @$ #\n#########')
    [episode] = et.play(lambda: SokobanEnv(levels=tmp_path), et.BestFirstAgent())
    assert episode.truncated and not episode.solved
    assert episode.transition_batch.action.tolist() == [1] + [3] * 5
    assert episode.transition_batch.agent_info['expansions'].sum() == 5 + 6  # Every state, once.


def test_wrappers_are_searched_through():
    table = Table(steps_to_go={})
    env = gym.wrappers.TransformObservation(RestoringMaze(FORK), lambda state: 9 - state, None)
    assert play(env, table, rule='astar')[0] == [9, 7, 0]
    assert table.asked == [9, 8, 7, 6]


@pytest.mark.parametrize('slippery', [False, True])
def test_frozen_lake(slippery):
    episodes = et.play(
        lambda: gym.make('FrozenLake-v1', is_slippery=slippery), et.BestFirstAgent(), n_episodes=3
    )
    searches = [np.count_nonzero(each.transition_batch.agent_info['expansions']) for each in episodes]
    if slippery:
        assert max(searches) > 1  # It notices that it has slipped.
    else:
        assert [(len(each), each.return_) for each in episodes] == [(6, 1)] * 3 and searches == [1] * 3


def test_mistakes_are_explained():
    class Unhashable(RestoringMaze):
        def clone_state(self):
            return self.array

    for mistake, message in [
        (lambda: play(Maze(FORK), Table(policy={})), "head named 'steps_to_go'"),
        (lambda: play(Maze(FORK), Table(policy={0: [2, -1]}), rule='levin'), 'softmax'),
        (lambda: play(Maze(FORK), Table(steps_to_go={0: np.nan}), rule='astar'), 'NaN'),
        (lambda: play(gym.make('Pendulum-v1')), 'Discrete'),
        (lambda: play(Unhashable(FORK)), 'hashable'),
        (lambda: et.BestFirstAgent(rule='phs'), r"Did you mean 'phs\*'"),
        (lambda: et.BestFirstAgent(policy_weight=1), "for rule='astar'"),
    ]:
        with pytest.raises(et.UsageError, match=message):
            mistake()
