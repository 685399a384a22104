"""The flags that `train` and `sweep` share, and the gin bindings that they stand for."""

import argparse
import glob
import os

from episodic_trainer.core.errors import check_count


def add_run_arguments(parser: argparse.ArgumentParser, *, workers: str) -> None:
    """Declares the configs and the flags. `workers` is the help for `--workers`."""
    parser.add_argument(
        'configs', nargs='*', metavar='CONFIG', help='a .gin file, or the name of a shipped config'
    )
    parser.add_argument(
        '--gin_file', action='append', default=[], metavar='CONFIG', help='the same as CONFIG'
    )
    parser.add_argument(
        '--data',
        action='extend',
        nargs='+',
        metavar='PATH',
        help='episode files: a file, folder, glob or Minari id',
    )
    parser.add_argument('--output_dir', metavar='DIR', help='where results are kept (default: under runs/)')
    parser.add_argument(
        '--epochs', type=int, metavar='N', help="train to N epochs in all, whatever the config's goal"
    )
    parser.add_argument('--seed', type=int, metavar='N', help='of the whole run (default: 0)')
    parser.add_argument('--workers', type=int, metavar='N', help=workers)
    parser.add_argument(
        '--ray_address', metavar='ADDRESS', help="use this Ray cluster; 'local' starts one on this machine"
    )


def flag_bindings(args: argparse.Namespace) -> list[str]:
    """Returns `--gin_param`, followed by the bindings for `--data`, `--seed` and `--epochs`."""
    bindings = list(args.gin_param)
    if args.data:  # Absolute, so that the saved config works from any folder. A Minari id stays as it is.
        paths = [os.path.expanduser(path) for path in args.data]
        paths = [os.path.abspath(p) if os.path.exists(p) or glob.glob(p) else p for p in paths]
        bindings.append(f'Experiment.data = {paths!r}')
    if args.seed is not None:
        bindings.append(f'Experiment.seed = {check_count("--seed", args.seed, 0)}')
    if args.epochs is not None:
        bindings += [f'Run.n_epochs = {check_count("--epochs", args.epochs)}', 'Run.goal = None']
    return bindings
