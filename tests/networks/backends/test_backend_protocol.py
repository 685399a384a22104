"""The seam between a network and its framework."""

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows

S = et.TensorSignature


def python_scan(step, state, sequences, n_outputs):
    history = []
    for t in range(sequences[0].shape[1]):
        state, outputs = step(state, [each[:, t] for each in sequences])
        history.append(outputs)
    return [keras.ops.stack([outputs[index] for outputs in history], 1) for index in range(n_outputs)]


def test_the_objective_gives_the_same_loss_without_the_back_end():
    signature = et.NetworkSignature({'seen': S((2,)), 'state': S((4,))}, {'state': S((4,)), 'value': S((1,))})
    network = et.KerasNetwork(signature, model_fn=et.recurrent, seed=0)
    rng = np.random.default_rng(0)
    seen, state, value = (rng.normal(size=shape).astype('f') for shape in [(3, 5, 2), (3, 4), (3, 5, 1)])
    valid = rng.random((3, 5)) < 0.7
    rows = Rows([seen, state], [None, value], [None, None], [None, None], valid)
    tensors = pytree.tree_map(keras.ops.convert_to_tensor, rows)
    loss, _, _ = network._objective.training_loss(tensors, python_scan)
    batch = et.Batch({'seen': seen, 'state': state}, {'state': None, 'value': value}, None, valid=valid)
    assert float(loss) == pytest.approx(network.evaluate([batch])['loss'], rel=1e-5)


def test_a_framework_without_a_back_end_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, 'backend', lambda: 'torch')
    with pytest.raises(et.UsageError, match="KERAS_BACKEND=tensorflow or jax, not 'torch'"):
        et.KerasNetwork(et.NetworkSignature(S((1,)), S((1,))))
