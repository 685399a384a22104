"""What the flags that several commands share stand for."""

import argparse
import math
from typing import Any

from episodic_trainer.core.errors import check_count, wrong_value
from episodic_trainer.parallel.cluster import import_ray
from episodic_trainer.runs.defaults.python_defaults import absolute_paths
from episodic_trainer.sweeps.plan import N_EPOCHS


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
