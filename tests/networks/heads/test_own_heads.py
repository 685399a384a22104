import functools
import pickle

import gymnasium as gym
import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.head_kinds import HeadDescription
from episodic_trainer.networks.saved_network import network_from_state
from tests.agents.doubles import Counter
from tests.contracts.own_heads import Flow, Mixture

S = et.TensorSignature
WITH_NOISE = {'observation': et.input_observation, 'noise': functools.partial(et.input_noise, size=2)}

# At observation 0 the action is 2 three times in four, and otherwise -2. At observation 1 it is 4.
EPISODE = et.Episode.from_arrays(
    np.float32([[0]] * 4 + [[1]] * 4), np.float32([[2], [2], [2], [-2]] + [[4]] * 4), np.zeros(8)
)


def trained(head, input, n_steps, **options):
    """The head is stated once, in the signature."""
    signature = et.infer_signature(EPISODE, input, et.target_action, output=head)
    trainer = et.SupervisedTrainer(
        signature, input=input, target=et.target_action, n_steps_per_epoch=n_steps, batch_size=128, seed=0
    )
    trainer.add_episode(EPISODE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, n_steps))
    model_fn = functools.partial(et.mlp, hidden_sizes=(8,), activation='tanh')
    network = et.KerasNetwork(
        signature, model_fn=model_fn, optimizer=optimizer, seed=0, jit_compile=False, **options
    )
    trainer.train_epoch(network)
    return network


def first_actions(network, temperature, n_episodes=200):
    make_env = functools.partial(Counter, 1, gym.spaces.Box(-5, 5, (1,)))
    episodes = et.play(make_env, et.PolicyAgent(temperature=temperature), network, n_episodes=n_episodes)
    return np.ravel([episode.transition_batch.action for episode in episodes])


def copies(network, folder, formats):
    network.save(folder / 'network.ckpt')
    yield from (network.clone(), et.load_network(folder / 'network.ckpt'))
    yield pickle.loads(pickle.dumps(network.predictor()))
    for format in formats:
        network.export(folder / format, format)
        yield et.load_predictor(folder / format)


@pytest.fixture(scope='module')
def mixture():
    return trained(Mixture(3, std=0.3), et.input_observation, 400)


@pytest.fixture(scope='module')
def flow():
    return trained(Flow(8), WITH_NOISE, 800, normalize_inputs=True)


@pytest.mark.parametrize('name', ['mixture', 'flow'])
def test_the_agent_samples_both_modes_in_their_shares(request, name):
    actions = first_actions(request.getfixturevalue(name).predictor(), 1.0)
    assert np.mean(np.abs(actions - 2) < 1) == pytest.approx(0.75, abs=0.12)
    assert np.mean(np.abs(actions + 2) < 1) == pytest.approx(0.25, abs=0.12)
    assert first_actions(request.getfixturevalue(name), 0.0, 2) == pytest.approx([2, 2], abs=0.4)


@pytest.mark.parametrize(('name', 'formats'), [('mixture', ['onnx']), ('flow', ['keras', 'litert'])])
def test_every_copy_acts_like_the_network(request, name, formats, tmp_path):
    network = request.getfixturevalue(name)
    expected = first_actions(network, 1.0, 8)
    for other in copies(network, tmp_path, formats):
        np.testing.assert_allclose(first_actions(other, 1.0, 8), expected, atol=1e-3)


def test_a_head_with_layers_sees_the_features(flow):
    noise = np.random.default_rng(0).normal(size=(50, 2))
    assert np.median(flow.predict({'observation': np.ones((50, 1)), 'noise': noise})) == pytest.approx(4, 0.1)


def test_noise_is_the_input_except_in_training_and_penalties_count():
    signature = et.NetworkSignature(
        {'observation': S((1,)), 'noise': S((2,))}, S((1,)), kinds=Flow(1, l2=0.5)
    )
    network = et.KerasNetwork(signature, optimizer=keras.optimizers.SGD(0.0), seed=0, jit_compile=False)
    network.params = [np.full_like(each, each.shape == (66, 32)) for each in network.params]  # No velocity.
    penalty = 0.5 * 66 * 32
    batch = et.Batch(
        {'observation': np.ones((500, 1)), 'noise': np.full((500, 2), 3)}, np.ones((500, 1)), None
    )
    assert network.predict(batch.input)[0] == 3
    assert network.evaluate(batch)['loss'] == pytest.approx(penalty + (1 - 3) ** 2)
    twin = network.clone()
    losses = [network.train(lambda: [batch], 1)['loss'] - penalty for _ in range(2)]
    assert losses == pytest.approx([2, 2], abs=0.4)  # The mean of (1 - z)², for a standard normal z.
    assert losses[0] != losses[1]
    assert twin.train(lambda: [batch], 1)['loss'] - penalty == losses[0]


def test_a_head_that_takes_noise_says_how_to_give_it():
    with pytest.raises(et.UsageError, match='input_noise'):
        et.KerasNetwork(et.NetworkSignature(S((1,)), S((1,)), kinds=Flow(1)))


def test_without_its_class_an_export_predicts_and_the_rest_names_the_class(mixture, tmp_path, monkeypatch):
    mixture.export(tmp_path / 'mixture.onnx')
    state = mixture.get_state()
    for name in ('Mixture', 'MixtureKind'):
        monkeypatch.delitem(HeadDescription._classes, f'tests.contracts.own_heads.{name}')
    predictor = et.load_predictor(tmp_path / 'mixture.onnx')
    np.testing.assert_allclose(predictor.predict([[1]]), mixture.predict([[1]]), atol=1e-4)
    with pytest.raises(et.UsageError, match=r"own_heads.MixtureKind' is not defined"):
        first_actions(predictor, 1.0, 1)
    with pytest.raises(et.UsageError, match=r"own_heads.Mixture' is not defined"):
        network_from_state(state)
    with pytest.raises(et.UsageError, match=r"own_heads.Mixture' is not defined"):
        network_from_state(state, model_fn=et.mlp)


def test_a_class_named_like_a_built_in_one_replaces_nothing():
    class Softmax(et.HeadActivation):
        def activate(self, logits):
            return keras.ops.softmax(logits / 2)

    for activation, expected in [('softmax', [0.1, 0.9]), (Softmax(), [0.25, 0.75])]:
        model_fn = functools.partial(et.mlp, hidden_sizes=(), output_activation=activation)
        network = et.KerasNetwork(et.NetworkSignature(S((1,)), S((2,))), model_fn=model_fn)
        network.params = [np.zeros((1, 2)), np.log([1, 9])]
        for other in (network.clone(), network_from_state(network.get_state())):
            assert other.predict([[0]])[0] == pytest.approx(expected)


def test_a_network_learns_its_kinds_from_its_model():
    signature = et.NetworkSignature(
        S((1,)),
        {'policy': S((2, 1)), 'q': S((3,)), 'value': S((1,)), 'odds': S((3,))},
        target={'policy': S((1,))},
        kinds={'odds': et.CategoricalKind()},
    )
    activations = {'policy': et.ActionCandidates(2), 'value': 'tanh'}
    network = et.KerasNetwork(signature, model_fn=functools.partial(et.mlp, output_activation=activations))
    assert network.signature == signature
    assert signature.heads[1].kind is None
    for other in (network, network_from_state(network.get_state())):
        odds, policy, q, value = (head.kind for head in other.signature.heads)
        assert (type(odds), type(policy)) == (et.CategoricalKind, et.CandidateKind)
        assert isinstance(q, et.ValueKind)
        assert (q.bounds, value.bounds) == (None, (-1, 1))
    assert set(first_actions(network, 1.0, 20)) == set(network.predict([[0]])['policy'].ravel())
