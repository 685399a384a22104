import gymnasium as gym
import numpy as np
import pytest

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.agents.search.puct import PUCTAgent
from episodic_trainer.collection.play import play, summarize
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from tests.agents.doubles import Counter, Graph, constant_network

# Action 0 earns 1 and ends. Action 1 earns nothing, but leads on to a choice between 0 and 8.
DETOUR = {0: [[(9, 1)], [(1, 0)]], 1: [[(9, 0)], [(9, 8)]]}


def first_step(env_fn, network=None, **options):
    steps = play(env_fn, PUCTAgent(**options), network, max_steps=1)[0].transition_batch
    return steps.action[0], pytree.take(steps.agent_info, 0)


def test_terminal_states_are_worth_nothing_and_truncated_ones_their_prediction():
    network = constant_network({'value': [10], 'policy': [0.5, 0.5]})
    action, info = first_step(lambda: gym.wrappers.TimeLimit(Graph(DETOUR), 1), network, discount=0.5)
    assert (action, info['qualities'].tolist()) == (1, [1, 5])
    assert info['value'] == pytest.approx(info['action_histogram'] @ [1, 5])


@pytest.mark.parametrize(('discount', 'best'), [(0.9, 1), (0.1, 0)])
def test_it_weighs_later_rewards_by_the_discount(discount, best):
    action, info = first_step(lambda: Graph(DETOUR), n_simulations=200, discount=discount)
    assert action == best == info['action_histogram'].argmax()


def test_the_scale_of_the_rewards_does_not_matter():
    def histogram(scale):
        moves = {s: [[(to, r * scale) for to, r in each] for each in row] for s, row in DETOUR.items()}
        return first_step(lambda: Graph(moves), n_simulations=50)[1]['action_histogram'].tolist()

    assert histogram(1 / 1024) == histogram(1) == histogram(1024)


def test_a_gamble_is_judged_by_its_mean_and_not_by_one_draw():
    moves = {0: [[(9, 4)], [(8, 10), (8, 0), (8, 0), (8, 0), (8, 0)]]}
    episodes = play(lambda: Graph(moves), PUCTAgent(n_simulations=200), n_episodes=20)
    assert [episode.return_ for episode in episodes] == [4] * 20
    gambles = [episode.transition_batch.agent_info['qualities'][0, 1] for episode in episodes]
    assert np.mean(gambles) == pytest.approx(2, abs=0.4)


def test_the_tree_deepens_where_outcomes_never_repeat():
    moves = {0: [[(state, 0) for state in range(1, 500)]] * 2}
    moves |= dict.fromkeys(range(1, 500), ([(999, 1)], [(999, 1)]))
    network = constant_network({'value': [0], 'policy': [1, 0]})
    assert first_step(lambda: Graph(moves), network, n_simulations=40, discount=1)[1]['value'] > 0.5


def test_visits_follow_the_priors_where_returns_are_equal_and_noise_moves_them():
    network = constant_network({'value': [0], 'policy': [0.1, 0.6, 0.3]})
    plain = first_step(lambda: Counter(1), network, n_simulations=200)[1]['action_histogram']
    np.testing.assert_allclose(plain, [0.1, 0.6, 0.3], atol=0.01)
    noisy = first_step(lambda: Counter(1), network, n_simulations=200, root_noise=1)[1]['action_histogram']
    assert np.abs(noisy - plain).max() > 0.05
    agent = PUCTAgent(n_simulations=20, temperature=1)
    episodes = play(lambda: Counter(1), agent, network, n_episodes=200)
    assert np.mean([e.transition_batch.action[0] == 1 for e in episodes]) == pytest.approx(0.6, abs=0.1)


def test_illegal_moves_are_never_simulated():
    class Strict(Counter):
        def step(self, action):
            assert action != self.time[0] % 3
            return super().step(action)

    network = constant_network({'value': [0], 'policy': [1, 0, 0]}, mask_mode={'policy': 'legal'})
    env = Strict(info=lambda time: {'action_mask': np.arange(3) != time % 3})
    info = play(lambda: env, PUCTAgent(root_noise=0.5), network)[0].transition_batch.agent_info
    np.testing.assert_array_equal(info['legal_actions'], 1 - np.eye(3))
    np.testing.assert_allclose((info['action_histogram'] * info['legal_actions']).sum(1), 1)


def test_an_untrained_search_improves_on_chance_in_cartpole_with_or_without_a_network():
    untrained = constant_network({'value': [0], 'policy': [0.5, 0.5]}, input_shape=(4,))
    agent, options = PUCTAgent(n_simulations=32), {'n_episodes': 10, 'max_steps': 80}
    episodes = play('CartPole-v1', agent, untrained, **options)
    chance = summarize(play('CartPole-v1', RandomAgent(), n_episodes=100))['return_mean']
    assert summarize(episodes)['return_mean'] > 2 * chance
    np.testing.assert_equal(
        play('CartPole-v1', agent, max_steps=80)[0].transition_batch, episodes[0].transition_batch
    )


@pytest.mark.parametrize(
    ('outputs', 'options', 'message'),
    [
        ({'policy': [0, 0, 1]}, {}, "head named 'value'"),
        ({'value': [0], 'policy': [0, 1]}, {}, r'shape \(3,\)'),
        ({'value': [0], 'policy': [-1, 0, 1]}, {}, 'softmax'),
        ({'value': [np.nan], 'policy': [0, 0, 1]}, {}, 'cannot plan with the value nan'),
        ({'value': [0], 'policy': [0, 0, 1]}, {'action_space': gym.spaces.Box(0, 1)}, 'Discrete'),
        ({'value': [0], 'policy': [0, 0, 1]}, {'info': lambda time: {'player': time}}, 'two of zero sum'),
    ],
)
def test_mistakes_are_explained(outputs, options, message):
    with pytest.raises(UsageError, match=message):
        first_step(lambda: Counter(**options), constant_network(outputs))
