"""The inside of a replay service: what its Ray actor runs.

A call is carried out at once or not at all. One that is held back takes a place in line, which changes
nothing, and is sent again when its turn comes. So nothing is ever done for a caller that has timed out, been
interrupted or died in the meantime.
"""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.parallel.cluster import import_ray
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.service.limiter import Limiter, LimiterTimeoutError

_TURN_SECONDS = 2.0  # How long a turn is kept for a caller, who may be dead.


class HeldBack(NamedTuple):
    """The answer to a call that must wait: to 'add' or to 'sample' so many rows."""

    side: str
    n_rows: int


@dataclasses.dataclass
class _Place:
    n_rows: int
    called: threading.Event = dataclasses.field(default_factory=threading.Event)
    expires: float = math.inf


class ReplayServer:
    """A buffer, its limiter, and a line of waiting callers on each side.

    Ray runs one `call` at a time, and each `wait` on a thread of its own. An asyncio actor would take 40%
    longer over a call.
    """

    def __init__(self, options: dict[str, Any], limiter: Limiter) -> None:
        self._options, self._limiter = options, limiter
        self._lines: dict[str, dict[int, _Place]] = {'add': {}, 'sample': {}}  # By ticket, first come first.
        self._lock = threading.Lock()
        self._ticket: int | None = None  # Of the call being carried out.

    @functools.cached_property
    def _buffer(self) -> HierarchicalReplayBuffer:
        """Made in the first call, because an error in a constructor would reach users as a dead actor."""
        return HierarchicalReplayBuffer(**self._options)

    def call(self, method: str, arguments: tuple[Any, ...], ticket: int | None = None) -> Any:
        """Returns what the method returns, or the `UsageError` that it raises, which Ray would wrap."""
        with self._lock:
            self._ticket = ticket
            try:
                return getattr(self, method)(*arguments)
            except UsageError as error:
                return error
            finally:
                self.leave(ticket)

    def wait(self, request: HeldBack, ticket: int, seconds: float) -> UsageError | None:
        """Returns when it is time to repeat the call with `ticket`, or with the reason why it never was."""
        place, deadline = _Place(request.n_rows), time.monotonic() + seconds
        with self._lock:
            self._lines[request.side][ticket] = place
        while True:
            with self._lock:
                self._call_next()
                if place.called.is_set():
                    return None
                if (left := deadline - time.monotonic()) <= 0:
                    reason = self._reason(request.side)
                    self.leave(ticket)
                    return LimiterTimeoutError(reason)
            place.called.wait(min(left, _TURN_SECONDS / 4))  # Nothing else tells that a turn has expired.

    def ping(self) -> None:
        """Shows, from a thread of its own, that the process is running even while a long call is."""

    def _first(self, side: str) -> _Place | None:
        return next(iter(self._lines[side].values()), None)

    def _allows(self, side: str, n_rows: int) -> bool:
        if side == 'sample':
            return self._limiter.allows_draw(n_rows, self._buffer.n_added)
        draw = self._first('sample')
        return self._limiter.allows_add(n_rows, self._buffer.n_added, draw.n_rows if draw else 0)

    def _admits(self, side: str, n_rows: int) -> bool:
        """Says whether the present call may go ahead. Small requests do not overtake large ones."""
        return next(iter(self._lines[side]), self._ticket) == self._ticket and self._allows(side, n_rows)

    def _call_next(self) -> None:
        for side, line in self._lines.items():
            while (place := self._first(side)) and place.expires < time.monotonic():
                del line[next(iter(line))]
            if place and not place.called.is_set() and self._allows(side, place.n_rows):
                place.expires = time.monotonic() + _TURN_SECONDS
                place.called.set()

    def leave(self, ticket: int | None) -> None:
        """Gives up a place in line, if the ticket has one."""
        for line in self._lines.values():
            if ticket in line:
                line.pop(ticket).called.set()
        self._call_next()

    def _reason(self, side: str) -> str:
        first = self._first(side)
        assert first is not None
        n_others = len(self._lines[side]) - 1
        queue = f'Besides this call, {n_others} waited; the first in line has {first.n_rows:,} rows. '
        if self._allows(side, first.n_rows):
            return f'{queue}It has been slow to take its turn. Raise timeout.'
        why = self._limiter.why_no_draw if side == 'sample' else self._limiter.why_no_add
        return (queue if n_others else '') + why(first.n_rows, self._buffer.n_added)

    def settings(self) -> tuple[int, int, float | None, float | None, float]:
        """Returns what never changes, which handles keep."""
        buffer, limiter = self._buffer, self._limiter
        return (
            buffer.capacity,
            buffer.hierarchy_depth,
            buffer.priority_exponent,
            limiter.ratio,
            limiter.tolerance,
        )

    def forward(self, name: str, *arguments: Any) -> Any:
        """Reads an attribute of the buffer, or calls a method of it that the limiter has no say in."""
        member = getattr(self._buffer, name)
        return member(*arguments) if callable(member) else member

    def statistics(self) -> dict[str, int]:
        return self._buffer.statistics() | {
            'sampled': self._limiter.n_sampled,
            'waiting_to_add': len(self._lines['add']),
            'waiting_to_sample': len(self._lines['sample']),
        }

    def add(self, additions: Sequence[tuple[PyTree, Sequence[Any]]]) -> HeldBack | None:
        buffer = self._buffer
        if self._limiter.ratio is not None and buffer.n_added >= self._limiter.min_size:
            n_rows = buffer.check(*(rows for rows, _ in additions))  # Mistakes must not wait in line.
            for _, buckets in additions:
                buffer.check_buckets(buckets)
            self._limiter.check_add(n_rows, buffer.n_added)
            if n_rows and not self._admits('add', n_rows):
                return HeldBack('add', n_rows)
        buffer.add_all(additions)
        return None

    def add_each(self, calls: Sequence[Sequence[tuple[PyTree, Sequence[Any]]]]) -> HeldBack | int:
        """Carries out calls of `add` up to the first that must wait. Returns how many, if any."""
        for n_done, additions in enumerate(calls):
            if held_back := self.add(additions):
                return n_done or held_back
        return len(calls)

    def sample(self, n_rows: int, method: str, arguments: dict[str, Any]) -> Any:
        """Calls a drawing method of the buffer. Returns the result, and the new state of a given `rng`."""
        if not self._admits('sample', n_rows):
            return HeldBack('sample', n_rows)
        drawn = getattr(self._buffer, method)(**arguments)
        self._limiter.n_sampled += n_rows
        return drawn, arguments['rng'].bit_generator.state if 'rng' in arguments else None

    def await_rows(self) -> HeldBack | None:
        return None if self._buffer.n_added >= self._limiter.min_size else HeldBack('sample', 0)

    def snapshot(self, max_rows: int, since: int) -> tuple[int, list[Any]]:
        return self._buffer.n_added, list(map(import_ray().put, self._buffer.scan(max_rows, since)))

    def get_state(self) -> dict[str, Any]:
        """The state shares the rows' memory, which Ray copies before it starts the next call."""
        return self._buffer.get_state() | {'limiter': self._limiter.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        limiter_state = state.pop('limiter', None)
        self._limiter.check_state(limiter_state)
        self._buffer.set_state(state)
        self._limiter.set_state(limiter_state, self._buffer.n_added)
