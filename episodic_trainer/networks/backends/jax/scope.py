"""Keras's variables as the arguments and results of pure functions."""

from collections.abc import Callable, Iterable
from typing import Any

from episodic_trainer.networks.lazy_keras import Tensor, keras
from episodic_trainer.networks.objective.forward_pass import ScanStep
from episodic_trainer.support.lazy_jax import jax


class Scope(keras.StatelessScope):
    """Gives variables traced values, and notes those that are used without one.

    A variable without one would be compiled in as a constant, so the caller must trace again with it.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Tensor]], unknown: dict[int, Any]) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping = {id(variable): value for variable, value in pairs}
        self._known, self._unknown = set(self.state_mapping), unknown

    def get_current_value(self, variable: Any) -> Tensor:
        self._note(variable)
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Any, Tensor]) -> None:
        self._note(update[0])
        super().add_update(update)

    def _note(self, variable: Any) -> None:
        if id(variable) not in self._known:
            self._unknown[id(variable)] = variable

    def values_of(self, variables: list[Any]) -> list[Tensor]:
        return [self.state_mapping[id(each)] for each in variables]

    def scan(self, step: ScanStep, state: Tensor, sequences: list[Tensor], n_outputs: int) -> list[Tensor]:
        """The objective's `Scan`. It also carries what a step assigns, such as dropout's seeds."""
        before = self.state_mapping

        def body(carried: tuple[Tensor, dict[int, Tensor]], now: list[Tensor]) -> tuple[Any, list[Tensor]]:
            self.state_mapping = before | dict(zip(before, carried[1], strict=True))
            following, outputs = step(carried[0], now)
            return (following, [self.state_mapping[key] for key in before]), outputs

        by_time = [each.swapaxes(0, 1) for each in sequences]
        (_, after), outputs = jax.lax.scan(body, (state, list(before.values())), by_time)
        self.state_mapping = dict(zip(before, after, strict=True))
        return [each.swapaxes(0, 1) for each in outputs]


def gradients_of(function: Callable[[list[Tensor]], tuple[Tensor, Any]], values: list[Tensor]) -> Any:
    """Returns the gradient of a function's first result for each value, and its second result.

    A value that the result does not depend on has `None`, as on TensorFlow, and not zeros.
    """
    is_used = [False] * len(values)

    def backward(_: None, gradients: list[Tensor]) -> tuple[list[Tensor]]:
        is_used[:] = [not isinstance(each, jax.custom_derivatives.SymbolicZero) for each in gradients]
        return (gradients,)

    watch = jax.custom_vjp(lambda arrays: arrays)
    watch.defvjp(lambda arrays: ([each.value for each in arrays], None), backward, symbolic_zeros=True)
    gradients, other = jax.grad(lambda arrays: function(watch(arrays)), has_aux=True)(values)
    return [gradient if used else None for gradient, used in zip(gradients, is_used, strict=True)], other
