"""The `episodic-trainer` command: picks the subcommand, and turns mistakes into short messages."""

import argparse
import functools
import gc
import re
import signal
import sys
import time
import warnings
from collections.abc import Sequence

import episodic_trainer
from episodic_trainer.cli import (
    arena,
    check,
    collect,
    convert,
    diagnose,
    evaluate,
    export,
    inspect,
    play,
    report,
    sweep,
    train,
)
from episodic_trainer.cli.messages import error_message, from_users_code, is_unfilled_call, print_warning
from episodic_trainer.config.files import load_config
from episodic_trainer.core.errors import UsageError, suggestion

_COMMANDS = {
    'train': (train, 'Train in an environment, from a config, or from episode files.'),
    'sweep': (sweep, 'Train many settings and seeds, and rank them.'),
    'report': (report, 'Write one HTML page about a run or a sweep.'),
    'diagnose': (diagnose, 'Say why a run does not learn, and whether its search helps.'),
    'export': (export, "Write a run's network as a Keras, SavedModel, LiteRT or ONNX file."),
    'evaluate': (evaluate, "Play a run's network, or score it on data, and print how it does."),
    'arena': (arena, 'Play runs, checkpoints and agents against each other, and rate them.'),
    'play': (play, "Play a game against a run's agent, and see what it thinks."),
    'collect': (collect, "Record episodes of a run's network or of a config's agent."),
    'check': (check, 'Try an environment, and point out what would give wrong results.'),
    'inspect': (inspect, 'Describe episode files, and point out anything suspicious.'),
    'convert': (convert, 'Write episode files again in another format.'),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser('episodic-trainer', description='Trains Keras networks from episodes.')
    parser.add_argument('--version', action='version', version=f'%(prog)s {episodic_trainer.__version__}')
    commands = parser.add_subparsers(title='commands', dest='command', metavar='COMMAND', required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(parser=command)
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


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Takes `--output-dir` for `--output_dir`, and answers an unknown flag with its command's usage."""
    spelt = [re.sub(r'^--\w[\w-]*', lambda flag: '--' + flag[0][2:].replace('-', '_'), x) for x in arguments]
    args, unknown = _parser().parse_known_args(spelt)
    if unknown:
        flags = re.findall(r'--\w+', args.parser.format_usage())
        hint = suggestion(unknown[0].partition('=')[0], flags) if unknown[0].startswith('-') else ''
        advice = " Any other setting is a binding: --gin_param 'Name.parameter = value'."
        args.parser.error(f'unrecognized arguments: {" ".join(unknown)}.{hint or advice}')
    return args


def program() -> int:
    """Is `main` for a process that ends with it."""
    status = main(started=time.monotonic() - time.thread_time())  # So far it has only been importing.
    gc.collect()
    gc.freeze()  # Otherwise Python spends over a second on its way out, taking TensorFlow's modules apart.
    return status


def main(arguments: Sequence[str] | None = None, *, started: float | None = None) -> int:
    """Runs the command, and returns its exit status: 2 after a user's mistake, and 130 if interrupted.

    `--minutes` count from `started`, which is a `time.monotonic()`, or else from now.
    """
    args = _parse(sys.argv[1:] if arguments is None else arguments)
    args.started = time.monotonic() if started is None else started
    module = _COMMANDS[args.command][0]
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            print_once = functools.cache(print_warning)
            warnings.showwarning = lambda message, *_, **__: print_once(str(message))
            if module in (check, inspect, convert):  # The others have configs to read first.
                load_config((), args.gin_param)
            status = module.main(args)
    except KeyboardInterrupt:
        resume = ' The same command resumes from the last checkpoint.' if module in (train, sweep) else ''
        print(f'\nInterrupted.{resume}', file=sys.stderr)
        return 130
    except Exception as error:
        if not isinstance(error, UsageError) and not is_unfilled_call(error):
            error.__traceback__ = from_users_code(error.__traceback__)
            raise
        print(error_message(error), file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status or 0
