"""The `episodic-trainer` command: picks the subcommand, and turns mistakes into short messages."""

import functools
import gc
import signal
import sys
import time
import warnings
from collections.abc import Sequence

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
from episodic_trainer.cli.parser import parse
from episodic_trainer.config.files import load_config
from episodic_trainer.core.errors import UsageError

_COMMANDS = {
    'train': train,
    'sweep': sweep,
    'report': report,
    'diagnose': diagnose,
    'export': export,
    'evaluate': evaluate,
    'arena': arena,
    'play': play,
    'collect': collect,
    'check': check,
    'inspect': inspect,
    'convert': convert,
}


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
    args = parse(sys.argv[1:] if arguments is None else arguments)
    args.started = time.monotonic() if started is None else started
    module = _COMMANDS[args.command]
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            print_once = functools.cache(print_warning)
            warnings.showwarning = lambda message, *_, **__: print_once(str(message))
            if module in (check, inspect, convert):  # The others have configs to read first.
                load_config(getattr(args, 'gin_file', ()), args.gin_param)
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
