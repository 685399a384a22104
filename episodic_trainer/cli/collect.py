"""`collect`: plays episodes and saves them."""

import argparse
import os
import warnings

from episodic_trainer.cli.output import add_output_arguments, write_output
from episodic_trainer.config.files import load_config
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.played_dataset import recording
from episodic_trainer.runs.saved_run import reopen_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'source', metavar='RUN|CONFIG', help='a run, to play its network; or a config, to play its agent'
    )
    parser.add_argument('--output', required=True, metavar='PATH', help='where to save the episodes')
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument(
        '--n_episodes', type=int, metavar='N', help='episodes in all (default: 10 for each seed)'
    )
    amount.add_argument(
        '--n_steps', type=int, metavar='N', help='steps in all; the last episode is played to its end'
    )
    parser.add_argument(
        '--seed', '--seeds', type=int, nargs='+', default=[0], metavar='N', help='one or more (default: 0)'
    )
    parser.add_argument(
        '--training_agent', action='store_true', help='play a run with the agent that trained it'
    )
    add_output_arguments(parser)


def main(args: argparse.Namespace) -> None:
    predictor = None
    if os.path.isdir(args.source):
        experiment, predictor = reopen_run(args.source, args.gin_param)
    else:
        load_config([args.source], args.gin_param)
        experiment = Experiment()
    agent = experiment.agent if predictor is None or args.training_agent else experiment.evaluation_agent
    if experiment.opponent is not None:
        warnings.warn(
            'collect records self-play, not matches against Experiment.opponent, so returns do not say who '
            'won. '
            'A greedy agent repeats one game; --training_agent varies them.',
            stacklevel=1,
        )
    write_output(recording(experiment, agent, predictor, args.seed, args.n_episodes, args.n_steps), args)
