"""Ending a run by a time, by foreseeing whether another epoch fits."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any


class Deadline:
    """Times the epochs of one start of a run, apart from their evaluations.

    Args:
        minutes: `None` for no limit.
        started: The `time.monotonic()` from which they count.

    Attributes:
        is_near: Whether `end_epoch` has found that no other epoch fits.
    """

    def __init__(self, minutes: float | None = None, started: float | None = None) -> None:
        started = time.monotonic() if started is None else started
        self._end = math.inf if minutes is None else started + 60 * minutes
        self._epochs = collections.deque[float](maxlen=3)
        self._evaluation = 0.0
        self.is_near = False

    def begin(self, history: Sequence[dict[str, Any]]) -> None:
        """Starts the first epoch. Until an evaluation is timed, those in `history` stand in."""
        lengths = (each.get('time/evaluate', 0) + each.get('time/rate', 0) for each in history[-50:])
        self._evaluation = max(lengths, default=0.0)
        self._epoch_began, self._n_epochs = time.monotonic(), 0

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._evaluation = time.monotonic() - began
        self._epoch_began += self._evaluation

    def end_epoch(self, seconds_to_save: float) -> None:
        """Finds whether another epoch, its evaluation and a checkpoint still fit."""
        now = time.monotonic()
        if self._n_epochs == 1:  # The first one also compiled, and started the workers.
            self._epochs.clear()
        self._epochs.append(now - self._epoch_began)
        self._epoch_began, self._n_epochs = now, self._n_epochs + 1
        self.is_near = now + max(self._epochs) + self._evaluation + seconds_to_save > self._end
