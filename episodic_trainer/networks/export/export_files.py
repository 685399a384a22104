"""Writing a network for other programs, and reading such a file as a `Predictor`."""

import dataclasses
import os
import pathlib
import re
import warnings
import zipfile

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import DataError, UsageError, check_choice
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.inference.int8 import int8_if_faster
from episodic_trainer.inference.predictor import Predictor, check_options
from episodic_trainer.inference.runtimes import LiteRTProgram
from episodic_trainer.networks.export.converter_process import require_tensorflow
from episodic_trainer.networks.export.converters import reason_for
from episodic_trainer.networks.export.examples import Examples
from episodic_trainer.networks.export.file_formats import FORMATS, labelled_litert, run_export
from episodic_trainer.networks.export.label import Label
from episodic_trainer.networks.export.snapshot import Snapshot, probe
from episodic_trainer.support.archive import Path, replacing
from episodic_trainer.support.versions import VersionError

_GRAPH_FILE = 'saved_model.pb'
_MAX_BYTES = 1 << 31  # Protocol buffers and flatbuffers hold no more.


def choose_format(path: pathlib.Path, format: str | None) -> str:
    """Returns `format`, or else the one that the path's suffix stands for."""
    by_suffix = {each.suffix: name for name, each in FORMATS.items() if each.suffix}
    implied = by_suffix.get(path.suffix.lower())
    if format is None and implied is None:
        raise UsageError(
            f'Give a format ({", ".join(FORMATS)}), or a path that ends in {" or ".join(by_suffix)}.'
        )
    format = check_choice('format', implied if format is None else format, FORMATS)
    if implied not in (None, format):
        raise UsageError(f'{path} is named like the format {implied!r}, not {format!r}. Change one of them.')
    return format


def export(
    snapshot: Snapshot, path: Path, format: str | None, precision: str, inputs: PyTree, masks: PyTree
) -> None:
    """Converts, runs the result against the snapshot, and only then writes it."""
    path = pathlib.Path(path).expanduser()
    format = choose_format(path, format)
    check_precision(precision, format)
    if format != 'keras':
        require_tensorflow(f'The format {format!r}', "\nThe format 'keras' works without it.")
    real_feed = snapshot.real_feed(inputs, masks) if precision == 'int8' else None
    file = _destination(path, format)
    if sum(each.nbytes for each in snapshot.values.values()) >= _MAX_BYTES:
        raise UsageError('The weights take over 2 GiB, which no export holds. Use network.save(path).')
    signature, codec = snapshot.signature, FORMATS[format]
    try:
        feed = snapshot.feed(snapshot.wide)
        examples = None if snapshot.is_random() else snapshot.examples(feed)
        label = Label.of(format, signature, snapshot.wide, examples)
        content = codec.write(snapshot, label)
        outputs = run_export(content, label, feed)
    except UsageError:
        raise
    except Exception as error:  # The converters and the runtimes raise many kinds.
        raise UsageError(
            f'This model cannot be exported as {format!r}: {reason_for(error)}\nTry another format.'
        ) from error
    if examples and (difference := examples.difference(signature, outputs)):
        raise UsageError(
            f'As {format!r} this model computes something else: {difference}. Try another format.'
        )
    if real_feed is not None:
        content = _in_int8(content, label, real_feed)
    with replacing(file) as stream:
        stream.write(content)
    if snapshot.entry_points:
        warnings.warn(
            f'{path} holds the network without its entry points {list(snapshot.entry_points)}. Write each '
            'to a file of its own with network.entry_points[name].export(path).',
            stacklevel=3,
        )


def check_precision(precision: str, format: str) -> None:
    check_options(precision, None)
    if precision == 'int8' and format != 'litert':
        raise UsageError(f"Only the format 'litert' can be 'int8', and not {format!r}.")


def _in_int8(content: bytes, label: Label, feed: list[np.ndarray]) -> bytes:
    """Widens the noise of the label's examples, since another processor may round differently."""
    program = int8_if_faster(label.signature, LiteRTProgram(content), feed)
    if label.examples is None:
        return program.content
    rows, exact, noise = label.examples
    outputs = program.start().run(rows)
    gaps = [np.abs(ours - theirs)[np.abs(ours) < 1e8] for ours, theirs in zip(exact, outputs, strict=True)]
    noise = [before + float(gap.max(initial=0)) for before, gap in zip(noise, gaps, strict=True)]
    return labelled_litert(
        program.content, dataclasses.replace(label, examples=Examples(rows, outputs, noise))
    )


def _destination(path: pathlib.Path, format: str) -> pathlib.Path:
    """Returns the file to write, provided that nothing but an earlier export is lost by that."""
    is_folder = format == 'saved_model'
    try:
        if os.path.lexists(path):
            if path.is_dir() != is_folder:
                raise DataError
            if _holds_anything(path):
                read_export(path)
    except (DataError, OSError):
        raise UsageError(
            f'{path} already exists, and is not an earlier export in this format, so it is not replaced. '
            'Choose another path, or remove it yourself.'
        ) from None
    return path / _GRAPH_FILE if is_folder else path


def _holds_anything(path: pathlib.Path) -> bool:
    if path.is_dir():  # A hidden file, such as the rest of an interrupted write, does not claim a folder.
        return any(not each.name.startswith('.') for each in path.iterdir())
    return not path.is_file() or path.stat().st_size > 0


@configurable
def load_predictor(path: Path) -> Predictor:
    """Returns an exported network, with the `predict` that it had. It runs no code from the file.

    LiteRT and ONNX files need only their own runtime, and no TensorFlow.

    Args:
        path: A `.tflite`, `.onnx` or `.keras` file, or a SavedModel's folder, as written by
            `KerasNetwork.export` or the command `export`.
    """
    path = pathlib.Path(path).expanduser()
    label, content = read_export(path)
    examples = label.examples
    try:
        program = FORMATS[label.format].read(content, label)
        outputs = program.start().run(examples.feed if examples else probe(label.signature, label.wide))
    except UsageError:
        raise
    except ImportError as error:
        package = 'ai-edge-litert' if label.format == 'litert' else 'tensorflow'
        raise UsageError(
            f'{path} needs a package that is missing ({error}). Run: pip install {package}'
        ) from error
    except Exception as error:  # The runtimes raise many kinds.
        raise DataError(f'{path} is damaged, or cannot run here: {reason_for(error)}') from error
    if examples and (difference := examples.difference(label.signature, outputs, slack=3)):
        raise DataError(
            f'{path} does not compute what it did when it was exported: {difference}. It is damaged, or its '
            'runtime or one of its layers has changed. Export it again.'
        )
    return Predictor(label.signature, program, label.wide)


def is_export(path: pathlib.Path) -> bool:
    """Tells an export, whole or damaged, from a run or a checkpoint."""
    if path.is_dir():
        return (path / _GRAPH_FILE).is_file()
    if path.suffix.lower() in filter(None, (each.suffix for each in FORMATS.values())):
        return True
    return path.is_file() and path.suffix != '.ckpt' and not zipfile.is_zipfile(path)


def read_export(path: pathlib.Path) -> tuple[Label, bytes]:
    """Returns the label and the content of an exported file, or of a SavedModel's folder."""
    how = 'Make one with network.export(path, format), or with: episodic-trainer export RUN --format litert'
    try:
        file = path / _GRAPH_FILE if path.is_dir() else path
        if file.is_file():
            content = file.read_bytes() if file.stat().st_size <= _MAX_BYTES else b''
            label = Label.find(content, path)
            if not re.match(FORMATS[label.format].beginning, content, re.DOTALL):
                raise ValueError(f'it does not begin like a file of the format {label.format!r}')
            return label, content
    except VersionError:
        raise
    except OSError as error:
        raise DataError(f'Cannot read {path}: {error.strerror}.') from error
    except Exception as error:  # Damage can surface as nearly any error.
        raise DataError(
            f'{path} is damaged, or is not an export of episodic_trainer: {error}. {how}'
        ) from error
    raise DataError(f'There is no exported network at {path}. {how}')
