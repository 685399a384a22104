"""Times Connect Four self-play by Gumbel search against mctx with pgx, and against release f7bad19.

Usage: python benchmarks/search.py [--networks mlp conv] [--contenders ours mctx ...] [--rounds 5]

Every contender plays 64 games at once, at 32 simulations a move, with the same random weights, and records
its moves. Each has a process of its own, and they take turns on one CPU. A figure is the median of the
rounds, after one that compiles. Each of our rounds starts with an empty cache of positions.

JAX runs in benchmarks/.peers/jax, which is set up on first use. To use an environment that you have,
set JAX_PYTHON to its interpreter.
"""

import argparse
import contextlib
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from peer_setup import peer_python
from peers.search_task import N_ENVS

HERE = pathlib.Path(__file__).resolve().parent
RELEASE = 'f7bad19'
NETWORKS = {'mlp': 'MLP 2×128', 'conv': '3 convolutions of 24, dense 64'}


class Contender(NamedTuple):
    title: str
    n_games: dict[str, int]  # In a round, for each network.
    flags: tuple[str, ...] = ()
    rival: str | None = None


MANY, FEW = {'mlp': 2048, 'conv': 512}, {'mlp': 256, 'conv': 256}
CONTENDERS = {
    'ours': Contender('ours', MANY, rival='mctx'),
    'no_cache': Contender('ours with cache_size=0', MANY, ('--no_cache',), rival='mctx'),
    'mctx': Contender('mctx with pgx', MANY),
    'plain': Contender('ours on a plain Python environment', FEW, ('--plain',), rival='release'),
    'release': Contender(f'{RELEASE} on a plain Python environment', FEW, ('--plain',)),
}


def unpack_release(folder: str) -> bool:
    """Puts the release's package in `folder`, and returns whether git could supply it."""
    if not shutil.which('git'):
        return False
    archive = pathlib.Path(folder, 'release.zip')
    command = ['git', 'archive', '--output', archive, RELEASE, 'episodic_trainer']
    if subprocess.run(command, cwd=HERE.parent, capture_output=True).returncode:
        return False
    shutil.unpack_archive(archive, folder)
    return True


def start(name: str, network: str, release_folder: str) -> subprocess.Popen:
    python, script = (
        (peer_python('jax'), 'jax_search.py') if name == 'mctx' else (sys.executable, 'our_search.py')
    )
    code = release_folder if name == 'release' else str(HERE.parent)
    return subprocess.Popen(
        [python, HERE / 'peers' / script, network, *CONTENDERS[name].flags],
        env={**os.environ, 'PYTHONPATH': code, 'CUDA_VISIBLE_DEVICES': '', 'JAX_PLATFORMS': 'cpu'},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def read(name: str, process: subprocess.Popen) -> float | list[float]:
    if not (line := process.stdout.readline()):
        sys.exit(f'The contender {name!r} failed. Its error is above.')
    return json.loads(line)


def compare(network: str, names: list[str], rounds: int, n_games: int | None, release_folder: str) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(start(name, network, release_folder)) for name in names}
        outputs = {name: read(name, process) for name, process in processes.items()}
        for name in names:
            message = f'The networks of {name!r} and {names[0]!r} differ.'
            np.testing.assert_allclose(outputs[name], outputs[names[0]], atol=1e-4, err_msg=message)
        for seed in range(1 + rounds):
            for name, process in processes.items():
                count = (n_games or CONTENDERS[name].n_games[network]) if seed else N_ENVS
                print(seed, count, file=process.stdin, flush=True)
                speeds[name].append(read(name, process))
    medians = {name: statistics.median(each[1:]) for name, each in speeds.items()}
    print(f'{NETWORKS[network]}, simulations per CPU-second:')
    for name, speed in medians.items():
        title, rival = CONTENDERS[name].title, CONTENDERS[name].rival
        line = f'  {speed:9,.0f}  {title}'
        if rival in medians:
            line += f': {speed / medians[rival]:.2f}× as fast as {CONTENDERS[rival].title}'
        print(line, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f'must be at least 1, but it is {text}')
    return int(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--networks', nargs='+', choices=NETWORKS, default=NETWORKS)
    parser.add_argument('--contenders', nargs='+', choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument('--rounds', type=positive, default=5)
    parser.add_argument('--n_games', type=positive, help='in a round; by default 256 to 2,048')
    options = parser.parse_args(arguments)
    names = [name for name in CONTENDERS if name in options.contenders]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # The contenders inherit it.
    with tempfile.TemporaryDirectory() as folder:
        if 'release' in names and not unpack_release(folder):
            print(f'Skipping {RELEASE}, which needs git and a clone that has that commit.')
            names.remove('release')
        for network in options.networks if names else ():
            compare(network, names, options.rounds, options.n_games, folder)


if __name__ == '__main__':
    main()
