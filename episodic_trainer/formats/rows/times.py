"""Reads the dates and times of a table, as far as is needed to put its rows in order."""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io.remarks import Remarks
from episodic_trainer.support.imports import LazyModule

pa: Any = LazyModule('pyarrow')

DATE_ORDERS = ('dmy', 'mdy', 'ymd')

_DAY = 86400
_EPOCH = datetime.datetime(1970, 1, 1)
_CLOCK = re.compile(
    r'(?:(?<=\d)t|\bat )?(\d+):(\d\d?)(?::(\d\d?(?:[.,]\d+)?))?\s*(?:([ap])\.?m\b\.?)?'
    r'\s*(?:z\b|utc|gmt)?\s*(?:([-+])(\d\d):?(\d\d)?\b)?'
)
_FILLER = re.compile(r'\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|(?<=\bsep)t\b|\bof\b')
_PLAIN_FORMATS = [
    '%Y %m %d',
    '%Y %m',
    '%Y %m %d %H %M %S',
    '%Y%m%d %H%M%S',
    '%Y%m%dT%H%M%S',
    *(
        form.replace('%b', month)
        for form in ('%d %b %Y', '%b %d %Y', '%Y %b %d', '%d %b %y', '%b %d %y', '%b %Y', '%d%b%Y')
        for month in ('%b', '%B')
    ),
]
_ORDERED_FORMATS = (('%d %m %Y', '%d %m %y'), ('%m %d %Y', '%m %d %y'), ('%y %m %d',))


class Times:
    """The time columns of a dataset. A date is kept in each of `DATE_ORDERS` until the cells rule some out.

    Attributes:
        guessed: The column, if only its cells suggest that it is the time. It then moves no row.
    """

    def __init__(self, date_order: str | None = None) -> None:
        self.guessed: str | None = None
        self._possible = np.array([date_order in (None, order) for order in DATE_ORDERS])
        self._has_clocks_alone = False
        self._remarks = Remarks()

    def parse(
        self, column: Any, as_numbers: Callable[[], tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[N, 3]` times, one for each order, and `[N]` flags of blank cells.

        Args:
            column: An Arrow array.
            as_numbers: Reads it if it holds no dates.
        """
        if not holds_times(column):
            values, blank = as_numbers()
            if values.ndim > 1:
                raise DataError('A time is a list.')
            return np.repeat(values[:, None].astype(float), len(DATE_ORDERS), axis=1), blank
        seconds, blank = _seconds(column)
        possible = self._possible & ~np.isnan(seconds[~blank]).any(axis=0)
        if not possible.any():
            raise DataError('Not all cells are dates of one kind.')
        self._possible = possible
        self._has_clocks_alone |= bool(((seconds[:, 0] >= 0) & (seconds[:, 0] < _DAY))[~blank].all())
        return seconds, blank

    def keys(self, times: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
        """Returns `[T]` numbers that sort an episode's `[T, columns, 3]` times. `where` describes a row."""
        readings = [self._key(times[:, :, order]) for order in np.flatnonzero(self._possible)]
        falls = [key[1:] < key[:-1] for key in readings]
        if self.guessed:
            if all(each.any() for each in falls):
                remark = (
                    f"the date in {self.guessed!r} goes back, but the rows keep the file's order. To sort "
                    f"them by it, set columns={{'time': {self.guessed!r}}}; if they are in order, "
                    "columns={'time': None}."
                )
                self._remarks.make(f'{where(1 + int(falls[0].argmax()))}:', remark)
            return np.arange(len(times))
        if any(each.any() for each in falls):
            first, *others = (np.argsort(key, kind='stable') for key in readings)
            if differing := [int((first != other).argmax()) for other in others if (first != other).any()]:
                orders = (f'date_order={order!r}' for order in np.array(DATE_ORDERS)[self._possible].tolist())
                raise DataError(
                    f'{where(first[differing[0]])}: the order of the rows depends on which part of this date '
                    f'is the day and which the month, and no date shows that. Set {" or ".join(orders)}.'
                )
        return readings[0]

    def _key(self, times: np.ndarray) -> np.ndarray:
        if times.shape[1] > 1:  # A date, and a time of day.
            return np.unique(times, axis=0, return_inverse=True)[1].ravel()
        if self._has_clocks_alone and (np.diff(times[:, 0]) < 0).any():
            unwrapped = np.unwrap(times[:, 0], period=_DAY)  # The clock may have passed midnight.
            if (np.diff(unwrapped) >= 0).all() or (np.diff(unwrapped) <= 0).all():
                return unwrapped
        return times[:, 0]


def holds_times(column: Any) -> bool:
    """Says whether an Arrow array has a type for times, or starts with a date or a time of day."""
    if not pa.types.is_string(column.type):
        return bool(pa.types.is_temporal(column.type))
    first = next((cell for cell in column[:64].to_pylist() if cell and cell.strip()), '')
    is_number = re.fullmatch(r'\s*(-?\d*[.,]?\d*|\d{1,3}([., ]\d{3})+([.,]\d+)?)\s*', first)
    return not is_number and not all(map(math.isnan, _read(first)))


def _seconds(column: Any) -> tuple[np.ndarray, np.ndarray]:
    if pa.types.is_string(column.type):
        for zone in (None, 'UTC'):  # Arrow reads ISO 8601 quickly.
            with contextlib.suppress(pa.ArrowInvalid):
                return _seconds(column.cast(pa.timestamp('ns', zone)))
    elif not pa.types.is_time(column.type):
        values = column.to_numpy(zero_copy_only=False)
        seconds = (values - np.zeros((), values.dtype)) / np.timedelta64(1, 's')
        return np.repeat(seconds[:, None], len(DATE_ORDERS), axis=1), np.isnan(seconds)
    cells = [(cell or '').strip() for cell in column.cast(pa.string()).to_pylist()]
    return np.array([_read(cell) for cell in cells]), np.array([not cell for cell in cells])


def _read(cell: str) -> list[float]:
    """Returns the seconds that a cell stands for in each of `DATE_ORDERS`; NaN where it is no date."""
    text = cell[:100].strip().lower()
    if not (clock := _CLOCK.search(text)):
        return list(_read_date(text))
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups('')
    hour = int(hours) % 12 + 12 * (half == 'p') if half else int(hours)
    time = 3600 * hour + 60 * int(minutes) + float(seconds.replace(',', '.') or 0)
    time -= int(f'{sign}1') * (3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0))
    rest = f'{text[: clock.start()]} {text[clock.end() :]}'.strip()
    return [date + time for date in (_read_date(rest) if rest else [0.0] * len(DATE_ORDERS))]


@functools.lru_cache(maxsize=1 << 12)
def _read_date(text: str) -> tuple[float, ...]:
    if days := re.fullmatch(r'(\d+) days?,?', text):  # A duration, as Python and pandas print it.
        return (float(days[1]) * _DAY,) * len(DATE_ORDERS)
    words = re.sub(r'[\W_年月日]+', ' ', _FILLER.sub('', text)).strip()
    ordered = [_strptime(words, formats) for formats in _ORDERED_FORMATS]
    if '-' not in text:  # Nobody writes 26/01/31 for a day in 2026.
        ordered[-1] = math.nan
    if all(map(math.isnan, ordered)):
        return (_strptime(words, _PLAIN_FORMATS),) * len(DATE_ORDERS)
    return tuple(ordered)


def _strptime(text: str, formats: Any) -> float:
    for form in formats:
        with contextlib.suppress(ValueError):
            return (datetime.datetime.strptime(text, form) - _EPOCH).total_seconds()
    return math.nan
