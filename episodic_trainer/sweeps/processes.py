"""Starting the processes of a sweep, and telling from their logs why they failed."""

import contextlib
import dataclasses
import os
import pathlib
import re
import signal
import time

from episodic_trainer.parallel import variables
from episodic_trainer.parallel.child import Child, thread_limits

_TENSORFLOW_THREADS = ('TF_NUM_INTRAOP_THREADS', 'TF_NUM_INTEROP_THREADS', 'NPROC')  # The last is XLA's.
_HEADING = '--- Started'
_TAIL_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Command:
    """`python -m` with `arguments`.

    Attributes:
        log: The file that its output is added to.
        path: Where else to look for modules, beyond where the process that starts it looks.
        keeps_stderr: Whether its standard error is that of the process that starts it.
        carried: Environment variables to set, on top of those of the process that starts it.
    """

    arguments: list[str]
    log: pathlib.Path
    path: list[str]
    cwd: str = dataclasses.field(default_factory=os.getcwd)
    keeps_stderr: bool = False
    carried: dict[str, str] = dataclasses.field(default_factory=variables.carried)

    def start(self, n_threads: int) -> Child:
        limits = thread_limits(n_threads) | dict.fromkeys(_TENSORFLOW_THREADS, str(n_threads))
        # Without growth, the first process takes all of a GPU's memory.
        environment = {'TF_FORCE_GPU_ALLOW_GROWTH': 'true', **os.environ, **self.carried, **limits}
        cwd = self.cwd if os.path.isdir(self.cwd) else None
        with self.log.open('a') as log:
            print(f'{_HEADING} {time.strftime("%Y-%m-%d %H:%M:%S")}', file=log, flush=True)
            errors = None if self.keeps_stderr else log
            return Child(*self.arguments, path=self.path, stdout=log, stderr=errors, cwd=cwd, env=environment)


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
    last_line = text.strip().rpartition('\n')[2]
    cause = text[starts[-1].end() :] if starts else f'Exit status {status}. {last_line}'
    cause = ' '.join(re.sub(r"\n\s*In call to configurable '.*", '', cause).split())
    return cause if len(cause) <= 400 else f'{cause[:400]}...'
