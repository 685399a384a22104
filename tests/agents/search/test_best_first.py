import warnings

import gin
import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.agents.search.best_first import goal_terminated
from episodic_trainer.envs.sokoban.env import SokobanEnv
from tests.agents.doubles import FunctionNetwork, Graph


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
        defaults = {'policy': [0.5, 0.5], 'steps_to_go': [0.0], 'solved': [1.0], 'value': [0.0]}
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
    with pytest.warns(UserWarning, match='counts as a goal'):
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


@pytest.mark.filterwarnings('ignore:BestFirstAgent found endings')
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
        (lambda: et.BestFirstAgent(cost='rewards'), "Did you mean 'reward'"),
        (lambda: et.BestFirstAgent(is_goal=True), 'function of an Outcome'),
        (lambda: et.BestFirstAgent(model=et.EnvModel), 'with parentheses'),
        (lambda: cheapest(DETOUR, Table(steps_to_go={})), "head named 'value'"),
        (lambda: cheapest({0: [(1, np.nan), (9, 1)]}), 'finite rewards'),
        (lambda: cheapest({0: [(1, 0), (9, 1)]}, Table(policy={}), rule='levin'), "use rule='astar'"),
        (lambda: cheapest({0: [(1, 1), (9, 5)], 1: [(0, -2), (9, 5)]}), 'loop of length 2 earns 1'),
    ]:
        with pytest.raises(et.UsageError, match=message):
            mistake()


class Roads(Maze):
    """`edges[state]` holds each action's (next state, cost). The goal is 9, and 10 is a bad ending."""

    observation_space = gym.spaces.Box(0, 10, (1,), np.int64)

    def step(self, action):
        state, cost = self.edges.get(int(self.array[0]), [(10, 0)] * 2)[action]
        self.array[0] = state
        return self.array, -cost, state >= 9, False, {'solved': state == 9}

    clone_state, restore_state = RestoringMaze.clone_state, RestoringMaze.restore_state


def cheapest(edges, predictor=None, rule='astar', **options):
    return play(Roads(edges), predictor, rule=rule, cost='reward', **options)


def costs_to_go(edges, goals):
    """Dijkstra's algorithm, backwards from the goals. Only the last step of a way may cost less than 0."""
    known, found = {}, dict.fromkeys(goals, 0.0)
    while found:
        state = min(found, key=lambda each: (each not in goals, found[each]))
        known[state] = found.pop(state)
        for source, steps in edges.items():
            for target, cost in steps:
                if target == state and source not in known:
                    found[source] = min(found.get(source, np.inf), cost + known[state])
    return known


DETOUR = {0: [(9, 100), (1, 1)], 1: [(9, 1), (9, 2)]}


@pytest.mark.parametrize('has_gains', [False, True])
def test_astar_finds_the_cheapest_way_in_random_graphs(has_gains):
    rng, n_compared = np.random.default_rng(0), 0
    while n_compared < 40:
        edges = {state: [(rng.integers(11), rng.integers(6) ** 2) for _ in 'ab'] for state in range(9)}
        best = costs_to_go(edges, {9})
        if 0 not in best:
            continue
        n_compared += 1
        # Heights add the same to every way's cost, and make about half of the rewards positive.
        height = rng.random(11) * 30 * has_gains
        hilly = {s: [(t, cost + height[t] - height[s]) for t, cost in steps] for s, steps in edges.items()}
        # It never overestimates, but is inconsistent, so that states are first reached by costly ways.
        values = {s: height[s] - height[9] - best.get(s, 99) * rng.choice([0, 0.99]) for s in edges}
        options = [(Table(value=values), {'rule': 'astar', 'lazy': lazy}) for lazy in (False, True)]
        for predictor, option in options + [(None, {})] * (not has_gains):
            [episode] = et.play(lambda: Roads(hilly), et.BestFirstAgent(cost='reward', **option), predictor)  # noqa: B023
            assert episode.solved
            assert -episode.return_ == pytest.approx(best[0] + height[9] - height[0], abs=1e-4)


@pytest.mark.parametrize('name', ['CliffWalking-v1', next(id_ for id_ in gym.registry if 'Taxi' in id_)])
def test_toy_text_is_played_optimally_and_without_warnings(name):
    table = gym.make(name).unwrapped.P
    edges = {
        state: [('end' if ends else target, -reward) for [(_, target, reward, ends)] in steps.values()]
        for state, steps in table.items()
    }
    best = costs_to_go(edges, {'end'})
    with warnings.catch_warnings(action='error'):
        episodes = et.play(name, et.BestFirstAgent(cost='reward', is_goal=goal_terminated), n_episodes=2)
    assert [-each.return_ for each in episodes] == [best[each.observations()[0]] for each in episodes]


def test_a_state_is_reopened_without_another_expansion():
    # 2 is expanded by the direct road. Unless that is revised, the goal seems cheaper through 4.
    edges = {0: [(1, 1), (5, 0)], 5: [(2, 4), (4, 1)], 1: [(2, 1)] * 2, 2: [(3, 1)] * 2, 3: [(9, 5)] * 2}
    table = Table(value={1: -7})
    played, recorded = cheapest(edges | {4: [(9, 8)] * 2}, table)
    assert (played, recorded['expansions'][0], sorted(table.asked)) == ([0, 1, 2, 3, 9], 6, [*range(6)])


def test_a_goal_is_accepted_when_it_leaves_the_queue_or_expansions_run_out():
    assert play(Roads(DETOUR))[0] == [0, 9]
    assert cheapest(DETOUR)[0] == [0, 1, 9]
    assert cheapest(DETOUR, max_expansions=1)[0] == [0, 9]
    assert cheapest(DETOUR, Table(value={1: -60}))[0] == [0, 1, 9]
    assert cheapest(DETOUR, Table(value={1: -60}), weight=2)[0] == [0, 9]


@pytest.mark.parametrize(
    ('rule', 'policy', 'path'),
    [
        ('levin', [0.98, 0.02], [0, 1, 9]),  # g / π is 102 for the direct road, and 50 for state 1.
        ('levin', [0.995, 0.005], [0, 9]),  # Now 100.5 against 200.
        ('phs*', [0.8, 0.2], [0, 1, 9]),  # 125 against (1 + 1) / 0.2² = 50.
        ('phs*', [0.9, 0.1], [0, 9]),  # 111 against 200.
    ],
)
def test_the_other_rules_take_the_cost_for_g(rule, policy, path):
    assert cheapest(DETOUR, Table(policy={0: policy, 1: [1, 0]}, value={1: -1}), rule)[0] == path


def test_after_a_positive_reward_a_search_without_h_goes_on():
    assert cheapest({0: [(9, -1), (1, 5)], 1: [(2, 5)] * 2, 2: [(9, -50)] * 2})[0] == [0, 1, 2, 9]


def test_a_loop_that_earns_only_by_rounding_is_not_refused():
    edges = {0: [(1, -0.1)] * 2, 1: [(2, -0.2)] * 2, 2: [(0, 0.3), (9, 1)]}
    assert cheapest(edges)[0] == [0, 1, 2, 9]


def test_a_way_to_a_dearer_goal_is_no_dead_end():
    played, recorded = cheapest({0: [(1, 1), (2, 1)], 1: [(9, 9)] * 2, 2: [(9, 1), (3, 0)]})
    assert (played, recorded['dead_end'][recorded['has_dead_end']].tolist()) == ([0, 2, 9], [[3]])


def test_random_rewards_are_reported():
    env = Graph({0: [[(1, -reward) for reward in range(99)]] * 2})
    with pytest.warns(UserWarning, match='same step gave two results'):
        play(env, cost='reward', is_goal=goal_terminated)


def test_a_goal_of_ones_own_need_not_end_the_episode():
    assert play(Maze(FORK), is_goal=lambda outcome: outcome.observation[0] == 3, max_steps=2)[0] == [0, 1, 3]
    assert play(Maze({0: (9, 1), 1: (8, 8)}), is_goal=lambda step: step.observation[0] == 8)[0] == [0, 1, 8]


def test_the_warning_about_goals_names_a_binding_that_works():
    with pytest.warns(UserWarning, match='counts as a goal') as caught:
        et.play('CliffWalking-v1', et.BestFirstAgent(), max_steps=1)
    binding = 'BestFirstAgent.is_goal = @goal_terminated'
    assert binding in str(caught[0].message)
    gin.parse_config(binding)
    assert len(et.play('CliffWalking-v1', et.BestFirstAgent(), max_steps=20)[0]) == 13


@pytest.mark.filterwarnings('error')
def test_an_unsolved_task_is_no_cause_for_a_warning():
    assert play(Roads({}))[0] == [0, 10]
    assert play(Maze({0: (8, 8)}), is_goal=lambda outcome: False)[0] == [0, 8]
    assert not et.play(SokobanEnv, et.BestFirstAgent(max_expansions=2))[0].solved


@pytest.mark.parametrize('is_wrapped', [False, True])
def test_states_that_look_alike_are_told_apart_by_clone_state(is_wrapped):
    class Dark(RestoringMaze):
        def step(self, action):
            return np.zeros(1, np.int64), *super().step(action)[1:]

    env = gym.wrappers.ClipReward(Dark(FORK), 0, 1) if is_wrapped else Dark(FORK)
    assert play(env)[1]['expansions'].tolist() == [3, 0]


def test_it_plans_in_a_model_of_ones_own():
    class Map:
        def start(self, situation):
            return int(situation.observation[0])

        def step(self, situation, states, actions):
            yield from ()
            steps = [tolls[state][action] for state, action in zip(states, actions, strict=True)]
            return [et.Outcome(s, np.array([s]), -cost, s == 9, False, {'solved': True}) for s, cost in steps]

    tolls = DETOUR | {1: [(9, 500)] * 2}
    assert cheapest(DETOUR, model=Map())[0] == [0, 9]


def test_it_plans_in_a_learned_model():
    def world(inputs):
        rows = zip(inputs['observation'][:, 0], inputs['action'].argmax(1), strict=True)
        following, costs = np.float32([DETOUR[state][action] for state, action in rows]).T[..., None]
        return {'next_observation': following, 'reward': -costs, 'done': np.float32(following == 9)}

    one = et.TensorSignature((1,))
    inputs = {'observation': et.TensorSignature((1,), np.int64), 'action': et.TensorSignature((2,))}
    signature = et.NetworkSignature(inputs, dict.fromkeys(['next_observation', 'reward', 'done'], one))
    networks = {'agent': Table(value={}), 'model': FunctionNetwork(signature, world)}
    assert cheapest(DETOUR, networks, model=et.LearnedModel(), is_goal=goal_terminated)[0] == [0, 1, 9]
    assert len(networks['model'].calls) == 3  # One for each expansion, and one to check the plan.


def test_an_agent_with_only_the_released_attributes_still_solves(tmp_path):
    (tmp_path / 'level.xsb').write_text('######\n#@ $.#\n######\n')
    agent = et.BestFirstAgent()
    for name in (
        '_by_reward',
        '_heuristic',
        '_is_goal',
        '_model',
    ):  # A pickle of version 0.1 has none of them.
        del vars(agent)[name]
    [episode] = et.play(lambda: et.sokoban_from_files(str(tmp_path / 'level.xsb')), agent)
    assert (episode.solved, len(episode)) == (True, 2)
