"""What each mask mode does to outputs, losses and gradients, against answers worked by hand."""

import functools

import keras
import numpy as np
import pytest

import episodic_trainer as et

ROW = np.zeros((1, 1), np.float32)


def constant(outputs, mode='loss', activation=None, target=None, **options):
    """Returns a network whose logits are its biases, so that one SGD step of size 1 shows their gradient."""
    is_dict = isinstance(outputs, dict)
    shapes = {k: et.TensorSignature((len(v),)) for k, v in outputs.items()} if is_dict else None
    signature = et.NetworkSignature(
        et.TensorSignature((1,)), shapes or et.TensorSignature((len(outputs),)), mode, target
    )
    model_fn = functools.partial(et.mlp, hidden_sizes=(), output_activation=activation, output_zero_init=True)
    options = {'optimizer': keras.optimizers.SGD(1.0), 'jit_compile': False} | options
    network = et.KerasNetwork(signature, model_fn=model_fn, **options)
    if not is_dict:
        network.params = [network.params[0], np.array(outputs)]
    return network


def step(network, target, mask=None, weight=None):
    """Returns the loss and the gradient of the biases."""
    before = network.params[1]
    batch = et.Batch(np.zeros((len(target), 1)), target, mask, weight)
    evaluated = network.evaluate([batch])['loss']
    loss = network.train(lambda: [batch], 1)['loss']
    assert evaluated == pytest.approx(loss)
    return loss, before - network.params[1]


def test_heads_keep_their_own_losses():
    network = constant(
        {'value': [0], 'policy': [0]}, loss={'value': 'mse', 'policy': keras.losses.MeanAbsoluteError()}
    )
    metrics = network.train(lambda: [(ROW, {'policy': [[2]], 'value': [[3]]}, None)], 1)
    assert metrics == {'loss': 11, 'value/loss': 9, 'policy/loss': 2}


def test_loss_weights_scale_the_total_and_not_the_heads():
    network = constant({'value': [0], 'policy': [0]}, loss_weights={'value': 0.5})
    metrics = network.evaluate([(ROW, {'policy': [[2]], 'value': [[4]]}, None)])
    assert metrics == {'loss': 12, 'value/loss': 16, 'policy/loss': 4}


@pytest.mark.parametrize(
    'loss', [None, 'mse', lambda t, p: (t - p) ** 2, lambda t, p: keras.ops.mean((t - p) ** 2, -1)]
)
def test_a_loss_mask_averages_over_what_is_unmasked(loss):
    network = constant([0, 0], loss=loss, jit_compile=True)
    zeros = network.params
    for target, mask, weight, expected in [
        ([1, 3], [0, 1], 1, (9, [0, -6])),
        ([1, 3], [0, 0], 1, (0, [0, 0])),
        ([1, 3], [1, 1], 0.1, (0.5, [-0.1, -0.3])),
        ([1, 3], [3, 1], 1, (3, [-1.5, -1.5])),
        ([1, np.nan], [1, 0], 1, (1, [-2, 0])),
    ]:
        network.params = zeros
        value, gradient = step(network, [target], [mask], [weight])
        assert (value, gradient.tolist()) == (pytest.approx(expected[0]), pytest.approx(expected[1]))


def test_a_masked_element_cannot_poison_a_users_loss():
    network = constant([1, 1], loss=lambda target, output: (keras.ops.log(target) - output) ** 2)
    loss, gradient = step(network, [[1, -5]], [[1, 0]])
    assert (loss, gradient.tolist()) == (1, [2, 0])


@pytest.mark.parametrize(
    ('activation', 'loss'),
    [
        ('softmax', None),
        ('softmax', 'categorical_crossentropy'),
        ('softmax', keras.losses.CategoricalCrossentropy(from_logits=True)),
        (None, keras.losses.CategoricalCrossentropy(from_logits=True)),
    ],
)
def test_illegal_moves_leave_the_cross_entropy(activation, loss):
    network = constant([0, 0, 5], 'legal', activation, loss=loss)
    start = network.params
    for dtype in (bool, np.int8, np.float64):
        network.params = start
        value, gradient = step(network, [[1, 0, 0]], np.array([[1, 2, 0]], dtype))
        assert (value, gradient.tolist()) == (pytest.approx(0.6931, abs=1e-4), pytest.approx([-0.5, 0.5, 0]))
    network.params = start
    assert step(network, [[0.5, 0, 0.5]], [[1, 1, 0]])[0] == pytest.approx(0.3466, abs=1e-4)
    network.params = start
    assert step(network, [[1, 0, 0]] * 2, [[1, 1, 0], [0, 0, 0]])[0] == pytest.approx(0.6931, abs=1e-4)


def test_illegal_elements_leave_an_elementwise_loss():
    loss, gradient = step(constant([0, 0], 'legal'), [[2, 7]], [[1, 0]])
    assert (loss, gradient.tolist()) == (4, [-4, 0])


def test_an_add_mask_is_added_in_training_and_in_predictions():
    network = constant([0, 0], 'add')
    for model in (network, network.predictor()):
        assert model.predict(ROW, [[2, -3]]).tolist() == [[2, -3]]
        assert model.predict(ROW).tolist() == [[0, 0]]
    loss, gradient = step(network, [[3, -3]], [[2, -3]])
    assert (loss, gradient.tolist()) == (0.5, [-1, 0])


def test_very_low_logits_still_beat_illegal_moves():
    network = constant([-200, -200, 0], 'legal', 'softmax')
    for model in (network, network.predictor()):
        np.testing.assert_allclose(model.predict(ROW, [[1, 1, 0]]), [[0.5, 0.5, 0]], atol=1e-6)
        assert np.isfinite(model.predict(ROW, [[0, 0, 0]])).all()


def test_cross_entropy_is_computed_from_logits():
    assert step(constant([-200, 0], activation='softmax'), [[1, 0]])[0] == pytest.approx(200)
    for loss in (None, 'binary_crossentropy'):
        assert step(constant([-200, 9], activation='sigmoid', loss=loss), [[1, 0]], [[1, 0]])[
            0
        ] == pytest.approx(200)


@pytest.mark.parametrize('loss', [None, 'categorical_crossentropy', 'kl_divergence'])
def test_a_coupled_loss_needs_a_mask_that_is_constant_in_each_row(loss):
    network = constant([0, 0], activation='softmax', loss=loss)
    with pytest.raises(et.UsageError, match="'legal'"):
        step(network, [[1, 0]], [[1, 0]])
    assert step(network, [[1, 0], [np.nan, 3]], [[1, 1], [0, 0]])[0] == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.parametrize('loss', [None, 'sparse_categorical_crossentropy'])
def test_integer_labels(loss):
    network = constant([0, 0, 5], 'legal', 'softmax', et.TensorSignature((), np.int32), loss=loss)
    assert step(network, [1, 2], [[1, 1, 0]] * 2)[0] == pytest.approx(
        np.log(2)
    )  # The second label is illegal.
    with pytest.raises(et.UsageError, match='label .* is 3'):
        step(network, [3])


def test_metrics_obey_the_masks():
    network = constant(
        {'q': [0, 0], 'p': [0, 0, 0]},
        {'p': 'legal'},
        {'p': 'softmax'},
        metrics={'q': ['mae'], 'p': 'accuracy'},
    )
    target = {'q': [[1, 50], [3, 50], [50, 50]], 'p': [[0, 0, 1], [0, 1, 0], [0, 0, 1]]}
    mask = {'q': [[1, 0], [1, 0], [0, 0]], 'p': [[0, 0, 1], [0, 1, 0], [0, 0, 0]]}
    empty = {'q': np.zeros((3, 2)), 'p': np.zeros((3, 3))}
    metrics = network.evaluate([(np.zeros((3, 1)), target, mask), (np.zeros((3, 1)), target, empty)])
    assert (metrics['q/mae'], metrics['p/accuracy'], metrics['q/loss']) == (2, 1, 2.5)


def test_each_epoch_reports_its_own_loss():
    network = constant([0], optimizer=keras.optimizers.SGD(0.0))
    assert [network.train(lambda t=target: [(ROW, [[t]], None)] * 4, 4)['loss'] for target in (1, 3)] == [
        1,
        9,
    ]


def test_the_add_mask_layer_by_itself():
    head, mask = np.array([[1.0, 2.0]]), np.array([[0.0, -3.0]])
    results = {mode: np.array(et.AddMask(mode)([head, mask])).tolist() for mode in ('loss', 'legal', 'add')}
    assert results == {'loss': [[1, 2]], 'legal': [[-1e9, 2]], 'add': [[1, -1]]}


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'loss': 'hubre'}, "Did you mean 'huber'"),
        ({'loss': lambda t, p: keras.ops.mean(t - p, 0)}, 'for each row'),
        (
            {'loss': keras.losses.CategoricalCrossentropy(label_smoothing=0.1), 'mode': 'legal'},
            'illegal moves',
        ),
        ({'metrics': [keras.metrics.AUC(multi_label=True, num_labels=5)]}, "metric 'auc.* does not work"),
        ({'activation': 'softmx'}, "Did you mean 'softmax'"),
        ({'optimizer': 'adamm'}, "Did you mean 'adam'"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(et.UsageError, match=message):
        constant([0, 0], **options)


def test_a_sigmoid_head_refuses_targets_that_are_not_probabilities():
    with pytest.raises(et.UsageError, match='from 0 to 1'):
        step(constant([0], activation='sigmoid'), [[7]])


@pytest.mark.parametrize(
    ('activation', 'loss', 'expected'),
    [
        (None, lambda t, p: keras.ops.sum((t - p) ** 2, -1), 1),
        (None, lambda t, p: -keras.ops.sum(t * keras.ops.log_softmax(p), -1), np.log(2)),
        ('softmax', lambda t, p: -keras.ops.sum(t * keras.ops.log(p), -1), np.log(2)),
        ('softmax', lambda t, p: -t * keras.ops.log(p), np.log(2) / 2),
    ],
)
def test_illegal_elements_leave_a_users_own_loss(activation, loss, expected):
    value, gradient = step(constant([0, 0, 5], 'legal', activation, loss=loss), [[1, 0, 0]], [[1, 1, 0]])
    assert (value, gradient[0] < 0, gradient[2]) == (pytest.approx(expected), True, 0)


def test_a_mask_follows_the_target_where_the_output_has_a_like_sized_axis():
    signature = et.NetworkSignature(
        et.TensorSignature((1,)), et.TensorSignature((2, 2)), target=et.TensorSignature((2,))
    )
    model_fn = functools.partial(et.mlp, hidden_sizes=(), output_zero_init=True)
    network = et.KerasNetwork(
        signature,
        model_fn=model_fn,
        loss=lambda t, p: (t - p[:, 0]) ** 2,
        optimizer=keras.optimizers.SGD(1.0),
    )
    assert step(network, [[5, 1]], [[0, 1]])[1].tolist() == [0, -2, 0, 0]


def test_metrics_of_one_name_are_all_reported():
    network = constant([0], metrics=[lambda t, p: t, lambda t, p: -t])
    assert sorted(network.evaluate([(ROW, [[3]], None)]).values()) == [-3, 3, 9]
