"""The activations in which a model ends, and the logits behind them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from episodic_trainer.core import pytree
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.backend_protocol import Ending
from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.support.lazy_jax import jax

_RESHAPES = ('reshape', 'squeeze', 'broadcast_in_dim', 'transpose', 'copy', 'convert_element_type')
_ACTIVATIONS = ('tanh', 'logistic', 'exp')
_CROSS_ENTROPIES = ('categorical_crossentropy', 'sparse_categorical_crossentropy', 'binary_crossentropy')


class _Thread(threading.local):
    uses_logits = False
    kinds: dict[int, tuple[str, Tensor]] | None = None  # By the id of an output, which is kept alive.


_thread = _Thread()


def note_logits_in_keras() -> None:
    """Has Keras's softmax and sigmoid note their logits on their output, as they do on TensorFlow."""
    functions = keras_private.backend_nn()
    for name in ('softmax', 'sigmoid'):
        setattr(functions, name, _noting_logits(getattr(functions, name)))
    for name in _CROSS_ENTROPIES:
        setattr(functions, name, _finding_logits(getattr(functions, name)))


def _noting_logits(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(activation)
    def activate(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        output = activation(x, *arguments, **options)
        keras_private.note_logits(output, keras.ops.convert_to_tensor(x, output.dtype))
        axis = arguments[0] if arguments else options.get('axis', -1)
        if _thread.kinds is not None and axis in (-1, output.ndim - 1):
            _thread.kinds[id(output)] = activation.__name__, output
        return output

    return activate


def _finding_logits(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(loss)
    def measure(
        target: Tensor, output: Tensor, from_logits: bool = False, *rest: Any, **named: Any
    ) -> Tensor:
        if _thread.uses_logits and (logits := keras_private.logits_behind(output)) is not None:
            output, from_logits = logits, True
        return loss(target, output, from_logits, *rest, **named)

    return measure


@contextlib.contextmanager
def losses_on_logits() -> Iterator[None]:
    """Lets Keras's cross-entropies use the noted logits meanwhile. A clipped probability has no gradient."""
    before, _thread.uses_logits = _thread.uses_logits, True
    try:
        yield
    finally:
        _thread.uses_logits = before


def endings(model: Any) -> list[Ending]:
    """Returns how each output ends, for a model on a flat list of inputs."""
    undoable: list[str | None] = []

    def look(inputs: list[Tensor]) -> list[Tensor]:
        kinds: dict[int, tuple[str, Tensor]] = {}
        _thread.kinds = kinds
        try:
            with keras.StatelessScope():
                outputs = pytree.leaves(model(inputs))
        finally:
            _thread.kinds = None
        undoable.extend(kinds[id(each)][0] if id(each) in kinds else None for each in outputs)
        return outputs

    specs = [jax.ShapeDtypeStruct((x.shape[0] or 2, *x.shape[1:]), x.dtype) for x in model.inputs]
    program = jax.make_jaxpr(look)(specs).jaxpr
    pairs = zip(undoable, program.outvars, strict=True)
    return [Ending(kind, _is_activated(program, output)) for kind, output in pairs]


def _is_activated(program: Any, output: Any) -> bool:
    """Says whether `jax.nn` or a bare activation made a value, reshaping aside."""
    for step in reversed(program.eqns):
        if not any(each is output for each in step.outvars):
            continue
        if step.primitive.name in _RESHAPES:
            output = step.invars[0]
            continue
        if inner := step.params.get('call_jaxpr') or step.params.get('jaxpr'):
            inside = inner.outvars[step.outvars.index(output)] if step.primitive.name != 'scan' else None
            if _is_activated(inner, inside):
                return True
        frames = step.source_info.traceback.frames if step.source_info.traceback else ()
        is_from_nn = any(frame.file_name == jax.nn.softmax.__code__.co_filename for frame in frames)
        return is_from_nn or step.primitive.name in _ACTIVATIONS
    return False
