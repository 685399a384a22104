"""Times collection by a tree search on one worker and on two, and weighs the workers.

Usage: python benchmarks/workers.py

Every side plays the same 64 episodes of CartPole, with 32 simulations a move through an MLP. The time
includes sending the predictor and receiving the episodes, but not starting the workers.
"""

import contextlib
import functools
import os
from typing import Any

import psutil
from timing import Work, race

import episodic_trainer as et
from episodic_trainer.collection.collector import Collector
from episodic_trainer.parallel.pool import WorkerPool

N_EPISODES = 64


def play(predictor: Any, seed: int, indices: range) -> Any:
    agent = et.PUCTAgent(n_simulations=32)
    options = {'first_episode': indices.start, 'n_episodes': len(indices), 'max_steps': 25}
    return et.iter_episodes('CartPole-v1', agent, predictor, seed=seed, **options)


def collecting(predictor: Any, pool: WorkerPool | None) -> Work:
    collector = Collector(et.InGroups(play, N_EPISODES, group_size=4), 'collect_fn')
    return lambda: list(collector.collect(predictor, 0, pool)), N_EPISODES


def main() -> None:
    heads = {'value': et.TensorSignature((1,)), 'policy': et.TensorSignature((2,))}
    signature = et.NetworkSignature(et.TensorSignature((4,)), heads)
    model_fn = functools.partial(et.mlp, output_activation={'policy': 'softmax'})
    predictor = et.KerasNetwork(signature, model_fn=model_fn, seed=0).predictor()
    for place, address in {'local processes': None, 'Ray': 'local'}.items():
        with contextlib.ExitStack() as stack:
            two = stack.enter_context(WorkerPool(2, address))
            peers = {'no workers': collecting(predictor, None)}
            if address is None:  # On Ray, two actors leave no CPU of a small machine for a third.
                peers['1 worker'] = collecting(predictor, stack.enter_context(WorkerPool(1)))
            race(f'An episode of tree search, on 2 workers ({place})', collecting(predictor, two), peers, 5)
            worker = psutil.Process(two.prepare(lambda _: os.getpid(), 'collect_fn', None)()())
            print(f'  A worker has {worker.memory_info().rss / 1e6:.0f} MB resident', flush=True)


if __name__ == '__main__':
    main()
