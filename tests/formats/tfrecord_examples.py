"""Writes Examples with features of any length, byte by byte from the protobuf wire format."""

import numpy as np

from episodic_trainer.formats.tfrecord import record_files


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _field(number, payload):
    return bytes([number * 8 + 2]) + _varint(len(payload)) + payload


def _feature(values):
    if isinstance(values, list) and values and isinstance(values[0], bytes):
        return _field(1, b''.join(_field(1, value) for value in values))
    values = np.ravel(values)
    if values.dtype.kind == 'f':
        return _field(2, _field(1, values.astype('<f4').tobytes()))
    return _field(3, _field(1, b''.join(_varint(int(value)) for value in values)))


def write_examples(path, examples):
    entries = [
        [_field(1, _field(1, k.encode()) + _field(2, _feature(v))) for k, v in e.items()] for e in examples
    ]
    path.write_bytes(record_files.frame(_field(1, b''.join(each)) for each in entries))
    return path
