"""The parts of TensorFlow that we need and that it does not make public. `setup.py` bounds its version."""

from collections.abc import Callable
from typing import Any

from episodic_trainer.support.imports import LazyModule

constants: Any = LazyModule('tensorflow.python.framework.convert_to_constants')
operations: Any = LazyModule('tensorflow.python.framework.op_def_registry')
saved_model_proto: Any = LazyModule('tensorflow.core.protobuf.saved_model_pb2')
litert_schema: Any = LazyModule('tensorflow.lite.python.schema_py_generated')
litert_files: Any = LazyModule('tensorflow.lite.tools.flatbuffer_utils')


def unchecked_call(function: Any) -> Callable[..., list[Any]]:
    """Returns a concrete function's call on flat tensors, followed by those that it has captured."""
    return function.inference_fn.call_flat
