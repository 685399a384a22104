"""A trained network, frozen for acting."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from episodic_trainer.core.choices import PRECISIONS
from episodic_trainer.core.errors import UsageError, check_choice, wrong_value
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.int8 import checked_int8
from episodic_trainer.inference.litert_files import has_int8_weights
from episodic_trainer.inference.runtimes import LiteRTProgram, Program, Wide, is_narrowed

_MAX_ROWS = 4096
_MAX_BYTES = 1 << 22


def check_options(precision: str, runtime: str | None) -> None:
    """Refuses a precision or a runtime that no predictor can be asked for."""
    check_choice('precision', precision, PRECISIONS)
    if runtime not in (None, 'jax'):
        raise wrong_value('runtime', "'jax', or None for the fastest on a CPU", runtime)
    if runtime and precision == 'int8':
        raise UsageError("int8 runs on LiteRT, and not on the runtime 'jax'. Ask for one of them.")


def checked_feed(signature: NetworkSignature, inputs: PyTree, masks: PyTree, wide: Wide) -> list[np.ndarray]:
    """Returns the arrays that `feed_signatures` lists."""
    feed = [
        x.astype(np.float32, copy=False) if is_narrowed(x.dtype, index, wide) else x
        for index, x in enumerate(signature.flatten_inputs(inputs))
    ]
    return feed + signature.flatten_masks(masks, len(feed[0]))


def predict_in_pieces(
    signature: NetworkSignature,
    run: Callable[[list[np.ndarray]], list[np.ndarray]],
    inputs: PyTree,
    masks: PyTree,
    wide: Wide = None,
) -> PyTree:
    """Checks `inputs` and `masks`, and feeds them to `run` in pieces small enough to bound its memory."""
    feed = checked_feed(signature, inputs, masks, wide)
    size = len(feed[0])
    step = piece_size(feed)
    if not size:
        outputs = [np.zeros((0, *head.output.shape), np.float32) for head in signature.heads]
    elif size <= step:
        outputs = run(feed)
    else:
        pieces = [run([array[start : start + step] for array in feed]) for start in range(0, size, step)]
        outputs = [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
    return signature.output_structure.unflatten(outputs)


def piece_size(arrays: list[np.ndarray]) -> int:
    """Returns how many rows of `arrays` to put through a model at once."""
    return min(_MAX_ROWS, 1 + _MAX_BYTES * len(arrays[0]) // (1 + sum(array.nbytes for array in arrays)))


class Predictor:
    """A snapshot of a network, from `network.predictor()` or `load_predictor`. Training does not change it.

    It can be pickled, and threads can share it. On LiteRT it needs no TensorFlow, and one row through a
    small model takes microseconds.

    Args:
        signature: The network's signature.
        program: The converted model that a runtime executes. Get a predictor from `network.predictor()` or
            `load_predictor`, which supply it.
        wide: The indices of the float64 input leaves that the program takes as float64; `None` for all of
            them. Other floats are fed as float32.
        entry_points: A predictor for each of the model's other functions, by name.

    Attributes:
        signature: The network's signature, with the kind of each head.
        entry_points: A predictor for each of the model's other functions, by name.
    """

    def __init__(
        self,
        signature: NetworkSignature,
        program: Program,
        wide: Wide = (),
        entry_points: Mapping[str, 'Predictor'] | None = None,
    ) -> None:
        self.signature: NetworkSignature
        self.entry_points: dict[str, Predictor] = dict(entry_points or {})
        signature = signature.with_entry_points({name: x.signature for name, x in self.entry_points.items()})
        self.signature, self._program, self._wide = signature.for_acting(), program, wide
        self._threads = threading.local()  # A shared interpreter gives wrong answers in silence.
        self._flatten = signature.input_structure.flatten
        self._unflatten = signature.output_structure.unflatten
        self._masked = [head for head in signature.heads if head.mask_mode != 'loss']
        self._neutral = [head.neutral_mask((1,)) for head in self._masked]
        # The runtime checks shapes and dtypes by itself, but not that values are in range.
        self._trusts_runtime = not any(leaf.n_values for leaf in signature.inputs)
        is_flat = isinstance(signature.output, dict) and all(
            len(k) == 1 for k in signature.output_structure.keys
        )
        only_legal = is_flat and all(head.mask_mode == 'legal' for head in self._masked)
        self._legal_keys = [head.path for head in self._masked] if only_legal else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.signature, self._program, self._wide, self.entry_points)

    def with_entry_points(self, entry_points: Mapping[str, 'Predictor']) -> 'Predictor':
        """Returns a copy with these `entry_points`: predictors by name, such as separately exported ones."""
        return Predictor(self.signature, self._program, self._wide, entry_points)

    @property
    def runtime(self) -> str:
        """What runs it: 'litert', 'tensorflow', 'jax' or 'onnx'."""
        return self._program.name

    @property
    def precision(self) -> str:
        """'int8' if any layer multiplies in 8 bits, and otherwise 'float32'."""
        is_int8 = isinstance(self._program, LiteRTProgram) and has_int8_weights(self._program.content)
        return 'int8' if is_int8 else 'float32'

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        """Returns the heads' outputs as NumPy arrays, nested like the signature's output.

        Args:
            inputs: A batch of inputs, nested like the signature's input. Each leaf has a batch axis.
            masks: A batch of masks for the heads whose `mask_mode` is 'legal' or 'add'. A dict may leave
                heads out, and `None` masks nothing.
        """
        try:
            session = self._threads.session
        except AttributeError:
            session = self._threads.session = self._program.start()
        if self._trusts_runtime:
            if masks is None:
                feed = self._flatten(inputs, 'inputs') + self._neutral
            elif type(masks) is dict and list(masks) == self._legal_keys:
                feed = [*self._flatten(inputs, 'inputs'), *masks.values()]
            else:
                return predict_in_pieces(self.signature, session.run, inputs, masks, self._wide)
            if (outputs := session.try_run(feed)) is not None:
                return self._unflatten(outputs)
        return predict_in_pieces(self.signature, session.run, inputs, masks, self._wide)


def in_int8(exact: Predictor, inputs: PyTree, masks: PyTree) -> Predictor:
    """Returns a predictor in int8, provided that it agrees with the exact one on these rows."""
    signature, wide = exact.signature, exact._wide
    feed = checked_feed(signature, inputs, masks, wide)
    return Predictor(signature, checked_int8(signature, exact._program, feed), wide, exact.entry_points)
