"""Scores clones of public demonstrations in their simulators. docs/cloning.md says where to get the data.

Usage: python benchmarks/cloning.py pusht RUN_OR_EXPORT [--n_episodes 100] [--first_seed 100000]
       python benchmarks/cloning.py mujoco FILE.pkl ENV [--seeds 0 1 2] [--n_episodes 20]

It needs: pip install gym-pusht 'pymunk<7' 'gymnasium[mujoco]'
"""

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import episodic_trainer as et


def play(policy: et.Policy, env: gym.Env, seed: int, view: Callable[[Any], Any] = lambda x: x) -> list[float]:
    """Returns the rewards of one episode."""
    policy.reset(seed)
    (observation, _), rewards, is_over = env.reset(seed=seed), [], False
    while not is_over:
        action = np.clip(policy.act(view(observation)), env.action_space.low, env.action_space.high)
        observation, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        is_over = terminated or truncated
    return rewards


def score_pusht(args: argparse.Namespace) -> None:
    policy = et.load_policy(args.run)
    sees_pictures = 'img' in policy.predictor.signature.input['observation']
    env = gym.make('gym_pusht:gym_pusht/PushT-v0', obs_type='pixels_agent_pos' if sees_pictures else 'state')

    def view(observation: Any) -> Any:
        return (
            {'img': observation['pixels'], 'state': observation['agent_pos']}
            if sees_pictures
            else observation
        )

    seeds = range(args.first_seed, args.first_seed + args.n_episodes)
    best = np.array([max(play(policy, env, seed, view)) for seed in seeds])
    error = best.std() / len(best) ** 0.5
    print(f'Best reward {best.mean():.3f} ± {error:.3f}; {(best == 1).mean():.0%} solved')


def score_mujoco(args: argparse.Namespace) -> None:
    expert, env, shares = (
        np.mean([each.return_ for each in et.read_episodes(args.data)]),
        gym.make(args.env),
        [],
    )
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            et.Experiment(data=args.data, seed=seed).build_run(folder, progress=False).run()
            policy = et.load_policy(folder)
        starts = range(args.first_seed, args.first_seed + args.n_episodes)
        shares.append(np.mean([sum(play(policy, env, start)) for start in starts]) / expert)
    by_seed = ', '.join(f'{share:.1%}' for share in shares)
    print(f"{args.env}: {np.mean(shares):.1%} of the expert's {expert:.0f} ({by_seed})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    pusht, mujoco = commands.add_parser('pusht'), commands.add_parser('mujoco')
    pusht.add_argument('run', metavar='RUN_OR_EXPORT')
    mujoco.add_argument('data', metavar='FILE')
    mujoco.add_argument('env', metavar='ENV')
    mujoco.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    for command, score, n_episodes in ((pusht, score_pusht, 100), (mujoco, score_mujoco, 20)):
        command.add_argument('--n_episodes', type=int, default=n_episodes)
        command.add_argument('--first_seed', type=int, default=100_000)
        command.set_defaults(score=score)
    args = parser.parse_args()
    args.score(args)


if __name__ == '__main__':
    main()
