"""The parts of TensorFlow that we need and that it does not make public. `setup.py` bounds its version."""

import hashlib
from collections.abc import Callable
from typing import Any

from episodic_trainer.support.imports import LazyModule

constants: Any = LazyModule('tensorflow.python.framework.convert_to_constants')
op_callbacks: Any = LazyModule('tensorflow.python.framework.op_callbacks')
operations: Any = LazyModule('tensorflow.python.framework.op_def_registry')
saved_model_proto: Any = LazyModule('tensorflow.core.protobuf.saved_model_pb2')

# These attributes hold the names of layers or of operations, and change no result.
_LABELS = ('_class', '_gradient_op_type', '_user_specified_name')
_compiled: dict[bytes, Any] = {}


def unchecked_call(function: Any) -> Callable[..., list[Any]]:
    """Returns a concrete function's call on flat tensors, followed by those that it has captured.

    XLA never frees what it has compiled, so functions under it that compute the same share the first one's.
    """
    atomic = function.inference_fn
    if getattr(atomic.cached_definition.attr.get('_XlaMustCompile'), 'b', False):
        atomic = _compiled.setdefault(_fingerprint(atomic), _without_graph(atomic))
    return atomic.call_flat


def _fingerprint(atomic: Any) -> bytes:
    """Returns a hash of all that a function computes from its arguments, and of none of the names in it."""
    graph, digest = atomic.graph, hashlib.sha256()
    inner = {child.name.decode(): _fingerprint(child) for child in atomic.children}
    places = {operation: place for place, operation in enumerate(graph.get_operations())}

    def add(tensors: Any, operations: Any, *details: Any) -> None:
        edges = [(places[each.op], each.value_index, str(each.shape)) for each in tensors]
        digest.update(repr((edges, sorted(places[each] for each in operations), details)).encode())

    for operation in places:
        attributes = [
            (name, inner.get(value.func.name) or value.SerializeToString(deterministic=True))
            for name, value in operation.node_def.attr.items()
            if name not in _LABELS
        ]
        add(operation.inputs, operation.control_inputs, operation.type, operation.device, sorted(attributes))
    add(graph.inputs, ())
    add(graph.outputs, graph.control_outputs)
    return digest.digest()


def _without_graph(atomic: Any) -> Any:
    """Returns another handle on a registered function, which does not keep its captured weights alive."""
    children = [_without_graph(child) for child in atomic.children]
    return type(atomic)(
        atomic.name, atomic._bound_context, atomic.function_type, children, atomic.call_options
    )
