"""Collecting in int8, in each epoch in which that agrees with the exact predictor."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic_trainer.core.batches import Batch
from episodic_trainer.core.choices import PRECISIONS
from episodic_trainer.core.errors import UsageError, check_choice
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.inference.int8 import TooSmallForInt8
from episodic_trainer.inference.predictor import Predictor, check_options, in_int8
from episodic_trainer.support.processor import has_instructions
from episodic_trainer.trainers.probe import Probe

_MAX_ROWS = 128
_LEAST_ROWS = 16
_MAX_BYTES = 1 << 20


class Int8Play:
    """Keeps rows of each network's latest training, on which its int8 predictor is checked.

    They are its state. The choice depends on them and on the weights alone, so a resumed run makes the same.
    """

    def __init__(self, trainers: Mapping[str, Any], is_quiet: bool = False) -> None:
        self._trainers = trainers
        self._rows: dict[str, dict[str, list[Any]]] = {}
        self._too_small: set[str] = set()
        self._has_warned = is_quiet

    def keep_rows(self, name: str, network: Any) -> None:
        """Takes the rows from the trainer, which has just trained the network of this name."""
        probe = getattr(self._trainers[name], 'probe', None)
        if not (isinstance(probe, Probe) and hasattr(network, 'signature')):
            self._warn('int8 needs a KerasNetwork, and a SupervisedTrainer whose rows it is checked on.')
        elif probe.trained is not None:
            self._rows[name] = _few_rows(network.signature, probe.trained)

    def predictor(self, exact: Any, name: str = '') -> Any:
        """Returns what to collect with, in place of a predictor or a dict of them."""
        if isinstance(exact, Mapping):
            return {name: self.predictor(each, name) for name, each in exact.items()}
        if name not in self._rows or name in self._too_small:  # It has no rows until it has trained.
            return exact
        if not isinstance(exact, Predictor):
            self._warn(f'Only the predictor of a KerasNetwork can be int8, and not a {type(exact).__name__}.')
            return exact
        try:
            return in_int8(exact, **nested_rows(exact.signature, self._rows[name]))
        except UsageError as error:
            if isinstance(error, TooSmallForInt8):
                self._too_small.add(name)
            self._warn(f"Network '{name}': {error}" if name else str(error))
            return exact

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            warnings.warn(f'{reason} The run collects in float32 whenever this is so.', stacklevel=1)
        self._has_warned = True

    def get_state(self) -> dict[str, Any]:
        return {'rows': dict(self._rows)}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rows = dict(state['rows'])


def int8_play(precision: str, runtime: str | None, trainers: Mapping[str, Any]) -> Int8Play | None:
    """Returns what a run's `collect_precision` asks for. 'auto' asks only where int8 is likely to pay."""
    is_auto = check_choice('collect_precision', precision, (*PRECISIONS, 'auto')) == 'auto'
    if is_auto:
        pays = not runtime and has_instructions('avx512vnni', 'avxvnni', 'dotprod')
        precision = 'int8' if pays else 'float32'
    check_options(precision, runtime)
    return Int8Play(trainers, is_quiet=is_auto) if precision == 'int8' else None


def _few_rows(signature: NetworkSignature, rows: Batch) -> dict[str, list[Any]]:
    """Returns the leaves of the inputs and of the masks; of windows, the first step of each."""
    row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in signature.inputs)
    count = min(_MAX_ROWS, _LEAST_ROWS + _MAX_BYTES // (1 + row_bytes), rows.size)

    def steps(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.array(array[:count] if array.ndim == 1 + len(shape) else array[:count, 0])

    inputs = zip(signature.input_structure.flatten(rows.input), signature.inputs, strict=True)
    masks = zip(
        signature.output_structure.broadcast(rows.mask, 'mask', default=None), signature.heads, strict=True
    )
    return {
        'inputs': [steps(array, leaf.shape) for array, leaf in inputs],
        'masks': [
            None if x is None or head.mask_mode == 'loss' else steps(x, head.mask.shape) for x, head in masks
        ],
    }


def nested_rows(signature: NetworkSignature, leaves: dict[str, list[Any]]) -> dict[str, Any]:
    """Returns one network's kept rows as the `inputs` and `masks` that `predict` takes."""
    return {
        'inputs': signature.input_structure.unflatten(leaves['inputs']),
        'masks': signature.output_structure.unflatten(leaves['masks']),
    }
