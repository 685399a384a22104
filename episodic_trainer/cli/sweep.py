"""`sweep`: trains many settings and seeds, and ranks them."""

import argparse

from episodic_trainer.cli.flags import add_run_arguments, flag_bindings
from episodic_trainer.config.files import shipped_configs, written_bindings
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.parallel.cluster import import_ray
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
    if args.workers is not None:
        check_count('--workers', args.workers)
    if args.ray_address is not None:
        import_ray()  # A missing extra is told before the settings are checked, which is slow.
    flags = {name: getattr(args, name) for name in ('output_dir', 'workers', 'ray_address')}
    Sweep.from_config(configs, bindings, **{k: v for k, v in flags.items() if v is not None}).run()


def _shipped() -> str:
    return ', '.join(name for name in shipped_configs() if name.startswith('sweeps/'))
