"""Times training steps and single predictions against Keras's own, in the same run.

Usage: python benchmarks/training.py

Both sides use the same layers, a value head (1) and a policy head (4), and Adam. Ours samples from a
buffer with the hierarchy ('solved',), while `fit` gets arrays that are ready in memory. The sides
take turns, and each figure is the median of its rounds, after a round that compiles.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import Work, race

import episodic_trainer as et
from episodic_trainer.networks.lazy import keras

HEADS = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((4,))}


def peer_model(shape: tuple[int, ...], steps_per_execution: int = 1) -> Any:
    inputs = hidden = keras.Input(shape)
    for _ in range(5 if len(shape) == 3 else 0):
        hidden = keras.layers.Conv2D(64, 3, padding='same', activation='relu')(hidden)
    hidden = keras.layers.Flatten()(hidden) if len(shape) == 3 else hidden
    for size in (128,) if len(shape) == 3 else (64, 64):
        hidden = keras.layers.Dense(size, 'relu')(hidden)
    model = keras.Model(
        inputs, {'value': keras.layers.Dense(1)(hidden), 'policy': keras.layers.Dense(4, 'softmax')(hidden)}
    )
    losses = {'value': 'mse', 'policy': 'categorical_crossentropy'}
    model.compile('adam', losses, steps_per_execution=steps_per_execution)
    return model


def compare(
    name: str, shape: tuple[int, ...], model_fn: Any, batch_size: int, n_steps: int, n_calls: int
) -> None:
    rng, n_rows = np.random.default_rng(0), batch_size * n_steps
    inputs = rng.normal(size=(n_rows, *shape)).astype(np.float32)
    actions, rewards = rng.integers(4, size=n_rows), rng.normal(size=n_rows).astype(np.float32)
    targets = {'value': rewards[:, None], 'policy': np.eye(4, dtype=np.float32)[actions]}

    signature = et.NetworkSignature(et.TensorSignature(shape), HEADS)
    trainer = et.SupervisedTrainer(
        signature,
        target={'value': et.target_reward, 'policy': et.target_action},
        batch_size=batch_size,
        n_steps_per_epoch=n_steps,
        replay_buffer_sampling_hierarchy=('solved',),
        seed=0,
    )
    for number, rows in enumerate(np.array_split(np.arange(n_rows), n_rows // 100)):
        steps = inputs[rows], actions[rows], rewards[rows]
        trainer.add_episode(et.Episode.from_arrays(*steps, solved=number % 5 == 0, action_space_size=4))
    network = et.KerasNetwork(
        signature, model_fn=functools.partial(model_fn, output_activation={'policy': 'softmax'}), seed=0
    )
    peers = {'fit': peer_model(shape)}
    if model_fn is et.mlp:
        peers['fit with steps_per_execution=100'] = peer_model(shape, 100)
    assert peers['fit'].count_params() == network.model.count_params()
    fits = {
        k: (functools.partial(model.fit, inputs, targets, batch_size, verbose=0), n_steps)
        for k, model in peers.items()
    }
    race(
        f'{name}, a training step of batch {batch_size}',
        (lambda: trainer.train_epoch(network), n_steps),
        fits,
        7,
    )

    def repeated(predict: Callable[[np.ndarray], Any], count: int, row: np.ndarray = inputs[:1]) -> Work:
        def work() -> None:
            for _ in range(count):
                predict(row)

        return work, count

    peer = {'predict_on_batch': repeated(peers['fit'].predict_on_batch, 300)}
    race(f'{name}, one row', repeated(network.predictor().predict, n_calls), peer, 7)


if __name__ == '__main__':
    compare('MLP 16→64→64', (16,), et.mlp, batch_size=64, n_steps=1000, n_calls=20_000)
    compare(
        '5 convolutions of 64 on 10×10×7, dense 128',
        (10, 10, 7),
        et.convnet,
        batch_size=32,
        n_steps=100,
        n_calls=1000,
    )
