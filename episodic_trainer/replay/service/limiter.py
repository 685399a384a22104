"""The rule that keeps collectors and learners in step."""

import math
from typing import Any

from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.support.versions import check_version

_VERSION = 1
_ONE_PROCESS = (
    'If one process both adds and samples, as a Run does, it waits for itself: remove samples_per_insert, '
    "and use the trainer's max_draws_per_row."
)


class LimiterTimeoutError(UsageError, TimeoutError):
    """A call waited for a replay service's limiter until its timeout. The call had no effect."""


class Limiter:
    """Says when rows may be added and sampled. It counts rows, and never waits itself.

    The rows sampled stay within `tolerance` of the target, `samples_per_insert * (n_added - min_size)`.
    They never pass its upper end. They may lag further only while no draw could make up the difference:
    before `min_size` is reached, and while a large draw waits for its rows. So neither side waits for the
    other while the other waits for it.

    Args:
        min_size: The rows that must have been added before any is sampled.
        samples_per_insert: The ratio, or `None` for no limit but `min_size`.
        tolerance: In rows sampled. A ratio needs one.

    Attributes:
        n_sampled: The rows sampled so far. Whoever samples adds to it.
    """

    def __init__(self, min_size: int, samples_per_insert: float | None, tolerance: float | None) -> None:
        self.min_size = check_count('min_size', min_size, 0)
        self.ratio, self.tolerance, self.n_sampled = None, math.inf, 0
        if (samples_per_insert is None) != (tolerance is None):
            raise UsageError(
                'samples_per_insert and tolerance go together: give both, or neither. The tolerance is in '
                'rows sampled; samples_per_insert times the rows of a few episodes is a good start.'
            )
        if samples_per_insert is not None:
            self.ratio = check_range('samples_per_insert', samples_per_insert, 1e-9, 1e9)
            self.tolerance = check_range('tolerance', tolerance, self.ratio / 2, 1e18)
            self.min_size = max(self.min_size, 1)

    def _target(self, n_added: int) -> float:
        return (self.ratio or 0) * (n_added - self.min_size)

    def allows_draw(self, n: int, n_added: int) -> bool:
        """Says whether `n` rows may be sampled now."""
        return n_added >= self.min_size and self.n_sampled + n <= self._target(n_added) + self.tolerance

    def allows_add(self, n: int, n_added: int, waiting_draw: int = 0) -> bool:
        """Says whether `n` rows may be added now, while a draw of `waiting_draw` rows is first in line."""
        return (
            n_added < self.min_size
            or self.n_sampled >= self._target(n_added + n) - self.tolerance
            or (waiting_draw > 0 and not self.allows_draw(waiting_draw, n_added))
        )

    def check_add(self, n: int, n_added: int) -> None:
        """Refuses an addition that would leave the tolerance however much were sampled first."""
        if self.ratio and n_added >= self.min_size and n * self.ratio > 2 * self.tolerance:
            raise UsageError(
                f'The limiter could never admit {n:,} rows at once: at samples_per_insert={self.ratio:g} '
                f'they are worth {n * self.ratio:,.0f} samples, more than twice the tolerance of '
                f'{self.tolerance:,g}. Raise tolerance to at least {math.ceil(n * self.ratio / 2)}, or add '
                f'at most {int(2 * self.tolerance / self.ratio):,} rows at a time.'
            )

    def why_no_draw(self, n: int, n_added: int) -> str:
        """Returns the cause and the fix for a draw that is not allowed."""
        if n_added < self.min_size:
            return (
                f'The buffer has {n_added:,} rows, and min_size is {self.min_size:,}. Check that the '
                'collectors are running, or lower min_size, or raise timeout.'
            )
        assert self.ratio is not None
        missing = math.ceil((self.n_sampled + n - self._target(n_added) - self.tolerance) / self.ratio)
        return (
            f'{self._counts(n_added)}, so {missing:,} more must be added first. Check that the collectors '
            f'are running, or raise samples_per_insert, tolerance or timeout. {_ONE_PROCESS}'
        )

    def why_no_add(self, n: int, n_added: int) -> str:
        """Returns the cause and the fix for an addition that is not allowed."""
        missing = math.ceil(self._target(n_added + n) - self.tolerance - self.n_sampled)
        return (
            f'{self._counts(n_added)}, so {missing:,} more must be sampled first. Check that a learner is '
            f'running, or lower samples_per_insert, or raise tolerance or timeout. {_ONE_PROCESS}'
        )

    def _counts(self, n_added: int) -> str:
        return (
            f'{n_added:,} rows were added and {self.n_sampled:,} sampled, under min_size={self.min_size}, '
            f'samples_per_insert={self.ratio:g} and tolerance={self.tolerance:g}'
        )

    def get_state(self) -> dict[str, Any]:
        return {'version': _VERSION, 'n_sampled': self.n_sampled, 'rule': [self.min_size, self.ratio]}

    def check_state(self, state: dict[str, Any] | None) -> None:
        """Refuses a state that `set_state` cannot read."""
        if state is not None:
            check_version('The saved limiter', state['version'], _VERSION)

    def set_state(self, state: dict[str, Any] | None, n_added: int) -> None:
        """Carries on from a saved buffer to which `n_added` rows were added.

        A count made under another rule, or none, would hold one side back until the whole history was made
        up for. Then the count starts on target.
        """
        if state is not None and (self.ratio is None or state['rule'] == [self.min_size, self.ratio]):
            self.n_sampled = state['n_sampled']
        else:
            self.n_sampled = max(0, round(self._target(n_added)))
