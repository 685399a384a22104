"""A Python process that dies with this one: a worker, a sweep's trial, or the holder of a Ray node."""

import contextlib
import json
import os
import pathlib
import pickle
import subprocess
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from episodic_trainer.parallel import tied

_THREAD_LIMITS = ('OMP_NUM_THREADS', 'OPENBLAS_NUM_THREADS', 'MKL_NUM_THREADS')
_children: weakref.WeakSet['Child'] = weakref.WeakSet()


class ChildLost(Exception):
    """A process or a Ray actor has died. The message says how, as far as that is known."""


class Child:
    """A process in a session of its own, so Ctrl-C is for its parent, which may want to finish something.

    It is not made by `multiprocessing`: forking hangs TensorFlow, and spawning would run the user's
    script again, with its import of TensorFlow.

    Args:
        target: A module to run as `python -m` does, with `arguments`. Or 'module:Class', whose instance
            answers each `call` with `handle(message)`, and has its `close()` called when the parent leaves.
        path: Where to look for modules, beyond where this process looks.
        **options: Of `subprocess.Popen`.
    """

    def __init__(self, target: str, *arguments: str, path: Sequence[str] = (), **options: Any) -> None:
        folders = dict.fromkeys(map(str, [*sys.path, *path, pathlib.Path(__file__).parents[2]]))
        options.setdefault('stdout', subprocess.PIPE)
        self._process: Any = subprocess.Popen(
            [sys.executable, '-P', '-u', tied.__file__, json.dumps(list(folders)), target, *arguments],
            stdin=subprocess.PIPE,
            start_new_session=True,
            **options,
        )
        self.pid: int = self._process.pid
        _children.add(self)

    def call(self, message: Any) -> Any:
        """Returns the server's answer to a message of plain data, or raises `ChildLost`."""
        try:
            tied.send(self._process.stdin, message)
            return pickle.load(self._process.stdout)
        except (*tied.PIPE_CLOSED, ValueError):
            self.kill()
            status = self._process.returncode
            raise ChildLost(f'signal {-status}' if status < 0 else f'exit status {status}') from None

    def poll(self) -> int | None:
        """Returns the exit status, or `None` while it runs."""
        if self._process.poll() is not None:
            self._process.stdin.close()
        return self._process.returncode

    def interrupt(self) -> None:
        """Asks it to save and stop."""
        self._process.terminate()

    def close(self) -> None:
        """Has it end as it would if this process had, and waits for that."""
        if self._process.returncode is None:
            self._process.communicate()

    def kill(self) -> None:
        """Ends it and its children now."""
        if self._process.returncode is None:
            tied.kill_group(self.pid)
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


def thread_limits(n_threads: int) -> dict[str, str]:
    """Returns the environment variables that hold NumPy's libraries to so many threads."""
    return dict.fromkeys(_THREAD_LIMITS, str(n_threads))


def _let_go_of_children() -> None:
    """Keeps a fork, such as a vector environment's, from holding their pipes open after its owner's death."""
    for pipe in [child._process.stdin for child in _children if not child._process.stdin.closed]:
        with open(os.devnull, 'wb') as nowhere:
            os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)


if sys.platform != 'win32':
    os.register_at_fork(after_in_child=_let_go_of_children)
