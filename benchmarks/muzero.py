"""Trains the config muzero on CartPole, Acrobot and tic-tac-toe, and says how long each took to its goal.

python benchmarks/muzero.py [TASK ...] [--seeds N ...] [--minutes M] [--gin_param BINDING]

A run stops once its own evaluation meets the goal, or else at the time limit. Its last network is then scored
by the mean return of 100 new episodes. In the game, the goal and the score are both exhaustive: it must lose
as neither side to any line of perfect play. Times are those of training with its evaluations and checks,
without TensorFlow's import.
"""

import argparse
import functools
import tempfile
import time

import gin
import numpy as np

import episodic_trainer as et
from episodic_trainer.support.lazy_tensorflow import tf

GOALS = {'CartPole-v1': 475, 'Acrobot-v1': -100}
GAME = 'tic_tac_toe'
FRESH_SEED = 10**6


@functools.cache
def outcomes(moves):
    """Returns each legal move's result under perfect play, for the player who makes it."""
    env, results = et.in_a_row_env(), {}
    for action in sorted(set(range(9)) - set(moves)):
        _, reward, over, _, _ = replay(env, (*moves, action))
        results[action] = reward if over else -max(outcomes(canonical((*moves, action))).values())
    return results


def replay(env, moves):
    """Returns what the last of the moves gives, or else the reset."""
    return [env.reset(), *map(env.step, moves)][-1]


def count_losses(agent, predictor, *, perfect):
    """Returns the lost games and all games, when the opponent tries each best move, or each legal one."""
    env, losses = et.in_a_row_env(), []

    def explore(moves, side):
        is_ours, results = len(moves) % 2 == side, outcomes(canonical(moves))
        actions = [a for a, result in results.items() if not perfect or result == max(results.values())]
        if is_ours:
            observation, *_, info = replay(env, moves)
            actions = [et.decide(agent, env, observation, info, predictor)[0]]
        for action in actions:
            _, reward, over, _, _ = replay(env, (*moves, action))
            if over:
                losses.append(bool(reward) and not is_ours)
            else:
                explore((*moves, action), side)

    for side in (0, 1):
        explore((), side)
    return sum(losses), len(losses)


def canonical(moves):
    """Returns one order for all the ways to an unfinished position."""
    ordered = list(moves)
    ordered[::2], ordered[1::2] = sorted(moves[::2]), sorted(moves[1::2])
    return tuple(ordered)


def measure(task, seed, minutes, bindings):
    own = [f'Experiment.seed = {seed}', 'Run.progress = False', f'Run.minutes = {minutes}']
    if task == GAME:
        own += ['Experiment.env = @in_a_row_env']
    else:  # With a margin, since a run stops at its luckiest evaluation.
        goal = GOALS[task] + 0.05 * abs(GOALS[task])
        own += [f'Experiment.env = {task!r}', f"Run.goal = {{'eval/return_mean': {goal}}}"]
    gin.clear_config()
    et.load_config(['muzero'], [*own, *bindings])
    wall, cpu = time.perf_counter(), time.process_time()
    et.bind_env_defaults()
    experiment = et.Experiment()
    agent = experiment.evaluation_agent

    def stop_if_unbeaten(run, metrics):
        """Once random play no longer beats the agent, tries perfect play."""
        if metrics.get('eval/return_min', -1) >= 0:
            lost, _ = count_losses(agent, run.network.predictor(), perfect=True)
            if not lost:
                run.stop()

    with tempfile.TemporaryDirectory() as folder:
        run = experiment.build_run(folder, callbacks=[stop_if_unbeaten] if task == GAME else [])
        run.run()
    wall, cpu, predictor = time.perf_counter() - wall, time.process_time() - cpu, run.network.predictor()
    if task == GAME:
        counts = [count_losses(agent, predictor, perfect=perfect) for perfect in (True, False)]
        score = 'loses {} of {} against perfect play, and {} of {} against any'.format(*np.ravel(counts))
    else:
        episodes = et.play(task, agent, predictor, seed=FRESH_SEED + seed, n_episodes=100, n_envs=100)
        score = f'{et.summarize(episodes)["return_mean"]:.1f}'
    return f'| {task} | {seed} | {score} | {run.epoch} | {wall:.0f} | {cpu:.0f} |'


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('tasks', nargs='*', metavar='TASK', help=f'default: {" ".join([*GOALS, GAME])}')
    parser.add_argument('--seeds', nargs='+', type=int, default=[0, 1, 2], metavar='N')
    parser.add_argument('--minutes', type=float, help='for each run; by default 5, and 15 for the game')
    parser.add_argument('--gin_param', action='append', default=[], metavar='BINDING')
    args = parser.parse_args(argv)
    if unknown := set(args.tasks) - {*GOALS, GAME}:
        parser.error(f'{sorted(unknown)} are not among the tasks {[*GOALS, GAME]}')
    tf.constant(0)  # Imports TensorFlow before any clock starts.
    print('| Task | Seed | Score | Epochs | Wall, s | CPU, s |\n|---|---|---|---|---|---|')
    for task in args.tasks or [*GOALS, GAME]:
        for seed in args.seeds:
            minutes = args.minutes or (15 if task == GAME else 5)
            print(measure(task, seed, minutes, args.gin_param), flush=True)


if __name__ == '__main__':
    main()
