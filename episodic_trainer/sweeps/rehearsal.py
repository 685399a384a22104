"""The side of `checks` that loads configs. It runs as a process of its own, and so sees what a trial sees.

Its arguments are a task, and a folder with that task's `request.json`. Answers go to `answers.jsonl` there.
"""

import glob
import json
import os
import pathlib
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.config.active import active_config, bind, bound_value, clear_bindings, unread_bindings
from episodic_trainer.config.bindings import Config, is_macro, short_key
from episodic_trainer.config.files import load_config
from episodic_trainer.config.gin_internals import shorten_references
from episodic_trainer.config.module_folders import notices_to, path_entry
from episodic_trainer.core.errors import DivergenceError, UsageError
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults
from episodic_trainer.runs.directions import Directions
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.from_env import bind_env_defaults
from episodic_trainer.support.imports import is_users_code

Answers = Iterator[dict[str, Any]]

_CAPS = {
    'Experiment.episodes_per_epoch': 4,
    'Experiment.evaluation_episodes': 2,
    'Experiment.max_data_episodes': 50,
    'Run.n_epochs': 1,
    'SupervisedTrainer.n_steps_per_epoch': 2,
}
_CAPS_IF_SET = {
    'Experiment.confirmation_episodes': 2,
    'Run.collect_episodes': 4,
    'Run.collect_steps': 100,
    'Run.workers': 0,
}


def resolve(configs: list[str], bindings: list[str], keys: list[str], values: list[str]) -> Answers:
    """Loads the base and every key and value of the grid, and answers with gin's own spelling of each."""
    known = list(sys.path)
    load_config(configs, [*(f'{key} = None' for key in keys if is_macro(key)), *bindings])
    base = _loaded()
    try:
        load_config((), [f'grid_value_{index} = {text}' for index, text in enumerate(values)])
        loaded = _loaded()
        spelt_values = [repr(loaded.values[f'grid_value_{index}']) for index in range(len(values))]
        spelt_keys = []
        for index, key in enumerate(keys):
            load_config((), [f"{key} = 'grid key {index}'"])
            loaded = _loaded()
            spelt_keys += [name for name, value in loaded.values.items() if value == f'grid key {index}']
    except UsageError as error:
        raise UsageError(re.sub('\n  In --gin_param.*', '', str(error)) + '\n  In Sweep.grid') from None
    modules = _own_modules()
    own = [key for key in base.values if key.startswith('Sweep.')]
    yield {
        'base': str(_with_absolute_data(Config(loaded.imports, base.without(own).values))),
        'keys': spelt_keys,
        'values': spelt_values,
        'path': [
            *(each for each in sys.path if each not in known),
            *(path_entry(os.path.dirname(each)) for each in modules),
        ],
        'modules': modules,
    }


def _loaded() -> Config:
    shorten_references()
    return active_config()


def _with_absolute_data(config: Config) -> Config:
    def absolute(path: Any) -> Any:
        return os.path.abspath(path) if isinstance(path, str) and glob.glob(path) else path

    if (data := config.values.get('Experiment.data')) is None:
        return config
    paths = list(map(absolute, data)) if isinstance(data, list | tuple) else absolute(data)
    return config | {'Experiment.data': paths}


def _own_modules() -> list[str]:
    """Returns the files and folders of the imported top-level modules that are not installed."""
    paths = []
    for name, module in list(sys.modules.items()):
        spec = getattr(module, '__dict__', {}).get('__spec__')
        if spec is None or '.' in name or name != spec.name or name == 'episodic_trainer':
            continue
        for path in spec.submodule_search_locations or [spec.origin] * spec.has_location:
            if is_users_code(path):
                paths.append(os.path.abspath(path))
    return paths


def rehearse(configs: list[str], n_played: int, keys: list[str]) -> Answers:
    """Builds each config's run, and answers with what went wrong or what it logged.

    The first `n_played` also run a very short epoch, as do later ones while any of `keys` is unread.
    """
    unread = set(keys)
    for index, text in enumerate(configs):
        with tempfile.TemporaryDirectory() as folder:
            answer = _rehearse_one(Config.parse(text), folder, index < n_played or bool(unread))
        unread -= set(answer['read'])
        yield answer


def _rehearse_one(config: Config, folder: str, play: bool) -> dict[str, Any]:
    clear_bindings()
    answer: dict[str, Any] = {}
    run = None
    try:
        with notices_to(sys.stderr):  # `resolve` has shown these to the user.
            load_config((), [str(config)])
        bind_data_defaults(Experiment(), folder)
        bind_env_defaults()
        _shorten()
        run = Experiment().as_bound().build_run(folder)
        if play:
            answer['metrics'] = _metric_names(run.run())
            answer['directions'] = Directions.read(run.folder.path).known
    except Exception as error:
        message = re.sub(r"\n\s*In call to configurable '.*", '', str(error))
        if not isinstance(error, UsageError):
            message = f'{type(error).__name__}: {message}'
        # So short an epoch can fail where a whole one would not, as when it leaves the buffer empty.
        is_refusal = isinstance(error, ValueError | TypeError) and type(error) is not DivergenceError
        answer['refusal' if is_refusal and run is None else 'failure'] = message
    unread = set(unread_bindings())
    return answer | {'read': [key for key in config.values if short_key(key) not in unread]}


def _metric_names(metrics: dict[str, Any]) -> list[str]:
    """Includes those of validation, for which so few episodes may have left none."""
    holds_out = any(key.endswith('.validation_fraction') and bound_value(key) for key in _loaded().values)
    validation = [re.sub('^train/', 'valid/', name) for name in metrics if holds_out]
    return list(dict.fromkeys([*metrics, *validation]))


def _shorten() -> None:
    """Lowers the counts that make an epoch long, and keeps it in this process. Bad values stay."""
    for key in {*_CAPS, *_loaded().values}:
        name = key.rpartition('/')[2]
        if (cap := (_CAPS | _CAPS_IF_SET).get(name)) is not None:
            value = bound_value(key)
            if (value is None and name in _CAPS) or (type(value) in (int, float) and value > cap):
                bind({key: cap})
    bind({'Run.ray_address': None, 'Run.asynchronous': False})


def _main(task: str, folder: pathlib.Path) -> None:
    tempfile.tempdir = str(folder)  # It is removed even if this process is killed.
    request = json.loads((folder / 'request.json').read_bytes())
    tasks: dict[str, Callable[..., Answers]] = {'resolve': resolve, 'rehearse': rehearse}
    warnings.simplefilter('ignore')
    terminal = os.fdopen(os.dup(2), 'w')  # It gets only the names of the modules from a run's folder.
    os.dup2(1, 2)
    with terminal, notices_to(terminal), (folder / 'answers.jsonl').open('a') as answers:
        try:
            for answer in tasks[task](*request):
                print(json.dumps(answer), file=answers, flush=True)
        except UsageError as error:
            print(json.dumps({'refusal': str(error)}), file=answers)


if __name__ == '__main__':
    _main(sys.argv[1], pathlib.Path(sys.argv[2]))
