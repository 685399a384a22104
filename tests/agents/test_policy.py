import gymnasium as gym
import numpy as np
import pytest

from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.collection.play import play, summarize
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import CandidateKind, CategoricalKind, ValueKind
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from tests.agents.doubles import Counter, FunctionNetwork, constant_network


def steps(agent, network, length=1500, **options):
    return play(lambda: Counter(length, **options), agent, network)[0].transition_batch


@pytest.mark.parametrize(
    ('outputs', 'options', 'mask', 'expected'),
    [
        ({'policy': [0.2, 0.5, 0.3], 'qualities': [9, 0, 0]}, {}, None, [0, 1, 0]),
        ({'policy': [0.2, 0.5, 0.3], 'qualities': [9, 0, 0]}, {'head': 'qualities'}, None, [1, 0, 0]),
        ([-1, -3, -1], {}, None, [0.5, 0, 0.5]),
        ({'policy': [0.25, 0.5, 0.25]}, {'temperature': 0.5}, None, [1 / 6, 4 / 6, 1 / 6]),
        ({'qualities': [0, np.log(4), 0], 'value': [0]}, {'temperature': 2}, None, [0.25, 0.5, 0.25]),
        ({'policy': [0.2, 0.5, 0.3]}, {'epsilon': 0.3}, None, [0.1, 0.8, 0.1]),
        ({'policy': [0.2, 0.5, 0.3]}, {'temperature': 1}, [1, 0, 1], [0.4, 0, 0.6]),
        ({'policy': [0, 1, 0]}, {'temperature': 1}, [1, 0, 1], [0.5, 0, 0.5]),
        ({'qualities': [-2, 5, -1]}, {'epsilon': 0.4}, [1, 0, 1], [0.2, 0, 0.8]),
    ],
)
def test_discrete_actions_follow_the_recorded_histogram(outputs, options, mask, expected):
    played = steps(PolicyAgent(**options), constant_network(outputs), info=lambda _: {'action_mask': mask})
    np.testing.assert_allclose(played.agent_info['action_histogram'][0], expected, atol=1e-6)
    shares = np.bincount(played.action, minlength=3) / len(played.action)
    np.testing.assert_allclose(shares, expected, atol=0.04)
    np.testing.assert_array_equal(shares > 0, np.array(expected) > 0)
    np.testing.assert_array_equal(played.agent_info['legal_actions'][0], mask or [1, 1, 1])


def test_legal_moves_are_sent_to_the_legal_head_and_estimates_are_recorded():
    outputs = {'value': [7], 'policy': [0.2, 0.5, 0.3], 'qualities': [1, 2, 3]}
    network = constant_network(outputs, mask_mode={'policy': 'legal'})
    played = steps(PolicyAgent(), network, 3, info=lambda time: {'legal_actions': np.arange(3) == time})
    assert played.action.tolist() == [0, 1, 2]
    np.testing.assert_array_equal([masks['policy'][0] for _, masks in network.calls], np.eye(3))
    assert played.agent_info['value'].tolist() == [7, 7, 7]
    assert played.agent_info['qualities'].tolist() == [[1, 2, 3]] * 3


def test_continuous_actions_are_clipped_and_gaussian_ones_sampled():
    box = {'action_space': gym.spaces.Box(-5, 5, (2,))}
    assert steps(PolicyAgent(), constant_network([1, -9]), 1, **box).action.tolist() == [[1, -5]]
    gaussian = constant_network([[1, -2], [0.4, 0.1]])
    assert steps(PolicyAgent(), gaussian, 1, **box).action.tolist() == [[1, -2]]
    actions = steps(PolicyAgent(temperature=2), gaussian, **box).action
    np.testing.assert_allclose([actions.mean(0), actions.std(0)], [[1, -2], [0.8, 0.2]], atol=0.06)
    assert steps(PolicyAgent(epsilon=1), gaussian, **box).action.std() == pytest.approx(10 / 12**0.5, abs=0.1)


def test_each_element_of_a_factored_action_is_chosen_within_its_own_range():
    network = constant_network([[0.1, 0.2, 0.7], [0.1, 0.2, 0.7]])
    played = steps(PolicyAgent(), network, 1, action_space=gym.spaces.MultiDiscrete([2, 3]))
    assert played.action.tolist() == [[1, 2]]
    network = constant_network([0.9, 0.2])
    played = steps(PolicyAgent(temperature=1), network, action_space=gym.spaces.MultiBinary(2))
    np.testing.assert_allclose(played.action.mean(0), [0.9, 0.2], atol=0.04)


def test_a_recurrent_state_starts_at_zero_and_stays_with_its_episode():
    pair = TensorSignature((2,))
    signature = NetworkSignature({'observation': pair, 'state': pair}, {'choice': pair, 'state': pair})
    network = FunctionNetwork(signature, lambda x: dict.fromkeys(signature.output, sum(x.values())))
    episodes = play('episodic_trainer/Recall-v0', PolicyAgent(), network, n_episodes=20, n_envs=3)
    assert summarize(episodes)['solved_rate'] == 1
    for episode in episodes:
        played = episode.transition_batch
        assert played.agent_info['state'].tolist() == [[0, 0]] + [played.observation[0].tolist()] * 8


def test_without_a_network_it_acts_as_an_untrained_one():
    untrained = constant_network({'value': [0], 'policy': [1 / 3] * 3, 'qualities': [0] * 3})
    np.testing.assert_equal(steps(PolicyAgent(), None, 20), steps(PolicyAgent(), untrained, 20))
    assert steps(PolicyAgent(), None, 1, action_space=gym.spaces.Box(-1, 1, (2,))).action.tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ('outputs', 'options', 'info', 'message'),
    [
        ({'a': [0, 0, 1], 'b': [0, 0, 1]}, {}, {}, 'which of the heads'),
        ({'policy': [0, 0, 1]}, {'head': 'polcy'}, {}, "Did you mean 'policy'"),
        ({'policy': [0, 1]}, {}, {}, r'shape \(3,\)'),
        ({'policy': [-1, 0, 1]}, {'temperature': 1}, {}, 'softmax'),
        ({'policy': [np.nan, 0, 1]}, {}, {}, 'cannot act on'),
        ({'policy': [0, 0, 1]}, {}, {'action_mask': [0, 1, 2]}, 'not a list of actions'),
        ({'policy': [0, 0, 1]}, {}, {'action_mask': [0, 0, 0]}, 'allows no action'),
    ],
)
def test_mistakes_are_explained(outputs, options, info, message):
    with pytest.raises(UsageError, match=message):
        steps(PolicyAgent(**options), constant_network(outputs), info=lambda _: info)


def with_kind(network, kind):
    network.signature = network.signature.with_kinds([kind])
    return network


@pytest.mark.parametrize(
    ('name', 'kind', 'expected'),
    [
        ('q', ValueKind(), [np.e / (2 + np.e), 1 / (2 + np.e), 1 / (2 + np.e)]),
        ('qualities', CategoricalKind(), [1, 0, 0]),
    ],
)
def test_the_kind_and_not_the_name_says_how_to_choose(name, kind, expected):
    played = steps(PolicyAgent(temperature=1), with_kind(constant_network({name: [1, 0, 0]}), kind), 1)
    np.testing.assert_allclose(played.agent_info['action_histogram'][0], expected, atol=1e-6)


def test_the_kind_and_not_the_shape_says_how_to_sample():
    agent, box = PolicyAgent(temperature=1), {'action_space': gym.spaces.Box(-5, 5, (1,))}
    network = constant_network([[1], [-2]])
    with pytest.raises(UsageError, match='not a mean and a standard deviation'):
        steps(agent, network, 1, **box)
    assert set(steps(agent, with_kind(network, CandidateKind()), 20, **box).action.flat) == {1, -2}
    with pytest.raises(UsageError, match=r'of ValueKind, gives \(2, 1\)'):
        steps(agent, with_kind(network, ValueKind()), 1, **box)
