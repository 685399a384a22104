"""Turning snapshots of one model into `Predictor`s, with as few conversions as possible."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from episodic_trainer.core.errors import check_choice
from episodic_trainer.core.signatures import all_finite
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.inference.runtimes import LiteRTProgram
from episodic_trainer.networks.export.batch_norm import Folding
from episodic_trainer.networks.export.converters import to_graph, to_litert
from episodic_trainer.networks.export.portable_ops import FOR_LITERT
from episodic_trainer.networks.export.snapshot import Snapshot, Values
from episodic_trainer.support.forks import check_not_forked

# As float32, about -0.002. No offset, size or text in a LiteRT file looks like it.
_FIRST_MARKER = 0xBB100001
_MAX_MARKERS = 1 << 25


class Freezer:
    """Makes the predictors of one model: on LiteRT if it can, and from a `Template` if it can."""

    def __init__(self) -> None:
        self._template: Template | None = None
        self._constants: Any = None  # What the template holds that cannot be patched.
        self._is_unconvertible = False
        self._count = 0

    def freeze(
        self, snapshot: Snapshot, precision: str, inputs: Any, masks: Any, runtime: str | None
    ) -> Predictor:
        check_choice('precision', precision, ['float32'])
        check_choice('runtime', runtime or 'litert', ['litert'])
        check_not_forked()
        if not self._is_unconvertible:
            try:
                program = self._litert(snapshot)
                if not (difference := self._difference(program, snapshot)):
                    return Predictor(snapshot.signature, program, snapshot.wide)
                reason = f'computes this model wrongly ({difference})'
            except Exception as error:  # The converter and the interpreter raise many kinds.
                reason = 'is not installed' if isinstance(error, ImportError) else 'cannot run this model'
            self._is_unconvertible = True
            warnings.warn(
                f'LiteRT {reason}, so predictors use a compiled TensorFlow function, which is slower.',
                stacklevel=3,
            )
        return Predictor(snapshot.signature, to_graph(snapshot.trace()), snapshot.wide)

    def _litert(self, snapshot: Snapshot) -> LiteRTProgram:
        constants = snapshot.wide, {index: each.tolist() for index, each in snapshot.origins.items()}
        if constants != self._constants:
            LiteRTProgram.check_installed()
            self._constants, self._template = constants, Template.make(snapshot)
        if self._template is not None:
            return self._template.fill(snapshot.values)
        return to_litert(snapshot.trace(FOR_LITERT))

    def _difference(self, program: LiteRTProgram, snapshot: Snapshot) -> str:
        """Runs every program. Keras costs more, so it checks the 1st, 2nd, 4th and so on, and overflows."""
        self._count += 1
        session = program.start()
        is_finite = all(map(all_finite, session.run(snapshot.feed(snapshot.wide))))
        return '' if is_finite and self._count.bit_count() > 1 else snapshot.difference(session)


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
        content = to_litert(snapshot.with_values(marked | folding.fixed).trace(FOR_LITERT)).content
        self._words = np.frombuffer(content + bytes(-len(content) % 4), np.uint32)
        self._places = np.flatnonzero((self._words >= markers[0]) & (self._words <= markers[-1]))
        self._sources = self._words[self._places] - markers[0]
        self._has_every_marker = np.bincount(self._sources, minlength=len(markers)).all()

    @classmethod
    def make(cls, snapshot: Snapshot) -> 'Template | None':
        """Returns `None` where the converter computes with weights, so that the markers do not survive."""
        folding, normalizers = Folding(snapshot.model), snapshot.graph.normalizers.values()
        unread = {id(each) for layer in normalizers for each in (layer.variance, layer.count, layer.origin)}
        read = [each for each in snapshot.model.weights if id(each) not in unread]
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
        if not snapshot.wide:  # Large rows would saturate a model with these weights.
            snapshot = dataclasses.replace(snapshot, rows=None)
        return None if snapshot.difference(template.fill(snapshot.values).start()) else template

    def fill(self, values: Values) -> LiteRTProgram:
        values, words = self._folding(values), self._words.copy()
        weights = np.concatenate([values[id(each)].ravel() for each in self._weights])
        words[self._places] = weights.view(np.uint32)[self._sources]
        return LiteRTProgram(words.tobytes())
