"""Building a network's graph from its `model_fn`, and building it again for a clone."""

import contextlib
import random
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.config.scopes import current_scope, in_scope
from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range
from episodic_trainer.core.pictures import detecting_channels
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.networks.backend_protocol import Devices, backend_class
from episodic_trainer.networks.heads.output_heads import make_inputs, mask_input
from episodic_trainer.networks.keras_private import seeding_layers
from episodic_trainer.networks.lazy_keras import keras, own_layers
from episodic_trainer.networks.models.entry_points import reconnected
from episodic_trainer.networks.models.graph import Graph, build_graph, graph_from_json, overrides
from episodic_trainer.networks.precision import DTYPE_POLICIES, default_dtype_policy, dtype_policy_of
from episodic_trainer.support.forks import check_not_forked

_ORIGIN_DTYPES = {'float64': 'float64'} | dict.fromkeys(('int32', 'uint32', 'int64', 'uint64'), 'int64')
_using_random = threading.RLock()


class Blueprint:
    """All that goes into a graph. See `KerasNetwork` for the arguments."""

    def __init__(
        self,
        signature: NetworkSignature,
        model_fn: Any,
        normalize_inputs: PyTree,
        input_clip: float,
        dtype_policy: str | None,
        devices: Devices | None,
    ) -> None:
        if not isinstance(signature, NetworkSignature) or not callable(model_fn):
            raise UsageError(
                'KerasNetwork needs a NetworkSignature, and as model_fn a function such as mlp (@mlp in gin).'
            )
        self._signature, self._scope = signature, current_scope()
        self._model_fn = (lambda _: model_fn) if isinstance(model_fn, keras.Model) else model_fn
        self.detects_channels = True
        self._clip = check_range('input_clip', input_clip, 1e-6)
        if dtype_policy is not None:
            check_choice('dtype_policy', dtype_policy, DTYPE_POLICIES)
        self._asked_policy, self._policy = dtype_policy, dtype_policy or keras.config.dtype_policy()
        backend = backend_class()  # It prepares Keras, before any layer is made.
        self._devices = [] if devices is None else backend.find_devices(devices)
        self._device = self._devices[0] if self._devices else None
        structure = signature.input_structure
        wishes = structure.broadcast(normalize_inputs, 'normalize_inputs', default=False)
        self._normalized = [
            bool(wish) and not leaf.n_values and leaf.dtype != bool and signature.is_observed(path)
            for wish, leaf, path in zip(wishes, signature.inputs, structure.paths, strict=True)
        ]

    def build(self, seed: int | None) -> Graph:
        """Returns the graph, warning if a model that was built beforehand defeats the options."""
        with self._building(seed, self._device):
            graph = self._call_model_fn()
        if self._asked_policy not in (None, policy := dtype_policy_of(graph.model)):
            _warn_of_no_effect('dtype_policy', f'layers are {policy!r}')
        if self._device is not None and not graph.device.endswith(self._device):
            _warn_of_no_effect('device', f'weights are on {graph.device}')
        if len(self._devices) > 1:
            graph.devices = self._devices
        return graph

    def in_policy(self, policy: str) -> Graph:
        """Returns another graph, as a dtype policy makes it."""
        with self._building(0, self._device), default_dtype_policy(policy):
            return self._call_model_fn()

    @contextlib.contextmanager
    def _building(self, seed: int | None, device: str | None) -> Iterator[None]:
        check_not_forked()
        with contextlib.ExitStack() as stack:
            stack.enter_context(in_scope(self._scope))
            stack.enter_context(detecting_channels(self.detects_channels))
            stack.enter_context(default_dtype_policy(self._policy))
            if device is not None:
                stack.enter_context(keras.device(device))
            if seed is not None:
                seed = check_count('seed', seed, 0)
                stack.enter_context(seeding_layers(seed))
                if not str(getattr(self._model_fn, '__module__', '')).startswith('episodic_trainer.'):
                    stack.enter_context(_using_random)  # A user's function may draw from it itself.
                    stack.callback(random.setstate, random.getstate())
                    random.seed(seed)
            yield

    def _call_model_fn(self) -> Graph:
        if not any(self._normalized):
            return build_graph(self._model_fn, self._signature)
        # The model is built on floats in place of the normalised inputs, behind layers that make them.
        outer, structure = self._signature, self._signature.input_structure
        chosen = zip(outer.inputs, self._normalized, strict=True)
        seen = structure.unflatten(TensorSignature(leaf.shape) if on else leaf for leaf, on in chosen)
        signature = NetworkSignature(seen, outer.output, outer.mask_mode, outer.target, outer.kinds)
        inner = build_graph(self._model_fn, signature)
        inputs = structure.flatten(make_inputs(outer.input))
        masks = [mask_input(head) for head in outer.heads]
        normalized = [
            own_layers.RunningNormalization(self._clip, _ORIGIN_DTYPES.get(x.dtype))(x) if on else x
            for x, on in zip(inputs, self._normalized, strict=True)
        ]
        if inner.entry_points:
            return reconnected(inner, inner.entry_points, outer, inputs, normalized)
        pairs = zip(inner.activations, inner.logits_of([*normalized, *masks]), strict=True)
        heads = [own_layers.Activate(activation)(logits) for activation, logits in pairs]
        return Graph(keras.Model([*inputs, *masks], heads), inner.source)

    def copy(self, graph: Graph) -> Graph:
        """Returns the same architecture with weights of its own, on the same devices."""
        twin = self._copy(graph)
        twin.devices = graph.devices
        return twin

    def _copy(self, graph: Graph) -> Graph:
        with self._building(0, graph.device):
            # The saved form comes first, because `model_fn` may read bindings that have since changed.
            saved = None if overrides(graph.source, 'compute_loss') else graph.architecture()  # It is code.
            rebuilt = graph_from_json(saved) or self._call_model_fn()
            if not {*map(id, rebuilt.model.weights)} & {*map(id, graph.model.weights)}:
                return rebuilt
            try:
                return Graph(keras.models.clone_model(graph.model, recursive=True))
            except Exception as error:
                raise UsageError(
                    'This network cannot be cloned, because its model_fn hands out one model that Keras '
                    'cannot copy. Let model_fn build a new model at each call.'
                ) from error


def wanted_devices(device: str | None, devices: Devices | None) -> Devices | None:
    """Joins those two arguments of a network."""
    if devices is None:
        return None if device is None else [device]
    if device is not None:
        raise UsageError("Give device or devices, not both. devices also takes names: ['GPU:1', 'GPU:2'].")
    if isinstance(devices, list | tuple) and devices:
        return devices
    return [devices] if isinstance(devices, str) else check_count('devices', devices)


def with_origins(graph: Graph, variables: list[Any], values: list[Any]) -> list[Any]:
    """Returns `values`, with a zero for each normalisation's origin if they were saved without those."""
    origins = {id(layer.origin) for layer in graph.normalizers.values() if layer.origin is not None}
    if len(values) + len(origins) != len(variables):
        return values
    given = iter(values)
    return [np.zeros(each.shape, each.dtype) if id(each) in origins else next(given) for each in variables]


def _warn_of_no_effect(option: str, fact: str) -> None:
    warnings.warn(
        f"{option} has no effect: the model's {fact}. It applies only to layers that model_fn itself makes.",
        stacklevel=2,
    )
