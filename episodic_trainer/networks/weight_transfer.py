"""Carrying weights and scaling over from one network to another, whose heads and inputs may differ."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pictures import has_channels_first
from episodic_trainer.networks.export.snapshot import Snapshot
from episodic_trainer.networks.heads.activations import HeadActivation, NoActivation, Standardized
from episodic_trainer.networks.lazy_keras import keras
from episodic_trainer.networks.models.layer_state import LayerState, holds_data
from episodic_trainer.networks.models.parts import Layout, Pairing, Part
from episodic_trainer.networks.models.picture_inputs import moves_channels
from episodic_trainer.networks.network import KerasNetwork


@dataclasses.dataclass
class Transfer:
    """What a network can take from a source. Nothing changes until `apply`.

    Attributes:
        parts: All of the network's.
        new: Why each part that takes nothing does not.
        scaled: The inputs and heads that get the source's scaling, in words.
    """

    network: KerasNetwork
    source: KerasNetwork | None

    def __post_init__(self) -> None:
        self._layout = Layout(self.network._graph, self.network.signature)
        self.parts = self._layout.parts
        self.new = dict.fromkeys(self.parts, 'not in the source')
        self.scaled: list[str] = []
        self._values: dict[int, np.ndarray] = {}
        self._normalizers: list[Any] = []
        self._layer_states: dict[Any, Any] = {}
        self._scales = self.network._graph.output_scales()
        if self.source is not None:
            self._theirs = self.source._snapshot(averaged=True).values
            pairing = Pairing(self._layout, Layout(self.source._graph, self.source.signature))
            self._pairing, self.new = pairing, pairing.reasons
            for ours, theirs in pairing.parts.items():
                self._take(ours.weights, theirs.weights)
                self._take_layer_states(ours, theirs)
            if pairing.parts:
                self._take_input_scaling(self.source, pairing.inputs)
                self._take_output_scaling(self.source, pairing.heads)

    def _take(self, ours: list[Any], theirs: list[Any]) -> None:
        self._values |= {id(our): self._theirs[id(their)] for our, their in zip(ours, theirs, strict=True)}

    def _take_layer_states(self, part: Part, other: Part) -> None:
        """Takes what the part, and the layers that prepare its input, keep outside their weights."""
        pairs = [(part.layer, other.layer)]
        if [*map(type, part.scalings)] == [*map(type, other.scalings)]:
            pairs += zip(part.scalings, other.scalings, strict=True)
        for ours, theirs in pairs:
            if ours in self._layer_states or not (holds_data(ours) and holds_data(theirs)):
                continue
            if _sizes(ours) == _sizes(theirs):
                self._layer_states[ours] = LayerState(theirs).get_state()
                if ours is not part.layer:
                    self.scaled.append(f'the {type(ours).__name__} before {part.name}')

    def _take_input_scaling(self, source: KerasNetwork, inputs: dict[str, str]) -> None:
        for path, their_path in inputs.items():
            (ours, shape), (theirs, their_shape) = _input(self.network, path), _input(source, their_path)
            if shape[-1:] != their_shape[-1:] or not (ours or theirs):
                continue
            what = f"input '{path}'" if path else 'the input'
            if not (ours and theirs and ours.clip == theirs.clip):
                fix = f'normalize_inputs on for it, and input_clip={theirs.clip}' if theirs else ''
                raise UsageError(
                    f'The source scales {what} in another way than this network, so its weights would see '
                    f'other numbers. Build the KerasNetwork with {fix or "normalize_inputs off for it"}.'
                )
            if theirs.count.numpy():
                self._take_statistics(ours, theirs)
                self._normalizers.append(ours)
                self.scaled.append(what)

    def _take_statistics(self, ours: Any, theirs: Any) -> None:
        """Only the normaliser of an input with many digits has an origin, from which its mean counts."""
        values: dict[str, Any] = {weight.name: self._theirs[id(weight)] for weight in theirs.weights}
        origin = values.get('origin', np.zeros_like(values['mean']))
        dtypes = {weight.name: weight.dtype for weight in ours.weights}
        values['origin'] = origin.astype(dtypes['origin']) if 'origin' in dtypes else 0
        values['mean'] = values['mean'] + (origin - values['origin'])
        self._values |= {id(weight): values[weight.name] for weight in ours.weights}

    def _take_output_scaling(self, source: KerasNetwork, heads: dict[str, str]) -> None:
        their_scales = dict(
            zip(source.signature.output_structure.paths, source._graph.output_scales(), strict=True)
        )
        for index, head in enumerate(self.network.signature.heads):
            last = [part for part in self.parts if part.is_last and head.path in part.heads]
            if head.path not in heads or any(part in self.new for part in last):
                continue
            activation, scale = self.network._graph.activations[index], their_scales[heads[head.path]]
            if isinstance(activation, Standardized):
                self._scales[index] = scale or [0.0, 1.0]
            elif scale is None:
                continue
            elif type(activation) in (NoActivation, HeadActivation) and _can_fold(last, *scale):
                for part in last:
                    self._fold(part.layer, *scale)
            else:
                self._leave(last, 'it is Standardized in the source')
                continue
            self.scaled.append(str(head))

    def _fold(self, dense: Any, mean: Any, std: Any) -> None:
        self._values[id(dense.kernel)] = self._values[id(dense.kernel)] * np.ravel(std)
        self._values[id(dense.bias)] = self._values[id(dense.bias)] * np.ravel(std) + np.ravel(mean)

    def _leave(self, parts: list[Part], reason: str) -> None:
        for part in parts:
            self.new[part] = reason
            for weight in part.weights:
                del self._values[id(weight)]

    def apply(self, frozen: list[Part]) -> None:
        """Writes the weights and the scaling, which then stays as it is, and freezes some parts."""
        network = self.network
        network._flags.begin(training=False)
        for layer, state in self._layer_states.items():
            LayerState(layer).set_state(state)
        pairs = zip(network._graph.model.weights, network.params, strict=True)
        network.params = [self._values.get(id(weight), own) for weight, own in pairs]
        for layer in self._normalizers:
            layer.trainable = False
        for part in frozen:
            part.freeze()
        network._set_output_scales(self._scales)
        network._compile(keep_slots=False)  # Some optimizers begin with a copy of the weights.

    def difference(self) -> str:
        """After `apply`, says where a head that took all of its layers does not give the source's outputs."""
        if self.source is None or not self._pairing.parts:
            return ''
        ours, theirs = self.network._snapshot(averaged=False), self.source._snapshot(averaged=True)
        rows = dict(zip(theirs.signature.input_structure.paths, theirs.feed(None), strict=False))
        try:
            paired = [rows[self._pairing.inputs[path]] for path in ours.signature.input_structure.paths]
            outputs, expected = _outputs(ours, paired), _outputs(theirs, list(rows.values()))
        except Exception:  # This network has other inputs than the source.
            return ''
        their_heads: dict[Any, Any] = {head.path: head for head in theirs.signature.heads}
        for head in ours.signature.heads:
            other = their_heads.get(self._pairing.heads.get(head.path))
            if other is None or (type(other.kind), other.output) != (type(head.kind), head.output):
                continue
            gap = np.abs(outputs[head.path] - expected[other.path]).max(initial=0)
            is_off = gap > 0.01 * np.abs(expected[other.path]).max(initial=1e-3)
            if is_off and not any(head.path in part.heads for part in self.new) and not ours.is_random():
                return f'{head} is off by up to {gap:.3g}'
        return ''


def fitted_to(source: KerasNetwork | None, network: KerasNetwork) -> contextlib.AbstractContextManager[None]:
    """Has the network read pictures as the source does, if that leaves their channels where they are."""
    leaves = () if source is None or moves_channels(source._graph.model) else source.signature.inputs
    return network._keeping_channels_last(any(has_channels_first(leaf.shape) for leaf in leaves))


def _outputs(snapshot: Snapshot, rows: list[np.ndarray]) -> dict[str, np.ndarray]:
    signature = snapshot.signature
    inputs = signature.flatten_inputs(signature.input_structure.unflatten(rows))
    outputs = snapshot.run(inputs + signature.flatten_masks(None, len(rows[0])))
    return dict(zip(signature.output_structure.paths, outputs, strict=True))


def _sizes(layer: Any) -> Any:
    """Returns what must agree for a layer to take another's state."""
    if isinstance(layer, keras.layers.IntegerLookup):
        return layer.vocabulary_size()
    return [pytree.tree_map(np.shape, state['arrays']) for state in LayerState(layer).get_state()]


def _input(network: KerasNetwork, path: str) -> tuple[Any, tuple[int, ...]]:
    """Returns an input's normaliser, if it has one, and its shape."""
    index = network.signature.input_structure.paths.index(path)
    return network._graph.normalizers.get(index), network.signature.inputs[index].shape


def _can_fold(parts: list[Part], mean: Any, std: Any) -> bool:
    """Says whether the last layers of a plain linear head can do the work of a `Standardized`."""
    return all(
        isinstance(dense := part.layer, keras.layers.Dense)
        and dense.use_bias
        and len(part.heads) == 1
        and {np.size(mean), np.size(std)} <= {1, dense.units}
        for part in parts
    )
