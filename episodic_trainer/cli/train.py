"""`train`: runs an experiment, and says what came of it."""

import argparse
import contextlib
import itertools
import os
import pathlib
import shlex
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import Any

from episodic_trainer.cli.flags import add_run_arguments, flag_bindings, worker_flags
from episodic_trainer.config.active import active_config, bind, is_bound, written_values
from episodic_trainer.config.bindings import Config
from episodic_trainer.config.files import load_config, shipped_configs
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.inventory import inventory, inventory_lines
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults
from episodic_trainer.runs.defaults.saved_defaults import keep_saved_defaults
from episodic_trainer.runs.defaults.source_defaults import following_source
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.folder.data_intake import changed_files
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.folder.saved_states import home_of
from episodic_trainer.runs.run import Run
from episodic_trainer.support.text import printable


def train_configs() -> list[str]:
    """Returns the names of the shipped configs that describe one run."""
    return [name for name in shipped_configs() if not name.startswith('sweeps/')]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'With neither a config nor --data, it trains cartpole. With --data alone, it clones the behaviour in '
        'the data. The same command on the same folder resumes. Shipped configs: '
        f'{", ".join(train_configs())}.'
    )
    add_run_arguments(parser, workers='processes that play episodes (default: none, so this one does)')
    parser.add_argument(
        '--init_from',
        metavar='RUN',
        help='start from the matching weights of a run or a checkpoint',
    )
    parser.add_argument(
        '--freeze',
        action='append',
        metavar='PATTERN',
        help="with --init_from, layers not to train, such as hidden or 'hidden/dense_1'; may be repeated",
    )


def main(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    configs = [*args.configs, *args.gin_file] or ([] if args.data else [_default_config(args.init_from)])
    load_config(configs, [*flag_bindings(args), *_warm_start_bindings(args)])
    if is_bound('Sweep.base') or is_bound('Sweep.grid'):
        raise UsageError(
            f'The config describes a sweep. Run it with: {_command_name()} sweep {shlex.join(configs)}'
        )
    options = worker_flags(args, 0)  # These stay out of config.gin, which must repeat the run on any machine.
    bind({'Experiment.seed': Experiment().seed})
    with _explaining_new_data(args.output_dir):
        run = _build_run(args, configs, options)
    run.run()
    print(_closing_lines(run, time.perf_counter() - started))


def _build_run(args: argparse.Namespace, configs: list[str], options: dict[str, Any]) -> Run:
    given = list(written_values())
    with following_source(args.output_dir):
        bind_data_defaults(args.output_dir or 'runs/.surveys')
    folder = RunFolder(args.output_dir or _default_folder(configs, args.data or []))
    keep_saved_defaults(folder, given)
    # Said first, because building the run imports TensorFlow, which takes seconds.
    is_resumed = bool(folder.checkpoints.files())
    print(f'{"Resuming" if is_resumed else "Training in"} {folder.path}', flush=True)
    experiment = Experiment()
    if not is_resumed and experiment.dataset is not None:
        next(iter(experiment.dataset), None)  # Settles a table's columns, which the run then relies on.
        print(*map(printable, inventory_lines(inventory(experiment.dataset))), sep='\n', flush=True)
    return experiment.build_run(folder.path, **options)


@contextlib.contextmanager
def _explaining_new_data(output_dir: str | None) -> Iterator[None]:
    """Adds to a reader's error the files that have changed since the run read them, and the way on."""
    try:
        yield
    except DataError as error:
        if output_dir is None or not (files := _changed_files(folder := RunFolder(output_dir))):
            raise
        raise DataError(f'{error}\nThe data has changed. {files}\n{folder.fresh_start_on_data}') from None


def _changed_files(folder: RunFolder) -> str:
    return changed_files(folder.checkpoints, lambda: Experiment().dataset)


def _default_config(init_from: str | None) -> str:
    if init_from is None:
        return 'cartpole'
    config = RunFolder(home_of(pathlib.Path(init_from).expanduser())).config
    if not config.is_file():
        raise UsageError(f'There is no {config} to go by. Say what to train on, with a config or --data.')
    return str(config)


def _warm_start_bindings(args: argparse.Namespace) -> list[str]:
    source = args.init_from and os.path.abspath(os.path.expanduser(args.init_from))
    values = {'init_from': source, 'freeze': args.freeze}
    return [f'Experiment.{name} = {value!r}' for name, value in values.items() if value is not None]


def _default_folder(configs: list[str], data: list[str]) -> pathlib.Path:
    """Returns runs/NAME, or the first of NAME-2, NAME-3... that is free or holds this same run."""
    sources = [pathlib.Path(os.path.abspath(each)) for each in (*configs, *data[:1])]
    stems = [
        (path.parent if path.stem in ('data', 'config') or '*' in path.stem else path).stem
        for path in sources
    ]
    name, config, passed_over = '-'.join(stems), active_config(), None
    for number in itertools.count(1):
        folder = RunFolder(pathlib.Path('runs', name if number == 1 else f'{name}-{number}'))
        if not folder.config_changes(config):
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


def _closing_lines(run: Run, seconds: float) -> str:
    last = run.history[-1] if run.history else {}
    folder, program = shlex.quote(str(run.folder.path)), _command_name()
    reached, steps = [], []
    if 'eval/return_mean' in last:
        reached.append(f'mean return {last["eval/return_mean"]:.4g} over {last["eval/n_episodes"]} episodes')
        steps.append(f'{program} evaluate {folder} --n_episodes 100')
    losses = {'train/loss': 'training loss', 'valid/loss': 'validation loss'}
    reached += [f'{words} {last[name]:.4g}' for name, words in losses.items() if name in last]
    steps += [
        f'{program} report {folder}',
        f'{program} train {folder}/config.gin --output_dir {folder} --epochs {2 * run.epoch}',
        f'In Python: et.load_network({str(run.folder.path)!r}).predictor().predict(observations)',
    ]
    ending = 'Reached the goal' if run.reached_goal else 'Stopped early' if run.is_stopped else 'Finished'
    return (
        f'\n{ending} after epoch {run.epoch} ({seconds:.0f} s): {", ".join(reached)}.\n'
        f'The network, config.gin and metrics.jsonl are in {run.folder.path}. To try next:\n  '
        + '\n  '.join(steps)
    )


def _command_name() -> str:
    """Returns how the user can run this program again."""
    launcher = pathlib.Path(__file__).parents[2] / 'bin/episodic-trainer'
    if shutil.which('episodic-trainer'):
        return 'episodic-trainer'
    if (launcher.parent / 'environment.sh').is_file():  # This is a checkout.
        return shlex.quote(min(str(launcher), os.path.relpath(launcher), key=len))
    return f'{shlex.quote(sys.executable)} -m episodic_trainer'
