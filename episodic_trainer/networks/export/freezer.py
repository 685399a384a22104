"""Turning snapshots of one model into `Predictor`s, with as few conversions as possible."""

import warnings
from typing import Any

import numpy as np

from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.inference.runtimes import LiteRTProgram
from episodic_trainer.networks.export.batch_norm import Folding
from episodic_trainer.networks.export.converters import to_graph, to_litert
from episodic_trainer.networks.export.snapshot import Snapshot, Values, probe
from episodic_trainer.networks.models.graph import Graph

# As float32, about -0.002. No offset, size or text in a LiteRT file looks like it.
_FIRST_MARKER = 0xBB100001
_MAX_MARKERS = 1 << 25


class Freezer:
    """Makes the predictors of one model: on LiteRT if it can, and from a `Template` if it can."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._template: Template | None = None
        self._is_tried = self._is_unconvertible = False

    def freeze(self, snapshot: Snapshot) -> Predictor:
        if not self._is_unconvertible:
            try:
                return Predictor(snapshot.signature, self._litert(snapshot))
            except Exception as error:  # The converter and the interpreter raise many kinds.
                self._is_unconvertible = True
                reason = 'is not installed' if isinstance(error, ImportError) else 'cannot run this model'
                warnings.warn(
                    f'LiteRT {reason}, so predictors use a compiled TensorFlow function, which is slower.',
                    stacklevel=3,
                )
        return Predictor(snapshot.signature, to_graph(snapshot.trace()))

    def _litert(self, snapshot: Snapshot) -> LiteRTProgram:
        if not self._is_tried:
            self._is_tried = True
            LiteRTProgram.check_installed()
            self._template = Template.make(self._graph, snapshot)
        if self._template is not None:
            return self._template.fill(snapshot.values)
        program = to_litert(snapshot.trace())
        program.start().run(probe(snapshot.signature))  # Some operations convert, and fail only when run.
        return program


class Template:
    """A LiteRT file that is converted once, with a unique marker in place of every weight.

    Converting takes a few tenths of a second, too long to pay every epoch. Overwriting the markers in a
    copy of these bytes takes milliseconds.
    """

    def __init__(self, snapshot: Snapshot, weights: list[Any], folding: Folding) -> None:
        self._weights, self._folding = weights, folding
        ends = np.cumsum([np.prod(each.shape, dtype=int) for each in weights])
        markers = np.arange(_FIRST_MARKER, _FIRST_MARKER + ends[-1], dtype=np.uint32)
        parts = zip(weights, np.split(markers.view(np.float32), ends[:-1]), strict=True)
        marked = {id(each): part.reshape(each.shape) for each, part in parts}
        content = to_litert(snapshot.with_values(marked | folding.fixed).trace()).content
        self._words = np.frombuffer(content + bytes(-len(content) % 4), np.uint32)
        self._places = np.flatnonzero((self._words >= markers[0]) & (self._words <= markers[-1]))
        self._sources = self._words[self._places] - markers[0]
        self._has_every_marker = np.bincount(self._sources, minlength=len(markers)).all()

    @classmethod
    def make(cls, graph: Graph, snapshot: Snapshot) -> 'Template | None':
        """Returns `None` where the converter computes with weights, so that the markers do not survive."""
        folding = Folding(graph.model)
        unread = {id(each) for layer in graph.normalizers.values() for each in (layer.variance, layer.count)}
        read = [each for each in graph.model.weights if id(each) not in unread]
        size = sum(np.prod(each.shape, dtype=int) for each in read)
        if size > _MAX_MARKERS or any(each.dtype != 'float32' for each in read):
            return None
        template = cls(snapshot, [each for each in read if id(each) not in folding.fixed], folding)
        if not template._has_every_marker:
            return None
        # A weight might also have been folded into some other constant, so try random ones.
        rng, trial = np.random.default_rng(0), {}
        for each in read:
            noise = rng.normal(size=each.shape) / np.sqrt(np.prod(each.shape[:-1]))
            trial[id(each)] = np.array(1 + noise**2 if id(each) in folding.variances else noise, np.float32)
        snapshot = snapshot.with_values(trial)
        return template if snapshot.is_matched_by(template.fill(snapshot.values).start()) else None

    def fill(self, values: Values) -> LiteRTProgram:
        values, words = self._folding(values), self._words.copy()
        weights = np.concatenate([values[id(each)].ravel() for each in self._weights])
        words[self._places] = weights.view(np.uint32)[self._sources]
        return LiteRTProgram(words.tobytes())
