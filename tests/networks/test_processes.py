"""Networks that are built in loops, in threads and before a fork."""

import concurrent.futures
import functools
import gc
import multiprocessing
import random
import weakref

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.support import tensorflow_private

SIGNATURE = et.NetworkSignature(et.TensorSignature((4,)), et.TensorSignature((1,)))
X, Y = (np.random.default_rng(0).normal(size=(8, size)).astype('f') for size in (4, 1))


@pytest.mark.tensorflow_only
def test_like_networks_share_one_compilation_and_nothing_else():
    def trained(seed, jit_compile, weight=1.0):
        model_fn = functools.partial(et.mlp, hidden_sizes=(7,))
        options = {'optimizer': 'sgd', 'loss_weights': weight, 'jit_compile': jit_compile}
        network = et.KerasNetwork(SIGNATURE, model_fn=model_fn, seed=seed, **options)
        network.train(lambda: [(X, Y)] * 2, 2)
        return network

    kernel = weakref.ref(trained(0, True).model.weights[0].value.handle)
    n_compiled = len(tensorflow_private._compiled)
    gc.collect()
    assert kernel() is None
    for weight, n_new in (1.0, 0), (3.0, 1):
        for ours, plain in zip(
            trained(1, True, weight).params, trained(1, False, weight).params, strict=True
        ):
            np.testing.assert_allclose(ours, plain, atol=1e-6)
        assert len(tensorflow_private._compiled) == n_compiled + n_new


@pytest.mark.tensorflow_only
def test_networks_that_differ_in_one_detail_never_run_each_others_program():
    def trained(scale=1.0, seed=0, frozen=0, power=2, decay=0.5, nesterov=False):
        def dense(size):
            return keras.layers.Dense(size, kernel_initializer=keras.initializers.RandomNormal(seed=0))

        layers = [
            dense(3),
            dense(3),
            dense(3),
            keras.layers.Rescaling(scale),
            keras.layers.Dropout(0.5, seed=seed),
        ]
        layers[frozen + 1].trainable = False
        model = keras.Sequential([keras.Input((4,)), *layers, dense(1)])
        rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, decay)
        network = et.KerasNetwork(
            SIGNATURE,
            model_fn=lambda _: model,
            optimizer=keras.optimizers.SGD(rate, 0.9, nesterov),
            loss=lambda target, output: (target - output) ** power,
            jit_compile=True,
        )
        network.train(lambda: [(X, Y)] * 2, 2)
        return np.hstack([each.ravel() for each in network.params])

    first = trained()
    changes = {'scale': 2.0, 'seed': 1, 'frozen': 1, 'power': 4, 'decay': 0.9, 'nesterov': True}
    for name, value in changes.items():
        assert not np.array_equal(trained(**{name: value}), first), name


def test_other_threads_do_not_disturb_a_seed():
    def model_fn(signature):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: (random.seed(), keras.initializers.GlorotUniform())).result()
        return et.mlp(signature)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        together = list(
            pool.map(lambda fn: et.KerasNetwork(SIGNATURE, model_fn=fn, seed=3), [model_fn, et.mlp] * 2)
        )
    alone = et.KerasNetwork(SIGNATURE, seed=3)
    assert all(all(map(np.array_equal, each.params, alone.params)) for each in together)


@pytest.mark.filterwarnings('ignore:.*fork.*')
def test_a_forked_child_gets_an_error_but_can_use_a_predictor():
    network = et.KerasNetwork(SIGNATURE, seed=0)
    expected, predictor = network.predict(X), network.predictor()

    def in_child():
        np.testing.assert_allclose(predictor.predict(X), expected, atol=1e-5)
        calls = [lambda: network.predict(X), lambda: network.train(lambda: [(X, Y)], 1), network.clone]
        for call in [*calls, network.predictor, lambda: et.KerasNetwork(SIGNATURE)]:
            with pytest.raises(et.UsageError, match='spawn'):
                call()

    child = multiprocessing.get_context('fork').Process(target=in_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
