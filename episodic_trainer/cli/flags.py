"""Flags that several commands share, and what those of `train` and `sweep` stand for."""

import argparse
import math
from typing import Any

from episodic_trainer.core.errors import check_count, wrong_value
from episodic_trainer.envs.names import FORMS
from episodic_trainer.parallel.cluster import import_ray
from episodic_trainer.runs.defaults.python_defaults import absolute_paths
from episodic_trainer.sweeps.plan import N_EPOCHS


def add_number(parser: Any, flag: str, help: str, default: int | None = None) -> None:
    """Declares `flag N` in a parser or a group of its arguments. The help ends with the default, if any."""
    ending = '' if default is None else f' (default: {default})'
    parser.add_argument(flag, type=int, default=default, metavar='N', help=help + ending)


def add_env(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument('--env', metavar='ENV', help=f'{purpose}. It is {FORMS}')


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--inputs',
        action='extend',
        nargs='+',
        metavar='KEY',
        help="keep only these keys of the data's dict observation, as in: img arm/joints 'state[:2]'",
    )


def add_run_arguments(parser: argparse.ArgumentParser, *, minutes: str, workers: str) -> None:
    """Declares the configs and the flags. `minutes` and `workers` are the help for those two."""
    parser.add_argument(
        'configs', nargs='*', metavar='CONFIG', help='a .gin file, or the name of a shipped config'
    )
    parser.add_argument(
        '--gin_file', action='append', default=[], metavar='CONFIG', help='the same as CONFIG'
    )
    add_env(parser, "the environment to learn, in place of any config's; with --data, where to evaluate")
    parser.add_argument(
        '--data',
        action='extend',
        nargs='+',
        metavar='PATH',
        help='episode files: a file, folder, glob or Minari id',
    )
    add_inputs(parser)
    parser.add_argument('--output_dir', metavar='DIR', help='where results are kept (default: under runs/)')
    parser.add_argument('--minutes', type=float, metavar='M', help=minutes)
    add_number(parser, '--epochs', "train to N epochs in all, whatever the config's goal")
    add_number(parser, '--seed', 'of the whole run (default: 0)')
    add_number(parser, '--workers', workers)
    add_number(parser, '--devices', 'with KERAS_BACKEND=jax, split each batch over N devices')
    parser.add_argument(
        '--ray_address', metavar='ADDRESS', help="use this Ray cluster; 'local' starts one on this machine"
    )


def given_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns those of these flags that were given. The others are left to gin."""
    return {name: value for name, value in vars(args).items() if name in names and value is not None}


def worker_flags(args: argparse.Namespace, min_workers: int) -> dict[str, Any]:
    """Returns `workers` and `ray_address` if they were given, checked before anything slow."""
    if args.workers is not None:
        check_count('--workers', args.workers, min_workers)
    if args.ray_address is not None:
        import_ray()
    return given_flags(args, 'workers', 'ray_address')


def flag_bindings(args: argparse.Namespace) -> list[str]:
    """Returns `--gin_param`, followed by the bindings that the other flags stand for."""
    bindings = list(args.gin_param)
    if args.data:
        bindings.append(f'Experiment.data = {absolute_paths(args.data)!r}')
    if args.inputs:
        bindings.append(f'open_dataset.inputs = {args.inputs!r}')
    if args.seed is not None:
        bindings.append(f'Experiment.seed = {check_count("--seed", args.seed, 0)}')
    if args.devices is not None:
        bindings.append(f'KerasNetwork.devices = {check_count("--devices", args.devices)}')
    if args.minutes is not None:
        if not 0 < args.minutes < math.inf:
            raise wrong_value('--minutes', 'a finite number above 0, such as 2 or 0.5', args.minutes)
        bindings.append(f'Run.minutes = {args.minutes!r}')
    if args.epochs is not None:
        bindings += [f'{N_EPOCHS} = {check_count("--epochs", args.epochs)}', 'Run.goal = None']
    return bindings
