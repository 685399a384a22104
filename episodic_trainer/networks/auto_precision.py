"""Choosing between float32 and bfloat16 by timing a network's own training steps."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from episodic_trainer.networks.backend_protocol import Backend, Chunk
from episodic_trainer.networks.keras_private import all_layers
from episodic_trainer.networks.models.builder import Blueprint
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.precision import dtype_policy_of, mixed_layers
from episodic_trainer.support.processor import has_instructions

FLOAT32, BFLOAT16 = 'float32', 'mixed_bfloat16'
_LEAST_GAIN = 1.1  # A smaller one may be noise, and is not worth the rounding.
_SECONDS, _N_STEPS = 0.3, 2


def has_bfloat16(device: str) -> bool:
    """Says whether a device is an accelerator, or a processor with instructions for bfloat16."""
    return 'CPU' not in device or has_instructions('avx512bf16', 'amx-bf16', 'bf16')


class AutoPrecision:
    """Switches a model that was built in float32 to and from what 'mixed_bfloat16' would have made it.

    Attributes:
        is_chosen: Whether it has been timed, or a saved choice has been followed.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self.is_chosen = blueprint, False
        self._places: list[int] | None = None  # Of the layers that follow the policy.

    def switch(self, graph: Graph, policy: str) -> bool:
        """Gives the model a policy, and says whether that has changed it."""
        self.is_chosen, layers = True, all_layers(graph.model)
        if policy == dtype_policy_of(graph.model) or policy not in (FLOAT32, BFLOAT16):
            return False
        if self._places is None:
            twin = self._blueprint.in_policy(BFLOAT16).model
            theirs, mixed = all_layers(twin), set(map(id, mixed_layers(twin)))
            is_alike = [*map(type, layers)] == [*map(type, theirs)]
            self._places = [place for place, each in enumerate(theirs) if is_alike and id(each) in mixed]
        for place in self._places:
            layers[place].dtype_policy = policy
        return bool(self._places)

    def choose(self, graph: Graph, seconds: Callable[[], float], compile_anew: Callable[[], None]) -> None:
        """Leaves the model in the policy under which its steps take fewer `seconds`."""
        self.is_chosen = True
        if not has_bfloat16(graph.device):
            return
        exact = seconds()
        if not self.switch(graph, BFLOAT16):
            return
        with contextlib.suppress(Exception):  # Not every operation exists in bfloat16.
            compile_anew()
            if seconds() * _LEAST_GAIN < exact:
                return
        self.switch(graph, FLOAT32)
        compile_anew()


def step_seconds(backend: Backend, variables: list[Any], chunk: Chunk) -> float:
    """Returns the least time that a few steps take, once compiled. It leaves `variables` as they were."""
    before = backend.read(variables)
    times: list[float] = []
    try:
        while len(times) < 3 or sum(times[1:]) < _SECONDS:
            start = time.perf_counter()
            bool(backend.take_steps(chunk._replace(n_steps=min(chunk.n_steps, _N_STEPS)), False).is_finite)
            times.append(time.perf_counter() - start)
            backend.write(variables, before)
    finally:
        backend.write(variables, before)
    return min(times[1:])
