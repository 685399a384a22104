"""`sweep`: trains many settings and seeds, and ranks them."""

import argparse

from episodic_trainer.cli.flags import add_run_arguments, flag_bindings, given_flags, worker_flags
from episodic_trainer.config.files import shipped_configs, written_bindings
from episodic_trainer.core.errors import UsageError
from episodic_trainer.sweeps.sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'The flags and bindings hold for every trial, and --seed is the first of the seeds. The same '
        f'command on the same folder resumes. Shipped sweeps: {_shipped()}.'
    )
    add_run_arguments(
        parser, workers='trials at once (default: one a core, or as many as fit on the cluster)'
    )


def main(args: argparse.Namespace) -> None:
    configs, bindings = [*args.configs, *args.gin_file], flag_bindings(args)
    if not configs and not args.gin_param:
        raise UsageError(f'Name a sweep: a .gin file, or one of: {_shipped()}.')
    if args.seed is not None:
        seeds = {key: value for key, value, _ in written_bindings(configs, bindings)}.get('Sweep.seeds')
        if isinstance(seeds, list | tuple):
            raise UsageError(f'--seed is the first of a count of seeds, but Sweep.seeds lists them: {seeds}.')
    Sweep.from_config(configs, bindings, **given_flags(args, 'output_dir'), **worker_flags(args, 1)).run()


def _shipped() -> str:
    return ', '.join(name for name in shipped_configs() if name.startswith('sweeps/'))
