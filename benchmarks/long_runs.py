"""Watches long runs: their memory over 1,000 epochs, and the cost of checkpoints with a 2 GB buffer.

Usage: python benchmarks/long_runs.py [memory] [checkpoints]
"""

import functools
import itertools
import os
import pathlib
import sys
import tempfile
import time
from typing import Any

import gin
import numpy as np
import psutil

import episodic_trainer as et


def memory() -> None:
    """Runs a small cartpole on two workers, with a buffer that is full from about the 20th epoch."""
    gin.clear_config()
    et.load_config(
        ['cartpole'],
        [
            'Experiment.episodes_per_epoch = 4',
            'Experiment.max_steps = 25',
            'Experiment.evaluation_episodes = 2',
            'make_env.max_episode_steps = 50',
            'SupervisedTrainer.n_steps_per_epoch = 100',
            'SupervisedTrainer.replay_buffer_capacity = 3000',
            'Run.n_epochs = 1000',
            'Run.goal = None',
        ],
    )
    sizes = {}

    def weigh(run: et.Run, metrics: dict[str, Any]) -> None:
        if run.epoch in (100, 500, 1000):
            processes = [psutil.Process(), *psutil.Process().children()]
            sizes[run.epoch] = np.array([each.memory_info().rss / 1e6 for each in processes])

    with tempfile.TemporaryDirectory() as folder:
        options = {'workers': 2, 'callbacks': [weigh], 'progress': False}
        et.Experiment().build_run(folder, **options).run()
    gin.clear_config()
    print('Resident MB of the run and its workers')
    for epoch, size in sizes.items():
        print(
            f'  after epoch {epoch:4}: {size.round(1)}, in all {size.sum() / sizes[100].sum():.3f}× the first'
        )


def checkpoints(seconds: float = 120, n_bytes: int = 2 * 10**9) -> None:
    """Trains on a full buffer of 2 GB of frames, of which each epoch replaces 1,000."""
    shape, n_rows = (32, 32, 4), n_bytes // 4096
    frames = np.random.default_rng(0).integers(256, size=(1001, *shape), dtype=np.uint8)
    episode = et.Episode.from_arrays(frames, np.zeros(1000, int), np.ones(1000))
    signature = et.NetworkSignature(et.TensorSignature(shape, np.uint8), et.TensorSignature((1,)))
    trainer = et.SupervisedTrainer(signature, target=et.target_reward, replay_buffer_capacity=n_rows, seed=0)
    for _ in range(-(-n_rows // 1000)):
        trainer.add_episode(episode)
    network = et.KerasNetwork(signature, model_fn=functools.partial(et.mlp, hidden_sizes=(32,)), seed=0)

    with tempfile.TemporaryDirectory() as folder:
        with open(f'{folder}/plain', 'wb') as file:
            start = time.perf_counter()
            for _ in range(n_rows // 1000):
                file.write(frames[:1000])
            os.fsync(file.fileno())
            plain = time.perf_counter() - start
        os.remove(file.name)
        print(f'A plain write of a buffer of {n_bytes / 1e6:,.0f} MB: {plain:.2f} s')
        listings: list[dict[pathlib.Path, int]] = []  # Each is from just before an epoch's save.

        def list_files(*_: Any) -> None:
            files = pathlib.Path(folder, 'checkpoints').rglob('*.*')
            listings.append({each: each.stat().st_size for each in files})

        def build(**options: Any) -> et.Run:
            return et.Run(trainer, network, lambda *_: [episode], folder, progress=False, **options)

        run = build(n_epochs=12, checkpoint_share=1, callbacks=[list_files])
        run.run()
        written = [sum(b[x] for x in b.keys() - a.keys()) for a, b in itertools.pairwise(listings)]
        saves = [metrics['time/save'] for metrics in run.history[1:]]  # Logged with the epoch after.
        for name, part in ('The first checkpoint', slice(1)), ('One an epoch later', slice(1, None)):
            size, duration = np.median(written[part]), np.median(saves[part])
            print(f'  {name}: {size / 1e6:,.1f} MB in {duration:.3f} s, {duration / plain:.3f}× as long')
        print(f'  On disk with two checkpoints: {sum(listings[-1].values()) / n_bytes:.2f}× the buffer')

        marks: list[float] = []

        def stop_in_time(run: et.Run, metrics: dict[str, Any]) -> None:
            marks.append(time.perf_counter())
            list_files()
            if marks[-1] - marks[0] > seconds:
                run.stop()

        listings.clear()
        run = build(n_epochs=10**6, callbacks=[stop_in_time])
        run.run()
        end = time.perf_counter()
    saving = sum(metrics.get('time/save', 0) for metrics in run.history[13:]) + end - marks[-1]
    n_saves = 1 + sum(a != b for a, b in itertools.pairwise(listings))
    print(
        f'Resumed for {end - marks[0]:.0f} s: {n_saves} checkpoints in {len(marks)} epochs took '
        f'{saving / (end - marks[0]):.1%} of the time'
    )


def main() -> None:
    for case in (memory, checkpoints):
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            case()


if __name__ == '__main__':
    main()
