"""A forward pass on JAX: run as it is, exported for `JaxProgram`, or written down for the converters."""

import dataclasses
import enum
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.inference.jitted import JaxProgram
from episodic_trainer.networks.export.converters import reason_for
from episodic_trainer.networks.export.recording import Recording, Step, Value
from episodic_trainer.support.lazy_jax import jax

CPU = 'CPU:0'
_CALLS = ('jit', 'closed_call', 'custom_jvp_call', 'custom_vjp_call', 'remat2')
_compiled: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class JaxForward:
    """A function `(weights, feed) -> heads`, with its weights and the kinds of leaf that it is fed."""

    function: Callable[[Any, list[Any]], list[Any]]
    weights: Any
    leaves: list[TensorSignature]
    is_64_bit: bool

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the heads, computed on the CPU. It traces each time, since a layer may have changed."""
        with jax.enable_x64(self.is_64_bit), jax.default_device(jax.local_devices(backend='cpu')[0]):
            lowered = jax.jit(lambda *each: self.function(*each), keep_unused=True).lower(self.weights, feed)
            return [*map(np.array, _compile(lowered)(self.weights, feed))]

    def _specs(self, size: Any) -> list[Any]:
        narrowed = jax.dtypes.canonicalize_dtype
        return [jax.ShapeDtypeStruct((size, *leaf.shape), narrowed(leaf.dtype)) for leaf in self.leaves]

    def is_random(self) -> bool:
        with jax.enable_x64(self.is_64_bit):
            return 'random_bits' in str(jax.make_jaxpr(self.function)(self.weights, self._specs(1)))

    def jitted(self, device: str = CPU) -> JaxProgram:
        """Returns a program for one device. JAX refuses to export a function that calls back into Python."""
        platforms = ['cpu'] if device.startswith('CPU') else None  # Or else the accelerator.
        export = jax.export.export(jax.jit(self.function), platforms=platforms)
        try:
            with jax.enable_x64(self.is_64_bit):
                exported = export(self.weights, self._specs(*jax.export.symbolic_shape('rows')))
        except Exception as error:  # A model's own code may raise anything.
            raise UsageError(
                f'JAX cannot freeze this model for a batch of any size: {reason_for(error)}\nWrite its '
                'layers in keras.ops, without calls back into Python.'
            ) from error
        return JaxProgram(bytes(exported.serialize()), self.weights, device, self.is_64_bit)

    def record(self) -> Recording:
        """Returns the primitive operations that the heads depend on. Loops are unrolled."""
        [rows] = jax.export.symbolic_shape('rows')
        with jax.enable_x64(self.is_64_bit), jax.disable_jit():
            traced = jax.make_jaxpr(self.function)(self.weights, self._specs(rows))
        recorder, weights = _Recorder(rows, self.leaves), jax.tree.leaves(self.weights)
        inputs = [*map(recorder.new, traced.in_avals[len(weights) :])]
        constants = [*map(np.asarray, weights, (each.dtype for each in traced.in_avals))]
        outputs = recorder.call(traced, [*constants, *inputs])
        needed, steps = {each for each in outputs if isinstance(each, Value)}, []
        for step in reversed(recorder.steps):
            if needed.intersection(step.outputs):
                needed.update(each for each in step.inputs if isinstance(each, Value))
                steps.append(step)
        return Recording([leaf.dtype for leaf in self.leaves], inputs, steps[::-1], outputs)


def _compile(lowered: Any) -> Any:
    """Shares the latest few compilations. They run on a few rows, which is not worth optimising."""
    text = lowered.as_text()
    compiled = _compiled.pop(text, None) or lowered.compile({'xla_backend_optimization_level': 0})
    _compiled[text] = compiled
    for old in list(_compiled)[:-32]:
        _compiled.pop(old, None)
    return compiled


def _is_python_float(array: Any) -> bool:
    """What is made of such numbers alone has 64 bits once anything has, which LiteRT lacks."""
    return array.weak_type and str(array.dtype) == 'float64'


class _Recorder:
    """Flattens a jaxpr and those that it calls into plain data."""

    def __init__(self, rows: Any, leaves: list[TensorSignature]) -> None:
        # JAX bisects with unsigned indices, and widens constants once any input has 64 bits. The runtimes
        # compute in neither type, so those are kept only for a model that is fed them.
        fed = {leaf.dtype.name for leaf in leaves}
        self._renamed = {a: b for a, b in (('uint32', 'int32'), ('float64', 'float32')) if a not in fed}
        self.steps: list[Step] = []
        self._rows, self._numbers = rows, itertools.count()

    def new(self, array: Any) -> Value:
        dtype = 'float32' if _is_python_float(array) else self._dtype(array)
        return Value(next(self._numbers), self._plain(array.shape), dtype)

    def _dtype(self, array: Any) -> str:
        return self._renamed.get(str(array.dtype), str(array.dtype))

    def _cast(self, operand: Any, dtype: str) -> Any:
        if isinstance(operand, np.ndarray):
            return operand.astype(dtype)
        if operand.dtype != dtype:
            result = Value(next(self._numbers), operand.shape, dtype)
            self.steps.append(Step('convert_element_type', [operand], [result], {}))
            return result
        return operand

    def call(self, called: Any, arguments: list[Any]) -> list[Any]:
        jaxpr, constants = (called.jaxpr, called.consts) if hasattr(called, 'consts') else (called, [])
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(np.asarray, constants), *arguments], strict=True)
        )

        def read(atom: Any) -> Any:
            value = np.asarray(atom.val) if hasattr(atom, 'val') else known[atom]
            return value if isinstance(value, Value) else value.astype(self._dtype(atom.aval), copy=False)

        for equation in jaxpr.eqns:
            name, inputs, options = equation.primitive.name, [*map(read, equation.invars)], equation.params
            if name in _CALLS:
                outputs = self.call(options.get('jaxpr') or options['call_jaxpr'], inputs)
            else:
                outputs = [self.new(each.aval) for each in equation.outvars]
                dtype = 'float32' if any(_is_python_float(x.aval) for x in equation.outvars) else 'float64'
                for place, atom in enumerate(equation.invars):
                    if _is_python_float(atom.aval) and name != 'convert_element_type':
                        inputs[place] = self._cast(inputs[place], self._renamed.get(dtype, dtype))
                self.steps.append(
                    Step(name, inputs, outputs, {k: self._plain(v) for k, v in options.items()})
                )
            known.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _plain(self, thing: Any) -> Any:
        if isinstance(thing, tuple | list):
            return tuple(map(self._plain, thing))
        if isinstance(thing, enum.Enum):
            return thing.name
        if jax.export.is_symbolic_dim(thing):
            multiple, rest = divmod(thing, self._rows)
            if not (isinstance(multiple, int) and rest == 0):
                raise NotImplementedError(f'a tensor has the size {thing}, which is no multiple of the rows')
            return -multiple
        return thing if isinstance(thing, int | float | np.generic) else None
