"""A network's variables, and the compiled functions that take their values."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.backends.jax.devices import Placement
from episodic_trainer.networks.backends.jax.endings import losses_on_logits
from episodic_trainer.networks.backends.jax.scope import Scope
from episodic_trainer.networks.keras_private import assign_directly
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.networks.precision import keeping_64_bits
from episodic_trainer.support.forks import check_not_forked
from episodic_trainer.support.lazy_jax import jax

Values = list[Tensor]
"""One for each of a `State`'s variables."""


class State:
    """Moves values between Keras's variables and pure functions.

    Attributes:
        variables: The network's own, and then any that a user's code was seen to use.
        functions: What has been compiled for those variables.
    """

    def __init__(self, variables: list[Any], placement: Placement, is_wide: bool) -> None:
        self._placement, self._is_wide = placement, is_wide
        fitting = [each for each in variables if is_wide or each.value.dtype.itemsize < 8]
        self.variables = list({id(each): each for each in fitting}.values())
        self.functions: dict[Any, Callable[..., Any]] = {}
        self._n_own = len(self.variables)
        self._unknown: dict[int, Any] = {}
        self._stored: tuple[Values, Values] = [], []  # What the variables were last given, and its copies.

    @property
    def outside(self) -> list[Any]:
        """The variables that are not the network's."""
        return self.variables[self._n_own :]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Is needed around whatever makes or takes the network's tensors."""
        check_not_forked()
        with keeping_64_bits(self._is_wide), jax.default_device(self._placement.devices[0]):
            yield

    def values(self) -> Values:
        """Returns the variables' values, on every device."""
        values, (stored, copies) = [each.value for each in self.variables], self._stored
        if len(values) == len(stored) and all(map(operator.is_, values, stored)):
            return copies
        return jax.device_put(values, self._placement.whole)

    def store(self, values: Values) -> None:
        """Gives the variables the first device's copies, which is all that the rest of Keras can use."""
        self._stored = [*map(self._placement.first_copy, values)], values
        for variable, value in zip(self.variables, self._stored[0], strict=True):
            assign_directly(variable, value)

    @contextlib.contextmanager
    def scope(self, values: Values) -> Iterator[Scope]:
        """Gives the variables these values meanwhile."""
        with losses_on_logits(), Scope(zip(self.variables, values, strict=True), self._unknown) as scope:
            yield scope

    def traced(self, function: Callable[..., Any], *arguments: Any, is_eager: bool = False) -> Any:
        """Returns `function(values, *arguments)` jitted, once it has every variable that it uses."""
        found: list[Any] = []
        while True:
            jitted = jax.jit(lambda *each: function(*each), inline=True)  # A new one, as JAX keeps traces.
            (function if is_eager else jitted.trace)(self.values(), *arguments)
            is_second, found = bool(found), list(self._unknown.values())
            self._unknown.clear()
            if not found:
                return function if is_eager else jitted
            if made := [each for each in found if is_second or isinstance(each.value, jax.core.Tracer)]:
                raise UsageError(
                    f'The model or the loss makes a new variable ({made[0].path}) at each call. Make it '
                    "once, in a layer's __init__ or build. A SeedGenerator and a metric hold variables too."
                )
            self.variables += found
            self.functions.clear()

    def call(
        self, key: Any, function: Callable[..., Any], arrays: list[np.ndarray], is_eager: bool = False
    ) -> list[np.ndarray]:
        """Returns `function(scope, batch)`, compiled once for each `key`, and keeps what it assigns."""

        def pure(values: Values, arrays: list[Tensor]) -> tuple[Values, list[Tensor]]:
            with self.scope(values) as scope:
                results = function(scope, self._placement.split([*map(jax.numpy.asarray, arrays)]))
            pairs = zip(values, scope.values_of(self.variables), strict=True)
            return [None if old is new else new for old, new in pairs], results

        with self.running():
            if key not in self.functions:
                traced = self.traced(pure, arrays, is_eager=is_eager)
                self.functions[key] = traced if is_eager else self._placement.compiled(traced)
            assigned, results = self.functions[key](self.values(), arrays)
        for variable, value in zip(self.variables, assigned, strict=True):
            if value is not None:
                assign_directly(variable, self._placement.first_copy(value))
        return [*map(np.array, results)]
