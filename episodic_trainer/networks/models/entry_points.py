"""Giving a model further named functions, which share its weights."""

from collections.abc import Mapping
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.networks.heads.output_heads import mask_input
from episodic_trainer.networks.keras_private import functional_of, nodes_in_order, run_through
from episodic_trainer.networks.lazy_keras import Tensor, keras, own_layers
from episodic_trainer.networks.models.graph import EntryGraph, Graph, build_graph


@configurable
def with_entry_points(signature: NetworkSignature, model: Any, entry_points: Mapping[str, Any]) -> Any:
    """Returns what a `model_fn` gives for a model that can also be entered elsewhere, by name.

    The entry points may share layers with `model` and with each other, and may have layers of their own.
    An entry point may begin at an input of `model`, or at a layer that reads such an input. It then takes
    that input as the network does, and the network's normalisation applies.

    Args:
        signature: The signature that `model_fn` was given.
        model: What `model_fn` would otherwise return.
        entry_points: For each name, a functional `keras.Model`, such as `keras.Model(code, picture)`; or a
            pair of a `NetworkSignature` and anything that a `model_fn` may return for it.
    """
    if not isinstance(entry_points, Mapping) or not all(name and type(name) is str for name in entry_points):
        raise UsageError(f'entry_points must be a dict from names to models, but it is {entry_points!r:.80}.')
    main = _graph(model, signature, 'the model')
    entries = dict(main.entry_points)
    for name, entry in entry_points.items():
        own, entry = entry if isinstance(entry, tuple) and len(entry) == 2 else (None, entry)
        own = own or _signature_of(entry, name)
        entries[name] = EntryGraph(own, _graph(entry, own, f'the entry point {name!r}'))
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype) for x in main.inputs]
    return reconnected(main, entries, signature, inputs, inputs)


def _graph(model: Any, signature: NetworkSignature, name: str) -> Graph:
    def model_fn(_: NetworkSignature) -> Any:
        return model

    model_fn.__name__ = model_fn.__qualname__ = name  # For messages.
    return build_graph(model_fn, signature)


def _functional(model: Any) -> Any:
    inner = functional_of(model) if isinstance(model, keras.Sequential) else model
    return inner if isinstance(inner, keras.Function) else None


def _signature_of(model: Any, name: str) -> NetworkSignature:
    inner = _functional(model)
    if inner is None or any(None in x.shape[1:] for x in (*inner.inputs, *inner.outputs)):
        raise UsageError(
            f'The entry point {name!r} is {model!r:.80}, which does not state its shapes. Give a '
            'keras.Model(inputs, outputs), or a pair (signature, model).'
        )
    return NetworkSignature(
        keras.tree.map_structure(lambda x: TensorSignature(x.shape[1:], _fed_as(x.dtype)), inner.input),
        keras.tree.map_structure(lambda x: TensorSignature(x.shape[1:]), inner.output),
    )


def _fed_as(dtype: str) -> str:
    return 'float32' if dtype in ('float16', 'bfloat16') else dtype


def reconnected(
    main: Graph,
    entries: Mapping[str, EntryGraph],
    signature: NetworkSignature,
    inputs: list[Tensor],
    seen: list[Tensor],
) -> Graph:
    """Connects the same layers anew, with no inner models. Keras saves what is shared only within one model.

    Args:
        main: The graph of the network as a whole.
        entries: The graphs of its entry points, by name.
        signature: The signature of the result.
        inputs: The inputs of the result.
        seen: What the layers get of each, in place of the inputs of `main`.
    """
    places = {id(x): index for index, x in enumerate(main.inputs)}
    indices, readers = {id(x): index for index, x in enumerate(seen)}, {}

    def connect(operation: Any, *args: Any, **kwargs: Any) -> Any:
        for position, x in enumerate(keras.tree.flatten(args)):
            if id(x) in indices:
                readers[id(operation), position, x.shape] = indices[id(x)]
        inner = _functional(operation)
        if inner is None or len(args) != 1 or any(each is not None for each in kwargs.values()):
            return operation(*args, **kwargs)
        pairs = zip(keras.tree.flatten(args[0]), inner.inputs, strict=True)
        cast = [x if x.dtype == own.dtype else keras.ops.cast(x, own.dtype) for x, own in pairs]
        return run_through(inner, cast, connect)

    def again(graph: Graph, own: NetworkSignature, inputs: list[Tensor], seen: list[Tensor]) -> Any:
        masks = [mask_input(head) for head in own.heads]
        logits = keras.tree.flatten(connect(graph.logits_model, [*seen, *masks]))
        heads = [own_layers.Activate(each)(x) for each, x in zip(graph.activations, logits, strict=True)]
        return keras.Model([*inputs, *masks], heads)

    model, connected = again(main, signature, inputs, seen), {}
    for name, (own, graph) in entries.items():
        for node in nodes_in_order(graph.model):
            for position, x in enumerate(node.input_tensors):
                if (index := readers.get((id(node.operation), position, x.shape))) is not None:
                    places.setdefault(id(x), index)
        rows = []
        for x, leaf in zip(graph.inputs, own.inputs, strict=True):
            if (index := places.get(id(x))) is None:
                rows.append((leaf, *[keras.Input(leaf.shape, dtype=leaf.dtype.name)] * 2))
            else:
                rows.append((signature.inputs[index], inputs[index], seen[index]))
        leaves, *tensors = map(list, zip(*rows, strict=True))
        own = NetworkSignature(
            own.input_structure.unflatten(leaves), own.output, own.mask_mode, own.target, own.kinds
        )
        graph = Graph(again(graph, own, *tensors))
        connected[name] = EntryGraph(own.with_kinds([x.output_kind() for x in graph.activations]), graph)
    return Graph(model, main.source, connected)
