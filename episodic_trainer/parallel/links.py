"""The two kinds of worker, behind one interface: a local process, and a Ray actor."""

import contextlib
import functools
import os
import queue
import signal
import struct
import subprocess
import sys
import threading
from typing import IO, Any, Protocol

from episodic_trainer.parallel.worker import Worker

_LENGTH = struct.Struct('<Q')
_ONE_THREAD = dict.fromkeys(('OMP_NUM_THREADS', 'OPENBLAS_NUM_THREADS', 'MKL_NUM_THREADS'), '1')


class WorkerLost(Exception):
    """The worker has died. The message says how, as far as that is known."""


class Link(Protocol):
    """One thread calls `wait_until_ready` and then `call`. Any thread may call `kill`."""

    def wait_until_ready(self) -> None: ...

    def call(self, message: bytes) -> bytes: ...

    def kill(self) -> None: ...


class ProcessLink:
    """A child process, which ends as soon as its parent does.

    It is not made by `multiprocessing`: forking hangs TensorFlow, and spawning would run the user's
    script again, with its import of TensorFlow.
    """

    def __init__(self) -> None:
        program = f'import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()'
        self._process: Any = subprocess.Popen(
            [sys.executable, '-c', program, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ONE_THREAD | os.environ,
            start_new_session=True,  # Ctrl-C is for the run, which may want to finish its epoch.
        )

    def wait_until_ready(self) -> None:
        self.call(b'')

    def call(self, message: bytes) -> bytes:
        try:
            _send(self._process.stdin, message)
            return _receive(self._process.stdout)
        except (OSError, EOFError, ValueError):
            self.kill()
            status = self._process.returncode
            raise WorkerLost(f'signal {-status}' if status < 0 else f'exit status {status}') from None

    def kill(self) -> None:
        if self._process.returncode is None:
            _kill_group(self._process.pid)
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()


def _kill_group(pid: int) -> None:
    """Ends a worker along with the processes that it started, such as simulators."""
    with contextlib.suppress(OSError):
        if sys.platform == 'win32':
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def serve() -> None:
    """The child's side of a `ProcessLink`."""
    requests, replies = os.fdopen(os.dup(0), 'rb'), os.fdopen(os.dup(1), 'wb')
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the user's code prints must stay out of the replies.
    sys.stdout = sys.stderr
    if sys.platform != 'win32':  # A fork that kept the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=functools.partial(os.dup2, 0, replies.fileno()))
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                messages.put(_receive(requests))
        _kill_group(os.getpid())  # The parent has gone, perhaps in the middle of a long job.

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker()
    with contextlib.suppress(BrokenPipeError):
        while True:
            message = messages.get()
            _send(replies, message and worker.handle(message))
    _kill_group(os.getpid())


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    def read(size: int) -> bytes:
        if len(content := pipe.read(size)) < size:
            raise EOFError
        return content

    return read(*_LENGTH.unpack(read(_LENGTH.size)))


class RayLink:
    """An actor with one CPU. It waits for as long as the cluster has none to spare."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._actor = ray.remote(Worker).options(num_cpus=1, scheduling_strategy='SPREAD').remote()

    def wait_until_ready(self) -> None:
        self._get(self._actor.__ray_ready__.remote())

    def call(self, message: bytes) -> bytes:
        return self._get(self._actor.handle.remote(message))

    def _get(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(' '.join(str(error).split())[-300:]) from None

    def kill(self) -> None:
        self._ray.kill(self._actor)
