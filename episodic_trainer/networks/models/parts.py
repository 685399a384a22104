"""A model's layers with weights, named and paired by their place between its inputs and its heads.

Keras's own names, such as 'dense_17', count the layers that the process has made, so they identify nothing.
"""

import collections
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.lazy_keras import keras, own_layers
from episodic_trainer.networks.models.graph import Graph
from episodic_trainer.networks.models.layer_state import holds_data

Columns = tuple[str | frozenset[str], ...]
"""What a tensor's last axis holds, in order: an input by its path, or features of a set of inputs."""


@dataclasses.dataclass(eq=False)
class Part:
    """A layer with weights.

    Attributes:
        scope: The names that the user gave to the models around it.
        label: The name that the user gave to it, or its attribute in a subclassed model; otherwise ''.
        name: What messages and patterns call it.
        siblings: The length of the list in which a subclassed model keeps it, if it does.
        before: The parts that it depends on.
        inputs, heads: The paths of those that it depends on, and of those that depend on it.
        scalings: The layers without weights that scale or encode its input, such as a lookup.
        columns: Of its input, in each of its calls.
        is_last: Whether no other part depends on it.
    """

    layer: Any
    weights: list[Any]
    scope: str
    label: str
    name: str = ''
    siblings: int = 0
    before: tuple['Part', ...] = ()
    inputs: frozenset[str] = frozenset()
    heads: frozenset[str] = frozenset()
    scalings: tuple[Any, ...] = ()
    columns: tuple[Columns, ...] = ()
    is_last: bool = True

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(weight.shape) for weight in self.weights]

    def freeze(self) -> None:
        if len(self.weights) == len(self.layer.weights):
            self.layer.trainable = False
        for weight in self.weights:
            weight.trainable = False


@dataclasses.dataclass(frozen=True)
class _Flow:
    """What has gone into a tensor. `scalings` are those since the last part."""

    inputs: tuple[str, ...] = ()
    parts: tuple[Part, ...] = ()
    columns: Columns = ()
    scalings: tuple[Any, ...] = ()


class Layout:
    """The parts of a graph. Those of running normalisation are not among them."""

    def __init__(self, graph: Graph, signature: NetworkSignature) -> None:
        self._graph, self._found = graph, dict[int, list[Part]]()
        self.inputs = dict(zip(signature.input_structure.paths, signature.inputs, strict=True))
        self.heads = {head.path: head.output for head in signature.heads}
        flows = [_Flow((path,), columns=(path,)) for path in self.inputs]
        self._ends = dict(zip(self.heads, self._walk(graph.model, flows, ''), strict=True))
        by_input = dict(zip(map(id, graph.inputs), flows, strict=True))
        for name, (own, entry) in graph.entry_points.items():
            heads = {_join(name, head.path): head.output for head in own.heads}
            ends = self._walk(entry.model, [by_input.get(id(x), _Flow()) for x in entry.inputs], '')
            self.heads |= heads
            self._ends.update(zip(heads, ends, strict=True))
        for head, flow in self._ends.items():
            for part in flow.parts:
                part.heads |= {head}
        self.parts = self._in_order(self.heads)
        counts: collections.Counter[str] = collections.Counter()
        stems = [self._stem(part) for part in self.parts]
        totals = collections.Counter(name for name, _ in stems)
        for part, (name, is_numbered) in zip(self.parts, stems, strict=True):
            counts[name] += 1
            part.name = f'{name}_{counts[name]}' if is_numbered or totals[name] > 1 else name

    def _walk(self, model: Any, flows: list[_Flow], scope: str) -> list[_Flow]:
        known = dict(zip(map(id, model.inputs), flows, strict=False))
        for node in keras_private.nodes_in_order(model):
            given = [known.get(id(tensor), _Flow()) for tensor in node.input_tensors]
            operation = inner = node.operation
            if isinstance(operation, keras.Sequential):
                inner = keras_private.functional_of(operation)
            if isinstance(inner, keras.Function):
                results = self._walk(inner, given, _join(scope, _given_name(operation)))
            else:
                results = [self._through(operation, _merge(given), scope)] * len(node.outputs)
            known.update(zip(map(id, node.outputs), results, strict=False))
        return [known[id(tensor)] for tensor in model.outputs]

    def _through(self, layer: Any, flow: _Flow, scope: str) -> _Flow:
        if not getattr(layer, 'weights', None) or isinstance(layer, own_layers.RunningNormalization):
            is_scaling = isinstance(layer, keras.layers.Rescaling) or holds_data(layer)
            return dataclasses.replace(flow, scalings=(*flow.scalings, layer)) if is_scaling else flow
        if id(layer) not in self._found:
            self._found[id(layer)] = list(_parts_in(layer, scope, _given_name(layer)))
        parts = self._found[id(layer)]
        for earlier in flow.parts:
            earlier.is_last = False
        for part in parts:
            part.before = part.before or flow.parts
            part.scalings = part.scalings or flow.scalings
            part.inputs |= set(flow.inputs)
            part.columns += () if isinstance(layer, keras.Model) else (flow.columns,)
        mixes_columns = any(weight.ndim > 1 for weight in layer.weights)
        columns = (frozenset(flow.inputs),) if mixes_columns else flow.columns
        return _Flow(flow.inputs, _unique([flow.parts, parts]), columns)

    def _in_order(self, heads: Iterable[str]) -> tuple[Part, ...]:
        return _unique(self._ends[head].parts for head in heads)

    def _stem(self, part: Part) -> tuple[str, bool]:
        """Returns a part's name, and whether it needs a number."""
        if part.label:
            return _join(part.scope, part.label), False
        if part.is_last and not part.scope:
            return _join('heads', '+'.join(sorted(part.heads)) or 'output'), False
        only = '+'.join(sorted(part.heads)) if len(part.heads) < len(self.heads) else ''
        return _join(part.scope or 'hidden', only, re.sub(r'_\d+$', '', part.layer.name)), True

    def rescale(self, index: int, mean: Any, std: Any) -> None:
        """Gives a `Standardized` head other statistics. Whatever was traced with the old ones keeps them."""
        activation = copy.copy(self._graph.activations[index])  # Other heads may share it.
        vars(activation).update(mean=mean, std=std)
        self._graph.activations[index] = activation
        keras_private.producer(self._graph.model.outputs[index]).head = activation
        for layer in list(self._ends.values())[index].scalings:
            if isinstance(layer, keras.layers.Rescaling):
                layer.scale, layer.offset = std, mean

    def _by_key(self, inputs: dict[str, str], heads: dict[str, str]) -> dict[Any, Part]:
        """Returns the parts by what identifies them, given common names for some inputs and heads."""
        kinds: dict[Part, Any] = {}
        keyed: dict[Any, Part] = {}
        counts: collections.Counter[Any] = collections.Counter()
        for part in self._in_order([*heads, *self.heads]):
            if part.label:
                place: tuple[Any, ...] = (part.label, part.siblings, _common(part.heads, heads))
            else:  # The last layer of one head is never another's, nor is a tower of its own.
                is_shared = len(part.heads) == len(self.heads) and not part.is_last
                # A layer that only an entry point reaches may depend on none of the network's inputs.
                reads_all_or_none = len(part.inputs) in (0, len(self.inputs))
                place = (
                    part.is_last,
                    _common(part.inputs, inputs) or reads_all_or_none or id(part),
                    _common(part.heads, heads) or is_shared or id(part),
                )
            kinds[part] = (part.scope, type(part.layer).__name__, *place)
            depth = sum(kinds.get(earlier) == kinds[part] for earlier in part.before)
            counts[kinds[part], depth] += 1
            keyed[kinds[part], depth, counts[kinds[part], depth]] = part
        return keyed


class Pairing:
    """What one layout has in common with another.

    Attributes:
        inputs, heads: The source's path for each of ours that it has.
        parts: The source's part for each of ours that can take its weights.
        reasons: Why each of our other parts cannot.
    """

    def __init__(self, ours: Layout, source: Layout) -> None:
        self.inputs, self.heads = _pair(ours.inputs, source.inputs), _pair(ours.heads, source.heads)
        if len(ours.inputs) == len(source.inputs) == 1:
            self.inputs = dict(zip(ours.inputs, source.inputs, strict=True))
        their_inputs = {path: path for path in self.inputs.values()}
        candidates = source._by_key(their_inputs, {path: path for path in self.heads.values()})
        self.parts: dict[Part, Part] = {}
        self.reasons: dict[Part, str] = {}
        for key, part in ours._by_key(self.inputs, self.heads).items():
            if (other := candidates.get(key)) is None:
                self.reasons[part] = 'not in the source'
            elif other.shapes != part.shapes:
                self.reasons[part] = f'{other.shapes[0]} in the source, {part.shapes[0]} here'
            elif part.columns and not _readings(part, self.inputs) & _readings(other, their_inputs):
                self.reasons[part] = 'it reads other inputs'
            else:
                self.parts[part] = other


def _pair(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, str]:
    """Pairs leaves by path. A lone leaf has none, and goes with the other side's only one of its shape."""
    if ('' in ours) != ('' in theirs):
        pairs = list(itertools.product(ours, theirs))
        alike = [(our, their) for our, their in pairs if ours[our].shape == theirs[their].shape]
        return dict(pairs if len(pairs) == 1 else alike if len(alike) == 1 else [])
    return {path: path for path in ours if path in theirs}


def _common(paths: Iterable[str], names: dict[str, str]) -> frozenset[str]:
    return frozenset(names[path] for path in paths if path in names)


def _readings(part: Part, names: dict[str, str]) -> set[Any]:
    """Returns what the rows of a part's kernel stand for in each call; `None` for one layer's features."""

    def meaning(column: str | frozenset[str]) -> Any:
        return names.get(column, id(part)) if isinstance(column, str) else _common(column, names) or id(part)

    return {
        None if len(columns) == 1 and not isinstance(columns[0], str) else tuple(map(meaning, columns))
        for columns in part.columns
    }


def _parts_in(layer: Any, scope: str, label: str, siblings: int = 0) -> Iterator[Part]:
    """Yields a layer as one part. A subclassed model shows no graph, so its layers go by their attributes."""
    if not isinstance(layer, keras.Model):
        yield Part(layer, layer.weights, scope, label, siblings=siblings)
        return
    scope = _join(scope, label)
    if own := keras_private.own_weights(layer):
        yield Part(layer, own, scope, 'weights')
    paths = {id(each): path for path, each in keras_private.layers_by_attribute(layer)}
    children = [each for each in layer.layers if each.weights]
    places = [paths.get(id(child), (number,)) for number, child in enumerate(children)]
    for child, place in zip(children, places, strict=True):
        name = _given_name(child)
        is_by_position = not name and isinstance(place[-1], int)
        length = sum(other[:-1] == place[:-1] for other in places) if is_by_position else 0
        yield from _parts_in(child, scope, name or _join(*map(str, place)), length or siblings)


def _given_name(layer: Any) -> str:
    """Returns a layer's name, unless Keras made it up from the class."""
    stem = re.sub(r'_\d+$', '', layer.name).replace('_', '')
    return '' if stem in (type(layer).__name__.lower().replace('_', ''), 'functional') else layer.name


def _join(*names: str) -> str:
    return '/'.join(filter(None, names))


def _unique(groups: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(groups)))


def _merge(flows: list[_Flow]) -> _Flow:
    return _Flow(*(_unique(getattr(flow, each.name) for flow in flows) for each in dataclasses.fields(_Flow)))
