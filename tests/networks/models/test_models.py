import collections
import functools
import pickle

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.networks.saved_network import network_from_state

Pair = collections.namedtuple('Pair', 'vector choice')
S = et.TensorSignature


@pytest.mark.parametrize(
    ('model_fn', 'image'),
    [
        (et.mlp, (4, 3)),
        (functools.partial(et.convnet, n_layers=2, n_filters=8), (5, 4, 2)),
        (functools.partial(et.convnet, n_layers=1, n_filters=8), (84, 84, 1)),
        (functools.partial(et.resnet, n_blocks=1, n_filters=8), (5, 4, 2)),
    ],
)
def test_each_head_learns_from_its_own_kind_of_input(model_fn, image):
    signature = et.NetworkSignature(
        {'rest': Pair(S((2,), np.float64), S((), np.int64, 3)), 'image': S(image, np.uint8)},
        {'z': (S((1,)), S(())), 'a': S((3,))},
    )
    rng = np.random.default_rng(0)

    def batch():
        bright, vector, choice = rng.integers(2, size=16), rng.normal(size=(16, 2)), rng.integers(3, size=16)
        pixels = (
            np.ones((16, *image), np.uint8)
            * bright.reshape(-1, *[1] * len(image))
            * (255 if image[0] > 50 else 1)
        )
        return (
            {'image': pixels, 'rest': [vector, choice]},
            {'a': np.eye(3)[choice], 'z': [bright[:, None], vector[:, 1]]},
            None,
        )

    model_fn = functools.partial(model_fn, output_activation={'a': 'softmax'})
    network = et.KerasNetwork(signature, model_fn=model_fn, optimizer=keras.optimizers.Adam(0.004), seed=0)
    network.train(lambda: iter(batch, None), 200)
    inputs, target, _ = batch()
    metrics = network.evaluate([(inputs, target, None)])
    assert set(metrics) == {'loss', 'a/loss', 'z/0/loss', 'z/1/loss'}
    assert max(metrics['a/loss'], metrics['z/0/loss'] * 4, metrics['z/1/loss']) < 0.2
    expected = network.predict(inputs)
    predictor = pickle.loads(pickle.dumps(network.predictor()))
    assert predictor.runtime == 'litert'
    for other in (predictor, network_from_state(network.get_state())):
        pytree.tree_map(
            functools.partial(np.testing.assert_allclose, atol=1e-4), other.predict(inputs), expected
        )


def test_a_spatial_head_works_cell_by_cell_and_sees_the_vector():
    signature = et.NetworkSignature((S((9, 9)), S((1,))), {'cells': S((9, 9)), 'value': S((1,))})
    network = et.KerasNetwork(signature, model_fn=functools.partial(et.convnet, n_layers=1), seed=0)
    boards = np.zeros((3, 9, 9))
    boards[0, 2, 2] = boards[1, 3, 5] = boards[2, 2, 2] = 1
    cells = network.predict((boards, [[0], [0], [1]]))['cells']
    np.testing.assert_allclose(cells[0, 1:4, 1:4], cells[1, 2:5, 4:7], atol=1e-6)
    assert cells[0].any()
    assert not np.allclose(cells[0], cells[2])


def test_resnet_takes_vectors_and_convnet_says_that_it_does_not():
    signature = et.NetworkSignature(S((4,)), S((1,)))
    assert et.KerasNetwork(signature, model_fn=et.resnet, seed=0).predict(np.eye(4)).std() > 0
    with pytest.raises(et.UsageError, match='Use mlp'):
        et.KerasNetwork(signature, model_fn=et.convnet)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(3, 'softmax')

    def call(self, inputs):
        return self.dense(inputs)


def functional(_):
    inputs = keras.Input((1,))
    return keras.Model(inputs, keras.layers.Softmax()(keras.layers.Dense(3)(inputs)))


def masked_by_hand(_):
    inputs, mask = keras.Input((1,)), keras.Input((3,))
    return keras.Model(
        (inputs, mask), keras.ops.softmax(et.AddMask('legal')([keras.layers.Dense(3)(inputs), mask]))
    )


@pytest.mark.parametrize('model_fn', [functional, masked_by_hand, lambda _: Subclassed()])
def test_a_users_own_softmax_is_masked_and_trained_from_its_logits(model_fn):
    network = et.KerasNetwork(et.NetworkSignature(S((1,)), S((3,)), 'legal'), model_fn=model_fn)
    network.params = [np.zeros((1, 3)), [-200, -400, 0]]
    for model in (network, network.predictor()):
        np.testing.assert_allclose(model.predict([[0]], [[1, 1, 0]]), [[1, 0, 0]], atol=1e-6)
    assert network.train(lambda: [([[0]], [[0, 1, 0]], [[1, 1, 0]])], 1)['loss'] == pytest.approx(200)


def test_a_users_own_sigmoid_gets_binary_cross_entropy():
    network = et.KerasNetwork(
        et.NetworkSignature(S((1,)), S((2,))),
        model_fn=lambda _: keras.Sequential([keras.layers.Dense(2, 'sigmoid')]),
    )
    assert network.evaluate([([[0]], [[1, 1]], None)])['loss'] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ('layer', 'mode', 'message'),
    [
        (keras.layers.Dense(2), 'loss', r'\(2,\), but the signature says \(3,\)'),
        (keras.layers.Dense(3, 'tanh'), 'add', 'before its activation'),
    ],
)
def test_a_model_that_does_not_fit_is_refused(layer, mode, message):
    inputs = keras.Input((1,))
    with pytest.raises(et.UsageError, match=message):
        et.KerasNetwork(
            et.NetworkSignature(S((1,)), S((3,)), mode), model_fn=lambda _: keras.Model(inputs, layer(inputs))
        )


def test_the_model_takes_inputs_and_masks():
    signature = et.NetworkSignature(S((2,)), {'p': S((2,)), 'v': S((1,))}, {'p': 'legal'})
    network = et.KerasNetwork(
        signature, model_fn=functools.partial(et.mlp, output_activation={'p': 'softmax'})
    )
    outputs = network.model((np.ones((1, 2)), {'p': np.array([[False, True]]), 'v': np.ones((1, 1))}))
    assert np.array(outputs['p']).tolist() == [[0, 1]]


def recurrent_signature(size):
    return et.NetworkSignature(
        {'observation': S((2,)), 'state': S((size,))}, {'value': S((1,)), 'state': S((size,))}
    )


@pytest.mark.parametrize('cell', ['gru', 'lstm'])
def test_training_on_windows_sees_what_acting_step_by_step_sees(cell):
    network = et.KerasNetwork(
        recurrent_signature(6), model_fn=functools.partial(et.recurrent, cell=cell), seed=0
    )
    rng = np.random.default_rng(0)
    observations, targets, first = (
        rng.normal(size=(3, 4, 2)),
        rng.normal(size=(3, 4, 1)),
        rng.normal(size=(3, 6)),
    )
    valid = np.array([[1, 1, 1, 1], [0, 1, 1, 1], [1, 0, 0, 0]], bool)
    predictor, state, errors = network.predictor(), first, []
    assert predictor.runtime == 'litert'
    for t in range(4):
        outputs = predictor.predict({'observation': observations[:, t], 'state': state})
        state = outputs['state']
        errors += ((outputs['value'] - targets[:, t]) ** 2)[valid[:, t]].tolist()
    observations[2, 1:], targets[~valid] = 99, np.nan  # The padding's content is of no account.
    batch = et.Batch(
        {'observation': observations, 'state': first}, {'value': targets, 'state': None}, None, valid=valid
    )
    assert network.evaluate([batch])['loss'] == pytest.approx(np.mean(errors), rel=1e-4)
    assert network.train(lambda: [batch], 1)['loss'] == pytest.approx(np.mean(errors), rel=1e-4)
    assert network.n_compilations == 1


def test_recurrent_says_what_signature_it_needs():
    with pytest.raises(et.UsageError, match="'state'"):
        et.KerasNetwork(et.NetworkSignature(S((2,)), S((1,))), model_fn=et.recurrent)


def test_ensemble_members_agree_on_their_data_and_differ_away_from_it():
    network = et.KerasNetwork(
        et.NetworkSignature(S((1,)), S((3, 1))),
        model_fn=functools.partial(et.ensemble, member_fn=functools.partial(et.mlp, hidden_sizes=(32,))),
        optimizer=keras.optimizers.Adam(0.01),
        seed=0,
    )
    inputs = np.linspace(-1, 1, 32)[:, None]
    mask = np.random.default_rng(0).random((32, 3, 1)) < 0.7
    target = np.where(mask, inputs[:, None] ** 2, np.nan)
    network.train(lambda: [(inputs, target, mask)] * 500, 500)
    mean, spread = et.ensemble_statistics(network.predictor().predict([[0.5], [10]]))
    assert mean[0, 0] == pytest.approx(0.25, abs=0.03)
    assert spread[1, 0] > 10 * spread[0, 0]


def test_an_activation_behind_a_reshape_is_not_masked_after_the_fact():
    model = keras.Sequential([keras.layers.Dense(3, 'softmax'), keras.layers.Reshape((3, 1))])
    with pytest.raises(et.UsageError, match='before its activation'):
        et.KerasNetwork(et.NetworkSignature(S((1,)), S((3, 1)), 'legal'), model_fn=model)


def test_pooling_reads_a_picture_the_same_anywhere_but_for_its_coordinates(tmp_path):
    model_fn = functools.partial(et.convnet, n_layers=2, n_filters=4, hidden_sizes=(), pooling=True)
    network = et.KerasNetwork(
        et.NetworkSignature(S((48, 48, 1), 'uint8'), S((3,))), model_fn=model_fn, seed=0
    )
    pictures = np.zeros((2, 48, 48, 1), np.uint8)
    pictures[0, 16:20, 16:20] = pictures[1, 24:28, 28:32] = 255
    placed = network.predict(pictures)
    assert network.predict(0 * pictures).any()  # The coordinates are all that there is to see.
    np.testing.assert_allclose(network.predictor().predict(pictures), placed, atol=1e-5)
    assert network._freezer._template is not None  # Or Q-learning would convert the model at every draw.

    network.params = [
        x * (np.arange(6) < 4)[:, None] if x.shape[-2:] == (6, 4) else x for x in network.params
    ]
    network.save(tmp_path / 'network')
    first, second = et.load_network(tmp_path / 'network').predict(pictures)
    np.testing.assert_allclose(first, second, atol=1e-6)
    assert first.any()
