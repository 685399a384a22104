"""Times training steps and single predictions against Keras's own and against JAX, in the same run.

Usage: python benchmarks/training.py [mlp] [conv]

All sides use the same layers, a value head (1) and a policy head (4), and Adam. Ours samples from a
buffer with the hierarchy ('solved',) and JAX from a flat one, while `fit` gets arrays that are ready in
memory. The sides take turns, and each figure is the median of its rounds, after a round that compiles.

It runs on each of Keras's back ends in turn, or on the one that KERAS_BACKEND names. `fit` is on the same
back end, in float32. Our convolutions have precision='auto', and the title says what that chose.

The JAX peer runs in benchmarks/.peers/jax, which is set up on first use. To use an environment that you have,
set JAX_PYTHON to its interpreter.
"""

import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from peer_setup import peer_python
from timing import Work, race

import episodic_trainer as et
from episodic_trainer.networks.lazy_keras import keras

HERE = pathlib.Path(__file__).parent
HEADS = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((4,))}
ROUNDS = 5


class Case(NamedTuple):
    title: str
    shape: tuple[int, ...]
    model_fn: Any
    batch_size: int
    n_steps: int
    n_predictions: int
    precision: str | None = None


CASES = {
    'mlp': Case('MLP 16→64→64', (16,), et.mlp, 64, 1000, 20_000),
    'conv': Case(
        '5 convolutions of 64 on 10×10×7, dense 128', (10, 10, 7), et.convnet, 32, 100, 1000, 'auto'
    ),
}


def keras_model(shape: tuple[int, ...], steps_per_execution: int = 1) -> Any:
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


@contextlib.contextmanager
def jax_epochs(case: Case, rows: dict[str, np.ndarray], n_weights: int) -> Iterator[Callable[[], None]]:
    """Starts the JAX process, and yields a function that has it train for an epoch."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := pathlib.Path(folder, 'rows.npz'), **rows)
        command = [
            peer_python('jax'),
            HERE / 'peers' / 'jax_training.py',
            path,
            case.batch_size,
            case.n_steps,
        ]
        pipes = {'stdin': subprocess.PIPE, 'stdout': subprocess.PIPE}
        with subprocess.Popen([*map(str, command)], **pipes, text=True) as process:

            def epoch() -> None:
                print(file=process.stdin, flush=True)
                loss, its_weights = map(float, process.stdout.readline().split())
                assert np.isfinite(loss) and its_weights == n_weights

            yield epoch


def repeated(function: Callable[[Any], Any], argument: Any, count: int) -> Work:
    def work() -> None:
        for _ in range(count):
            function(argument)

    return work, count


def compare(case: Case) -> None:
    rng, n_rows = np.random.default_rng(0), case.batch_size * case.n_steps
    inputs = rng.normal(size=(n_rows, *case.shape)).astype(np.float32)
    actions, rewards = rng.integers(4, size=n_rows), rng.normal(size=n_rows).astype(np.float32)
    targets = {'value': rewards[:, None], 'policy': np.eye(4, dtype=np.float32)[actions]}

    signature = et.NetworkSignature(et.TensorSignature(case.shape), HEADS)
    trainer = et.SupervisedTrainer(
        signature,
        target={'value': et.target_reward, 'policy': et.target_action},
        batch_size=case.batch_size,
        n_steps_per_epoch=case.n_steps,
        replay_buffer_sampling_hierarchy=('solved',),
        seed=0,
    )
    for number, rows in enumerate(np.array_split(np.arange(n_rows), n_rows // 100)):
        steps = inputs[rows], actions[rows], rewards[rows]
        trainer.add_episode(et.Episode.from_arrays(*steps, solved=number % 5 == 0, action_space_size=4))
    model_fn = functools.partial(case.model_fn, output_activation={'policy': 'softmax'})
    network = et.KerasNetwork(signature, model_fn=model_fn, seed=0, precision=case.precision)
    model = keras_model(case.shape)
    trainer.train_epoch(network)
    assert model.count_params() == network.model.count_params()

    def fit(model: Any) -> Callable[[], Any]:
        return functools.partial(model.fit, inputs, targets, case.batch_size, verbose=0)

    with contextlib.ExitStack() as stack:
        epochs = {'fit': fit(model)}
        if case.model_fn is et.mlp:
            epochs['fit with steps_per_execution=100'] = fit(keras_model(case.shape, 100))
            epochs['JAX lax.scan with Flashbax and Optax'] = stack.enter_context(
                jax_epochs(case, {'input': inputs, **targets}, model.count_params())
            )
        race(
            f'{case.title}, a training step of batch {case.batch_size} in {network.dtype_policy}',
            (lambda: trainer.train_epoch(network), case.n_steps),
            {name: (epoch, case.n_steps) for name, epoch in epochs.items()},
            ROUNDS,
        )
    race(
        f'{case.title}, one row',
        repeated(network.predictor().predict, inputs[:1], case.n_predictions),
        {'predict_on_batch': repeated(model.predict_on_batch, inputs[:1], 300)},
        ROUNDS,
    )


def main(names: Sequence[str] = tuple(CASES)) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f'There is no case {unknown.pop()!r}. Choose from: {", ".join(CASES)}.')
    if backend := os.environ.get('KERAS_BACKEND'):
        print(f'On {backend}:', flush=True)
        for name in names:
            compare(CASES[name])
        return
    for backend in ('tensorflow', 'jax'):
        subprocess.run(
            [sys.executable, __file__, *names], env=os.environ | {'KERAS_BACKEND': backend}, check=True
        )


if __name__ == '__main__':
    main(sys.argv[1:] or tuple(CASES))
