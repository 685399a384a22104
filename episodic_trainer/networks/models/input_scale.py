"""Naming the features that are too large for the layers that read them."""

import warnings
from typing import Any

import numpy as np

from episodic_trainer.core.moments import feature_name, needs_64_bits
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.keras_private import consumers, producer
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.models.graph import Graph

_HUGE = 1e6
_RESHAPES = ('Cast', 'Flatten', 'Reshape', 'Concatenate', 'ExpandDims')


def warn_of_large_features(signature: NetworkSignature, graph: Graph, inputs: list[np.ndarray]) -> None:
    """Looks at a batch's input leaves, and at the first layers that compute with each."""
    for index, (leaf, rows) in enumerate(zip(signature.inputs, inputs, strict=True)):
        if leaf.dtype.itemsize < 4 or not rows.size:
            continue
        label = signature.input_structure.label('input', index)
        rows = rows.reshape(-1, *leaf.shape[-1:])
        readers = _readers(producer(graph.inputs[index]))
        sizes = np.abs(rows).max(axis=0)
        if (sizes > _HUGE).any() and any(map(_multiplies, readers)):
            problem = f'{feature_name(label, sizes > _HUGE)} reaches {sizes[sizes > _HUGE][0]:.3g}, which '
            problem += 'swamps the layer that reads it'
        elif any(isinstance(each, keras.layers.Normalization) for each in readers):
            lost = needs_64_bits(rows) & (np.ptp(rows, axis=0) > 0)
            if leaf.dtype == np.float32 or not lost.any():
                continue
            problem = f"{feature_name(label, lost)} loses its precision in Keras's float32 Normalization"
        else:
            continue
        warnings.warn(f'{problem}. Set normalize_inputs=True, or centre and scale it yourself.', stacklevel=4)


def _readers(operation: Any) -> list[Any]:
    """Returns the operations that take this one's output, past those that only rearrange it."""
    found = []
    for each in consumers(operation):
        if isinstance(each, keras.Sequential):
            found += [layer for layer in each.layers if type(layer).__name__ not in _RESHAPES][:1]
        else:
            found += _readers(each) if type(each).__name__ in _RESHAPES else [each]
    return found


def _multiplies(operation: Any) -> bool:
    is_stock = type(operation).__module__.startswith('keras.')
    return is_stock and any(hasattr(operation, name) for name in ('kernel', 'cell'))
