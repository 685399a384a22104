"""Holding back Ctrl-C and SIGTERM until the finished epochs are saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_NOTICE = b'\nStopping once this epoch is saved. Interrupt again to stop at once.\n'


class Interruption(contextlib.AbstractContextManager['Interruption']):
    """Inside it, a first signal only sets `signal` if `has_unsaved_work()`. Any other unwinds the stack.

    On the way out, the signal is delivered as it would have been. Handlers of the user's are left alone.
    """

    def __init__(self, has_unsaved_work: Callable[[], bool]) -> None:
        self.signal: int | None = None
        self._has_unsaved_work = has_unsaved_work
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> 'Interruption':
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: Any) -> None:
        is_first, self.signal = self.signal is None, number
        if not (is_first and self._has_unsaved_work()):
            raise KeyboardInterrupt
        with contextlib.suppress(OSError):
            os.write(2, _NOTICE)  # The interrupted code may be inside a print.

    def __exit__(self, kind: Any, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.signal is not None and (kind is None or self._previous[self.signal] == signal.SIG_DFL):
            signal.raise_signal(self.signal)
