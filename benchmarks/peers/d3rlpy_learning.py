"""Trains d3rlpy's algorithms on recorded steps, and prints each one's mean return as JSON, on the last line.

Usage: python d3rlpy_learning.py DATA.npz ENV SEED CPU_SECONDS

Reading the data and learning are timed, on one thread: not the imports, and not the evaluation.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch
import torch._dynamo  # Or the first optimizer would import it, on the clock.
from d3rlpy import algos, preprocessing
from offline_task import score


def configs(is_discrete: bool) -> dict[str, d3rlpy.base.LearnableConfig]:
    shared = {'batch_size': 256, 'observation_scaler': preprocessing.StandardObservationScaler()}
    if is_discrete:  # The defaults are for millions of steps, and would never once update the target network.
        shared |= {'learning_rate': 1e-3, 'target_update_interval': 50}
        return {
            'DiscreteCQL': algos.DiscreteCQLConfig(**shared),
            'DiscreteBCQ': algos.DiscreteBCQConfig(**shared),
            'DoubleDQN': algos.DoubleDQNConfig(**shared),
        }
    shared['action_scaler'] = preprocessing.MinMaxActionScaler()
    return {
        'TD3+BC': algos.TD3PlusBCConfig(**shared),
        'IQL': algos.IQLConfig(
            **shared, reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=1000)
        ),
    }


def train(config: d3rlpy.base.LearnableConfig, path: str, seconds: float) -> algos.QLearningAlgoBase:
    end = time.process_time() + seconds
    with np.load(path) as data:
        names = 'observations', 'actions', 'rewards', 'terminals', 'timeouts'
        dataset = d3rlpy.dataset.MDPDataset(*(data[name] for name in names))
    algorithm = config.create(device='cpu:0')
    quiet = {'logger_adapter': d3rlpy.logging.NoopAdapterFactory(), 'show_progress': False}
    for _ in algorithm.fitter(dataset, 10**9, 100, save_interval=10**9, **quiet):
        if time.process_time() >= end:
            break
    return algorithm


def main(path: str, env_id: str, seed: int, seconds: float) -> None:
    torch.set_num_threads(1)
    results = {}
    with np.load(path) as data:
        is_discrete = data['actions'].dtype.kind == 'i'
    for name, config in configs(is_discrete).items():
        d3rlpy.seed(seed)
        algorithm = train(config, path, seconds)
        results[name] = {'score': score(env_id, algorithm.predict), 'steps': algorithm.grad_step}
    print(json.dumps(results))


if __name__ == '__main__':
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
