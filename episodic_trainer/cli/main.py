"""The `episodic-trainer` command: picks the subcommand, and turns mistakes into short messages."""

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gin

import episodic_trainer
from episodic_trainer.cli import collect, convert, evaluate, export, inspect, report, sweep, train
from episodic_trainer.data.errors import UsageError
from episodic_trainer.data.imports import tqdm
from episodic_trainer.formats.text import printable
from episodic_trainer.runs.configs import load_config

_COMMANDS = {
    'train': (train, 'Train from a config, from episode files, or from both.'),
    'sweep': (sweep, 'Train many settings and seeds, and rank them.'),
    'report': (report, 'Write one HTML page about a run or a sweep.'),
    'export': (export, "Write a run's network as a Keras, SavedModel, LiteRT or ONNX file."),
    'evaluate': (evaluate, "Play a run's network and print how it does."),
    'collect': (collect, "Record episodes of a run's network or of a config's agent."),
    'inspect': (inspect, 'Describe episode files, and point out anything suspicious.'),
    'convert': (convert, 'Write episode files again in another format.'),
}
_GIN_CONTEXT = re.compile(
    r"\n\s*(In call to configurable '(\w+)'|Gin had values bound|Caller supplied|Caller had).*"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser('episodic-trainer', description='Trains Keras networks from episodes.')
    parser.add_argument('--version', action='version', version=f'%(prog)s {episodic_trainer.__version__}')
    commands = parser.add_subparsers(dest='command', metavar='COMMAND', required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.add_argument(
            '--gin_param',
            action='extend',
            nargs=1,
            default=[],
            metavar='BINDING',
            help="one gin binding, such as 'SupervisedTrainer.batch_size=128'; may be repeated",
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 2 after a user's mistake, and 130 if interrupted."""
    args = _parser().parse_args(arguments)
    module = _COMMANDS[args.command][0]
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _WarningPrinter()
            if module in (inspect, convert):  # The others have configs to read first.
                load_config((), args.gin_param)
            module.main(args)
    except KeyboardInterrupt:
        resume = ' The same command resumes from the last checkpoint.' if module in (train, sweep) else ''
        print(f'\nInterrupted.{resume}', file=sys.stderr)
        return 130
    except (UsageError, TypeError) as error:
        if isinstance(error, TypeError) and 'No values supplied by Gin' not in str(error):
            raise
        print(_printable(f'Error: {_plain(error)}'), file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _plain(error: Exception) -> str:
    """Returns the message without gin's trail of calls, but naming the innermost if it has bindings."""
    text = str(error)
    names = [name for _, name in _GIN_CONTEXT.findall(text) if name]
    text = _GIN_CONTEXT.sub('', text)
    is_suspect = names and names[0] not in text and f'{names[0]}.' in gin.config_str()
    return f'{text}\n  Check the bindings of {names[0]}.' if is_suspect else text


def _printable(message: str) -> str:
    """Keeps text that came from a file from controlling the terminal."""
    return '\n'.join(map(printable, message.split('\n')))


class _WarningPrinter:
    """Prints each distinct warning once, as a plain line that does not tear a progress bar."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: Any, *_: Any, **__: Any) -> None:
        if str(message) not in self._seen:
            self._seen.add(str(message))
            tqdm.tqdm.write(_printable(f'Warning: {message}'), file=sys.stderr)
