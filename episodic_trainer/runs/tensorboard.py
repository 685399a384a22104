"""Writes a run's metrics and bindings as TensorBoard events, without TensorBoard or TensorFlow."""

import pathlib
import time
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from episodic_trainer.config.active import active_config
from episodic_trainer.config.registry import configurable
from episodic_trainer.formats.tfrecord import protos, record_files
from episodic_trainer.runs.callbacks import Callback

_FILE = 'events.out.tfevents.{}.episodic_trainer'
_SESSION_START = 1
_LARGEST = float(np.finfo(np.float32).max)


@configurable
class TensorBoard(Callback):
    """A callback that writes a run's metrics and gin bindings to `tensorboard/` in the run's folder.

    A `Run` has one unless `tensorboard=False`. Each start writes the history again, so a resume leaves no
    point from an epoch that was rolled back. A failure to write is only a warning, as the next start makes up
    for it.
    """

    def __init__(self) -> None:
        self._path: pathlib.Path | None = None

    def on_start(self, run: Any) -> None:
        seconds = [metrics.get('time/epoch') or 0.0 for metrics in run.history]
        start = time.time() - sum(seconds)  # As if the run had never paused.
        events = [
            protos.serialize('Event', wall_time=start, file_version='brain.Event:2'),
            # This marks a restart, at which a running TensorBoard drops what it has read before.
            protos.serialize('Event', wall_time=start, session_log={'status': _SESSION_START}),
            _hyperparameters(start, active_config().plain_values()),
            *map(_scalars, start + np.cumsum(seconds), run.history),
        ]
        folder = run.folder.path / 'tensorboard'
        # A running TensorBoard only moves on to a name that sorts later.
        self._path = folder / _FILE.format(f'{time.time():.6f}')
        self._append(events, superseded=folder.glob(_FILE.format('*')))

    def on_epoch(self, run: Any, metrics: dict[str, Any]) -> None:
        self._append([_scalars(time.time(), metrics)])

    def _append(self, events: list[bytes], superseded: Iterable[pathlib.Path] = ()) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            for old in superseded:
                old.unlink()
            with self._path.open('ab') as file:
                file.write(record_files.frame(events))
        except OSError as error:
            message = f'Cannot write {self._path}: {error.strerror}. The run goes on without TensorBoard.'
            warnings.warn(message, stacklevel=1)
            self._path = None


def _scalars(wall_time: float, metrics: dict[str, Any]) -> bytes:
    values = [
        {'tag': _utf8(name), 'simple_value': float(value)}
        for name, value in metrics.items()
        if name != 'epoch' and isinstance(value, float | int) and abs(value) <= _LARGEST
    ]
    return protos.serialize('Event', wall_time=wall_time, step=metrics['epoch'], summary={'values': values})


def _hyperparameters(wall_time: float, bindings: dict[str, Any]) -> bytes:
    hparams = [{'name': _utf8(name), 'value': _value(value)} for name, value in bindings.items()]
    session_start = {'hparams': hparams, 'start_time_secs': wall_time}
    content = protos.serialize('HParamsPluginData', session_start_info=session_start)
    value = {
        'tag': b'_hparams_/session_start_info',
        'metadata': {'plugin_data': {'plugin_name': 'hparams', 'content': content}},
        'tensor': protos.write_layout((), np.dtype(np.float32)),
    }
    return protos.serialize('Event', wall_time=wall_time, summary={'values': [value]})


def _value(value: Any) -> dict[str, Any]:
    """Returns the fields of a `Value` message. The HParams tab knows only Booleans, numbers and text."""
    if isinstance(value, bool):
        return {'bool_value': value}
    if isinstance(value, int | float) and abs(value) <= _LARGEST:
        return {'number_value': float(value)}
    return {'string_value': _utf8(str(value))}


def _utf8(text: str) -> bytes:
    return text.encode(errors='backslashreplace')
