"""TensorFlow Datasets' `features.json`, which gives the flat lists of an Example their shapes and dtypes.

Classes are told apart by their names, and never imported.
"""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.formats.io import images, limits
from episodic_trainer.formats.tfrecord import example, protos
from episodic_trainer.formats.tfrecord.example import Example, Values

_KINDS = (
    'featuresDict', 'sequence', 'tensor', 'image', 'video', 'text', 'classLabel', 'audio', 'boundingBox',
)  # fmt: skip
_ALIASES = {'dataset': 'sequence', 'scalar': 'tensor', 'bboxfeature': 'boundingBox'}
_CLASSES = {kind.lower(): kind for kind in _KINDS} | _ALIASES


class NoArrayError(DataError):
    """A sound feature that makes no array: it is ragged, or of a kind that is not known."""


@dataclasses.dataclass(frozen=True)
class Feature:
    """One leaf of the features.

    Attributes:
        name: Its key in an Example.
        depth: How many sequences it lies within. The steps are one.
        encoding: 'none', 'bytes', 'zlib' or 'image'; anything else cannot be decoded.
        shape: That of one item, with -1 for a size that varies.
        dtype: A name: NumPy's, or 'string'.
        n_classes: The number of values of a class label.
    """

    name: str
    depth: int
    encoding: str
    shape: tuple[int, ...] = ()
    dtype: str = 'string'
    n_classes: int | None = None

    def decode(self, features: Example, n_steps: int | None = None) -> np.ndarray:
        """Returns this leaf of a parsed Example, with an axis before `shape` for each sequence."""
        what = f"'{self.name}'"
        if self.encoding not in ('none', 'bytes', 'zlib', 'image'):
            raise NoArrayError(f'{what} is a {self.encoding} feature, which cannot be decoded.')
        if self.dtype not in (*protos.DTYPE_NUMBERS, 'string'):
            raise NoArrayError(f'{what} has the dtype {self.dtype}, which NumPy lacks.')
        name, shape = self.name, self.shape
        if shape.count(-1) > 1 and self.encoding != 'image':
            shapes = Feature(f'{name}/shape', self.depth, 'none', (len(shape),), 'int64')
            shape = _common(shapes.decode(features, n_steps).reshape(-1, len(shape)), what)
            name = f'{name}/value'
        leading: tuple[int, ...] = (-1 if n_steps is None else n_steps,) if self.depth else ()
        if self.depth > 1:
            lengths = [_get(features, f'{name}/ragged_row_lengths_{i}') for i in range(self.depth - 1)]
            leading = (len(lengths[0]), *(_common(np.reshape(each, (-1, 1)), what)[0] for each in lengths))
            name = f'{name}/ragged_flat_values'
        values, is_text = _get(features, name), self.dtype == 'string'
        if isinstance(values, list) != (self.encoding != 'none' or is_text) and len(values):
            raise DataError(f'{what} is not stored in the way that features.json says.')
        if self.encoding != 'none':
            if not len(values):
                raise NoArrayError(f'{what} is empty.')
            decode = self._decode_images if self.encoding == 'image' else self._decode_bytes
            items = decode(list(values), shape, what)
            return _reshape(items, (*leading, *items.shape[1:]), what)
        if (*leading, *shape).count(-1) > 1:
            raise NoArrayError(f'{what} has two axes of unknown size.')
        flat = example.to_text(list(values), what) if is_text else np.asarray(values).astype(self.dtype)
        return _reshape(flat, (*leading, *shape), what)

    def _decode_images(self, strings: list[bytes], shape: tuple[int, ...], what: str) -> np.ndarray:
        frames = images.decode_images(strings, what)
        frames = frames if frames.ndim == 4 else frames[..., np.newaxis]
        if self.dtype == 'float32':  # A depth image, whose four bytes a pixel were stored as RGBA.
            frames = frames.view(self.dtype)
        elif frames.shape[-1] == 1 and shape[-1:] == (3,):  # TFDS widens a grey file as it decodes it.
            frames = frames.repeat(3, axis=-1)
        found = frames.shape[1:]
        if len(shape) != 3 or any(size not in (-1, found[axis]) for axis, size in enumerate(shape)):
            raise DataError(f'{what} holds images of shape {found}, but features.json says {shape}.')
        return frames.astype(self.dtype, copy=False)

    def _decode_bytes(self, strings: list[bytes], shape: tuple[int, ...], what: str) -> np.ndarray:
        dtype = np.dtype(self.dtype)
        size = None if -1 in shape else limits.check_array(shape, dtype.itemsize, what)
        raw: list[bytes] = []
        for string in strings:
            item = limits.decompress(string, what, limit=size) if self.encoding == 'zlib' else string
            if raw and len(item) != len(raw[0]):
                raise NoArrayError(f'{what} differs in size from one step to another.')
            limits.check_decompressed_size(len(item) * len(strings), what)
            raw.append(item)
        return _reshape(protos.from_raw(b''.join(raw), dtype, what), (len(raw), *shape), what)


def parse_features(node: Any, keys: tuple[str, ...] = (), depth: int = 0) -> PyTree:
    """Returns nested dicts of `Feature`s for the content of `features.json`."""
    limits.check_nesting(len(keys) + depth, 'features.json')
    kind, content = _kind(node)
    name = '/'.join(keys)
    if kind == 'featuresDict':
        children = sorted(content.get('features', {}).items())
        return {key: parse_features(child, (*keys, key), depth) for key, child in children}
    if kind == 'sequence':
        return parse_features(content['feature'], keys, depth + 1)
    if kind == 'classLabel':
        count = content.get('numClasses', content.get('num_classes'))
        return Feature(name, depth, 'none', (), 'int64', max(int(count or 0), 0) or None)
    if kind == 'text':
        return Feature(name, depth, 'none')
    if kind not in _KINDS:
        return Feature(name, depth, kind)
    sizes = content.get('shape', [])
    sizes = sizes.get('dimensions', []) if isinstance(sizes, dict) else sizes
    shape = tuple(-1 if size is None else int(size) for size in sizes)
    limits.check_array([1 if size == -1 else size for size in shape], 1, f"'{name}'")
    dtype = {'str': 'string', 'object': 'string'}.get(content.get('dtype'), content.get('dtype', 'uint8'))
    if kind == 'video':
        return Feature(name, depth + 1, 'image', shape[1:], dtype)
    encoding = 'image' if kind == 'image' else str(content.get('encoding') or 'none').lower()
    return Feature(name, depth, encoding, shape, dtype)


def _kind(node: Any) -> tuple[str, Any]:
    """Returns a feature's kind and its description, from any of the layouts that TFDS has written."""
    if 'type' not in node:
        class_name = node.get('pythonClassName', 'nameless').rpartition('.')[2]
        return next(((kind, node[kind]) for kind in _KINDS if kind in node), (class_name, {}))
    name, content = node['type'].rpartition('.')[2], node['content']
    content = json.loads(content) if isinstance(content, str) else content
    kind = _CLASSES.get(name.lower(), name)
    return kind, {'features': content} if kind == 'featuresDict' and not node.get('proto_cls') else content


def _get(features: Example, name: str) -> Values:
    if name not in features:
        raise DataError(f"'{name}' is missing, though features.json lists it.")
    return features[name]


def _common(rows: np.ndarray, what: str) -> tuple[int, ...]:
    """Returns the one row that all of `rows` repeat."""
    if not len(rows) or (rows != rows[0]).any():
        raise NoArrayError(f'{what} differs in size from one step to another.')
    return tuple(rows[0].tolist())


def _reshape(array: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    known = math.prod(size for size in shape if size != -1)
    filled = tuple(array.size // max(known, 1) if size == -1 else size for size in shape)
    if math.prod(filled) != array.size:
        raise DataError(f'{what} has {array.size:,} values, which do not fill the shape {shape}.')
    return array.reshape(filled)
