"""Turning snapshots of one model into `Predictor`s, with as few conversions as possible."""

import collections
import dataclasses
import warnings
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import all_finite
from episodic_trainer.inference.int8 import int8_if_faster
from episodic_trainer.inference.jitted import JaxProgram
from episodic_trainer.inference.predictor import Predictor, check_options
from episodic_trainer.inference.runtimes import LiteRTProgram, Program
from episodic_trainer.networks.export.batch_norm import Folding
from episodic_trainer.networks.export.converter_process import has_tensorflow, require_tensorflow
from episodic_trainer.networks.export.converters import reason_for, to_graph, to_litert
from episodic_trainer.networks.export.jax_forward import CPU
from episodic_trainer.networks.export.snapshot import Snapshot, Values
from episodic_trainer.networks.lazy_keras import is_jax
from episodic_trainer.support.forks import check_not_forked

# As float32, about -0.002. No offset, size or text in a LiteRT file looks like it.
_FIRST_MARKER = 0xBB100001
_MAX_MARKERS = 1 << 25


class Freezer:
    """Makes the predictors of one model: on LiteRT if it can, and from a `Template` if it can."""

    def __init__(self) -> None:
        self._template: Template | None = None
        self._constants: Any = None  # What the template holds that cannot be patched.
        self._jitted: tuple[Any, JaxProgram] | None = None  # With the same for it.
        self._is_unconvertible = False
        self._count = 0
        self._entry_points: dict[str, Freezer] = collections.defaultdict(Freezer)

    def freeze(
        self, snapshot: Snapshot, precision: str, inputs: PyTree, masks: PyTree, runtime: str | None
    ) -> Predictor:
        """Does what `KerasNetwork.predictor` describes."""
        check_not_forked()
        check_options(precision, runtime)
        entries = {
            name: self._entry_points[name].freeze(entry, 'float32', None, None, runtime)
            for name, entry in snapshot.entry_points.items()
        }
        if precision == 'int8':
            require_tensorflow('int8')
            feed, program = snapshot.real_feed(inputs, masks), self._program(snapshot)
            return Predictor(
                snapshot.signature, int8_if_faster(snapshot.signature, program, feed), snapshot.wide, entries
            )
        if runtime == 'jax' and not is_jax():
            raise UsageError("The runtime 'jax' is for a network on JAX. Set KERAS_BACKEND=jax.")
        program = self._jit(snapshot, snapshot.graph.device) if runtime else self._program(snapshot)
        return Predictor(snapshot.signature, program, snapshot.wide, entries)

    def _program(self, snapshot: Snapshot) -> Program:
        if not self._is_unconvertible and not has_tensorflow():
            self._is_unconvertible = True
            warnings.warn(
                'Without TensorFlow, which converts for LiteRT, predictors use a jitted JAX function. That '
                "is slower on a CPU. Install tensorflow, or ask for the runtime 'jax' to end this warning.",
                stacklevel=4,
            )
        if not self._is_unconvertible:
            try:
                program = self._litert(snapshot)
                if not (difference := self._difference(program, snapshot)):
                    return program
                reason = f'LiteRT computes this model wrongly ({difference})'
            except ImportError:
                reason = 'LiteRT is not installed'
            except Exception as error:  # The converter and the interpreter raise many kinds.
                reason = f'LiteRT cannot run this model ({reason_for(error)})'
            self._is_unconvertible = True
            other = 'a jitted JAX function' if is_jax() else 'a compiled TensorFlow function'
            warnings.warn(f'{reason}, so predictors use {other}, which is slower.', stacklevel=4)
        return self._jit(snapshot, CPU) if is_jax() else to_graph(snapshot.trace())

    def _jit(self, snapshot: Snapshot, device: str) -> JaxProgram:
        forward, constants = snapshot.on_jax, (device, _constants(snapshot))
        if self._jitted is None or self._jitted[0] != constants:
            self._jitted = constants, forward.jitted(device)
        return dataclasses.replace(self._jitted[1], weights=forward.weights)

    def _litert(self, snapshot: Snapshot) -> LiteRTProgram:
        if (constants := _constants(snapshot)) != self._constants:
            LiteRTProgram.check_installed()
            self._constants, self._template = constants, Template.make(snapshot)
        if self._template is not None:
            return self._template.fill(snapshot.values)
        return snapshot.convert(to_litert)

    def _difference(self, program: LiteRTProgram, snapshot: Snapshot) -> str:
        """Runs every program. Keras costs more, so it checks the 1st, 2nd, 4th and so on, and overflows."""
        self._count += 1
        session = program.start()
        is_finite = all(map(all_finite, session.run(snapshot.feed(snapshot.wide))))
        return '' if is_finite and self._count.bit_count() > 1 else snapshot.difference(session)


def _constants(snapshot: Snapshot) -> Any:
    return snapshot.wide, {index: each.tolist() for index, each in snapshot.origins.items()}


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
        content = snapshot.with_values(marked | folding.fixed).convert(to_litert).content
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
