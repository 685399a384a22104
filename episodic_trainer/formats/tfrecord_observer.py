"""Records any pytree of arrays as TFRecords that describe themselves, and reads them back."""

import os
import pathlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats import discovery
from episodic_trainer.formats.tf_agents import specs
from episodic_trainer.formats.tf_agents.specs import Spec
from episodic_trainer.formats.tfrecord import record_files
from episodic_trainer.support.lazy_tensorflow import tf


@configurable
class TFRecordObserver:
    """Writes one `tf.train.Example` per record, and their signature to `<path>.spec`, as TF-Agents does.

    ```python
    with TFRecordObserver('pairs.tfrecord', (observation, observation, TensorSignature(()))) as observer:
        observer((start, goal, distance))
    ```

    Args:
        path: The data file to write.
        signature: A pytree of `TensorSignature`s: what one record holds.
        overwrite: Whether to replace a file that is already there. Otherwise that raises an error.

    Attributes:
        n_records: How many records have been written.
    """

    def __init__(self, path: str | os.PathLike[str], signature: PyTree, *, overwrite: bool = False) -> None:
        self.path, self.signature, self.n_records = pathlib.Path(path).expanduser(), signature, 0
        self._spec = Spec(signature)
        self._file = self._spec.create(self.path, overwrite)

    def __call__(self, record: PyTree) -> None:
        """Writes a `record`, as `write` does."""
        self.write(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, record: PyTree) -> None:
        """Writes one `record`, or N records if every leaf has a leading axis of N.

        If any of them does not fit the signature, none is written.
        """
        if self._file.closed:
            raise UsageError(f'The observer for {self.path} is closed. Write before closing it.')
        columns = self._spec.conform(record, 'record')
        self._file.write(self._spec.encode(columns))
        self.n_records += len(next(iter(columns.values())))

    def flush(self) -> None:
        """Makes all records so far visible to readers, and safe from the death of this process."""
        if not self._file.closed:
            self._file.flush()

    def close(self) -> None:
        """Finishes the file. Closing again does nothing."""
        self._file.close()


@configurable
def read_signature(path: discovery.Paths) -> PyTree:
    """Returns the pytree of `TensorSignature`s of the records at `path`: a file, a folder or a glob."""
    return _open(path)[1].signature


@configurable
def read_records(path: discovery.Paths) -> Iterator[PyTree]:
    """Lazily yields the records that a `TFRecordObserver`, ours or TF-Agents', wrote, as NumPy pytrees.

    Args:
        path: A file, or a folder, glob or list of files with one signature.
    """
    files, spec = _open(path)
    rows = (row for batch in _batches(files, spec) for row in zip(*batch, strict=True))
    return (spec.structure.unflatten(row) for row in rows)


@configurable
def records_dataset(path: discovery.Paths) -> Any:
    """Returns the records of `read_records` as a `tf.data.Dataset`, in which lists become tuples.

    Args:
        path: A file, or a folder, glob or list of files with one signature.
    """
    files, spec = _open(path)
    nesting = pytree.Structure(pytree.without_lists(spec.signature))
    flat = tuple(tf.TensorSpec((None, *leaf.shape), leaf.dtype) for leaf in spec.leaves)
    batches = tf.data.Dataset.from_generator(lambda: _batches(files, spec), output_signature=flat)
    nest = tf.autograph.experimental.do_not_convert(lambda *leaves: nesting.unflatten(leaves))
    return batches.map(nest).unbatch()


def _open(path: discovery.Paths) -> tuple[list[pathlib.Path], Spec]:
    if isinstance(path, str | os.PathLike) and os.path.isfile(file := os.path.expanduser(path)):
        found = [pathlib.Path(file)]  # It may hold no record yet, which `find_files` refuses.
    else:
        found = discovery.find_files(path, 'tf_agents').by_format['tf_agents']
    files = list(dict.fromkeys(map(specs.data_file, found)))
    spec = specs.load(files[0])
    for other in files[1:]:
        if specs.load(other).signature != spec.signature:
            raise DataError(f'{other} and {files[0]} hold records of different signatures. Read them apart.')
    return files, spec


def _batches(files: list[pathlib.Path], spec: Spec) -> Iterator[tuple[np.ndarray, ...]]:
    for file in files:
        reader = record_files.RecordReader(file)
        for columns in spec.read(reader):
            yield tuple(columns[path] for path in spec.structure.paths)
        reader.warn_if_cut_off('records')
