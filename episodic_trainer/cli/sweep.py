"""`sweep`: trains many settings and seeds, and ranks them."""

import argparse
import inspect
import re
from typing import Any

from episodic_trainer.cli.env_flag import env_changes, given_keys
from episodic_trainer.cli.flags import flag_bindings, given_flags, worker_flags
from episodic_trainer.cli.parser import shipped_sweeps
from episodic_trainer.config.bindings import Config, short_key
from episodic_trainer.config.files import written_bindings
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.names import find_env
from episodic_trainer.runs.defaults.env_defaults import lacks_recipe
from episodic_trainer.sweeps.arguments import read_options
from episodic_trainer.sweeps.plan import N_EPOCHS
from episodic_trainer.sweeps.sweep import Sweep


def main(args: argparse.Namespace) -> None:
    configs, bindings = [*args.configs, *args.gin_file], flag_bindings(args)
    if not configs and not args.gin_param:
        raise UsageError(
            f'Name a sweep: a .gin file, or one of: {shipped_sweeps()}. Or say what to vary, as in '
            '--gin_param "Sweep.grid={\'Adam.learning_rate\': [0.001, 0.0003]}".'
        )
    if args.seed is not None:
        seeds = {key: value for key, value, _ in written_bindings(configs, bindings)}.get('Sweep.seeds')
        if isinstance(seeds, list | tuple):
            raise UsageError(f'--seed is the first of a count of seeds, but Sweep.seeds lists them: {seeds}.')
    bindings += _bindings_over_the_base(args, configs, bindings)
    Sweep.from_config(configs, bindings, **given_flags(args, 'output_dir'), **worker_flags(args, 1)).run()


def _bindings_over_the_base(args: argparse.Namespace, configs: list[str], bindings: list[str]) -> list[str]:
    """Returns what `--env` and an open-ended length stand for, which depends on what the base sets."""
    options = read_options(configs, bindings, inspect.signature(Sweep).parameters)
    written = written_bindings([*map(str, options.get('base', ())), *configs], bindings)
    base = Config(values={short_key(key): value for key, value, _ in written})
    varied = set(re.findall(r'\w+\.\w+', repr(options.get('grid'))))
    values: dict[str, Any] = {}
    if args.env is not None:
        values, dropped = env_changes(find_env(args.env), base, given_keys(bindings) | varied)
        values = dict.fromkeys(dropped) | values  # A later binding cannot undo an earlier one, only reset it.
    config = base | values | dict.fromkeys(varied - {*values}, 'varied')
    if args.env is not None and _is_half_a_recipe(config):
        raise UsageError(
            'A sweep cannot choose a recipe around an agent of your own. Give that agent to train --env '
            "first, and sweep over that run's config.gin."
        )
    if N_EPOCHS not in config and (args.minutes is not None or lacks_recipe(config)):
        values[N_EPOCHS] = None
    return [f'{key} = {value!r}' for key, value in values.items()]


def _is_half_a_recipe(config: Config) -> bool:
    """Says whether a config has an agent of its own, and nothing to learn from what that plays."""
    keys = {key.rpartition('/')[2] for key in config.values}
    return not (keys & {'SupervisedTrainer.target', 'Experiment.data'} or lacks_recipe(config))
