"""The listed forms of Keras's losses against what trying them finds, and what follows from a form."""

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks.objective.loss_forms import declared_form
from tests.networks.objective.test_masks import constant, step

LABEL = et.TensorSignature((), np.int32)
NAMES = """
    BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy CategoricalFocalCrossentropy
    CategoricalHinge CosineSimilarity Hinge Huber KLDivergence LogCosh MeanAbsoluteError
    MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogarithmicError Poisson SquaredHinge
"""


@pytest.mark.filterwarnings('ignore:In loss categorical')
@pytest.mark.parametrize('name', NAMES.split())
def test_a_loss_is_listed_as_elementwise_if_it_is_the_mean_of_its_elements(name):
    loss = getattr(keras.losses, name)(reduction=None)
    target, output = np.random.default_rng(0).uniform(0.1, 0.9, (2, 5, 3)).astype(np.float32)
    elements = np.array(loss(target[..., None], output[..., None]))
    assert declared_form(loss).is_elementwise == np.allclose(loss(target, output), elements.mean(-1), 1e-4)


def test_a_subclass_of_a_keras_loss_is_tried_and_not_taken_for_its_parent():
    class MeanSquaredError(keras.losses.MeanSquaredError):
        def call(self, target, output):
            return keras.ops.max((target - output) ** 2, -1)

    assert step(constant([0, 0], loss=MeanSquaredError()), [[1, 3]])[0] == 9


@pytest.mark.parametrize(
    'name',
    [
        'SparseCategoricalCrossentropy',
        'SparseCategoricalFocalCrossentropy',
        'CategoricalGeneralizedCrossEntropy',
    ],
)
def test_the_losses_on_labels_are_listed(name):
    assert declared_form(getattr(keras.losses, name)()).reads_labels


def own_cross_entropy(target, output):
    return keras.losses.sparse_categorical_crossentropy(target, output, from_logits=True)


@pytest.mark.parametrize(
    'loss', [keras.losses.SparseCategoricalCrossentropy(from_logits=True), own_cross_entropy]
)
def test_labels_of_a_linear_head_are_checked_whatever_the_loss_is_called(loss):
    network = constant([0, 0, 0], target=LABEL, loss=loss)
    assert step(network, [2])[0] == pytest.approx(np.log(3))
    with pytest.raises(et.UsageError, match='label .* is 3'):
        step(network, [3])


def test_a_number_is_not_taken_for_a_label_because_of_the_name_of_its_loss():
    def sparse_reward_loss(target, output):
        return keras.ops.mean((target[:, None] - output) ** 2, -1)

    network = constant([0, 0], target=et.TensorSignature(()), loss=sparse_reward_loss)
    assert step(network, [7.5])[0] == 7.5**2


@pytest.mark.parametrize(('loss', 'expected'), [('cosine_similarity', -0.6), ('categorical_hinge', 0)])
def test_illegal_elements_of_a_linear_head_leave_a_coupled_loss(loss, expected):
    logits = [3, 4, 9] if loss == 'cosine_similarity' else [1, -4, 9]
    network = constant(logits, 'legal', loss=loss)
    assert step(network, [[1, 0, 0]], [[1, 1, 0]])[0] == pytest.approx(expected)


def test_keras_says_which_way_its_metrics_are_better():
    def own(target, output):
        return target

    metrics = {
        'q': ['mae', keras.metrics.CosineSimilarity(name='angle'), keras.losses.Huber(name='robust'), own],
        'p': ['accuracy', keras.metrics.KLDivergence(name='kl')],
    }
    network = constant({'q': [0, 0], 'p': [0, 0]}, activation={'p': 'softmax'}, metrics=metrics)
    assert network.metric_directions() == {
        'q/mae': 'min',
        'q/angle': 'max',
        'q/robust': 'min',
        'p/accuracy': 'max',
        'p/kl': 'min',
    }
