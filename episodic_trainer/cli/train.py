"""`train`: runs an experiment, and says what came of it."""

import argparse
import glob
import itertools
import os
import pathlib
import re
import shlex
import textwrap
import time
import warnings
from typing import Any

from episodic_trainer.cli.closing import closing_lines, command_name
from episodic_trainer.cli.env_fit import data_misfit
from episodic_trainer.cli.env_flag import given_keys, use_env
from episodic_trainer.cli.flags import flag_bindings, worker_flags
from episodic_trainer.config.active import active_config, bind, is_bound, unbind, written_values
from episodic_trainer.config.bindings import Config
from episodic_trainer.config.files import load_config
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs.make import is_registered
from episodic_trainer.envs.names import short_name
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.inventory import inventory, inventory_lines
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults
from episodic_trainer.runs.defaults.env_defaults import MEASURED, keys_of_one_env
from episodic_trainer.runs.defaults.saved_defaults import keep_saved_defaults
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.folder.data_intake import changed_files, explaining_new_data
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.folder.saved_states import home_of
from episodic_trainer.runs.from_env import bind_env_defaults
from episodic_trainer.runs.run import Run
from episodic_trainer.support.imports import gym
from episodic_trainer.support.text import printable
from episodic_trainer.sweeps.plan import N_EPOCHS


def main(args: argparse.Namespace) -> None:
    configs = _load_configs(args)
    if is_bound('Sweep.base') or is_bound('Sweep.grid'):
        raise UsageError(
            f'The config describes a sweep. Run it with: {command_name()} sweep {shlex.join(configs)}'
        )
    options = worker_flags(args, 0)  # These stay out of config.gin, which must repeat the run on any machine.
    if args.minutes is not None and not is_bound(N_EPOCHS):
        bind({N_EPOCHS: None})
    with explaining_new_data(args.output_dir, lambda: Experiment().dataset):
        is_fresh = False
        if args.env is not None:
            is_fresh = _use_env(args) or not (configs or args.data or is_bound('SupervisedTrainer.target'))
        bind({'Experiment.seed': Experiment().seed})
        run = _build_run(args, configs, options, is_fresh)
    run.run(started=args.started)
    print(closing_lines(run, time.monotonic() - args.started))


def _load_configs(args: argparse.Namespace) -> list[str]:
    """Loads the configs that were given, or else the default one if nothing says what to learn from."""
    configs, bindings = [*args.configs, *args.gin_file], [*flag_bindings(args), *_warm_start_bindings(args)]
    for name in configs:
        if name.endswith('.py') or (re.search(r'[-_]v\d+$|\.py:', name) and not glob.glob(f'{name}*')):
            raise UsageError(f"'{name}' is no config. For an environment, give: --env {shlex.quote(name)}")
    if not (configs or args.data):
        if args.init_from is not None:
            configs = [_source_config(args.init_from)]
        elif args.env is None:
            configs = ['cartpole']
    load_config(configs, bindings)
    return configs


def _use_env(args: argparse.Namespace) -> bool:
    """Binds `--env`, and says whether that has left a config of Q-learning to be fitted to it anew."""
    experiment, before = Experiment(), written_values()
    dropped = use_env(args, data_misfit) if experiment.data is not None else use_env(args)
    after, stale = Config(values=written_values()), []
    if after.values != before and after.referent('SupervisedTrainer.batch_transform') == 'QLearning':
        stale = sorted(keys_of_one_env(after) - given_keys(args.gin_param))
        unbind(stale)
    if dropped := dropped + stale:
        print(printable(f"Left out, as they describe the config's environment: {', '.join(dropped)}."))
    _warn_of_other_arguments(args, experiment.dataset)
    return bool(stale)


def _warn_of_other_arguments(args: argparse.Namespace, dataset: Dataset | None) -> None:
    if dataset is None or dataset.env_id != args.env or is_bound('make_env.kwargs'):
        return
    own = gym.spec(args.env).kwargs if is_registered(args.env) else {}
    stated = dataset.env_kwargs.items()
    if kwargs := {key: x for key, x in stated if key != 'render_mode' and repr(x) != repr(own.get(key))}:
        warnings.warn(
            f'The data was recorded with the arguments {kwargs!r:.200}, which --env does not take from it. '
            'To evaluate with them, leave out --env or bind make_env.kwargs.',
            stacklevel=1,
        )


def _build_run(args: argparse.Namespace, configs: list[str], options: dict[str, Any], is_fresh: bool) -> Run:
    given = list(written_values())
    bind_data_defaults(Experiment(), args.output_dir, args.output_dir or 'runs/.surveys')
    choices = bind_env_defaults(always=is_fresh)
    folder = RunFolder(
        args.output_dir or _default_folder(_run_name(args, configs), given if choices else None)
    )
    keep_saved_defaults(folder, given)
    # Said first, because building the run imports TensorFlow, which takes seconds.
    is_resumed = bool(folder.checkpoints.files())
    print(f'{"Resuming" if is_resumed else "Training in"} {folder.path}', flush=True)
    experiment = Experiment().as_bound()
    if not is_resumed and choices:
        print(*map(printable, choices), sep='\n', flush=True)
    if not is_resumed and experiment.dataset is not None:
        next(iter(experiment.dataset), None)  # Settles a table's columns, which the run then relies on.
        print(*map(printable, inventory_lines(inventory(experiment.dataset))), sep='\n', flush=True)
    return experiment.build_run(folder.path, **options)


def _changed_files(folder: RunFolder) -> str:
    return changed_files(folder.checkpoints, lambda: Experiment().dataset)


def _source_config(init_from: str) -> str:
    config = RunFolder(home_of(pathlib.Path(init_from).expanduser())).config
    if not config.is_file():
        raise UsageError(
            f'There is no {config} to go by. Say what to train on, with a config, --env or --data.'
        )
    return str(config)


def _warm_start_bindings(args: argparse.Namespace) -> list[str]:
    source = args.init_from and os.path.abspath(os.path.expanduser(args.init_from))
    values = {'init_from': source, 'freeze': args.freeze}
    return [f'Experiment.{name} = {value!r}' for name, value in values.items() if value is not None]


def _run_name(args: argparse.Namespace, configs: list[str]) -> str:
    """Joins the names of the configs, and of the data or else the environment."""
    sources = [pathlib.Path(os.path.abspath(each)) for each in (*configs, *(args.data or ())[:1])]
    stems = [
        (path.parent if path.stem in ('data', 'config') or '*' in path.stem else path).stem
        for path in sources
    ]
    if args.env and not args.data:
        stems.append(short_name(args.env))
    return '-'.join(stems)


def _default_folder(name: str, given: list[str] | None) -> pathlib.Path:
    """Returns runs/NAME, or the first of NAME-2, NAME-3... that is free or holds this same run.

    If an environment's trial has completed the keys `given`, what it measured need not be the same.
    """
    config, passed_over = active_config(), None
    measured = [] if given is None else [*filter(MEASURED.fullmatch, written_values().keys() - set(given))]
    for number in itertools.count(1):
        folder = RunFolder(pathlib.Path('runs', name if number == 1 else f'{name}-{number}'))
        if not folder.config_changes(config, free=measured):
            break
        passed_over = folder
    if passed_over and not folder.has_results():
        print(*map(printable, _why_not(passed_over, config)), sep='\n')
    return folder.path


def _why_not(folder: RunFolder, config: Config) -> list[str]:
    """Says why a folder is passed over, and how to make use of its run."""
    changes, path = textwrap.shorten(folder.config_changes(config), 200), shlex.quote(str(folder.path))
    files = _changed_files(folder)
    return [
        f'{folder.path} holds a run with other settings or data: {changes}. {files}'.rstrip(),
        f"  To go on with it, if only a learning rate, an agent's options or added episodes differ: "
        f'--output_dir {path}',
        f'  To start from its weights: --init_from {path}',
    ]
