"""Trains shipped configs and their baselines over several seeds, and prints a table of their scores.

Usage: python benchmarks/learning.py [CONFIG ...] [--seeds N ...] [--gin_param BINDING] [--no_baselines]

A score is the mean return of the final checkpoint over 100 new episodes. The runs go through the
command's own `train` and `evaluate`, one after another in this process. Times are those of `train`,
without TensorFlow's import.
"""

import argparse
import contextlib
import io
import json
import pathlib
import sys
import tempfile
import time
from typing import NamedTuple

import gin

from episodic_trainer.cli import main as cli
from episodic_trainer.config.files import shipped_configs
from episodic_trainer.support.lazy_tensorflow import tf

CONFIGS = ('q_learning', 'sqil', 'recall', 'awr')


class Result(NamedTuple):
    score: float
    epochs: int
    wall_seconds: float
    cpu_seconds: float


def command(*arguments: str) -> str:
    """Runs the command line with no bindings left from before, and returns what it printed."""
    gin.clear_config()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(list(arguments))
    if status:
        sys.exit(status)
    return output.getvalue()


def measure(config: str, seed: int, bindings: list[str]) -> Result:
    options = [f'--gin_param={binding}' for binding in ('Run.progress=False', *bindings)]
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu = time.perf_counter(), time.process_time()
        command('train', config, '--seed', str(seed), '--output_dir', folder, *options)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        epochs = len(pathlib.Path(folder, 'metrics.jsonl').read_text().splitlines())
        score = json.loads(command('evaluate', folder, '--n_episodes', '100', '--json'))['return_mean']
    return Result(score, epochs, wall, cpu)


def table_row(config: str, results: list[Result]) -> str:
    columns = zip(zip(*results, strict=True), ('.4g', 'd', '.0f', '.0f'), strict=True)
    cells = [', '.join(format(value, spec) for value in values) for values, spec in columns]
    return f'| `{config}` | {" | ".join(cells)} |'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('configs', nargs='*', default=CONFIGS, metavar='CONFIG', help=f'default: {CONFIGS}')
    parser.add_argument('--seeds', nargs='+', type=int, default=[0, 1, 2], metavar='N')
    parser.add_argument('--gin_param', action='append', default=[], metavar='BINDING')
    parser.add_argument('--no_baselines', action='store_true')
    args = parser.parse_args()

    tf.constant(0)  # Imports TensorFlow before any clock starts.
    print(f'| Config | Scores (seeds {", ".join(map(str, args.seeds))}) | Epochs | Wall, s | CPU, s |')
    print('|---|---|---|---|---|')
    for config in args.configs:
        baseline = f'baselines/{config}'
        for name in (
            [config] if args.no_baselines or baseline not in shipped_configs() else [config, baseline]
        ):
            print(table_row(name, [measure(name, seed, args.gin_param) for seed in args.seeds]), flush=True)


if __name__ == '__main__':
    main()
