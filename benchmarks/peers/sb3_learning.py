"""Trains one of Stable-Baselines3's algorithms with its defaults, and prints its mean return as JSON.

Usage: python sb3_learning.py ALGORITHM ENV SEED CPU_SECONDS N_EPISODES

Only learning is timed, on one thread: not the imports, and not the evaluation.
"""

import json
import sys
import time

import gymnasium as gym
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

TIME_LIMIT = 1000  # For an environment that has none.
# DQN's exploration falls over the first tenth of its planned steps, so it needs a plan that fits the time.
DQN_STEPS_PER_SECOND = 2000


class Deadline(BaseCallback):
    """Ends the learning once it has had its CPU time."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._end = time.process_time() + seconds

    def _on_step(self) -> bool:
        return time.process_time() < self._end


def make_env(id: str) -> gym.Env:
    env = gym.make(id, max_episode_steps=gym.spec(id).max_episode_steps or TIME_LIMIT)
    is_tuple = isinstance(env.observation_space, gym.spaces.Tuple)  # Which the library refuses.
    return gym.wrappers.FlattenObservation(env) if is_tuple else env


def main(algorithm: str, id: str, seed: int, seconds: float, n_episodes: int) -> None:
    torch.set_num_threads(1)
    model = getattr(stable_baselines3, algorithm)('MlpPolicy', make_env(id), seed=seed, device='cpu')
    if algorithm == 'DQN':  # A long plan with a short share keeps that tenth, and never ends before the time.
        model.exploration_fraction /= 100
        model._setup_model()
    model.learn(int(100 * DQN_STEPS_PER_SECOND * seconds), callback=Deadline(seconds))
    envs = make_vec_env(lambda: make_env(id), n_envs=50, seed=1_000_000)
    score, _ = evaluate_policy(model, envs, n_episodes, deterministic=True)
    print(json.dumps({'score': float(score), 'steps': model.num_timesteps}))


if __name__ == '__main__':
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5]))
