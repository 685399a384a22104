"""Cuts an episode's rows into windows for recurrent networks, and takes windows apart again."""

from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import STATE


@configurable
def windows(
    rows: Batch, length: int, period: int | None = None, burn_in: int = 0, to_end: bool = False
) -> Batch:
    """Cuts one episode's `[T, ...]` rows into `[N, length, ...]` windows, for the trainer's `transform=`.

    The last window is padded with zeros. No window is made that would add no step to the loss, unless
    `to_end` is set.

    Args:
        rows: The rows of an episode of T steps. If they have a recurrent state (`rows.has_state`), each
            window keeps only its first state.
        length: The steps in a window, burn-in included.
        period: The steps from one window's start to the next. With the default, `length - burn_in`, each step
            counts once; a shorter one repeats steps, and a longer one skips some.
        burn_in: The steps at the start of every window but the first that only warm up the state.
        to_end: Whether to keep starting windows up to the last step, even if they add no new step. A loss
            that unrolls a model from each window's first step needs that.

    Returns:
        The windows. Their `valid` is false on padding and burn-in; masks are zero on padding alone.
    """
    length, burn_in = check_count('length', length), check_count('burn_in', burn_in, 0)
    if burn_in >= length:
        raise UsageError(f'burn_in ({burn_in}) must be less than length ({length}), which includes it.')
    period = length - burn_in if period is None else check_count('period', period)
    if rows.valid is not None:
        raise UsageError('These rows are windows already. Apply windows only once.')
    size = rows.size
    # A later window must reach past the one before it, and past its own burn-in.
    starts = np.arange(0, max(min(size, 1), size - max(0 if to_end else length - period, burn_in)), period)
    steps = starts[:, None] + np.arange(length)
    padding = steps >= size
    valid = ~padding
    valid[1:, :burn_in] = False

    def cut(array: Any) -> np.ndarray:
        if np.shape(array)[:1] != (size,):
            raise UsageError(f'Every field must have {size} rows, but one has shape {np.shape(array)}.')
        result = np.take(array, steps, axis=0, mode='clip')
        result[padding] = 0
        return result

    result = rows.replace(input=_without_state(rows)).map(cut)
    if rows.has_state:
        result.input[STATE] = pytree.take(rows.input[STATE], starts)
    result.valid = valid
    return result


@configurable
def flatten_sequences(sequences: PyTree, valid: np.ndarray | None = None) -> PyTree:
    """Returns the valid steps of `[B, L, ...]` windows as single rows, in order.

    Args:
        sequences: A `Batch` of windows, or any pytree of steps, such as a `Transition`. A `[B]` array, such
            as sample info, is repeated for each step. A batch loses its recurrent state, which is known only
            for each window's first step.
        valid: `[B, L]`, true on the steps to keep. `None` uses a batch's own `valid`, and keeps every step of
            any other pytree.
    """
    if isinstance(sequences, Batch):
        valid = sequences.valid if valid is None else valid
        if valid is None:
            raise UsageError('This batch is not made of windows: its `valid` is None.')
        steps = sequences.replace(input=_without_state(sequences), valid=None)
        return steps.replace(**_flatten(vars(steps), valid))
    if valid is None:
        valid = np.ones(max((np.shape(leaf)[:2] for leaf in pytree.leaves(sequences)), key=len), bool)
    return _flatten(sequences, valid)


def _without_state(rows: Batch) -> PyTree:
    """Returns the inputs that windows have for every step."""
    if not rows.has_state:
        return rows.input
    return {key: value for key, value in rows.input.items() if key != STATE}


def _flatten(tree: PyTree, valid: np.ndarray) -> PyTree:
    shape = np.shape(valid)
    if len(shape) != 2:
        raise UsageError(f'Sequences have a batch axis and a time axis, but these have the shape {shape}.')
    index = np.nonzero(valid)

    def gather(array: np.ndarray) -> np.ndarray:
        if np.shape(array)[:2] not in (shape, shape[:1]):
            raise UsageError(f'Every array must start with the axes {shape}, but one is {np.shape(array)}.')
        return array[index[: array.ndim]]

    return pytree.tree_map(gather, tree)
