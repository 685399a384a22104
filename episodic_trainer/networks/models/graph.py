"""Any user's model, brought to the one form that the rest of this package works with."""

import json
import warnings
from collections.abc import Callable
from typing import Any

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature, TensorSignature
from episodic_trainer.networks.backend_protocol import Ending, backend_class
from episodic_trainer.networks.heads.activations import HeadActivation, Sigmoid, Softmax
from episodic_trainer.networks.heads.feature_head import BuiltHead
from episodic_trainer.networks.heads.output_heads import finish_head, make_inputs, mask_input
from episodic_trainer.networks.keras_private import all_layers, consumers, producer
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers
from episodic_trainer.networks.precision import mixed_layers

_UNDOABLE = {'softmax': Softmax, 'sigmoid': Sigmoid}


class Graph:
    """A model on flat lists, in which every head ends in an `Activate` layer.

    Attributes:
        model: From the input leaves followed by the masks, to the heads; all in the signature's order.
        logits_model: The same, short of the activations.
        activations: Each head's.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        last_layers = [producer(output) for output in model.outputs]
        self.activations: list[HeadActivation] = [layer.head for layer in last_layers]
        self.logits_model = keras.Model(model.inputs, [layer.input for layer in last_layers])
        n_inputs = len(model.inputs) - len(model.outputs)
        self.inputs, self.masks = model.inputs[:n_inputs], model.inputs[n_inputs:]

    @classmethod
    def connect(cls, inputs: list[Tensor], masks: list[Tensor], heads: list[Tensor]) -> 'Graph':
        return cls(keras.Model([*inputs, *masks], heads))

    def logits_of(self, inputs: list[Tensor], masks: list[Tensor], **options: Any) -> list[Tensor]:
        """Runs the model, or connects it into a larger one. The logits are float32 under any policy."""
        logits = pytree.leaves(self.logits_model([*inputs, *masks], **options))
        return [x if x.dtype == 'float32' else keras.ops.cast(x, 'float32') for x in logits]

    def penalties(self) -> list[Tensor]:
        """Returns the regularisation losses of the latest `logits_of`, and those of the heads' own layers."""
        heads = [each for each in self.activations if isinstance(each, BuiltHead)]
        weights = [weight for head in heads for weight in head.layers.trainable_weights if weight.regularizer]
        return [*self.logits_model.losses, *(weight.regularizer(weight) for weight in weights)]

    def normalizers(self) -> dict[int, Any]:
        """Returns the `RunningNormalization` layers by the index of the input that each reads."""
        layers = [layer for layer in self.model.layers if isinstance(layer, own_layers.RunningNormalization)]
        return {i: layer for layer in layers for i, tensor in enumerate(self.inputs) if layer.input is tensor}


def to_json(model: Any) -> str | None:
    """Returns the architecture, or `None` if a layer cannot describe itself without code."""
    try:
        with warnings.catch_warnings(action='ignore'):  # Keras warns of the lambdas that are left out here.
            text = json.dumps(keras.saving.serialize_keras_object(model))
    except Exception:  # A user's layer may raise anything, and its weights must still be saved.
        return None
    return None if '"__lambda__"' in text else text


def from_json(architecture: str | None) -> Graph | None:
    """Rebuilds an architecture, running no code of its own; `None` unless all its layers are registered."""
    own_layers.AddMask  # noqa: B018  (Importing them registers them.)
    try:
        return Graph(keras.saving.deserialize_keras_object(json.loads(architecture or ''), safe_mode=True))
    except Exception:  # Keras refuses unknown classes and lambdas in several ways.
        return None


def build_graph(model_fn: Callable[[NetworkSignature], Any], signature: NetworkSignature) -> Graph:
    """Calls `model_fn`, and adds the masks and activations that its model lacks."""
    model = model_fn(signature)
    if isinstance(model, Graph):
        return model
    name = function_name(model_fn)
    if not isinstance(model, keras.Model):
        raise UsageError(f'model_fn ({name}) must return a keras.Model, but it returned {model!r:.80}.')
    masks = None
    if isinstance(model, keras.Function):
        inputs, outputs = model.input, model.output
        if len(model.inputs) == len(signature.inputs) + len(signature.heads) and len(model.input) == 2:
            inputs, masks = model.input
            masks = signature.output_structure.flatten(masks, f'the masks of {name}')
    else:
        inputs = make_inputs(signature.input)
        if type(model) is keras.Sequential and not model.built and mixed_layers(model):
            # Left to itself, it would round its input to 16 bits, in predictions too.
            model = keras.Sequential([keras.Input(signature.inputs[0].shape), *model.layers])
        outputs = model(inputs)
    inputs = _flatten(signature.input_structure, inputs, f'the inputs of {name}')
    outputs = _flatten(signature.output_structure, outputs, f'the outputs of {name}')
    _check_shapes(inputs, signature.inputs, signature.input_structure, f'{name}: input')
    _check_shapes(
        outputs, [head.output for head in signature.heads], signature.output_structure, f'{name}: output'
    )
    if masks is None:
        masks = [mask_input(head) for head in signature.heads]
        found = backend_class().endings(keras.Model(inputs, outputs))
        outputs = [_add_mask(*parts) for parts in zip(outputs, masks, signature.heads, found, strict=True)]
    elif not all(isinstance(producer(output), own_layers.Activate) for output in outputs):
        flat_model = keras.Model([*inputs, *masks], outputs)
        _keep_in_float32_after_masks(flat_model)
        found = backend_class().endings(flat_model)
        outputs = [_mark_activation(*parts) for parts in zip(outputs, found, strict=True)]
    graph = Graph.connect(inputs, masks, outputs)
    modes = {
        id(layer.input[1]): layer.mode
        for layer in graph.model.layers
        if isinstance(layer, own_layers.AddMask)
    }
    for head, mask in zip(signature.heads, masks, strict=True):
        if modes.get(id(mask), head.mask_mode) != head.mask_mode:
            raise UsageError(
                f'{name} masks {head} in mode {modes[id(mask)]!r}, but its mask_mode is {head.mask_mode!r}.'
            )
    return graph


def build_normalized_graph(
    model_fn: Callable[[NetworkSignature], Any], signature: NetworkSignature, chosen: list[bool], clip: float
) -> Graph:
    """Builds the model on normalised floats in place of the chosen inputs, behind layers that make them."""
    structure = signature.input_structure
    seen = [
        TensorSignature(leaf.shape) if on else leaf for leaf, on in zip(signature.inputs, chosen, strict=True)
    ]
    inner_signature = NetworkSignature(
        structure.unflatten(seen), signature.output, signature.mask_mode, signature.target, signature.kinds
    )
    inner = build_graph(model_fn, inner_signature)
    inputs = structure.flatten(make_inputs(signature.input))
    masks = [mask_input(head) for head in signature.heads]
    normalized = [
        own_layers.RunningNormalization(clip)(x) if on else x for x, on in zip(inputs, chosen, strict=True)
    ]
    pairs = zip(inner.activations, inner.logits_of(normalized, masks), strict=True)
    return Graph.connect(
        inputs, masks, [own_layers.Activate(activation)(logits) for activation, logits in pairs]
    )


def _flatten(structure: pytree.Structure, tensors: Any, what: str) -> list[Tensor]:
    """Like `structure.flatten`, but Keras wraps and unwraps single tensors as it likes."""
    only = keras.tree.flatten(tensors)
    leaves = only if len(structure) == len(only) == 1 else structure.flatten(tensors, what)
    if any(map(pytree.is_container, leaves)):
        raise UsageError(f'There are {len(only)} tensors in {what}, but the signature has {len(structure)}.')
    return leaves


def _check_shapes(
    tensors: list[Tensor], leaves: list[TensorSignature], structure: pytree.Structure, what: str
) -> None:
    for index, (tensor, leaf) in enumerate(zip(tensors, leaves, strict=True)):
        shape = tuple(tensor.shape[1:])
        if len(shape) != len(leaf.shape) or any(
            a not in (None, b) for a, b in zip(shape, leaf.shape, strict=True)
        ):
            raise UsageError(
                f'{structure.label(what, index)} has shape {shape}, but the signature says {leaf.shape}.'
            )


def _keep_in_float32_after_masks(model: Any) -> None:
    """A user's own layer behind a mask, such as `Softmax`, would round -1e9 to -inf in float16."""
    pending = [layer for layer in all_layers(model) if isinstance(layer, own_layers.AddMask)]
    seen = set(pending)
    while pending:
        following = consumers(pending.pop()) - seen
        seen |= following
        pending += following
    for layer in seen.intersection(mixed_layers(model)):
        layer.dtype_policy = 'float32'


def _mark_activation(output: Tensor, ending: Ending) -> Tensor:
    if isinstance(producer(output), own_layers.Activate):
        return output
    if ending.undoable:
        return own_layers.Activate(_UNDOABLE[ending.undoable]())(own_layers.Logits()(output))
    return own_layers.Activate(HeadActivation())(output)


def _add_mask(output: Tensor, mask: Tensor, head: HeadSignature, ending: Ending) -> Tensor:
    if ending.undoable:
        return finish_head(own_layers.Logits()(output), mask, head, _UNDOABLE[ending.undoable]())
    last = getattr(producer(output), 'activation', keras.activations.linear)
    if head.mask_mode != 'loss' and (ending.is_activated or last is not keras.activations.linear):
        raise UsageError(
            f'The {head.mask_mode!r} mask of {head} belongs before its activation, which is inside the '
            'model. End the model with make_output_heads.'
        )
    return finish_head(output, mask, head, HeadActivation())
