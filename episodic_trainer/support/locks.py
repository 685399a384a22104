"""File locks that die with their process."""

import contextlib
import os
import pathlib
import sys
import time
import weakref
from collections.abc import Iterator
from typing import IO

from episodic_trainer.core.errors import UsageError

_LOCKS: weakref.WeakSet[IO[str]] = weakref.WeakSet()
if sys.platform != 'win32':  # A fork, such as a vector environment's, would hold the lock after its owner.
    os.register_at_fork(after_in_child=lambda: [lock.close() for lock in _LOCKS])


def try_lock(descriptor: int) -> bool:
    """Takes the lock on an open file until it is closed. Returns false if someone else holds it."""
    try:
        if sys.platform == 'win32':
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def folder_lock(path: pathlib.Path, what: str, rival: str, patience: float = 0) -> Iterator[None]:
    """Makes the folder of the lock file `path`, and keeps other processes out of it.

    Args:
        what, rival: For messages, what the folder is to hold, and who would be in it: 'a run' and
            'Another process is training'.
        patience: The seconds to wait for someone else to leave.
    """
    folder, deadline = path.parent, time.monotonic() + patience
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = path.open('w')
    except OSError as error:
        raise UsageError(
            f'Cannot keep {what} in {folder}: {error.strerror}. Choose another folder.'
        ) from error
    _LOCKS.add(lock)
    with lock:
        while not try_lock(lock.fileno()):
            if time.monotonic() >= deadline:
                raise UsageError(f'{rival} in {folder}. Wait for it, or choose another folder.')
            time.sleep(0.02)
        yield
