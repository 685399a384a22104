"""A model's forward pass on a copy of its weights, which predictors and exports are made from."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.moments import needs_64_bits
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.predictor import checked_feed
from episodic_trainer.inference.runtimes import Wide, feed_signatures
from episodic_trainer.networks.backends.tensorflow.calls import HOST, trace_feed
from episodic_trainer.networks.export import converter_process
from episodic_trainer.networks.export.examples import Examples
from episodic_trainer.networks.export.jax_forward import JaxForward
from episodic_trainer.networks.export.portable_ops import StandIns, constant_lookups, standing_in
from episodic_trainer.networks.lazy_keras import Tensor, is_jax, keras
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.objective.objective import model_arguments
from episodic_trainer.networks.precision import in_float32, keeping_64_bits, overriding
from episodic_trainer.support.forks import check_not_forked
from episodic_trainer.support.lazy_tensorflow import tf

Result = TypeVar('Result')
Values = dict[int, np.ndarray]
"""A value for each of a model's variables, by its `id`."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A model with fixed weights. Whatever it was trained on, it computes in float32 and needs no GPU.

    Attributes:
        rows: A few real rows of each input leaf, if the network has seen any.
        entry_points: A snapshot of each of the model's other functions, which `graph` is without.
    """

    signature: NetworkSignature
    graph: Graph
    values: Values
    rows: list[np.ndarray] | None = None
    entry_points: dict[str, 'Snapshot'] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, signature: NetworkSignature, graph: Graph, values: Values, rows: list[np.ndarray] | None
    ) -> 'Snapshot':
        """Returns the snapshot of a graph that may have entry points."""
        real, entries = dict(zip(map(id, graph.inputs), rows or (), strict=False)), {}
        for name, (own, entry) in graph.entry_points.items():
            own_rows = [real[id(x)] for x in entry.inputs if id(x) in real]
            entries[name] = cls(own, entry, values, own_rows if len(own_rows) == len(entry.inputs) else None)
        return cls(signature, graph.alone, values, rows, entries)

    @property
    def model(self) -> Any:
        return self.graph.model

    @functools.cached_property
    def origins(self) -> dict[int, np.ndarray]:
        """By the index of an input leaf, the offsets that its normalisation subtracts in 64 bits, if any."""
        layers = {index: layer for index, layer in self.graph.normalizers.items() if layer.origin is not None}
        origins = {index: self.values[id(layer.origin)] for index, layer in layers.items()}
        return {index: origin for index, origin in origins.items() if origin.any()}

    @functools.cached_property
    def wide(self) -> list[int]:
        """The indices of the float64 input leaves that float32 would spoil."""

        def is_needed(index: int) -> bool:
            if index in self.graph.normalizers:
                return index in self.origins
            return self.rows is not None and bool(needs_64_bits(self.rows[index]).any())

        return [i for i, leaf in enumerate(self.signature.inputs) if leaf.dtype == float and is_needed(i)]

    @property
    def _state(self) -> list[np.ndarray]:
        return [self.values[id(each)] for each in self.model.variables]

    def _apply(self, state: list[Tensor], feed: Sequence[Tensor]) -> list[Tensor]:
        model = self.model
        with keeping_64_bits():
            scope = keras.StatelessScope(list(zip(model.variables, state, strict=True)))
        with contextlib.ExitStack() as stack:
            for context in (
                in_float32(model),
                overriding(model, 'use_cudnn', False),
                constant_lookups(model),
            ):
                stack.enter_context(context)
            for index, layer in self.graph.normalizers.items():
                stack.callback(vars(layer).update, origin=layer.origin)
                vars(layer).update(origin=self.origins.get(index))  # Zeros are not worth 64 bits.
            stack.enter_context(scope)
            return pytree.leaves(model.call(model_arguments(self.signature, feed), training=False))

    def __call__(self, *feed: Tensor) -> list[Tensor]:
        return self._apply([*map(tf.constant, self._state)], feed)

    @property
    def on_jax(self) -> JaxForward:
        leaves = feed_signatures(self.signature, self.wide)
        return JaxForward(self._apply, self._state, leaves, self.graph.needs_64_bits(self.signature))

    def convert(self, converter: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `converter(source, *arguments)`, where the source is something with this `trace`."""
        return converter_process.call(converter, self.on_jax.record() if is_jax() else self, *arguments)

    def with_values(self, values: Values) -> 'Snapshot':
        """Returns a snapshot in which some variables have other values."""
        return dataclasses.replace(self, values=self.values | values)

    def trace(self, stand_ins: StandIns | None = None) -> Any:
        """Returns a concrete function that holds the weights as constants."""

        def forward(*feed: Tensor) -> list[Tensor]:
            with standing_in(stand_ins or {}):
                return self(*feed)

        return trace_feed(self.signature, forward, self.wide)

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the heads, computed on the CPU by the framework itself."""
        check_not_forked()
        if is_jax():
            return self.on_jax.run(feed)
        with tf.device(HOST):  # A GPU rounds the factors of matrix products.
            return [each.numpy() for each in self(*map(tf.constant, feed))]

    def feed(self, wide: Wide) -> list[np.ndarray]:
        """Returns the real rows, or else random ones, with random masks."""
        rows = self.rows or []
        feed = probe(self.signature, wide, len(rows[0]) if rows else 3)
        feed[: len(rows)] = [real.astype(like.dtype) for real, like in zip(rows, feed, strict=False)]
        return feed

    def real_feed(self, inputs: PyTree, masks: PyTree) -> list[np.ndarray]:
        """Returns a feed of the given rows, or else of those from training."""
        if inputs is None and self.rows is None:
            raise UsageError('int8 is checked on real rows, and this network has seen none. Pass inputs=.')
        if inputs is None:
            inputs = self.signature.input_structure.unflatten(self.rows or [])
        return checked_feed(self.signature, inputs, masks, self.wide)

    def examples(self, feed: list[np.ndarray]) -> Examples:
        """Returns its outputs on `feed`. A second run, on slightly other weights, shows their noise."""
        factors = 1 + 3e-7 * np.random.default_rng(0).standard_normal(1009, np.float32)
        nudged = {
            id(each): self.values[id(each)] * np.resize(factors, each.shape)
            for each in self.model.trainable_variables
            if each.dtype == 'float32'
        }
        outputs, others = self.run(feed), self.with_values(nudged).run(feed)
        with np.errstate(all='ignore'):
            gaps = [np.abs(ours - other) for ours, other in zip(outputs, others, strict=True)]
        return Examples(feed, outputs, [300 * float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps])

    def difference(self, session: Any) -> str:
        """Says where a conversion of this snapshot gives other outputs; '' if nowhere."""
        examples = self.examples(self.feed(self.wide))
        return self._unless_random(examples.difference(self.signature, session.run(examples.feed)))

    def difference_from(self, feed: list[np.ndarray], expected: list[np.ndarray]) -> str:
        """Says where it does not give the outputs that another network gave on `feed`; '' if nowhere."""
        own = self.examples(feed)
        other = own._replace(outputs=expected)
        return self._unless_random(other.difference(self.signature, own.outputs, slack=3))

    def _unless_random(self, difference: str) -> str:
        return difference if difference and not self.is_random() else ''

    def is_random(self) -> bool:
        """Says whether the model samples random numbers even when it is not training."""
        if is_jax():
            return self.on_jax.is_random()
        graph = self.trace().graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        return any(re.search('Random|Multinomial|TruncatedNormal', node.op) for node in nodes)


def probe(signature: NetworkSignature, wide: Wide, size: int = 3) -> list[np.ndarray]:
    """Returns a few rows that any model of this signature takes."""
    rng = np.random.default_rng(0)
    return [
        (rng.random((size, *leaf.shape)) * (1 if leaf.dtype.kind == 'f' else min(leaf.n_values or 2, 2)))
        .astype(np.float32 if leaf.dtype.kind == 'f' else int)
        .astype(leaf.dtype)
        + leaf.dtype.type(leaf.start)
        for leaf in feed_signatures(signature, wide)
    ]
