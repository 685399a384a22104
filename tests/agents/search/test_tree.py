"""The options and abilities that PUCT and Gumbel search share."""

import functools
import xml.etree.ElementTree

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from tests.agents.doubles import Counter, FunctionNetwork, Graph, constant_network


@pytest.fixture(
    params=[et.PUCTAgent, functools.partial(et.GumbelAgent, root_noise=0)], ids=['puct', 'gumbel']
)
def agent(request):
    return functools.partial(request.param, discount=1.0)


def position(moves):
    env = et.in_a_row_env()
    observation, info = env.reset()
    for move in moves:
        observation, _, _, _, info = env.step(move)
    return env, observation, info


@functools.cache
def minimax(moves):
    """Returns the outcome of each move in tic-tac-toe, for the mover."""
    lines = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]
    ours = set(moves[len(moves) % 2 :: 2])
    return {
        move: 1
        if any(line <= ours | {move} for line in lines)
        else -max(minimax((*moves, move)).values(), default=0)
        for move in set(range(9)) - set(moves)
    }


def test_proofs_give_the_minimax_value_and_only_the_best_moves(agent):
    games = et.play(et.in_a_row_env, et.RandomAgent(), n_episodes=60)
    outcomes = set()
    for index, game in enumerate(games):
        moves = tuple(game.transition_batch.action.tolist()[: min(3 + index % 4, len(game) - 1)])
        exact = minimax(moves)
        best = max(exact.values())
        tree = et.search_tree(agent(n_simulations=20_000, winning_reward=1), *position(moves))
        if not tree.proven[0]:  # Gumbel search never goes back to a candidate that it has dropped.
            assert agent.func is not et.PUCTAgent
            continue
        assert tree.visits[0] < 20_000
        assert tree.agent_info['value'] == pytest.approx(best, abs=1e-6)
        assert {
            exact[move] for move in (tree.action, *np.flatnonzero(tree.agent_info['action_histogram']))
        } == {best}
        for node in np.flatnonzero((tree.parents == 0) & tree.proven):
            assert tree.qualities[node] == pytest.approx(exact[tree.actions[node]])
        outcomes.add(best)
    assert outcomes == {-1, 0, 1}


def test_a_move_that_is_proven_to_lose_is_shunned_whatever_the_network_says(agent):
    network = constant_network({'value': [0.1], 'policy': [0, 0, 0.001, 0, 0, 0, 0, 0, 0.999]}, (3, 3, 2))
    tree = et.search_tree(agent(n_simulations=40, winning_reward=1), *position((0, 4, 1)), network)
    assert (tree.action, tree.agent_info['action_histogram'][8], tree.agent_info['qualities'][8]) == (
        2,
        0,
        -1,
    )


def test_luck_proves_nothing(agent):
    env = Graph({0: [[(9, 0.5)], [(9, 1), (8, 0), (8, 0), (8, 0), (8, 0)]]})
    tree = et.search_tree(agent(n_simulations=200, winning_reward=1), env, *env.reset(seed=0))
    assert (tree.action, tree.proven[0]) == (0, False)


class Chain(Counter):
    """Observes all its moves as one number, and earns each move's index."""

    def __init__(self, n_players=1):
        super().__init__(action_space=gym.spaces.Discrete(2))
        self.n_players = n_players

    def reset(self, *, seed=None, options=None):
        self.code = 1
        return self.seen()

    def seen(self):
        player = {'player': (self.code.bit_length() - 1) % 2} if self.n_players == 2 else {}
        return np.float32([self.code]), player

    def step(self, action):
        self.code = 2 * self.code + action
        return self.seen()[0], float(action), self.code >= 2**12, False, self.seen()[1]


def asked(network):
    return [row.item() for inputs, _ in network.calls for row in inputs]


@pytest.mark.parametrize('opponent', [None, et.RandomAgent()])
def test_a_reused_subtree_is_not_searched_again_and_its_returns_still_count(agent, opponent):
    def play(reuse):
        network = constant_network({'value': [0.25], 'policy': [0.5, 0.5]})
        searcher = agent(n_simulations=30, reuse_subtree=reuse, cache_size=0)
        if opponent is None:
            (episode,) = et.play(Chain, searcher, network)
        else:
            (episode,) = et.play_match(lambda: Chain(2), searcher, opponent, network, n_episodes=1)
        roots = set(episode.transition_batch.observation.ravel().tolist())
        below = [code for code in asked(network) if code not in roots]
        return len(below) - len(set(below)), episode

    (repeats, episode), (repeats_without, _) = play(True), play(False)
    assert repeats == 0 < repeats_without
    if opponent is None:
        assert episode.return_ == 12
        assert episode.transition_batch.agent_info['qualities'][-1].tolist() == [0, 1]


def test_a_reused_subtree_is_that_of_the_move_played_even_if_another_looks_the_same(agent):
    class Blind(Graph):
        def step(self, action):
            return np.ones(1, np.float32), *super().step(action)[1:]

    searcher = agent(n_simulations=20, reuse_subtree=True)

    class Contrary:
        def act(self, situation):
            action, info = yield from searcher.act(situation)
            return action if situation.actions else 1 - action, info

    moves = {0: [[(1, 0)], [(2, 0)]], 1: [[(9, 1)], [(9, 0)]], 2: [[(9, 0)], [(9, 0.5)]]}
    (episode,) = et.play(lambda: Blind(moves), Contrary())
    assert episode.transition_batch.action.tolist() == [1, 1]
    assert episode.transition_batch.agent_info['qualities'][1].tolist() == [0, 0.5]


def test_a_move_is_still_found_when_noise_leaves_priors_only_on_lost_ones():
    agent = et.PUCTAgent(
        n_simulations=1, root_noise=1, root_noise_alpha=1e-4, temperature=1, winning_reward=1
    )

    class Trap(Counter):
        def step(self, action):
            return self.time, -1.0, True, False, {}

    env = Trap(info=lambda time: {'player': 0})
    for seed in range(20):
        action, info = et.decide(agent, env, *env.reset(), seed=seed)
        assert info['action_histogram'][action] > 0 and info['action_histogram'].sum() == pytest.approx(1)


def test_a_policy_under_another_name_is_not_ignored(agent):
    with pytest.raises(et.UsageError, match="needs a head named 'policy'.*Did you mean 'polcy'"):
        et.play(Counter, agent(), constant_network({'value': [0], 'polcy': [0, 0, 1]}))


def test_some_searches_are_quick_and_their_policies_are_not_trained_on(agent):
    searcher = agent(n_simulations=20, n_quick_simulations=3, quick_share=0.7)
    trees = [et.search_tree(searcher, *position(()), seed=seed) for seed in range(200)]
    assert {(tree.visits[0], bool(tree.agent_info['full_search'])) for tree in trees} == {
        (4, False),
        (21, True),
    }
    assert np.mean([tree.visits[0] == 4 for tree in trees]) == pytest.approx(0.7, abs=0.1)
    (game,) = et.play(et.in_a_row_env, searcher, seed=1)
    assert et.weight_full_search(game).tolist() == game.transition_batch.agent_info['full_search'].tolist()
    assert et.search_tree(searcher.for_play(7), *position(())).visits[0] == 8


def test_for_play_turns_exploration_off_in_a_copy():
    env_fn, options = (lambda: Graph({0: [[(9, 0)], [(9, 1)]]})), {'n_episodes': 50}
    for noisy in (et.PUCTAgent(root_noise=1, temperature=5), et.GumbelAgent(epsilon=0.8)):
        assert et.summarize(et.play(env_fn, noisy.for_play(), **options))['return_mean'] == 1
        assert et.summarize(et.play(env_fn, noisy, **options))['return_mean'] < 0.9


def test_a_value_range_keeps_small_differences_small():
    env, network = Graph({0: [[(9, 0)], [(9, 0.02)]]}), constant_network({'value': [0], 'policy': [0.5, 0.5]})
    _, info = et.decide(et.GumbelAgent(n_simulations=2, value_range=(-1, 3)), env, *env.reset(), network)
    assert info['action_histogram'][1] == pytest.approx(1 / (1 + np.exp(-51 * 0.1 * 0.02 / 4)))
    _, info = et.decide(et.PUCTAgent(n_simulations=100, value_range=(-1, 3)), env, *env.reset(), network)
    assert info['action_histogram'][1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize('head', ['value', 'qualities'])
def test_a_value_or_the_best_legal_quality_alone_guides_a_search(agent, head):
    def outputs(states):
        worth = np.float32([0, 2, 7])[states[:, 0].astype(int), None]
        return {head: worth if head == 'value' else np.hstack([worth - 5, worth, 99 - 9 * worth])}

    class Masked(Graph):
        action_space = gym.spaces.Discrete(3)

        def step(self, action):
            return *super().step(action)[:4], {'action_mask': [1, 1, 0]}

    shape = et.TensorSignature((1 if head == 'value' else 3,))
    network = FunctionNetwork(et.NetworkSignature(et.TensorSignature((1,)), {head: shape}), outputs)
    env = gym.wrappers.TimeLimit(Masked({0: [[(1, 0)], [(2, 0)]], 1: [], 2: []}), 1)
    tree = et.search_tree(agent(), env, env.reset()[0], {'action_mask': [1, 1, 0]}, network)
    assert (tree.action, tree.agent_info['qualities'].tolist()) == (1, [2, 7, 0])
    assert tree.priors[1:].tolist() == [0.5, 0.5]


class Council(gym.Env):
    """Players 1, 0 and 2 choose in turn, and then each gets its own prize."""

    observation_space, action_space = Counter.observation_space, gym.spaces.Discrete(2)

    def __init__(self, prizes):
        self.prizes = prizes

    def reset(self, *, seed=None, options=None):
        self.moves = ()
        return np.zeros(1, np.float32), {'player': 1, 'player_rewards': np.zeros(3)}

    def step(self, action):
        mover, self.moves = (1, 0, 2)[len(self.moves)], (*self.moves, action)
        rewards = self.prizes[self.moves] if len(self.moves) == 3 else np.zeros(3)
        info = {'player': (1, 0, 2, 0)[len(self.moves)], 'player_rewards': rewards}
        return np.float32([len(self.moves)]), rewards[mover], len(self.moves) == 3, False, info


@pytest.mark.parametrize('seed', range(5))
def test_each_of_three_players_looks_after_itself(agent, seed):
    prizes = best = np.random.default_rng(seed).permutation(24).reshape(2, 2, 2, 3)
    for mover in (2, 0, 1):
        moves = best[..., mover].argmax(-1)
        best = np.take_along_axis(best, moves[..., None, None], -2).squeeze(-2)
    searcher = agent(n_simulations=200, winning_reward=99, value_range=(0, 9999))
    info = et.play(lambda: Council(prizes), searcher)[0].transition_batch.agent_info
    assert info['player_rewards'][-1].tolist() == best.tolist()
    np.testing.assert_allclose(info['value'][0], best[[1, 2, 0]], atol=1e-5)


def test_the_values_of_three_players_begin_with_the_movers(agent):
    env = gym.wrappers.TimeLimit(Council(None), 1)
    network = constant_network({'value': [1, 2, 4], 'policy': [0.5, 0.5]})  # Player 0 moves next.
    assert et.decide(agent(), env, *env.reset(), network)[1]['value'] == pytest.approx([2, 4, 1])
    with pytest.raises(et.UsageError, match=r'shape \(3,\)'):
        et.decide(agent(), env, *env.reset(), constant_network({'value': [0], 'policy': [0.5, 0.5]}))


@pytest.mark.parametrize('alpha', [0.001, 0.3, 5.0])
def test_the_noise_of_puct_is_dirichlets(alpha):
    agent = et.PUCTAgent(n_simulations=400, root_noise=1, root_noise_alpha=alpha)
    episodes = et.play(lambda: Counter(1), agent, n_episodes=300, n_envs=300)
    shares = np.concatenate([each.transition_batch.agent_info['action_histogram'] for each in episodes])
    assert shares.mean(0) == pytest.approx(1 / 3, abs=0.08)
    assert shares.var() == pytest.approx(2 / 9 / (3 * alpha + 1), rel=0.15)


def test_a_tree_of_many_actions_adds_up(agent):
    env = et.in_a_row_env(rows=7, columns=7, length=2)
    network = constant_network({'value': [0.3], 'policy': np.arange(1, 50) / 1225}, (7, 7, 2))
    tree = et.search_tree(agent(n_simulations=500, discount=0.9), env, *env.reset(), network)
    assert tree.visits[0] == 501 and tree.terminated.any()
    for node in np.flatnonzero(~tree.terminated)[1:]:
        below = tree.parents == node
        assert tree.visits[node] == 1 + tree.visits[below].sum()
        mean = (tree.values[node] + tree.visits[below] @ tree.qualities[below]) / tree.visits[node]
        assert tree.qualities[node] == pytest.approx(-0.9 * mean)
    first = tree.parents == 0
    np.testing.assert_allclose(tree.priors[first], (tree.actions[first] + 1) / 1225, rtol=1e-6)
    assert tree.action == et.decide(agent(n_simulations=500, discount=0.9), env, *env.reset(), network)[0]


def test_a_tree_is_drawn_with_names_as_text():
    env = Graph({0: [[(9, 1)], [(1, 0)]], 1: [[(9, 0)], [(9, 8)]]})
    tree = et.search_tree(et.GumbelAgent(n_simulations=8, discount=1, root_noise=0), env, *env.reset())
    assert tree.text(names=['stop', 'go']).splitlines() == [
        'plays go: 8×, Q +3.99',
        '├─ go: 4×, Q +4, prior 0.50',
        '│  ├─ go: 2×, Q +8 (end), prior 0.50',
        '│  └─ stop: 1×, Q +0 (end), prior 0.50',
        '└─ stop: 4×, Q +1 (end), prior 0.50',
    ]
    picture = xml.etree.ElementTree.fromstring(tree.svg(max_nodes=3, names=['<b>', 'a & b']))
    labels = [each.text.partition(':')[0] for each in picture.iter('{http://www.w3.org/2000/svg}text')]
    assert sorted(labels) == ['<b>', 'a & b', 'plays a & b']


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'value_range': (1, -1)}, r'value_range must be \(lowest, highest\)'),
        ({'value_range': 2}, 'value_range'),
        ({'winning_reward': 0}, 'winning_reward'),
        ({'n_quick_simulations': 0}, 'n_quick_simulations'),
        ({'n_simulations': 10**10}, 'Lower n_simulations'),
    ],
)
def test_bad_options_are_explained(agent, options, message):
    with pytest.raises(et.UsageError, match=message):
        et.decide(agent(**options), *position(()))


def test_a_reward_of_nan_and_a_state_without_moves_are_refused(agent):
    with pytest.raises(et.UsageError, match='reward'):
        et.play(lambda: Graph({0: [[(9, np.nan)]] * 2}), agent())
    with pytest.raises(et.UsageError, match='allows no action'):
        et.play(lambda: Counter(info=lambda time: {'action_mask': np.full(3, time == 0)}), agent())
