"""Starting processes that die with this one, and telling from their logs why they failed."""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import time

_THREAD_LIMITS = (
    'OMP_NUM_THREADS',
    'OPENBLAS_NUM_THREADS',
    'MKL_NUM_THREADS',
    'TF_NUM_INTRAOP_THREADS',
    'TF_NUM_INTEROP_THREADS',
    'NPROC',  # XLA's.
)
_HEADING = '--- Started'
_TAIL_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Command:
    """`python -m` with `arguments`.

    Attributes:
        log: The file that its output is added to.
        path: Where else to look for modules, beyond where the process that starts it looks.
    """

    arguments: list[str]
    log: pathlib.Path
    cwd: str = dataclasses.field(default_factory=os.getcwd)
    path: list[str] = dataclasses.field(default_factory=list)


class Process:
    """A running command. It has a session of its own, so Ctrl-C reaches it only through `interrupt`."""

    def __init__(self, command: Command, n_threads: int) -> None:
        path = list(dict.fromkeys([*map(str, sys.path), *command.path]))
        program = pathlib.Path(__file__).with_name('tied.py')
        limits = dict.fromkeys(_THREAD_LIMITS, str(n_threads))
        with command.log.open('a') as log:
            print(f'{_HEADING} {time.strftime("%Y-%m-%d %H:%M:%S")}', file=log, flush=True)
            self._process = subprocess.Popen(
                [sys.executable, '-P', '-u', program, json.dumps(path), *command.arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=command.cwd if os.path.isdir(command.cwd) else None,
                # Without growth, the first process takes all of a GPU's memory.
                env={'TF_FORCE_GPU_ALLOW_GROWTH': 'true', **os.environ, **limits},
                start_new_session=True,
            )

    def poll(self) -> int | None:
        """Returns the exit status, or `None` while it runs."""
        if self._process.poll() is not None and self._process.stdin is not None:
            self._process.stdin.close()
        return self._process.returncode

    def interrupt(self) -> None:
        """Asks it to save and stop."""
        self._process.terminate()

    def kill(self) -> None:
        """Ends it and its children now."""
        if self._process.returncode is None and hasattr(os, 'killpg'):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self.poll()


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1


def failure_cause(log: pathlib.Path, status: int) -> str:
    """Returns in one line why the latest process that wrote to `log` ended with this status."""
    if status < 0:
        hint = ', as when memory runs out' if status == -9 else ''
        return f'It was ended by signal {-status} ({signal.strsignal(-status)}){hint}.'
    text = ''
    with contextlib.suppress(OSError), log.open('rb') as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors='replace').rpartition(_HEADING)[2].partition('\n')[2]
    # What follows the command line's own 'Error:', or the frames of a traceback.
    starts = list(re.finditer(r'^Error: |^Traceback .*\n(?: .*\n)*', text, re.MULTILINE))
    cause = (
        text[starts[-1].end() :] if starts else f'Exit status {status}. {text.strip().rpartition(chr(10))[2]}'
    )
    cause = ' '.join(re.sub(r"\n\s*In call to configurable '.*", '', cause).split())
    return cause if len(cause) <= 400 else f'{cause[:400]}...'
