"""The few TensorFlow messages of episode and event files, declared so that TensorFlow is not imported.

Only field numbers and types reach a file, so the declarations leave out what nobody reads. They are
proto2, in which every field knows whether it is set.
"""

import functools
import math
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.support.imports import LazyModule

DTYPES = {
    1: 'float32', 2: 'float64', 3: 'int32', 4: 'uint8', 5: 'int16', 6: 'int8', 9: 'int64',
    10: 'bool', 17: 'uint16', 19: 'float16', 22: 'uint32', 23: 'uint64',
}  # fmt: skip
"""TensorFlow's numbers for the dtypes that episodes can hold."""

DTYPE_NUMBERS = {name: number for number, name in DTYPES.items()}

# Fields are 'name:number:type', with '*' before the type of a repeated one.
_MESSAGES = {
    'Example': 'features:1:Entries',
    'Entries': 'entries:1:Columns',
    # TensorFlow has a map here. Protobuf merges the repeats of a singular message, so this way all the
    # keys and values of any number of joined Examples arrive in two flat lists, from one call into C.
    'Columns': 'keys:1:*bytes values:2:*bytes',
    'Feature': 'bytes_list:1:BytesList float_list:2:FloatList int64_list:3:Int64List',
    'BytesList': 'value:1:*bytes',
    'FloatList': 'value:1:*float',
    'Int64List': 'value:1:*int64',
    # For writing: a nested message, or a packed list of floats, is stored just as a byte string is.
    'RawExample': 'features:1:bytes',
    'RawFeature': 'bytes_list:1:BytesList float_list:2:BytesList',
    'StructuredValue': (
        'none:1:Items spec:33:TensorSpec bounded_spec:35:TensorSpec list:51:Items tuple:52:Items '
        'dict:53:Dict named_tuple:54:NamedTuple'
    ),
    'Items': 'values:1:*StructuredValue',
    'Dict': 'pairs:1:*Pair',
    'NamedTuple': 'name:1:string pairs:2:*Pair',
    'Pair': 'key:1:string value:2:StructuredValue',
    'TensorSpec': 'shape:2:Shape dtype:3:int32 minimum:4:Tensor maximum:5:Tensor',
    'Shape': 'dims:2:*Dim unknown_rank:3:bool',
    'Dim': 'size:1:int64',
    'Tensor': (
        'dtype:1:int32 shape:2:Shape content:4:bytes float32:5:*float float64:6:*double int32:7:*int32 '
        'int64:10:*int64 bool:11:*bool float16:13:*int32 uint32:16:*uint32 uint64:17:*uint64'
    ),
    # What TensorBoard reads.
    'Event': (
        'wall_time:1:double step:2:int64 file_version:3:string summary:5:Summary session_log:7:SessionLog'
    ),
    'SessionLog': 'status:1:int32',
    'Summary': 'values:1:*SummaryValue',
    'SummaryValue': 'tag:1:bytes simple_value:2:float tensor:8:Tensor metadata:9:SummaryMetadata',
    'SummaryMetadata': 'plugin_data:1:PluginData',
    'PluginData': 'plugin_name:1:string content:2:bytes',
    'HParamsPluginData': 'session_start_info:3:SessionStartInfo',
    'SessionStartInfo': 'hparams:1:*HParam start_time_secs:5:double',
    'HParam': 'name:1:bytes value:2:Value',
    'Value': 'number_value:2:double string_value:3:bytes bool_value:4:bool',
}


def parse(name: str, data: bytes) -> Any:
    """Returns `data` as the message `name`."""
    try:
        return _classes()[name].FromString(data)
    except LazyModule('google.protobuf.message').DecodeError as error:
        raise DataError(f'it is not a valid {name} message, or is nested too deeply.') from error


def serialize(name: str, /, **fields: Any) -> bytes:
    """Returns the bytes of the message `name`. A dict stands for a nested message."""
    return _classes()[name](**fields).SerializeToString()


def read_layout(holder: Any, what: str) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and dtype of a Tensor or TensorSpec message."""
    shape = tuple(dim.size for dim in holder.shape.dims)
    if holder.dtype not in DTYPES:
        raise DataError(f"{what} has TensorFlow's dtype number {holder.dtype}, which is not a real number.")
    if holder.shape.unknown_rank or -1 in shape:
        raise DataError(f'{what} has a shape that is not fully known. Record it with a fixed shape.')
    dtype = np.dtype(DTYPES[holder.dtype])
    limits.check_array(shape, dtype.itemsize, what)
    return shape, dtype


def write_layout(shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    """Returns the fields that `read_layout` reads."""
    return {'shape': {'dims': [{'size': size} for size in shape]}, 'dtype': DTYPE_NUMBERS[dtype.name]}


def read_tensor(tensor: Any, what: str) -> np.ndarray:
    """Returns the array in a Tensor message."""
    shape, dtype = read_layout(tensor, what)
    if tensor.content:
        values = from_raw(tensor.content, dtype, what)
    elif dtype == np.float16:
        values = np.array(tensor.float16, np.uint16).view(dtype)
    else:
        values = np.array(getattr(tensor, dtype.name, tensor.int32)).astype(dtype)
    if len(values) == math.prod(shape):
        return values.reshape(shape)
    if len(values) > 1:
        raise DataError(f'{what} has {len(values)} values, which do not fill its shape {shape}.')
    return np.broadcast_to(values.sum(dtype=dtype), shape)  # One value, or none for 0, stands for all.


def write_tensor(array: np.ndarray) -> dict[str, Any]:
    """Returns the fields of a Tensor message."""
    return {**write_layout(array.shape, array.dtype), 'content': to_raw(array)}


def from_raw(data: bytes, dtype: np.dtype, what: str) -> np.ndarray:
    """Returns little-endian bytes as a flat, writable array."""
    if len(data) % dtype.itemsize:
        raise DataError(f'{what} has {len(data):,} bytes, which is not a whole number of {dtype} values.')
    return np.frombuffer(data, np.uint8 if dtype.kind == 'b' else dtype.newbyteorder('<')).astype(dtype)


def to_raw(array: np.ndarray) -> bytes:
    """Returns an array's little-endian bytes."""
    return array.astype(array.dtype.newbyteorder('<'), copy=False).tobytes()


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # They are slow to import.

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name='tfrecord.proto')
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for text in fields.split():
            field_name, number, kind = text.split(':')
            label = kinds.LABEL_REPEATED if kind.startswith('*') else kinds.LABEL_OPTIONAL
            field = declared.field.add(name=field_name, number=int(number), label=label)
            kind = kind.removeprefix('*')
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f'.{kind}'
            else:
                field.type = getattr(kinds, f'TYPE_{kind.upper()}')
                if label == kinds.LABEL_REPEATED and kind != 'bytes':
                    field.options.packed = True
    pool = descriptor_pool.DescriptorPool()  # Apart from TensorFlow's, should that be loaded.
    return message_factory.GetMessages([file], pool)
