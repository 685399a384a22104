"""A network's model rebuilt from Keras's own parts, so that it loads without this library."""

from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.inference.runtimes import feed_signatures
from episodic_trainer.networks.export.label import Label
from episodic_trainer.networks.export.snapshot import Snapshot
from episodic_trainer.networks.heads.activations import Elementwise
from episodic_trainer.networks.heads.output_heads import mask_input
from episodic_trainer.networks.keras_private import functional_of, node_of, producer, run_through
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers
from episodic_trainer.networks.models.graph import graph_from_json, to_json
from episodic_trainer.networks.models.layer_state import LayerState
from episodic_trainer.networks.precision import mixed_layers


def plain_model(snapshot: Snapshot, label: Label) -> Any:
    """Returns a float32 `keras.Model` from a dict of the label's inputs to a dict of its outputs."""
    signature = snapshot.signature
    if (graph := graph_from_json(to_json(snapshot.model))) is None:
        raise UsageError(
            'This model has layers of your own, and a Keras file holds no code. Register them with '
            'keras.saving.register_keras_serializable, or export to another format.'
        )
    model = graph.model
    LayerState(model).set_state(LayerState(snapshot.model).get_state())
    for ours, theirs in zip(model.weights, snapshot.model.weights, strict=True):
        ours.assign(snapshot.values[id(theirs)])
    for layer in mixed_layers(model):
        layer.dtype_policy = 'float32'
    feed = [
        keras.Input(leaf.shape, dtype=leaf.dtype.name, name=name)
        for leaf, name in zip(feed_signatures(signature, label.wide), label.inputs, strict=True)
    ]
    given = iter(feed[len(signature.inputs) :])
    masks = [mask_input(head) if head.mask_mode == 'loss' else next(given) for head in signature.heads]
    outputs = keras.tree.flatten(_connect(model, [*feed[: len(signature.inputs)], *masks]))
    _make_names_unique([*outputs, *feed])
    return keras.Model(
        dict(zip(label.inputs, feed, strict=True)), dict(zip(label.outputs, outputs, strict=True))
    )


def _connect(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls an operation on symbolic tensors, opening up inner models and this library's layers."""
    if isinstance(operation, keras.Sequential):
        operation = functional_of(operation) or operation
    if isinstance(operation, keras.Function):
        pairs = zip(keras.tree.flatten(args[0]), operation.inputs, strict=True)
        inputs = [_cast(tensor, wanted.dtype) for tensor, wanted in pairs]
        return run_through(operation, inputs, _connect)
    if isinstance(operation, own_layers.AddMask):
        head, mask = args[0]
        return operation.call([_cast(head, 'float32'), mask])
    if isinstance(operation, own_layers.Activate):
        if isinstance(operation.head, Elementwise):  # Not every such function takes symbolic tensors.
            return keras.layers.Activation(operation.head.function)(*args)
        return operation.call(*args)
    if isinstance(operation, own_layers.FreshNoise):
        return args[0]
    if isinstance(operation, own_layers.RunningNormalization):
        origin = np.zeros(()) if operation.origin is None else operation.origin.numpy()
        statistics = operation.mean.numpy(), operation.scale.numpy(), origin if origin.any() else None
        return operation.normalize(*args, *statistics)
    if isinstance(operation, own_layers.Logits) and (logits := _logits(*args)) is not None:
        return logits
    return operation(*args, **kwargs)


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else keras.ops.cast(tensor, dtype)


def _logits(output: Tensor) -> Tensor | None:
    """Returns what went into the softmax or sigmoid that made `output`, unless a user's layer hides it."""
    layer, node = producer(output), node_of(output)
    if type(layer).__name__ in ('Softmax', 'Sigmoid', 'Activation') and len(node.input_tensors) == 1:
        return node.input_tensors[0]
    if not isinstance(layer, keras.layers.Layer) or 'activation' not in (config := layer.get_config()):
        return None
    linear = type(layer).from_config(config | {'activation': 'linear'})
    logits = linear(*node.arguments.args, **node.arguments.kwargs)
    linear.set_weights(layer.get_weights())
    return logits


def _make_names_unique(pending: list[Tensor]) -> None:
    """Operations from different inner models may share a name, which one model does not allow."""
    seen = set()
    named: dict[str, Any] = {}
    while pending:
        if (node := node_of(pending.pop())) not in seen:
            seen.add(node)
            pending += node.input_tensors
            while named.setdefault(node.operation.name, node.operation) is not node.operation:
                node.operation.name += '_'
