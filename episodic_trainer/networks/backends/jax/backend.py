"""A network's model and objective as JAX functions."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import Rows
from episodic_trainer.inference.jitted import padded_feed
from episodic_trainer.networks.backend_protocol import Backend, Chunk, Steps
from episodic_trainer.networks.backends.jax import devices, endings
from episodic_trainer.networks.backends.jax.scope import Scope, gradients_of
from episodic_trainer.networks.backends.jax.state import State, Values
from episodic_trainer.networks.backends.steps import (
    applied,
    flatten,
    padded_batches,
    schedule_of,
    warn_of_untrained,
)
from episodic_trainer.networks.keras_private import assign_directly, schedules, with_present_rate
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.objective.forward_pass import has_own_layers
from episodic_trainer.networks.objective.objective import Objective, model_arguments
from episodic_trainer.networks.precision import in_float32, keeping_64_bits
from episodic_trainer.support.lazy_jax import jax


class JaxBackend(Backend):
    """The `Backend` whose functions take the values of all variables, and return them changed.

    It returns from `take_steps` at once, and the variables then hold values that are still being computed.
    """

    runs_ahead = True
    find_devices = staticmethod(devices.find_devices)
    endings = staticmethod(endings.endings)

    def __init__(self, objective: Objective, optimizer: Any, jit_compile: bool | None) -> None:
        self._objective, self._graph = objective, objective.graph
        self._optimizer, self._jit_compile = optimizer, jit_compile
        self._placement = devices.Placement(self._graph.devices)
        variables = [*self._graph.model.variables, *objective.variables, *optimizer.variables]
        self._is_wide = self._graph.needs_64_bits(objective.signature)
        self._state = State(variables, self._placement, self._is_wide)
        self.n_compilations = 0
        # Discrete inputs fit in 32 bits, and `_flatten` checks the other integers.
        warnings.filterwarnings('ignore', 'Explicitly requested dtype u?int64', module='keras')

    def _flatten(self, rows: Rows) -> tuple[list[np.ndarray], Any]:
        for each in () if self._is_wide else pytree.leaves([rows.targets, rows.extras]):
            if each.dtype.name in ('int64', 'uint64') and (each != each.astype(f'{each.dtype.kind}4')).any():
                warnings.warn(
                    'A target or an extra has integers beyond 32 bits, which JAX cuts off, so the loss gets '
                    'other numbers. Make them smaller or floats, or use KERAS_BACKEND=tensorflow.',
                    stacklevel=1,
                )
        return flatten(rows)

    def place(self, rows: Rows, batch_size: int, capacity: int) -> Chunk:
        arrays, nesting = self._flatten(rows)
        # JAX reads them later, when a stream may have reused its own.
        arrays = [padded_batches(array, capacity, batch_size, copy=True) for array in arrays]
        with self._state.running():
            return Chunk(rows.size // batch_size, self._placement.put_batches(arrays), nesting)

    def take_steps(self, chunk: Chunk, with_row_losses: bool) -> Steps:
        key = (chunk.nesting, with_row_losses, schedule_of(self._optimizer), *(x.shape for x in chunk.arrays))
        with self._state.running():
            if key not in self._state.functions:
                self._state.functions[key] = self._compile_steps(chunk, with_row_losses)
                self.n_compilations += 1
            values, steps = self._state.functions[key](
                self._state.values(), np.int32(chunk.n_steps), chunk.arrays
            )
        self._state.store(values)
        return steps

    def _compile_steps(self, chunk: Chunk, with_row_losses: bool) -> Callable[..., tuple[Values, Steps]]:
        jnp, nesting, placement = jax.numpy, chunk.nesting, self._placement
        zeros = np.zeros(2 * len(self._objective.terms(chunk.batches)) + 2, np.float32)
        table = np.zeros(chunk.arrays[0].shape[:2] if with_row_losses else (), np.float32)
        start = jax.device_put(Steps(np.int32(0), zeros, zeros, np.True_, table), placement.whole)

        def step(values: Values, done: Steps, arrays: list[Tensor]) -> tuple[Values, Steps]:
            batch = placement.split([each[done.n_steps] for each in arrays])
            values, loss, summary, row_losses = self._step(values, nesting.unflatten(batch))
            table = done.row_losses.at[done.n_steps].set(row_losses) if with_row_losses else done.row_losses
            return values, Steps(done.n_steps + 1, done.sums + summary, summary, jnp.isfinite(loss), table)

        def checked(values: Values, done: Steps) -> Steps:
            with self._state.scope(values):
                weights = [each.value for each in self._graph.model.weights if 'float' in each.dtype]
            are_finite = [done.is_finite, *(jnp.isfinite(each).all() for each in weights)]
            return done._replace(is_finite=jnp.stack(are_finite).all())

        def in_one_call(values: Values, n_steps: Tensor, arrays: list[Tensor]) -> tuple[Values, Steps]:
            values, done = jax.lax.while_loop(
                lambda state: (state[1].n_steps < n_steps) & state[1].is_finite,
                lambda state: traced(*state, arrays),
                (values, start),
            )
            return values, checked(values, done)

        def one_by_one(values: Values, n_steps: int, arrays: list[Tensor]) -> tuple[Values, Steps]:
            done = start
            for _ in range(n_steps):
                if not done.is_finite:
                    break
                values, done = one_step(values, done, arrays)
            return values, check(values, done)

        is_eager = self._is_eager(chunk.batches)
        traced = self._state.traced(step, start, chunk.arrays, is_eager=is_eager)
        one_step, check = traced if is_eager else placement.compiled(traced), placement.compiled(checked)
        if is_eager or self._jit_compile is False:
            return one_by_one
        if self._jit_compile is None and placement.is_cpu:
            program = traced.trace(self._state.values(), start, chunk.arrays).jaxpr
            if _has_convolutions(program):  # Inside a loop, they are many times slower there.
                return one_by_one
        return placement.compiled(in_one_call)

    def _is_eager(self, rows: Rows) -> bool:
        if is_eager := self._objective.drops_rows(rows):
            warnings.warn(
                'JAX cannot compile a loss or a metric of the whole batch if masks take rows out of it, so '
                'this runs much more slowly. Give a value for each row, or use KERAS_BACKEND=tensorflow.',
                stacklevel=1,
            )
        return is_eager

    def _step(self, values: Values, batch: Rows) -> tuple[Values, Tensor, Tensor, Tensor]:
        """Returns the values after a step, and what `Objective.training_loss` gave, with the norm added."""
        jnp, optimizer, own = jax.numpy, self._optimizer, self._graph.model.trainable_variables
        outside = [each for each in self._state.outside if each.trainable and 'float' in each.dtype]
        before = dict(zip(map(id, self._state.variables), values, strict=True))

        def scaled_loss(weights: list[Tensor]) -> tuple[Tensor, Any]:
            now = before | dict(zip(map(id, own + outside), weights, strict=True))
            with self._state.scope(list(now.values())) as scope:
                measured = self._objective.training_loss(batch, scope.scan)
                return optimizer.scale_loss(measured[0]), (scope.values_of(self._state.variables), *measured)

        watched = [before[id(each)] for each in own + outside]
        gradients, (values, loss, summary, row_losses) = gradients_of(scaled_loss, watched)
        warn_of_untrained(
            [v.path for g, v in zip(gradients[len(own) :], outside, strict=True) if g is not None]
        )
        with self._state.scope(values) as scope:
            pairs = applied(optimizer, gradients[: len(own)], own)
            flat = [gradient.astype('float32').ravel() for gradient, _ in pairs]
            norm = jnp.sqrt(sum(each @ each for each in flat))  # A sum of squares takes three kernels.
            norm /= optimizer.scale_loss(1.0)
            _apply(optimizer, pairs, own)
            values = scope.values_of(self._state.variables)
        norm = jnp.where(jnp.isfinite(norm), norm, 0.0)  # Loss scaling overflows on purpose, and skips.
        return values, loss, jnp.append(summary, norm), row_losses

    def measure(self, rows: Rows) -> list[np.ndarray]:
        # Each size is compiled anew, and a validation set grows. So it goes in pieces of a few sizes.
        if rows.size <= 64 or self._objective.needs_whole_batches or has_own_layers(self._graph.model):
            return self._measure(rows)
        pieces, start = [], 0
        while start < rows.size:
            size = max(each for each in (1, 16, 256, 4096) if start + each <= rows.size)
            sums, counts, penalty = self._measure(pytree.take(rows, slice(start, start + size)))
            pieces.append((sums, counts, penalty * size / rows.size))
            start += size
        return [np.sum(each, 0, float) for each in zip(*pieces, strict=True)]

    def _measure(self, rows: Rows) -> list[np.ndarray]:
        arrays, nesting = self._flatten(rows)

        def measure(scope: Scope, tensors: list[Tensor]) -> list[Tensor]:
            sums, counts, penalty, _ = self._objective.measure(nesting.unflatten(tensors), scope.scan, False)
            return [*map(jax.numpy.stack, (sums, counts)), penalty]

        key = (nesting, *(array.shape[1:] for array in arrays))
        return self._state.call(key, measure, arrays, self._is_eager(rows))

    def forward(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        signature, model, size = self._objective.signature, self._graph.model, len(feed[0])

        def forward(scope: Scope, tensors: list[Tensor]) -> list[Tensor]:
            with in_float32(model):
                return pytree.leaves(model(model_arguments(signature, tensors), training=False))

        return [each[:size] for each in self._state.call('forward', forward, padded_feed(feed))]

    def read(self, variables: list[Any]) -> list[np.ndarray]:
        return [np.array(each.value, each.dtype) for each in variables]

    def write(self, variables: list[Any], values: list[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            with keeping_64_bits(variable.value.dtype.itemsize == 8):
                array = np.array(value).astype(variable.value.dtype)
                assign_directly(variable, jax.device_put(array, self._placement.devices[0]))

    @staticmethod
    def device_of(variables: list[Any]) -> str:
        return (
            devices.name_of(min(variables[0].value.devices(), key=lambda x: x.id)) if variables else 'CPU:0'
        )


def _apply(optimizer: Any, pairs: list[tuple[Tensor, Any]], weights: list[Any]) -> None:
    if not hasattr(optimizer, 'inner_optimizer'):
        optimizer.apply_gradients(pairs)
        return
    # Loss scaling assigns inside a branch, which only its stateless form can do here.
    gradients = {id(weight): gradient for gradient, weight in pairs}
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        for part in schedules(optimizer):  # That form would compile in any variable that they read.
            stack.enter_context(with_present_rate(part))
        warnings.filterwarnings('ignore', 'Gradients do not exist')
        results = optimizer.stateless_apply(
            [each.value for each in optimizer.variables],
            [gradients.get(id(each)) for each in weights],
            [each.value for each in weights],
        )
    for variable, value in zip([*weights, *optimizer.variables], pytree.leaves(results), strict=True):
        variable.assign(value)


def _has_convolutions(program: Any) -> bool:
    for step in program.eqns:
        inner = [each for each in pytree.leaves(list(step.params.values())) if hasattr(each, 'eqns')]
        if step.primitive.name == 'conv_general_dilated' or any(map(_has_convolutions, inner)):
            return True
    return False
