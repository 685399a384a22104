"""Environment variables, which a process on Ray has from its node, and not from the run that it works for.

Most of them describe a machine or hold a secret, so only `_CARRIED` are sent. The others are compared.
"""

import os
import re
import socket
import zlib
from collections.abc import Iterable

from episodic_trainer.parallel.child import thread_limits

_CARRIED = ('KERAS_BACKEND', 'TF_ENABLE_ONEDNN_OPTS')  # They change what a network computes.
_READ = re.compile(rb"""(?:getenv\(|environ\.get\(|environ\[)\s*['"](\w+)['"](?!\] *=[^=])""")


def carried() -> dict[str, str]:
    """Returns the variables to set wherever this process has work done."""
    return {name: os.environ[name] for name in _CARRIED if name in os.environ}


def read_by(sources: Iterable[bytes]) -> dict[str, int]:
    """Returns a checksum of each variable that these sources read by name, as this process has it."""
    names = [name.decode() for source in sources for name in _READ.findall(source)]
    ours = thread_limits(1)  # We set these in every worker.
    return {name: _checksum(name) for name in names if name not in ours}


def differences(expected: dict[str, int]) -> list[str]:
    """Returns a warning for each variable of another process's `read_by` that is different here."""
    return [
        f'Your code reads the environment variable {name}, which is different on the Ray node '
        f'{socket.gethostname()}. If results depend on it, set it there before `ray start`, or use a gin '
        'binding in its place.'
        for name, checksum in expected.items()
        if _checksum(name) != checksum
    ]


def _checksum(name: str) -> int:
    return zlib.crc32(ascii(os.environ.get(name)).encode()) & 0xFFFF  # Too short to give a secret away.
