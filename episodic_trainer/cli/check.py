"""`check`: tries an environment, and says what would give wrong results."""

import argparse
import importlib.util
import pathlib
import sys
from typing import Any

from episodic_trainer.cli.flags import add_number
from episodic_trainer.collection.env_check import check_env
from episodic_trainer.core.errors import UsageError, check_count, suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'env', metavar='ENV', help='a Gymnasium id, module:Id-v0, or FILE.py:NAME for a function or a class'
    )
    add_number(parser, '--max_steps', 'the longest that an episode goes on', 100)


def main(args: argparse.Namespace) -> int:
    max_steps = check_count('--max_steps', args.max_steps)
    report = check_env(_find(args.env), max_steps=max_steps)
    report.name = args.env
    print(report)
    return 0 if report.ok else 1


def _find(env: str) -> Any:
    """Returns the id, or the function in a file."""
    source, _, name = env.rpartition(':') if ':' in env else (env, '', '')
    if not source.endswith('.py'):
        return env
    path = pathlib.Path(source).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f'There is no file {source}.')
    sys.path.insert(0, str(path.parent))  # As when Python runs the file, which may import its neighbours.
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, '__module__', '') == path.stem]
        raise UsageError(
            f'Name the function or class that makes the environment, as in {source}:NAME. The file defines '
            f'{", ".join(own) or "none"}.{suggestion(name, own)}'
        )
    return getattr(module, name)
