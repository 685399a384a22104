"""Prints a table of planning runs' mean returns by the simulations that they get for each move.

python benchmarks/simulations.py RUN... [--n_simulations 0 4 16 64] [--n_episodes 100]

Each run is evaluated as its config says, but by its search with exploration off. With 0 the network plays
alone. For a best-first search the numbers are expansions. After ± comes twice the standard error.
"""

import argparse
import dataclasses
import math

import episodic_trainer as et


def cell(run: str, n_simulations: int, n_episodes: int, is_best_first: bool) -> str:
    if is_best_first and n_simulations:
        agent, predictor, experiment = et.saved_run_agent(
            run, bindings=[f'BestFirstAgent.max_expansions = {n_simulations}']
        )
    else:
        agent, predictor, experiment = et.saved_run_agent(run, n_simulations)
    experiment = dataclasses.replace(experiment, evaluation_agent=agent, n_envs=n_episodes)
    result = experiment.evaluate(predictor, seed=12345, n_episodes=n_episodes)
    return f'{result["return_mean"]:.3g} ± {2 * result["return_std"] / math.sqrt(n_episodes):.2g}'


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('runs', nargs='+', metavar='RUN')
    parser.add_argument('--n_simulations', nargs='+', type=int, default=[0, 4, 16, 64], metavar='N')
    parser.add_argument('--n_episodes', type=int, default=100)
    args = parser.parse_args(argv)
    print('| Run |', ' | '.join(map(str, args.n_simulations)), '|')
    print('|---' * (1 + len(args.n_simulations)) + '|')
    try:
        for run in args.runs:
            is_best_first = isinstance(et.saved_run_agent(run).agent, et.BestFirstAgent)
            cells = [cell(run, n, args.n_episodes, is_best_first) for n in args.n_simulations]
            print(f'| {run} |', ' | '.join(cells), '|', flush=True)
    except et.UsageError as error:
        parser.exit(2, f'{error}\n')


if __name__ == '__main__':
    main()
