"""Signatures read off an episode."""

from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import HeadDescription
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.moments import needs_64_bits
from episodic_trainer.core.pytree import PyTree, Structure, tree_map
from episodic_trainer.core.signatures import STATE, NetworkSignature, TensorSignature
from episodic_trainer.functions.inputs import input_observation
from episodic_trainer.functions.targets import target_solved
from episodic_trainer.trainers.infer_interface import with_inferred_interface
from episodic_trainer.trainers.row_maker import EpisodeFunctions


@configurable
def infer_signature(
    episode: Any,
    input: PyTree = input_observation,
    target: PyTree = target_solved,
    mask_mode: PyTree = 'loss',
    *,
    output: PyTree = None,
    n_values: PyTree = None,
    start: PyTree = 0,
    horizons: Horizons | None = None,
) -> NetworkSignature:
    """Returns the signature that fits what the functions make of `episode`.

    Floats become float32, except for a float64 input with a large offset, such as a timestamp. The
    signature also notes what the episode shows of the action space, for `load_policy`.

    Args:
        episode: A sample episode. Any one will do.
        input: The trainer's input functions: a pytree of `episode -> [T, ...]`, for T steps.
        target: The trainer's target functions, with one for each head.
        mask_mode: 'loss', 'legal' or 'add', for all heads or for each, as in `NetworkSignature`.
        output: For each head, its activation (such as `Gaussian()`), which the built-in models then use; a
            `HeadKind`; or a `TensorSignature`, if its output is not shaped like its target. A dict may leave
            heads out.
        n_values: For each input that holds discrete values, how many there are. The built-in models encode
            such an input one-hot. A dict may leave out the other inputs.
        start: For each input that has `n_values`, the first of its values.
        horizons: The `Horizons` that `input_history` was given, if that makes the input.
    """
    results: dict[int, Any] = {}
    inputs = EpisodeFunctions('input', input).arrays(episode, results)
    target_rows = EpisodeFunctions('target', target).arrays(episode, results)
    targets = tree_map(_leaf_signature, target_rows)
    structure = Structure(inputs)
    sizes = structure.unflatten(structure.broadcast(n_values, 'n_values', default=None))
    starts = structure.unflatten(structure.broadcast(start, 'start', default=0))
    inputs = tree_map(_input_signature, inputs, sizes, starts)

    heads = Structure(targets)
    heads.broadcast(mask_mode, 'mask_mode', default='loss')  # So that gin blames this function's binding.
    outputs, targets = heads.broadcast(output, 'output', default=None), heads.flatten(targets)
    kinds = heads.unflatten(each if isinstance(each, HeadDescription) else None for each in outputs)
    for index, (given, seen) in enumerate(zip(outputs, targets, strict=True)):
        if isinstance(given, TensorSignature):
            continue
        if seen is not None:
            targets[index] = TensorSignature(seen.shape)
            outputs[index] = (
                given.output_signature(seen) if hasattr(given, 'output_signature') else targets[index]
            )
        elif heads.paths[index] == STATE and isinstance(inputs, dict) and STATE in inputs:
            outputs[index] = inputs[STATE]
        else:
            raise UsageError(f'{heads.label("target", index)} is None, so give its shape in output=.')
    signature = NetworkSignature(
        inputs, heads.unflatten(outputs), mask_mode, heads.unflatten(targets), kinds, horizons
    )
    return with_inferred_interface(signature, episode, input, target_rows)


def _input_signature(rows: np.ndarray, n_values: int | None, start: int) -> TensorSignature:
    if rows.dtype == np.float64 and rows.size and not n_values and needs_64_bits(rows).any():
        return TensorSignature.of_rows(rows)
    return _leaf_signature(rows, n_values, start)


def _leaf_signature(rows: np.ndarray, n_values: int | None = None, start: int = 0) -> TensorSignature:
    dtype = np.float32 if rows.dtype.kind == 'f' else rows.dtype
    return TensorSignature(rows.shape[1:], dtype, n_values, start if n_values else 0)
