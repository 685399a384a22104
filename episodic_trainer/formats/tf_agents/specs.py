"""The `.spec` sidecar, which says what each record of a TF-Agents file holds.

It is a TFRecord file whose first record is a `StructuredValue`: a nest of tensor specs. TF-Agents reads
no further, so the files written here add a second record of JSON notes, for what that cannot express.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import TensorSignature, as_numbers, signature_leaves
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.tfrecord import example, protos, record_files
from episodic_trainer.support.versions import check_version

SUFFIX = '.spec'
VERSION = 1

_STAND_INS = {'bool': 'uint8', 'uint32': 'int64', 'uint64': 'int64'}
"""How the dtypes that TF-Agents refuses are stored. Casting there and back changes no value."""

_named_tuple: Any = functools.lru_cache(maxsize=256)(collections.namedtuple)
"""Makes a new class, never the one that the writer had."""


@dataclasses.dataclass
class Spec:
    """What the records of one file hold.

    Attributes:
        signature: A pytree of `TensorSignature`s.
        bounds: The least and greatest values of those leaves that have them, by path.
        flags: The names of boolean features that records hold besides, and that TF-Agents passes over.
        facts: Anything else that is known about the file, as JSON.
    """

    signature: PyTree
    bounds: dict[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict, compare=False)
    flags: tuple[str, ...] = ()
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.structure, self.leaves = signature_leaves(self.signature, 'signature')
        self.columns = dict(zip(self.structure.paths, self.leaves, strict=True))
        self.columns |= dict.fromkeys(self.flags, TensorSignature((), bool))
        self._labels = self.structure.labels('')
        self._stored = {name: _stored(leaf) for name, leaf in self.columns.items()}

    def conform(self, records: PyTree, what: str) -> dict[str, np.ndarray]:
        """Checks one record, or N if every leaf has a leading axis of N, and returns `[N, ...]` columns."""
        labels = [what + label for label in self._labels]
        arrays = list(map(as_numbers, self.structure.flatten(records, what), labels))
        leading = arrays[0].shape[:1] if arrays[0].ndim == len(self.leaves[0].shape) + 1 else ()
        columns = {}
        for path, array, label in zip(self.structure.paths, arrays, labels, strict=True):
            rows = self.columns[path].conform(array, label, leading)
            columns[path] = rows if leading else rows[np.newaxis]
        return columns

    def encode(self, columns: dict[str, np.ndarray]) -> bytes:
        """Returns conforming `[N, ...]` columns as N framed records."""
        stored = {name: columns[name].astype(leaf.dtype, copy=False) for name, leaf in self._stored.items()}
        return record_files.frame(example.encode_rows(stored))

    def read(self, reader: record_files.RecordReader) -> Iterator[dict[str, np.ndarray]]:
        """Yields a file's records in runs, as `[N, ...]` columns."""
        for records in reader.batches():
            try:
                columns = self._decode(records)
            except DataError:  # One by one, so as to deliver the good ones and name the culprit.
                for index, record in enumerate(records, reader.count - len(records)):
                    with blame(reader.path, f'record {index}, which does not fit its {SUFFIX} file'):
                        columns = self._decode([record])
                    yield columns
            else:
                yield columns

    def create(self, path: pathlib.Path, overwrite: bool = False) -> BinaryIO:
        """Writes the sidecar of a new data file, and returns that file, open for writing."""
        content = self._serialize()
        for each in (path, sidecar(path)):
            if not overwrite and os.path.lexists(each):
                raise UsageError(f'{each} already exists. Choose another path, or pass overwrite=True.')
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open('wb' if overwrite else 'xb').close()
            sidecar(path).write_bytes(content)
            return path.open('ab')
        except OSError as error:
            raise UsageError(f'{path} cannot be written ({error}). Choose another place.') from error

    def _serialize(self) -> bytes:
        lists: list[str] = []
        fields = _encode(self.signature, (), self.bounds, lists)
        dtypes = {path: leaf.dtype.name for path, leaf in self.columns.items()}
        notes = {
            'version': VERSION,
            'dtypes': {path: name for path, name in dtypes.items() if name in _STAND_INS},
            'n_values': {path: leaf.n_values for path, leaf in self.columns.items() if leaf.n_values},
            'lists': lists,
            'flags': self.flags,
            'facts': self.facts,
        }
        return record_files.frame([protos.serialize('StructuredValue', **fields), json.dumps(notes).encode()])

    def _decode(self, records: list[bytes]) -> dict[str, np.ndarray]:
        stored = example.decode_rows(records, self._stored)
        return {name: stored[name].astype(leaf.dtype, copy=False) for name, leaf in self.columns.items()}


def sidecar(path: pathlib.Path) -> pathlib.Path:
    """Returns where the spec of the data file `path` belongs."""
    return path.with_name(path.name + SUFFIX)


def data_file(path: pathlib.Path) -> pathlib.Path:
    """Returns the data file that `path` is, or whose spec it is."""
    if path.suffix != SUFFIX or sidecar(path).exists():
        return path
    candidates = [path.with_suffix(suffix) for suffix in ('', '.gz', '.zlib')]
    return next((each for each in candidates if each.exists()), candidates[0])


def find(path: pathlib.Path) -> pathlib.Path | None:
    """Returns the spec of a data file, which may have been compressed since it was written."""
    names = [path, path.with_suffix('')] if path.suffix in ('.gz', '.zlib') else [path]
    return next((each for each in map(sidecar, names) if each.is_file()), None)


def load(path: pathlib.Path) -> Spec:
    """Returns the spec of the data file `path`. Nothing that it names is imported or run."""
    if (file := find(path)) is None:
        raise DataError(
            f'{path} cannot be read without {sidecar(path).name}, which gives its shapes and dtypes. '
            'Put that file beside it; the spec of another shard of the same recording will do.'
        )
    with blame(file):
        reader = record_files.RecordReader(file)
        records = list(itertools.islice(reader, 3))
        if not records or reader.is_cut_off:
            raise DataError('it is empty or cut off. Copy it again.')
        notes: dict[str, Any] = json.loads(records[1]) if len(records) > 1 else {'version': VERSION}
        check_version('it', notes['version'], VERSION)
        notes = {'dtypes': {}, 'n_values': {}, 'lists': (), 'flags': (), 'facts': {}} | notes
        bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        signature = _decode(protos.parse('StructuredValue', records[0]), (), notes, bounds)
        return Spec(signature, bounds, tuple(notes['flags']), dict(notes['facts']))


def _stored(leaf: TensorSignature) -> TensorSignature:
    if leaf.dtype.name not in protos.DTYPE_NUMBERS:
        raise UsageError(f'TFRecords cannot hold {leaf.dtype}. Use float64.')
    return TensorSignature(leaf.shape, _STAND_INS.get(leaf.dtype.name, leaf.dtype))


def _encode(node: PyTree, keys: tuple[str, ...], bounds: dict[str, Any], lists: list[str]) -> dict[str, Any]:
    """Returns the fields of a StructuredValue, and adds the paths of its lists to `lists`."""
    limits.check_nesting(len(keys) + 1, 'The signature')  # Protobuf's own limit is a little above this.
    if isinstance(node, TensorSignature):
        dtype = _stored(node).dtype
        layout = protos.write_layout(node.shape, dtype)
        extremes = bounds.get('/'.join(keys))
        if node.n_values:
            extremes = 0, min(node.n_values - 1, np.iinfo(dtype).max)
        if extremes is None:
            return {'spec': layout}
        low, high = (protos.write_tensor(np.asarray(bound).astype(dtype)) for bound in extremes)
        return {'bounded_spec': {**layout, 'minimum': low, 'maximum': high}}
    if isinstance(node, dict) and (odd := [key for key in node if not isinstance(key, str)]):
        raise UsageError(f'TFRecords need dict keys that are strings, but got {odd[0]!r}. Rename it.')
    children = pytree.children(node)
    values = {key: _encode(child, (*keys, str(key)), bounds, lists) for key, child in children.items()}
    pairs = [{'key': key, 'value': value} for key, value in values.items()]
    if isinstance(node, dict):
        return {'dict': {'pairs': pairs}}
    if hasattr(node, '_fields'):
        return {'named_tuple': {'name': type(node).__name__, 'pairs': pairs}}
    if isinstance(node, list):  # It is stored as a tuple, as TF-Agents' loader fails on a list of nests.
        lists.append('/'.join(keys))
    return {'tuple': {'values': list(values.values())}}


def _decode(value: Any, keys: tuple[str, ...], notes: dict[str, Any], bounds: dict[str, Any]) -> PyTree:
    limits.check_nesting(len(keys), 'the spec')
    path = '/'.join(keys)
    if len(present := value.ListFields()) != 1:
        raise DataError(f"'{path}' is neither a tensor spec nor a dict, list or tuple.")
    kind, content = present[0][0].name, present[0][1]
    if kind in ('spec', 'bounded_spec'):
        shape, dtype = protos.read_layout(content, f"'{path}'")
        leaf = TensorSignature(shape, notes['dtypes'].get(path, dtype), notes['n_values'].get(path))
        if kind == 'bounded_spec':
            extremes = (content.minimum, content.maximum)
            low, high = (protos.read_tensor(bound, f"a bound of '{path}'") for bound in extremes)
            bounds[path] = low.astype(leaf.dtype), high.astype(leaf.dtype)
        return leaf
    if kind in ('dict', 'named_tuple'):
        children = {pair.key: _decode(pair.value, (*keys, pair.key), notes, bounds) for pair in content.pairs}
        if kind == 'dict':
            return dict(sorted(children.items()))
        with contextlib.suppress(ValueError):  # Its names are not all plain words.
            return _named_tuple(content.name, tuple(children))(*children.values())
        return children
    items = [_decode(child, (*keys, str(index)), notes, bounds) for index, child in enumerate(content.values)]
    return items if kind == 'list' or path in notes['lists'] else tuple(items)
