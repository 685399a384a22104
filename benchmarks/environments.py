"""Scores `train --env` with no other setting, beside Stable-Baselines3's defaults with the same CPU time.

Usage: python benchmarks/environments.py [ENV ...] [--learners NAME ...] [--seeds N ...] [--results FILE]

Each run has one core. A score is the mean return of the final network, acting greedily, in new episodes.
Our time includes starting Python and importing TensorFlow. The peers' time is all for learning.
"""

import argparse
import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

from peer_setup import HERE, peer_python

# For each environment: the score to reach, and the episodes that it takes to measure one.
GOALS = {
    'CartPole-v1': (490, 100),
    'Acrobot-v1': (-90, 200),
    'MountainCar-v0': (-115, 200),
    'Taxi-v4': (7, 1000),
    'CliffWalking-v1': (-17, 50),
    'FrozenLake-v1': (0.68, 2000),
    'Blackjack-v1': (-0.08, 20000),
    'Pendulum-v1': (-180, 200),
}
CONTINUOUS = ('Pendulum-v1',)
LEARNERS = ('ours', 'PPO', 'DQN or SAC')
EVALUATION_SEED = 1_000_000


def output_of(*command: object) -> str:
    """Runs a command on one core, and returns its last line."""
    one_core = functools.partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    result = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, text=True, preexec_fn=one_core)
    result.check_returncode()
    return result.stdout.splitlines()[-1]


def measure(learner: str, env: str, seed: int, minutes: float) -> dict[str, Any]:
    """Returns a run's 'score', and the 'steps' that it took in the environment."""
    n_episodes = GOALS.get(env, (None, 1000))[1]
    if learner != 'ours':
        algorithm = 'PPO' if learner == 'PPO' else 'SAC' if env in CONTINUOUS else 'DQN'
        script = peer_python('sb3'), HERE / 'peers' / 'sb3_learning.py'
        return json.loads(output_of(*script, algorithm, env, seed, 60 * minutes, n_episodes))
    program = sys.executable, '-m', 'episodic_trainer'
    with tempfile.TemporaryDirectory() as run:
        output_of(*program, 'train', '--env', env, '--minutes', minutes, '--seed', seed, '--output_dir', run)
        options = '--n_episodes', n_episodes, '--seed', EVALUATION_SEED, '--json'
        score = json.loads(output_of(*program, 'evaluate', run, *options))['return_mean']
        epochs = [*map(json.loads, pathlib.Path(run, 'metrics.jsonl').read_text().splitlines())]
    return {'score': score, 'steps': sum(epoch['collect/steps'] for epoch in epochs)}


def kept_or_measured(path: pathlib.Path | None, **run: Any) -> float:
    lines = path.read_text().splitlines() if path and path.exists() else []
    for result in map(json.loads, lines):
        if run.items() <= result.items():
            return result['score']
    result = run | measure(**run)
    if path:
        with path.open('a') as file:
            print(json.dumps(result), file=file)
    return result['score']


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('envs', nargs='*', default=GOALS, metavar='ENV', help='anything that --env takes')
    parser.add_argument('--learners', nargs='+', choices=LEARNERS, default=LEARNERS)
    parser.add_argument('--seeds', nargs='+', type=int, default=[0, 1, 2], metavar='N')
    parser.add_argument('--minutes', type=float, default=2.0)
    parser.add_argument('--results', type=pathlib.Path, help='keeps the scores, and skips the runs in it')
    args = parser.parse_args()

    print(f'| Environment | Goal | {" | ".join(args.learners)} |\n{"|---" * (2 + len(args.learners))}|')
    for env in args.envs:
        score = functools.partial(kept_or_measured, args.results, env=env, minutes=args.minutes)
        cells = [
            ', '.join(f'{score(learner=learner, seed=seed):.3g}' for seed in args.seeds)
            for learner in args.learners
        ]
        print(f'| {env} | {GOALS.get(env, [""])[0]} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
