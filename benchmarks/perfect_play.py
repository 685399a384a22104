"""Measures how often a Connect Four run makes a move with a worse outcome than the best.

python benchmarks/perfect_play.py RUN --positions FILE... [--n_simulations 600] [--json]

A line of a file holds the moves so far (columns 1 to 7, or - for none), and then a solver's score for each
column from the mover's side: above 0 it wins, 0 draws, below 0 it loses, and x is a full column.
"""

import argparse
import json
import pathlib

import numpy as np

import episodic_trainer as et
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.collection.rollout import ask
from episodic_trainer.support.text import open_text

AT_ONCE = 128


def read_positions(path):
    """Returns each position's environment, observation and info, and `[N, 7]` outcomes: 1, 0, -1 or NaN."""
    positions, outcomes = [], []
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            if not (words := line.lower().split()):
                continue
            env = et.in_a_row_env(rows=6, columns=7, length=4, gravity=True)
            observation, info = env.reset()
            try:
                for move in words[0].strip('-'):
                    observation, _, _, _, info = env.step(int(move) - 1)
                scores = np.array([np.nan if word == 'x' else int(word) for word in words[1:]])
                if np.isfinite(scores).tolist() != info['action_mask'].tolist() or np.isnan(scores).all():
                    raise ValueError('the scores are not for the columns that are open')
            except (ValueError, et.UsageError) as error:
                raise et.UsageError(f'Line {number} of {path} is not moves and 7 scores: {error}') from None
            positions.append((env, observation, info))
            outcomes.append(np.sign(scores))
    if not positions:
        raise et.UsageError(f'{path} holds no position.')
    return positions, np.array(outcomes)


def mistakes(agent, predictor, positions, outcomes, seed):
    """Returns whether each move played is a mistake."""
    answerer, moves = Answerer(predictor), []
    situations = [
        answerer.situation(*position, np.random.default_rng([seed, index]), {})
        for index, position in enumerate(positions)
    ]
    for start in range(0, len(situations), AT_ONCE):
        thoughts = [ask(agent, situation) for situation in situations[start : start + AT_ONCE]]
        moves += [move for move, _ in answerer.finish_all(thoughts)]
    return outcomes[np.arange(len(moves)), moves] < np.nanmax(outcomes, axis=1)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition('\n')[0])
    parser.add_argument('run', metavar='RUN', help='a run of a Connect Four config')
    parser.add_argument('--positions', nargs='+', required=True, metavar='FILE', type=pathlib.Path)
    parser.add_argument('--n_simulations', type=int, default=600, help='0 for the network alone')
    parser.add_argument('--seed', type=int, default=0, help='of the ties')
    parser.add_argument('--gin_param', action='append', default=[], metavar='BINDING')
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    args = parser.parse_args(argv)
    try:
        files = {str(path): read_positions(path) for path in args.positions}
        agent, predictor, _ = et.saved_run_agent(args.run, args.n_simulations, bindings=args.gin_param)
        wrong = {name: mistakes(agent, predictor, *data, args.seed) for name, data in files.items()}
    except (et.UsageError, OSError) as error:
        parser.exit(2, f'{error}\n')
    every = np.concatenate([*wrong.values()])
    rates = {name: each.mean() for name, each in wrong.items()}
    if args.json:
        print(json.dumps({'mistake_rate': every.mean(), 'n_positions': len(every), 'by_file': rates}))
    else:
        print(*(f'{name}: {rate:.2%}' for name, rate in rates.items()), sep='\n')
        print(f'mistake_rate: {every.mean():.2%} of {len(every)} positions')


if __name__ == '__main__':
    main()
