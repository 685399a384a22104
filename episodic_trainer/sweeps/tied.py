"""Runs a module as `python -m` does, until standard input closes: `python tied.py PATH MODULE ARGUMENT...`.

The parent holds the other end of that pipe, so however the parent dies, this process and its children do too.
`PATH` is the whole of `sys.path`, as JSON. Run as a script, this needs nothing else to be importable.
"""

import json
import os
import runpy
import signal
import sys
import threading


def _die_at_end_of(pipe: int) -> None:
    if sys.platform == 'linux':  # The kernel does it, even while C code holds the GIL or Python shuts down.
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    os.read(pipe, 1)
    if hasattr(os, 'killpg'):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


if __name__ == '__main__':
    threading.Thread(target=_die_at_end_of, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Code that asks for input fails rather than waits.
    sys.path[:] = json.loads(sys.argv.pop(1))
    runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)
