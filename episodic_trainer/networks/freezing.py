"""Turning a model and a set of weights into a `Predictor`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic_trainer.data import pytree
from episodic_trainer.data.imports import tf
from episodic_trainer.data.signatures import NetworkSignature
from episodic_trainer.inference.predictor import Predictor
from episodic_trainer.inference.runtimes import GraphProgram, LiteRTProgram, feed_signatures
from episodic_trainer.networks.graph import Graph
from episodic_trainer.networks.lazy import Tensor
from episodic_trainer.networks.objective import neutral_mask

_FIRST_MARKER = (
    0xBB100001  # As float32, about -0.002. No offset, size or text in a LiteRT file looks like it.
)
_MAX_MARKERS = 1 << 25


def model_arguments(signature: NetworkSignature, feed: tuple[Tensor, ...]) -> list[Tensor]:
    """Completes the input leaves and the masks that change outputs with neutral 'loss' masks."""
    n_inputs, size = len(signature.inputs), tf.shape(feed[0])[:1]
    given = iter(feed[n_inputs:])
    masks = [
        neutral_mask(head, size) if head.mask_mode == 'loss' else next(given) for head in signature.heads
    ]
    return [*feed[:n_inputs], *masks]


def feed_specs(signature: NetworkSignature) -> list[Any]:
    """Returns the `tf.TensorSpec`s of what a forward pass is fed."""
    leaves = feed_signatures(signature)
    return [tf.TensorSpec((None, *leaf.shape), leaf.dtype, f'input_{i}') for i, leaf in enumerate(leaves)]


class Freezer:
    """Makes predictors of one model.

    Converting to LiteRT takes about half a second, too long to pay every epoch. So the model is
    converted once with a unique marker in place of every weight, and each snapshot overwrites the
    markers in a copy of those bytes. Where the converter computes with weights, as it does to fold
    batch normalisation, the markers do not survive, and every snapshot is converted afresh.
    """

    def __init__(self, signature: NetworkSignature, graph: Graph) -> None:
        self._signature, self._model = signature, graph.model
        self._unread = {id(layer.variance) for layer in graph.normalizers().values()}
        self._unread |= {id(layer.count) for layer in graph.normalizers().values()}
        self._template: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._is_tried = self._is_unconvertible = False

    def freeze(self, values: dict[int, np.ndarray]) -> Predictor:
        """Returns a predictor with the given value for each of the model's variables, by its `id`."""
        if not self._is_unconvertible:
            try:
                return Predictor(self._signature, self._litert(values))
            except Exception as error:  # The converter and the interpreter raise many kinds.
                self._is_unconvertible = True
                reason = 'is not installed' if isinstance(error, ImportError) else 'cannot run this model'
                warnings.warn(
                    f'LiteRT {reason}, so predictors use a compiled TensorFlow function, which is slower.',
                    stacklevel=3,
                )
        from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

        frozen = convert_variables_to_constants_v2(self._trace(values), lower_control_flow=False)
        names = [[tensor.name for tensor in tensors] for tensors in (frozen.inputs, frozen.outputs)]
        return Predictor(
            self._signature, GraphProgram(frozen.graph.as_graph_def().SerializeToString(), *names)
        )

    def _litert(self, values: dict[int, np.ndarray]) -> LiteRTProgram:
        if not self._is_tried:
            self._is_tried = True
            LiteRTProgram.check_installed()
            self._make_template(values)
        if self._template is not None:
            return self._fill(values)
        program = LiteRTProgram(self._convert(self._trace(values)))
        program.start().run(self._probe())  # Some operations convert, and fail only when they run.
        return program

    def _weights(self) -> list[Any]:
        return [each for each in self._model.weights if id(each) not in self._unread]

    def _make_template(self, values: dict[int, np.ndarray]) -> None:
        weights = self._weights()
        ends = np.cumsum([np.prod(each.shape, dtype=int) for each in weights])
        if ends[-1] > _MAX_MARKERS or any(
            each.dtype != 'float32' or each.name == 'moving_mean' for each in weights
        ):
            return

        def spread(flat: np.ndarray) -> dict[int, np.ndarray]:
            parts = zip(weights, np.split(flat, ends[:-1]), strict=True)
            return values | {id(each): part.reshape(each.shape) for each, part in parts}

        markers = np.arange(_FIRST_MARKER, _FIRST_MARKER + ends[-1], dtype=np.uint32)
        content = self._convert(self._trace(spread(markers.view(np.float32))))
        words = np.frombuffer(content + bytes(-len(content) % 4), np.uint32)
        places = np.flatnonzero((words >= markers[0]) & (words <= markers[-1]))
        sources = words[places] - markers[0]
        if not np.bincount(sources, minlength=len(markers)).all():
            return
        self._template = words, places, sources

        # A weight might also have been folded into some other constant, so try random ones.
        fan_ins = np.repeat([np.prod(each.shape[:-1]) for each in weights], np.diff(ends, prepend=0))
        trial = spread((np.random.default_rng(0).normal(size=ends[-1]) / np.sqrt(fan_ins)).astype(np.float32))
        probe = self._probe()
        pairs = zip(
            self._fill(trial).start().run(probe),
            self._call(trial, tuple(map(tf.constant, probe))),
            strict=True,
        )
        if not all(np.allclose(ours, theirs, 1e-3, 1e-4) for ours, theirs in pairs):
            self._template = None

    def _fill(self, values: dict[int, np.ndarray]) -> LiteRTProgram:
        assert self._template is not None
        words, places, sources = self._template
        words = words.copy()
        words[places] = np.concatenate([values[id(each)].ravel() for each in self._weights()]).view(
            np.uint32
        )[sources]
        return LiteRTProgram(words.tobytes())

    def _probe(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [
            (
                rng.random((3, *leaf.shape)) * (1 if leaf.dtype.kind in 'fb' else min(leaf.n_values or 2, 2))
            ).astype(leaf.dtype)
            for leaf in feed_signatures(self._signature)
        ]

    def _call(self, values: dict[int, np.ndarray], feed: tuple[Tensor, ...]) -> list[Tensor]:
        model = self._model
        state = [
            [tf.constant(values[id(each)]) for each in variables]
            for variables in (model.trainable_variables, model.non_trainable_variables)
        ]
        return pytree.leaves(
            model.stateless_call(*state, model_arguments(self._signature, feed), training=False)[0]
        )

    def _trace(self, values: dict[int, np.ndarray]) -> Any:
        function = tf.function(lambda *feed: self._call(values, feed), autograph=False)
        return function.get_concrete_function(*feed_specs(self._signature))

    @staticmethod
    def _convert(function: Any) -> bytes:
        with _quiet():  # Without a trackable object, the converter keeps the order of inputs and outputs.
            converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
            return converter.convert()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger('absl')
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled
