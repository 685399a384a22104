"""Writes a run's metrics and bindings as TensorBoard events, without TensorBoard or TensorFlow.

The few messages are encoded by field number. They are `Event`, `Summary` and `SessionLog` of TensorFlow,
and `HParamsPluginData` of TensorBoard.
"""

import contextlib
import functools
import pathlib
import struct
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gin
import numpy as np

from episodic_trainer.config.files import config_values
from episodic_trainer.config.registry import configurable
from episodic_trainer.formats.tfrecord import record_files
from episodic_trainer.runs.callbacks import Callback

if TYPE_CHECKING:
    from episodic_trainer.runs.run import Run

_FILE = 'events.out.tfevents.{}.episodic_trainer'
_LARGEST = float(np.finfo(np.float32).max)


@configurable
class TensorBoard(Callback):
    """Keeps `RUN/tensorboard` equal to `metrics.jsonl`, with the gin bindings as hyperparameters.

    Each start writes the history again, so a resume leaves no point of an epoch that was rolled back.
    A failure to write is a warning, as the next start makes up for it.
    """

    def __init__(self) -> None:
        self._path: pathlib.Path | None = None

    def on_start(self, run: 'Run') -> None:
        seconds = [metrics.get('time/epoch') or 0.0 for metrics in run.history]
        start = time.time() - sum(seconds)  # As if the run had never paused.
        events = [
            _event(start, 0, _nested(3, b'brain.Event:2')),
            # This marks a restart, at which a running TensorBoard drops what it has read before.
            _event(start, 0, _nested(7, _integer(1, 1))),
            _event(start, 0, _hyperparameters(config_values(gin.config_str()), start)),
            *map(_scalars, start + np.cumsum(seconds), run.history),
        ]
        folder = run.folder.path / 'tensorboard'
        # A running TensorBoard only moves on to a name that sorts later.
        self._path = folder / _FILE.format(f'{time.time():.6f}')
        with self._giving_up_on_errors():
            folder.mkdir(exist_ok=True)
            for old in folder.glob(_FILE.format('*')):
                old.unlink()
            self._path.write_bytes(record_files.frame(events))

    def on_epoch(self, run: 'Run', metrics: dict[str, Any]) -> None:
        if self._path is not None:
            with self._giving_up_on_errors(), self._path.open('ab') as file:
                file.write(record_files.frame([_scalars(time.time(), metrics)]))

    @contextlib.contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warnings.warn(
                f'Cannot write {self._path}: {error.strerror}. The run goes on without TensorBoard.',
                stacklevel=1,
            )
            self._path = None


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    return _double(1, wall_time) + _integer(2, step) + content


def _scalars(wall_time: float, metrics: dict[str, Any]) -> bytes:
    values = [
        _scalar_head(name) + struct.pack('<f', value)
        for name, value in metrics.items()
        if name != 'epoch' and isinstance(value, float | int) and abs(value) <= _LARGEST
    ]
    return _event(wall_time, metrics['epoch'], _nested(5, *values))


@functools.lru_cache(maxsize=4096)
def _scalar_head(tag: str) -> bytes:
    """Returns a `Summary.Value` but for the four bytes of its `simple_value`, which come last."""
    return _nested(1, _text(1, tag), _key(2, 5), bytes(4))[:-4]


def _hyperparameters(bindings: dict[str, Any], start: float) -> bytes:
    entries = [_nested(1, _text(1, name), _nested(2, _value(value))) for name, value in bindings.items()]
    session_start = _nested(3, *entries, _double(5, start))
    metadata = _nested(9, _nested(1, _text(1, 'hparams'), _nested(2, session_start)))
    empty_tensor = _nested(8, _integer(1, 1), _nested(2))
    return _nested(5, _nested(1, _text(1, '_hparams_/session_start_info'), metadata, empty_tensor))


def _value(value: Any) -> bytes:
    """Returns a `google.protobuf.Value`. The HParams tab knows only Booleans, numbers and text."""
    if isinstance(value, bool):
        return _integer(4, value)
    if isinstance(value, int | float) and abs(value) <= _LARGEST:
        return _double(2, value)
    return _text(3, str(value))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _integer(field: int, value: int) -> bytes:
    return _key(field, 0) + _varint(value)


def _double(field: int, value: float) -> bytes:
    return _key(field, 1) + struct.pack('<d', value)


def _nested(field: int, *parts: bytes) -> bytes:
    content = b''.join(parts)
    return _key(field, 2) + _varint(len(content)) + content


def _text(field: int, text: str) -> bytes:
    return _nested(field, text.encode(errors='backslashreplace'))
