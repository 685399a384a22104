"""Holding back Ctrl-C while state is half changed. Python raises it between any two instructions."""

import _signal  # The functions of `signal` are these plus conversions to enums, at 13 times the cost.
import os
import signal
import threading
from typing import Any

_NAMES = ('SIGINT', 'SIGTERM', 'SIGALRM')  # Those whose handlers usually raise: to stop, or as a time limit.
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class _HeldSignals:
    """Inside it, a signal's handler waits for the outermost block's end, or for `deliver`.

    A second signal is handled at once, so that code which hangs can still be stopped. Outside the main
    thread, where no handler runs, it does nothing.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._handlers: dict[int, Any] = {}
        self._waiting: tuple[int, Any] | None = None
        self._holder = self._hold  # One bound method, which can be told by identity.
        self.find_main_thread()

    def find_main_thread(self) -> None:
        self._main_thread = threading.main_thread().ident

    def __enter__(self) -> None:
        if threading.get_ident() != self._main_thread:
            return
        if not self._depth:
            for number in _NUMBERS:
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not self._holder:
                    self._handlers[number] = handler
                    _signal.signal(number, self._holder)
        self._depth += 1

    def _hold(self, number: int, frame: Any) -> None:
        if self._depth and self._waiting is None:
            self._waiting = number, frame
        else:
            self.deliver()
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Handles any signal that is waiting. Call it where the state is whole."""
        if self._waiting is not None and threading.get_ident() == self._main_thread:
            (number, frame), self._waiting = self._waiting, None
            self._handlers[number](number, frame)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if threading.get_ident() != self._main_thread:
            return
        self._depth -= 1
        if not self._depth:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self._holder:
                    _signal.signal(number, handler)
            if self._waiting is not None:
                self.deliver()


held_signals = _HeldSignals()
if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=held_signals.find_main_thread)
