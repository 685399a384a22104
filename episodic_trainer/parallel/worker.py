"""What runs inside a worker, on this machine or on Ray."""

import contextlib
import pickle
import socket
import sys
import traceback
import warnings
from typing import Any, NamedTuple

from episodic_trainer.config.gin_internals import Reads, original_type, read_bindings
from episodic_trainer.config.scopes import in_scope
from episodic_trainer.core.errors import UsageError
from episodic_trainer.parallel.transfer import dumps, load_bindings


class WorkerError(RuntimeError):
    """A job kept killing its workers, or raised an error that cannot be rebuilt outside them."""


class Reply(NamedTuple):
    """What comes back from a job."""

    result: Any
    error: Exception | None
    warnings: list[str]
    reads: Reads


class Worker:
    """Runs jobs. A message holds the pickled parts that have changed since the last, and the arguments."""

    def __init__(self) -> None:
        self._parts: dict[str, Any] = {}
        self._unread: dict[str, bytes] = {}

    def handle(self, message: bytes) -> bytes:
        if not message:  # It only asks whether the worker has started.
            return message
        with warnings.catch_warnings(record=True) as caught:
            # A module of the user's registers its environments again, over those that `UserCode` has brought.
            warnings.filterwarnings('ignore', '.*Overriding environment .* already in registry')
            try:
                result = self._run(*pickle.loads(message))
                if 'tensorflow' in sys.modules:
                    warnings.warn(
                        'The workers import TensorFlow, which costs each of them seconds and much memory. '
                        'Keep agents and environments in modules that do not import it.',
                        stacklevel=1,
                    )
                messages = [str(each.message) for each in caught] + self._differences()
                return dumps(Reply(result, None, messages, read_bindings()), 'the episodes from the workers')
            except (Exception, SystemExit) as error:
                return dumps(Reply(None, _portable(error), self._differences(), set()), 'an error')

    def _differences(self) -> list[str]:
        return self._parts['code'].differences() if 'code' in self._parts else []

    def close(self) -> None:
        """A worker has nothing to clean up."""

    def _run(self, parts: dict[str, bytes], name: str, arguments: tuple[Any, ...]) -> Any:
        self._unread |= parts  # After an error, the next job tries the rest again.
        for key, content in list(self._unread.items()):
            if key == 'code':
                self._parts[key] = pickle.loads(content)
                self._parts[key].install()
            elif key == 'bindings':
                self._parts['scope'] = load_bindings(content)
            else:
                self._parts[key] = pickle.loads(content)
            del self._unread[key]
        with in_scope(self._parts['scope']):
            return self._parts[name](self._parts['shared'], *arguments)


def _portable(error: BaseException) -> Exception:
    """Returns the error as it can be raised in another process, with its traceback as a note."""
    trace = ''.join(traceback.format_exception(error)).rstrip()
    portable: Any = WorkerError(f'{type(error).__name__}: {error}')
    if isinstance(error, UsageError):
        portable = UsageError(str(error))
    elif isinstance(error, Exception):
        kind = original_type(error)
        with contextlib.suppress(Exception):
            portable = pickle.loads(dumps(error if kind is type(error) else kind(str(error)), 'an error'))
    portable.add_note(f'It was raised in a worker on {socket.gethostname()}:\n{trace}')
    return portable
