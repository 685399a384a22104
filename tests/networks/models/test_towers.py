import functools

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks.models.towers import towers

ONE = et.TensorSignature((1,))
SIGNATURE = et.NetworkSignature(ONE, {'a': ONE, 'b': {'x': et.TensorSignature((2,))}, 'c': ONE})


def test_the_loss_of_one_tower_leaves_the_other_alone():
    small = functools.partial(et.mlp, hidden_sizes=(8,))
    model_fns = {('c', 'a'): small, 'b': functools.partial(small, output_activation='softmax')}
    model_fn = functools.partial(towers, model_fns=model_fns)
    network, inputs = (
        et.KerasNetwork(SIGNATURE, model_fn=model_fn, seed=0, jit_compile=False),
        np.ones((1, 1)),
    )
    before = network.predict(inputs)
    network.train(lambda: [(inputs, {'a': 9 * inputs, 'b': {'x': None}, 'c': None})], 1)
    after = network.predict(inputs)
    assert after['a'] > before['a'] and after['c'] != before['c']
    assert (after['b']['x'] == before['b']['x']).all() and after['b']['x'].sum() == pytest.approx(1)


def test_every_head_needs_one_tower():
    with pytest.raises(et.UsageError, match='each key of the output once'):
        towers(SIGNATURE, {'a': et.mlp, ('a', 'b'): et.mlp})
