"""The recorded episodes that both sides learn from, and how both are scored."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

ENVS = {'pendulum': 'Pendulum-v1', 'mountain_car': 'MountainCar-v0'}
N_EPISODES, FIRST_SEED = 100, 1_000_000  # Of the evaluation. The data's starts have lower seeds.

Controller = Callable[[np.ndarray], Any]
Plan = tuple[Controller, int, np.ndarray | None]
"""For one episode: who plays, the most steps, and the state to start in if not the environment's own."""


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pumps the pendulum's energy to that of standing upright, and balances it there."""
    cos, sin, speed = observation
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        torque = (15 * (1 - cos) - speed**2 / 2) * np.copysign(1, speed)
    return np.clip([torque], -2, 2)


def pendulum(rng: np.random.Generator) -> Iterator[Plan]:
    """20 good episodes among 180 random ones."""
    for index in range(200):
        yield swing_up if index % 10 == 0 else lambda _: rng.uniform(-2, 2, 1), 200, None


def mountain_car(rng: np.random.Generator) -> Iterator[Plan]:
    """Random actions only: 50 whole episodes, which all fail, and 1,500 pieces of 20 steps from anywhere."""
    for index in range(1550):
        start = rng.uniform([-1.2, -0.07], [0.5, 0.07]) if index % 31 else None
        yield lambda _: rng.integers(3), 200 if start is None else 20, start


def record(name: str, seed: int) -> tuple[dict[str, np.ndarray], list[float]]:
    """Returns the steps under D4RL's names, and the returns of the episodes from the environment's starts."""
    rng, env = np.random.default_rng(seed), gym.make(ENVS[name])
    rows, returns = [], []
    for controller, length, start in {'pendulum': pendulum, 'mountain_car': mountain_car}[name](rng):
        observation, _ = env.reset(seed=int(rng.integers(FIRST_SEED)))
        if start is not None:
            env.unwrapped.state, observation = start, start.astype(np.float32)
        for step in range(1, length + 1):
            action = np.asarray(controller(observation), env.action_space.dtype)[()]
            following, reward, ended, _, _ = env.step(action)
            rows.append((observation, action, reward, following, ended, step == length and not ended))
            observation = following
            if ended:
                break
        if start is None:
            returns.append(sum(row[2] for row in rows[-step:]))
    names = 'observations', 'actions', 'rewards', 'next_observations', 'terminals', 'timeouts'
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)), returns


def score(env_id: str, act: Callable[[np.ndarray], Any]) -> float:
    """Returns the mean return from new starts of `act`, which maps a batch of observations to actions."""
    envs = [gym.make(env_id) for _ in range(N_EPISODES)]
    playing = {env: env.reset(seed=FIRST_SEED + index)[0] for index, env in enumerate(envs)}
    total = 0.0
    while playing:
        for env, action in zip(list(playing), act(np.stack(list(playing.values()))), strict=True):
            playing[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del playing[env]
    return total / N_EPISODES
