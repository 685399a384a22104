import contextlib
import dataclasses
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.agents.action_heads import with_action_space
from episodic_trainer.agents.deployed import Policy
from episodic_trainer.cli.env_fit import network_misfit
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.functions.inputs import input_history
from episodic_trainer.functions.targets import target_action_part, target_chunk
from tests.agents.doubles import FunctionNetwork

spaces = gym.spaces


def recorded(observations, actions, **fields):
    size = len(et.core.pytree.leaves(actions)[0])
    return et.Episode.from_arrays(observations, actions, np.zeros(size), **fields)


def chunked(observations, horizons, length=3):
    """Its chunk is the sum of the input, plus 100 for each step ahead."""
    episode = recorded(observations, np.full((5, 1), 0.5))
    seen = functools.partial(input_history, horizons=horizons)
    target = {'policy': functools.partial(target_chunk, length=length)}
    signature = et.infer_signature(episode, {'observation': seen}, target, horizons=horizons)

    def answer(inputs):
        total = sum(leaf.reshape(len(leaf), -1).sum(1) for leaf in et.core.pytree.leaves(inputs))
        return {'policy': total[:, None, None] + 100.0 * np.arange(length)[:, None]}

    return FunctionNetwork(signature, answer), seen(episode)


def test_the_network_sees_what_it_saw_in_training_though_the_caller_reuses_its_buffers():
    rng = np.random.default_rng(0)
    rows = {
        'arm': {'angles': rng.normal(size=(5, 2))},
        'camera': rng.integers(256, size=(5, 3, 64, 64), dtype=np.uint8),
        'task': np.array(['go left'] * 3 + ['now go right'] * 2),
    }
    network, expected = chunked(rows, Horizons(history=3, n_played=1, picture_side=32))
    policy, angles = Policy(network), np.zeros(2)
    for _ in range(2):
        policy.reset()
        network.calls.clear()
        for step in range(5):
            angles[:] = rows['arm']['angles'][step]
            arm = {'angles': angles, 'heat': 3}
            policy.act(
                {'arm': arm, 'camera': rows['camera'][step], 'task': str(rows['task'][step]), 'id': None}
            )
        for path, leaf in expected.items():
            seen = np.concatenate([inputs['observation'][path] for inputs, _ in network.calls])
            np.testing.assert_allclose(seen, leaf, rtol=1e-6)
    with pytest.raises(et.UsageError, match=r"lacks \['task'\]"):
        policy.act({'arm': arm, 'camera': rows['camera'][0]})


@pytest.mark.parametrize(('n_played', 'expected'), [(2, [2, 102, 6, 106, 24]), (8, [2, 102, 202, 12, 112])])
def test_chunks_are_played_out_while_the_history_goes_on(n_played, expected):
    network, _ = chunked({'state': np.ones((5, 1))}, Horizons(n_played=n_played))
    policy = Policy(network)
    assert [policy.act([2**step]).item() for step in range(5)] == expected  # Bare, and whole numbers.
    policy.reset()
    with pytest.raises(et.UsageError, match=r"\['state'\] has shape \(5,\), but the network takes 1 values"):
        policy.act({'state': np.ones(5)})
    assert policy.act({'state': [7.0]}).item() == 14


class Doubling(gym.Env):
    observation_space = spaces.Dict(state=spaces.Box(0, 99, (1,)), other=spaces.Discrete(2))
    action_space = spaces.Box(0, 105, (1,))

    def reset(self, *, seed=None, options=None):
        self.state = np.ones(1, np.float32)
        return {'state': self.state, 'other': 1}, {}

    def step(self, action):
        self.state *= 2
        return {'state': self.state, 'other': 1}, 0.0, bool(self.state[0] > 16), False, {}


def test_the_agent_plays_chunks_in_an_environment_that_shows_more():
    network, _ = chunked({'state': np.ones((5, 1))}, Horizons(n_played=2))
    for episode in et.play(Doubling, et.PolicyAgent(), network, n_episodes=3, n_envs=2):
        assert episode.transition_batch.action.ravel().tolist() == [2, 102, 6, 105, 24]
    assert network_misfit(Doubling(), network) == ''
    assert 'takes 2 values' in network_misfit(Doubling(), chunked({'state': np.ones((5, 2))}, Horizons())[0])


def test_a_picture_of_another_scale_is_refused():
    floats, _ = chunked(np.full((5, 32, 32, 1), 0.5), Horizons())
    with pytest.raises(et.UsageError, match='learned from floats'):
        Policy(floats).act(np.ones((32, 32, 1), np.uint8))
    whole, _ = chunked(np.ones((5, 32, 32, 1), np.uint8), Horizons())
    with pytest.raises(et.UsageError, match='cannot store'):
        Policy(whole).act(np.full((32, 32, 1), 0.5))


@pytest.mark.parametrize('top', [1, 255])
def test_bytes_are_taken_only_for_floats_of_their_scale(top):
    episode = recorded(np.full((5, 32, 32, 1), float(top)), np.full((5, 1), 0.5))
    signature = et.infer_signature(episode, target={'policy': et.target_action})
    network, picture = constant(signature, {'policy': np.ones(1)}), np.full((32, 32, 1), 200, np.uint8)
    env = gym.wrappers.TransformObservation(gym.make('Pendulum-v1'), lambda _: picture, None)
    for act in (
        lambda: Policy(network).act(picture),
        lambda: et.play(lambda: env, et.PolicyAgent(), network, max_steps=1),
    ):
        with (
            pytest.raises(et.UsageError, match='learned from floats')
            if top == 1
            else contextlib.nullcontext()
        ):
            act()


def constant(signature, outputs):
    def answer(inputs):
        size = len(et.core.pytree.leaves(inputs)[0])
        return et.core.pytree.tree_map(lambda row: np.repeat(row[None], size, 0), outputs)

    return FunctionNetwork(
        NetworkSignature.from_state(pickle.loads(pickle.dumps(signature)).get_state()), answer
    )


def test_nested_actions_come_back_nested_from_their_start_and_within_their_bounds():
    actions = {'move': np.array([[0.5, 0.25]] * 2), 'tool': (np.array([-1, 1]), np.array([True, False]))}
    part = functools.partial(functools.partial, target_action_part)
    target = {
        'move': part(path='move'),
        'tool': [part(path='tool/0', n_values=3, start=-1), part(path='tool/1')],
    }
    signature = et.infer_signature(recorded(np.ones((2, 1)), actions), target={'policy': target})
    outputs = {'policy': {'move': np.array([9, -0.5]), 'tool': [np.array([0.6, 0.1, 0.3]), np.array([0.9])]}}
    action = Policy(constant(signature, outputs)).act([0])
    np.testing.assert_equal(action, {'move': [9, -0.5], 'tool': (-1, 1)})
    assert type(action['tool']) is tuple and type(action['tool'][0]) is int

    tool = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(1)])
    space = spaces.Dict(move=spaces.Box(-np.inf, 2, (2,)), tool=tool)
    policy = Policy(constant(with_action_space(signature, space), outputs))
    assert policy.action_space == space and policy.act([0]) in space
    assert policy.act([0])['move'].tolist() == [2, -0.5]


def test_only_legal_moves_are_made():
    episode = recorded({'board': np.ones((2, 1))}, np.array([5, 6]), action_space_size=3, action_start=5)
    signature = et.infer_signature(episode, target={'policy': et.target_action})
    policy = Policy(constant(signature, {'policy': np.array([0.2, 0.5, 0.3])}))
    assert policy.act([0]) == 6
    assert policy.act([0], {'legal_actions': [5, 7]}) == 7
    assert policy.act({'board': [0], 'action_mask': [1, 0, 0]}) == 5
    with pytest.raises(et.UsageError, match='info must be a dict'):
        policy.act([0], np.ones(3))


def test_noise_is_standard_and_follows_the_seed_and_the_state_is_carried():
    pair = TensorSignature((2,))
    inputs = dict.fromkeys(('observation', 'state', 'noise'), pair)
    signature = NetworkSignature(inputs, {'policy': pair, 'state': pair}, kinds={'policy': et.SampledKind()})
    network = FunctionNetwork(
        signature, lambda x: {'policy': x['state'] + x['noise'], 'state': x['state'] + 1}
    )
    policy = Policy(network, seed=3)
    actions = np.array([policy.act([0, 0]) for _ in range(200)])
    assert (actions - np.arange(200)[:, None]).std() == pytest.approx(1, abs=0.1)
    policy.reset()
    assert policy.act([0, 0]).tolist() != actions[0].tolist()
    policy.reset(seed=3)
    assert policy.act([0, 0]).tolist() == actions[0].tolist()
    assert Policy(network, temperature=0).act([0, 0]).tolist() == [0, 0]


def test_a_gaussian_over_a_whole_chunk_plays_its_means():
    horizons = Horizons(history=1)
    output, target = {'policy': TensorSignature((2, 2, 1))}, {'policy': TensorSignature((2, 1))}
    inputs = {'observation': TensorSignature((1,))}
    signature = NetworkSignature(inputs, output, 'loss', target, et.NormalKind(), horizons)
    policy = Policy(constant(signature, {'policy': np.array([[[1], [2]], [[3], [4]]])}))
    assert [policy.act([0.0]).item() for _ in range(3)] == [1, 2, 1]


def test_what_cannot_act_by_itself_is_refused():
    def halved(episode):
        return episode.transition_batch.observation / 2

    episode = recorded(np.ones((2, 1)), np.full((2, 1), 0.5))
    network = FunctionNetwork(et.infer_signature(episode, halved, et.target_action), lambda x: x)
    with pytest.raises(et.UsageError, match='made by the function halved'):
        Policy(network)
    assert Policy(network, input=lambda x: np.divide(x, 2)).act([3]).item() == 1.5
    value = et.infer_signature(dataclasses.replace(episode, solved=True))
    with pytest.raises(et.UsageError, match='only estimates a value'):
        Policy(FunctionNetwork(value, lambda x: x))
