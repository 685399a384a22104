"""Building a network's graph from its `model_fn`, and building it again for a clone."""

import contextlib
import random
from typing import Any

import gin

from episodic_trainer.data.errors import UsageError, check_count, check_range
from episodic_trainer.data.pytree import PyTree
from episodic_trainer.data.signatures import STATE, NetworkSignature
from episodic_trainer.networks.graph import Graph, build_graph, build_normalized_graph
from episodic_trainer.networks.lazy import keras


class Blueprint:
    """All that goes into a graph. See `KerasNetwork` for the arguments."""

    def __init__(
        self, signature: NetworkSignature, model_fn: Any, normalize_inputs: PyTree, input_clip: float
    ) -> None:
        if not isinstance(signature, NetworkSignature) or not callable(model_fn):
            raise UsageError(
                'KerasNetwork needs a NetworkSignature, and as model_fn a function such as mlp (@mlp in gin).'
            )
        self._signature, self._scope = signature, gin.current_scope()
        self._model_fn = (lambda _: model_fn) if isinstance(model_fn, keras.Model) else model_fn
        self._clip = check_range('input_clip', input_clip, 1e-6)
        structure = signature.input_structure
        wishes = structure.broadcast(normalize_inputs, 'normalize_inputs', default=False)
        self._normalized = [
            bool(wish)
            and not leaf.n_values
            and leaf.dtype != bool
            and not (signature.is_recurrent and path == STATE)
            for wish, leaf, path in zip(wishes, signature.inputs, structure.paths, strict=True)
        ]

    def build(self, seed: int | None) -> Graph:
        """Unseeded layers draw their seeds from `random`, so this seeds that, and then puts it back."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(gin.config_scope(self._scope))
            if seed is not None:
                stack.callback(random.setstate, random.getstate())
                random.seed(check_count('seed', seed, 0))
            if any(self._normalized):
                return build_normalized_graph(self._model_fn, self._signature, self._normalized, self._clip)
            return build_graph(self._model_fn, self._signature)

    def copy(self, graph: Graph) -> Graph:
        """Returns the same architecture with weights of its own, leaving `random` as it was."""
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            # The saved form comes first, because `model_fn` may read bindings that have since changed.
            with contextlib.suppress(Exception):  # Keras refuses users' unregistered layers in several ways.
                return Graph.from_json(graph.to_json() or '')
            rebuilt = self.build(0)
            if not {*map(id, rebuilt.model.weights)} & {*map(id, graph.model.weights)}:
                return rebuilt
            try:
                return Graph(keras.models.clone_model(graph.model, recursive=True))
            except Exception as error:
                raise UsageError(
                    'This network cannot be cloned, because its model_fn hands out one model that Keras '
                    'cannot copy. Let model_fn build a new model at each call.'
                ) from error
