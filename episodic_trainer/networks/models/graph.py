"""Any user's model, brought to the one form that the rest of this package works with."""

import functools
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature, signature_leaves
from episodic_trainer.networks.backend_protocol import Ending, backend_class
from episodic_trainer.networks.heads.activations import HeadActivation, Standardized, get_activation
from episodic_trainer.networks.heads.feature_head import BuiltHead
from episodic_trainer.networks.heads.output_heads import finish_head, make_inputs, mask_input
from episodic_trainer.networks.keras_private import all_layers, consumers, producer
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers, picture_layers
from episodic_trainer.networks.precision import mixed_layers
from episodic_trainer.support.archive import decode, encode


class EntryGraph(NamedTuple):
    """An entry point of a model."""

    signature: NetworkSignature
    graph: 'Graph'


class Graph:
    """A model on flat lists, in which every head ends in an `Activate` layer.

    Attributes:
        model: From the input leaves followed by the masks, to the heads; all in the signature's order.
        logits_model: The same, short of the activations.
        activations: Each head's.
        normalizers: The `RunningNormalization` layers, by the index of the input that each reads.
        source: What `model_fn` returned, unless this was rebuilt without it.
        entry_points: Its other functions. `model` owns their layers too, whether it calls them or not.
    """

    def __init__(
        self, model: Any, source: Any = None, entry_points: Mapping[str, EntryGraph] | None = None
    ) -> None:
        self.model, self.source = model, source
        last_layers = [producer(output) for output in model.outputs]
        self.activations: list[HeadActivation] = [layer.head for layer in last_layers]
        self.logits_model = keras.Model(model.inputs, [layer.input for layer in last_layers])
        n_inputs = len(model.inputs) - len(model.outputs)
        self.inputs, self.masks = model.inputs[:n_inputs], model.inputs[n_inputs:]
        layers = [layer for layer in model.layers if isinstance(layer, own_layers.RunningNormalization)]
        self.normalizers = {i: each for each in layers for i, x in enumerate(self.inputs) if each.input is x}
        self.entry_points = dict(entry_points or {})
        if self.entry_points:  # Keras tracks the layers in an attribute.
            models = [entry.graph.model for entry in self.entry_points.values()]
            self.model.entry_models, self.logits_model.entry_models = models, models

    @functools.cached_property
    def alone(self) -> 'Graph':
        """The same without its entry points, and without the weights that only they use."""
        return Graph(keras.Model(self.model.inputs, self.model.outputs)) if self.entry_points else self

    def architecture(self) -> str | None:
        """Returns the text that `graph_from_json` takes, or `None` if that would need code."""
        if not self.entry_points:
            return to_json(self.model)
        models = [self.model, *(entry.graph.model for entry in self.entry_points.values())]
        inputs = {id(x): x for model in models for x in model.inputs}
        whole = to_json(keras.Model([*inputs.values()], [x for model in models for x in model.outputs]))
        parts = [([[*inputs].index(id(x)) for x in model.inputs], len(model.outputs)) for model in models]
        signatures = [(name, encode(x.signature.get_state(), [])) for name, x in self.entry_points.items()]
        return whole and json.dumps({'whole': json.loads(whole), 'parts': parts, 'entry_points': signatures})

    @functools.cached_property
    def device(self) -> str:
        """The full name of the device that holds the weights."""
        return backend_class().device_of(self.model.trainable_variables or self.model.weights)

    @functools.cached_property
    def devices(self) -> list[str]:
        """The full names of the devices that share each batch, `device` first. It can be set."""
        return [self.device]

    def needs_64_bits(self, signature: NetworkSignature) -> bool:
        """Says whether the model may compute in 64 bits, which JAX does only under `keeping_64_bits`."""
        has_origins = any(layer.origin is not None for layer in self.normalizers.values())
        return has_origins or any(leaf.dtype.itemsize == 8 and not leaf.n_values for leaf in signature.inputs)

    def output_scales(self) -> list[Any]:
        """Returns `[mean, std]` for each head that is `Standardized`, and `None` for each of the others."""
        return [
            [each.mean, each.std] if isinstance(each, Standardized) else None for each in self.activations
        ]

    def logits_of(self, arguments: list[Tensor], **options: Any) -> list[Tensor]:
        """Runs the model, or connects it into a larger one. The logits are float32 under any policy."""
        logits = pytree.leaves(self.logits_model(arguments, **options))
        return [x if x.dtype == 'float32' else keras.ops.cast(x, 'float32') for x in logits]

    def penalties(self) -> list[Tensor]:
        """Returns the regularisation losses of the latest `logits_of`, and those of the heads' own layers."""
        heads = [each for each in self.activations if isinstance(each, BuiltHead)]
        weights = [weight for head in heads for weight in head.layers.trainable_weights if weight.regularizer]
        return [*self.logits_model.losses, *(weight.regularizer(weight) for weight in weights)]


def overrides(model: Any, method: str) -> bool:
    """Says whether this is a model with a method, such as 'compute_loss', of the user's own."""
    return isinstance(model, keras.Model) and (
        method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)
    )


def to_json(thing: Any) -> str | None:
    """Returns a model's architecture or another Keras object as text, or `None` if that would need code."""
    try:
        with warnings.catch_warnings(action='ignore'):  # Keras warns of the lambdas that are left out here.
            text = json.dumps(keras.saving.serialize_keras_object(thing))
    except Exception:  # A user's layer may raise anything, and its weights must still be saved.
        return None
    return None if '"__lambda__"' in text else text


def from_json(text: str) -> Any:
    """Returns the Keras object that `text` describes, running no code of its own."""
    return keras.saving.deserialize_keras_object(json.loads(text), safe_mode=True)


def graph_from_json(architecture: str | None) -> Graph | None:
    """Rebuilds an architecture, provided that all its layers are registered."""
    backend_class()  # That of JAX keeps Keras from importing TensorFlow.
    own_layers.AddMask, picture_layers.RandomShift  # noqa: B018  (Importing them registers them.)
    try:
        saved = json.loads(architecture or '')
        return (
            _with_entry_points(**saved) if 'entry_points' in saved else Graph(from_json(architecture or ''))
        )
    except Exception:  # Keras refuses unknown classes and lambdas in several ways.
        return None


def _with_entry_points(whole: Any, parts: list[Any], entry_points: list[Any]) -> Graph:
    model = from_json(json.dumps(whole))
    outputs = iter(model.outputs)
    main, *others = [
        keras.Model([model.inputs[index] for index in inputs], [next(outputs) for _ in range(n_outputs)])
        for inputs, n_outputs in parts
    ]
    entries = {
        name: EntryGraph(NetworkSignature.from_state(decode(state, None)), Graph(other))
        for (name, state), other in zip(entry_points, others, strict=True)
    }
    return Graph(main, None, entries)


def build_graph(model_fn: Callable[[NetworkSignature], Any], signature: NetworkSignature) -> Graph:
    """Calls `model_fn`, and adds the masks and activations that its model lacks."""
    model = model_fn(signature)
    if isinstance(model, Graph):
        return model
    name = function_name(model_fn)
    if not isinstance(model, keras.Model):
        raise UsageError(f'model_fn ({name}) must return a keras.Model, but it returned {model!r:.80}.')
    if overrides(model, 'train_step'):
        raise UsageError(
            f'{type(model).__name__} overrides train_step, which KerasNetwork would never call. Move its '
            'loss into compute_loss, or into KerasNetwork(loss_fn=...).'
        )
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
    inputs = _checked(inputs, signature.input, name, 'input')
    outputs = _checked(outputs, signature.output, name, 'output')
    if masks is None:
        masks = [mask_input(head) for head in signature.heads]
        found = backend_class().endings(keras.Model(inputs, outputs))
        outputs = [_add_mask(*parts) for parts in zip(outputs, masks, signature.heads, found, strict=True)]
    elif not all(isinstance(producer(output), own_layers.Activate) for output in outputs):
        flat_model = keras.Model([*inputs, *masks], outputs)
        _keep_in_float32_after_masks(flat_model)
        found = backend_class().endings(flat_model)
        outputs = [_mark_activation(*parts) for parts in zip(outputs, found, strict=True)]
    graph = Graph(keras.Model([*inputs, *masks], outputs), model)
    maskers = [layer for layer in graph.model.layers if isinstance(layer, own_layers.AddMask)]
    modes = {id(layer.input[1]): layer.mode for layer in maskers}
    for head, mask in zip(signature.heads, masks, strict=True):
        if modes.get(id(mask), head.mask_mode) != head.mask_mode:
            raise UsageError(
                f'{name} masks {head} in mode {modes[id(mask)]!r}, but its mask_mode is {head.mask_mode!r}.'
            )
    return graph


def _checked(tensors: Any, expected: PyTree, name: str, side: str) -> list[Tensor]:
    """Returns a model's inputs or outputs in the order of their signatures, which they must fit."""
    structure, leaves = signature_leaves(expected, side)
    what = f'the {side}s of {name}'
    only = keras.tree.flatten(tensors)  # Keras wraps and unwraps single tensors as it likes.
    flat = only if len(leaves) == len(only) == 1 else structure.flatten(tensors, what)
    if any(map(pytree.is_container, flat)):
        raise UsageError(f'There are {len(only)} tensors in {what}, but the signature has {len(leaves)}.')
    for label, tensor, leaf in zip(structure.labels(side), flat, leaves, strict=True):
        shape = tuple(tensor.shape[1:])
        sizes = zip(shape, leaf.shape, strict=False)
        if len(shape) != len(leaf.shape) or any(ours not in (None, theirs) for ours, theirs in sizes):
            raise UsageError(f'{name}: {label} has shape {shape}, but the signature says {leaf.shape}.')
    return flat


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
        return own_layers.Activate(get_activation(ending.undoable, 'ending'))(own_layers.Logits()(output))
    return own_layers.Activate(HeadActivation())(output)


def _add_mask(output: Tensor, mask: Tensor, head: HeadSignature, ending: Ending) -> Tensor:
    if ending.undoable:
        return finish_head(own_layers.Logits()(output), mask, head, get_activation(ending.undoable, 'ending'))
    last = getattr(producer(output), 'activation', keras.activations.linear)
    if head.mask_mode != 'loss' and (ending.is_activated or last is not keras.activations.linear):
        raise UsageError(
            f'The {head.mask_mode!r} mask of {head} belongs before its activation, which is inside the '
            'model. End the model with make_output_heads.'
        )
    return finish_head(output, mask, head, HeadActivation())
