"""Trains `offline` and d3rlpy on the same recorded episodes for the same CPU time, and prints their scores.

Usage: python benchmarks/offline.py [DATASET ...] [--seeds N ...] [--seconds S] [--sides ours d3rlpy]

A seed sets the data and the training. A score is the mean return of the final network from 100 new starts,
which are the same for all. Nobody sees the environment before that. The clock counts reading the data,
compiling and learning, on one core, and leaves out imports.
"""

import argparse
import json
import os
import pathlib
import subprocess
import tempfile
import time
from typing import Any

import gin
import numpy as np
from learning import command
from peer_setup import HERE, peer_python
from peers.offline_task import ENVS, record, score

import episodic_trainer as et
from episodic_trainer.networks.lazy_keras import keras


@gin.configurable
class CpuLimit(et.Callback):
    """Stops a run once another epoch would take it past the process's CPU time `end`."""

    def __init__(self, end: float) -> None:
        self._end, self._latest = end, time.process_time()

    def on_epoch(self, run: et.Run, metrics: dict[str, Any]) -> None:
        before, self._latest = self._latest, time.process_time()
        if 2 * self._latest - before > self._end:
            run.stop()


def ours(path: pathlib.Path, env_id: str, seed: int, seconds: float) -> dict[str, Any]:
    keras.ops.zeros(1)  # Imports TensorFlow and Keras before the clock starts.
    folder, start = str(path.with_name('run')), time.process_time()
    bindings = 'Run.progress=False', 'Run.callbacks=[@CpuLimit()]', f'CpuLimit.end={start + seconds}'
    flags = '--data', str(path), '--seed', str(seed), '--output_dir', folder, '--epochs', '100000'
    command('train', 'offline', *flags, *(f'--gin_param={each}' for each in bindings))
    used, network = time.process_time() - start, et.load_network(folder)
    predictor = network.predictor()
    kind = next(head.kind for head in predictor.signature.heads if head.path == 'policy')
    result = score(env_id, lambda observations: map(kind.mode, predictor.predict(observations)['policy']))
    return {f'`offline`, in {used:.0f} s': {'score': result, 'steps': network.n_steps}}


def d3rlpy(path: pathlib.Path, env_id: str, seed: int, seconds: float) -> dict[str, Any]:
    arguments = peer_python('d3rlpy'), HERE / 'peers' / 'd3rlpy_learning.py', path, env_id, seed, seconds
    output = subprocess.run([*map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    sides = {'ours': ours, 'd3rlpy': d3rlpy}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('datasets', nargs='*', default=ENVS, metavar='DATASET', help=f'default: {[*ENVS]}')
    parser.add_argument('--seeds', nargs='+', type=int, default=[0, 1, 2], metavar='N')
    parser.add_argument('--seconds', type=float, default=60, help='of CPU time for each run')
    parser.add_argument('--sides', nargs='+', choices=sides, default=sides)
    args = parser.parse_args()

    if hasattr(os, 'sched_setaffinity'):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print('| Data | Seed | Policy | Mean return | Steps |\n|---|---|---|---|---|')
    for name in args.datasets:
        for seed in args.seeds:
            steps, returns = record(name, seed)
            row = f'| `{name}` | {seed} |'
            print(f'{row} The data: mean, best | {np.mean(returns):.0f}, {max(returns):.0f} | |', flush=True)
            with tempfile.TemporaryDirectory() as folder:
                np.savez(path := pathlib.Path(folder, 'steps.npz'), **steps)
                for side in args.sides:
                    for policy, result in sides[side](path, ENVS[name], seed, args.seconds).items():
                        print(f'{row} {policy} | {result["score"]:.1f} | {result["steps"]:,} |', flush=True)


if __name__ == '__main__':
    main()
