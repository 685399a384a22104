"""The program of every `Child`: `python tied.py PATH TARGET ARGUMENT...`, with `sys.path` as JSON.

The parent holds the other end of standard input. However the parent dies, that pipe closes, and then this
process ends with all that it started. Run as a script, this needs nothing else to be importable.
"""

import contextlib
import json
import os
import pickle
import pkgutil
import queue
import runpy
import signal
import sys
import threading
from typing import IO, Any

PIPE_CLOSED = (OSError, EOFError, pickle.UnpicklingError)


def send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def kill_group(pid: int) -> None:
    """Ends a child along with the processes that it started, such as simulators."""
    with contextlib.suppress(OSError):
        if sys.platform == 'win32':
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _run_module(name: str, lifeline: int) -> None:
    def die_with_parent() -> None:
        os.read(lifeline, 1)
        kill_group(os.getpid())

    if sys.platform == 'linux':  # The kernel does it, even while C code holds the GIL or Python shuts down.
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=die_with_parent, daemon=True).start()
    runpy.run_module(name, run_name='__main__', alter_sys=True)


def _serve(class_name: str, lifeline: int) -> None:
    requests, replies = os.fdopen(lifeline, 'rb'), os.fdopen(os.dup(1), 'wb')
    os.dup2(2, 1)  # What the user's code prints must stay out of the replies.
    sys.stdout = sys.stderr
    if sys.platform != 'win32':  # A fork that kept the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(0, replies.fileno()))
    server: Any = pkgutil.resolve_name(class_name)()
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(*PIPE_CLOSED):
            while True:
                messages.put(pickle.load(requests))
        try:  # The parent has gone, perhaps in the middle of a long job.
            server.close()
        finally:
            kill_group(os.getpid())

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    with contextlib.suppress(BrokenPipeError):
        while True:
            send(replies, server.handle(messages.get()))
    listener.join()


if __name__ == '__main__':
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Code that asks for input fails rather than waits.
    sys.path[:] = json.loads(sys.argv.pop(1))
    target = sys.argv.pop(1)
    (_serve if ':' in target else _run_module)(target, lifeline)
