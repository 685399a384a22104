"""Additions that a client has accepted, and that a thread of their own takes to the service."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.replay.hierarchy import bucket_key
from episodic_trainer.replay.row_layout import RowLayout
from episodic_trainer.replay.service.limiter import LimiterTimeoutError
from episodic_trainer.support.held_signals import held_signals

Additions = Sequence[tuple[PyTree, Sequence[Any]]]

_MAX_BYTES, _MAX_CALLS = 4 << 20, 1024
_POLL_SECONDS = 0.1


class _Call(NamedTuple):
    additions: Additions
    n_rows: int
    n_bytes: int


class Outbox:
    """Calls of `add_all`, in order. All that have gathered during one sending go together in the next.

    So no row waits for a timer, or for more rows. One thread puts calls in, and any may wait for them.

    Args:
        send: Carries out the first calls of a list, at least one, and returns how many.
        depth: The buffer's `hierarchy_depth`.
        max_rows: The most rows that may be on their way.

    Attributes:
        layout: That of the buffer's rows. No call is accepted while it has no signatures.
    """

    def __init__(self, send: Callable[[list[Additions]], int], depth: int, max_rows: float) -> None:
        self.layout = RowLayout(None)
        self._send, self._depth, self._max_rows = send, depth, max_rows
        self._calls: list[_Call] = []  # Those being sent too.
        self._n_rows = self._n_bytes = self._n_done = 0
        self._changed = threading.Condition()
        self._timeout: LimiterTimeoutError | None = None  # The latest, after which the sender tries again.
        self._failure: Exception | None = None  # What has ended the sender.
        self._is_closed = False
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def put(self, additions: Additions) -> bool:
        """Accepts a copy, once there is room. Returns false for a call that is large or may be refused."""
        checked: list[Any] = []
        n_rows = n_bytes = 0
        for stacked, buckets in additions:
            if not (self.layout.signatures and isinstance(buckets, list | tuple)):
                return False
            try:
                columns, keys = self.layout.flatten(stacked), bucket_key(buckets, 'buckets')
            except UsageError:
                return False
            n_rows += len(columns[0])
            n_bytes += sum(column.nbytes for column in columns)
            if len(buckets) != self._depth or n_rows > self._max_rows or n_bytes > _MAX_BYTES // 2:
                return False
            checked.append((self.layout.unflatten([column.copy() for column in columns]), keys))
        with self._changed:
            self._wait_until(
                lambda: (
                    self._n_rows + n_rows <= self._max_rows
                    and self._n_bytes + n_bytes <= _MAX_BYTES
                    and len(self._calls) < _MAX_CALLS
                )
            )
            with held_signals:
                self._calls.append(_Call(checked, n_rows, n_bytes))
                self._n_rows += n_rows
                self._n_bytes += n_bytes
                self._changed.notify_all()
        return True

    def flush(self) -> None:
        """Returns once the calls accepted so far have been carried out."""
        with self._changed:
            n_accepted = self._n_done + len(self._calls)
            self._wait_until(lambda: self._n_done >= n_accepted)

    def close(self) -> None:
        """Flushes for the last time: rows that the limiter holds back for its timeout are given up."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self.flush()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        earlier = self._timeout
        while self._failure is None:
            if is_ready():
                return
            if self._timeout is not None and self._timeout is not earlier:
                raise LimiterTimeoutError(
                    f'{self._timeout} The {self._n_rows:,} rows of earlier batched calls are still waiting.'
                )
            self._changed.wait(_POLL_SECONDS)
            held_signals.deliver()  # Nothing has changed on this side yet.
        lost = f'The last {self._n_rows:,} rows of batched calls'
        if isinstance(self._failure, LimiterTimeoutError):
            raise LimiterTimeoutError(f'{self._failure} {lost} were not added.')
        kind = type(self._failure) if isinstance(self._failure, UsageError) else UsageError
        raise kind(f'{self._failure} {lost} may not have been added.') from self._failure

    def _keep_sending(self) -> None:
        while self._failure is None:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._is_closed)
                if not (calls := self._calls.copy()):
                    return
            try:
                done = calls[: self._send([call.additions for call in calls])]
            except Exception as error:
                self._note(error)
                continue
            with self._changed:
                del self._calls[: len(done)]
                self._n_done += len(done)
                self._n_rows -= sum(call.n_rows for call in done)
                self._n_bytes -= sum(call.n_bytes for call in done)
                self._timeout = None
                self._changed.notify_all()

    def _note(self, error: Exception) -> None:
        with self._changed:
            self._changed.notify_all()
            if isinstance(error, LimiterTimeoutError) and not self._is_closed:
                self._timeout = error
                self._changed.wait(_POLL_SECONDS)  # The timeout may be 0.
            else:
                self._failure = error
