"""File locks that die with their process."""

import sys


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
