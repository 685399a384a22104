"""Taking a LiteRT file apart and putting it together again, without TensorFlow."""

from typing import Any

import numpy as np

from episodic_trainer.support.imports import LazyModule

schema: Any = LazyModule('ai_edge_litert.schema_py_generated')
_flatbuffers: Any = LazyModule('flatbuffers')


def unpack(content: bytes) -> Any:
    """Returns a `schema.ModelT`, whose arrays are views of `content`."""
    return schema.ModelT.InitFromPackedBuf(content, 0)


def pack(model: Any) -> bytes:
    builder = _flatbuffers.Builder(1 << 16)
    builder.Finish(model.Pack(builder), file_identifier=b'TFL3')
    return bytes(builder.Output())


def table(kind: str, **fields: Any) -> Any:
    """Returns a new part of a model, such as a 'Tensor'."""
    part = getattr(schema, f'{kind}T')()
    vars(part).update(fields)
    return part


def add_buffer(model: Any, array: np.ndarray) -> int:
    """Stores an array in the model, and returns the index of its buffer."""
    model.buffers.append(table('Buffer', data=np.frombuffer(array.tobytes(), np.uint8)))
    return len(model.buffers) - 1


def has_int8_weights(content: bytes) -> bool:
    tensors = unpack(content).subgraphs[0].tensors
    return any(each.quantization and each.quantization.scale is not None for each in tensors)
